"""Names the likely mistake in a hand-written gradient, by testing corrections numerically."""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations, permutations

import numpy as np
from numpy import ndarray

from tinygrad_ml.checking.jacobian import Jacobian
from tinygrad_ml.engine.core.types import Shape

_MAX_SAMPLE_COUNT = 48
_MATCH_TOLERANCE = 1e-5  # relative to the largest derivative
_MAX_PERMUTED_NDIM = 4


class NumericalSample:
    """The numerical gradient of one input at some of its elements.

    `flat_indices` locates the input in `jacobian.x`. The sample includes `wrong_index`, an index
    into `jacobian.x`, and the elements at which `gradient` is largest, since it may be sparse.
    """

    def __init__(
        self, jacobian: Jacobian, flat_indices: ndarray, gradient: ndarray, wrong_index: int | None
    ) -> None:
        priorities = np.random.default_rng(0).random(len(flat_indices))
        if gradient.size == len(flat_indices):
            priorities[np.argsort(np.abs(gradient), axis=None)[-_MAX_SAMPLE_COUNT // 4 :]] += 1
        priorities[flat_indices == wrong_index] += 2
        priorities = np.where(np.isfinite(jacobian.x[flat_indices]), priorities, -1)
        indices = np.argsort(priorities)[-_MAX_SAMPLE_COUNT:]
        self.indices = np.sort(indices[priorities[indices] >= 0])
        probes = jacobian.probe_columns(flat_indices[self.indices], _MAX_SAMPLE_COUNT)
        self.x = jacobian.x[flat_indices[self.indices]]
        self.numerical = np.array([probe.derivative.numerical for probe in probes])
        uncertainty = np.array([probe.derivative.uncertainty for probe in probes])
        self._max_errors = uncertainty + _MATCH_TOLERANCE * np.abs(self.numerical).max()

    def select_elements(self, gradient: ndarray) -> ndarray:
        return np.ravel(gradient)[self.indices]

    def find_matches(self, elements: ndarray) -> ndarray:
        return np.abs(elements - self.numerical) <= self._max_errors

    def fit_factor(self, elements: ndarray) -> float | None:
        """Return c such that c * `elements` is the numerical gradient, if there is one."""
        factor = float(np.divide(elements @ self.numerical, elements @ elements))
        return factor if factor and self.find_matches(factor * elements).all() else None


def describe_mistake(
    name: str, gradient: ndarray, sample: NumericalSample, input_shapes: Mapping[str, Shape]
) -> str:
    """Explain why `gradient` is not the gradient with respect to the input called `name`."""
    shape = input_shapes[name]
    subject = f"The gradient of {name}"
    if gradient.shape != shape:
        subject += f" has shape {gradient.shape}, but {name} has shape {shape}."
    else:
        subject += " is wrong."
    is_overdetermined = len(np.flatnonzero(sample.numerical)) > 1  # one element fits any factor
    best_advice: list[str] | None = None
    for correction, corrected in _generate_corrections(gradient, shape):
        factor = sample.fit_factor(sample.select_elements(corrected))
        if factor is None:
            continue
        advice = [*correction, *_describe_factor(factor, input_shapes, is_overdetermined)]
        is_explained = math.isclose(factor, 1, rel_tol=_MATCH_TOLERANCE) or advice != correction
        if advice and is_explained and (best_advice is None or len(advice) < len(best_advice)):
            best_advice = advice
    if best_advice:
        return f"{subject}\n  Likely mistake: {';\n  and '.join(best_advice)}."
    if gradient.shape == shape:
        return f"{subject}\n  {_describe_residual(name, gradient, sample)}"
    for other_name, other_shape in input_shapes.items():
        if other_shape == gradient.shape:
            return (
                f"{subject}\n  That is the shape of {other_name}. Return the gradients in the "
                "order of the inputs, with None for an input that is not to be checked."
            )
    return f"{subject}\n  A gradient has the shape of its input."


def _generate_corrections(gradient: ndarray, shape: Shape) -> Iterator[tuple[list[str], ndarray]]:
    """Yield rearrangements of `gradient` that have `shape`, each with the mistake it corrects."""
    if gradient.shape == shape:
        yield [], gradient
    elif [n for n in gradient.shape if n != 1] == [n for n in shape if n != 1]:
        is_transposed = gradient.shape == shape[::-1]
        mistake = "a transpose" if is_transposed else "an axis of length 1"
        yield [f"{mistake} (reshape it to {shape})"], gradient.reshape(shape)
        return
    if 1 < gradient.ndim <= _MAX_PERMUTED_NDIM:
        for axes in list(permutations(range(gradient.ndim)))[1:]:
            if gradient.transpose(axes).shape == shape:
                code = ".T" if gradient.ndim == 2 else f".transpose{axes}"
                yield [f"a transpose (its {code} has the right layout)"], gradient.transpose(axes)
    if gradient.size == math.prod(shape):
        if gradient.shape != shape:
            yield [f"a missing reshape to {shape}"], gradient.reshape(shape)
        if len(shape) == 2:
            yield ["a reshape in place of a transpose"], gradient.reshape(shape[::-1]).T
        return
    for count in range(1, gradient.ndim + 1):
        for axes in combinations(range(gradient.ndim), count):
            if (total := gradient.sum(axes)).size == math.prod(shape):
                axis = axes[0] if count == 1 else axes
                mistake = f"a missing sum (a broadcast input needs .sum(axis={axis}))"
                yield [mistake], total.reshape(shape)


def _describe_factor(
    factor: float, input_shapes: Mapping[str, Shape], is_overdetermined: bool
) -> list[str]:
    """Describe the mistakes that multiplying by `factor` corrects; none if it is arbitrary."""
    sign = ["a wrong sign (negate it)"] if factor < 0 else []
    magnitude = abs(factor)
    if math.isclose(magnitude, 1, rel_tol=_MATCH_TOLERANCE):
        return sign
    sizes = {
        size: f"{name}.shape[{axis}]"
        for name, shape in reversed(list(input_shapes.items()))
        for axis, size in reversed(list(enumerate(shape)))
    }
    sizes = {math.prod(shape): f"{name}.size" for name, shape in input_shapes.items()} | sizes
    ratio = max(magnitude, 1 / magnitude)
    count = round(min(ratio, 1e15))
    is_integer = math.isclose(ratio, count, rel_tol=_MATCH_TOLERANCE)
    if is_integer and magnitude < 1:
        text = f"a missing factor 1/{count} (it is {count} times too large"
        hint = "f takes a mean, so divide by N"
    elif is_integer:
        text = f"a missing factor {count} (it is {count} times too small"
        hint = "look for a mean in place of a sum, or an extra 1/N"
    else:
        is_simple = math.isclose(2 * ratio, round(2 * ratio), rel_tol=_MATCH_TOLERANCE)
        text = f"a constant factor (multiply it by {magnitude:.6g})"
        return [*sign, text] if is_overdetermined or is_simple else []
    if count == 2:
        text += "; the derivative of x² is 2x"
    elif count in sizes:
        text += f", and N = {sizes[count]} = {count}: {hint}"
    elif magnitude < 1:
        text += f"; if f takes a mean over N = {count} terms, divide by N"
    return [*sign, f"{text})"]


def _describe_residual(name: str, gradient: ndarray, sample: NumericalSample) -> str:
    """Describe an error that is neither a rearrangement nor a factor."""
    elements = sample.select_elements(gradient)
    if not np.isfinite(gradient).all():
        return "It holds NaN or infinity: look for a division by zero, log(0) or an overflow."
    if not sample.numerical.any():
        return f"f does not change with {name}. Does it read its argument, or another variable?"
    if not gradient.any():
        return "It is zero everywhere: is it ever assigned, and is its dtype a float?"
    residual = sample.numerical - elements
    coefficient = np.divide(residual @ sample.x, sample.x @ sample.x)
    if len(elements) > 2 and sample.find_matches(elements + coefficient * sample.x).all():
        return f"Likely mistake: a missing term {coefficient:.6g} * {name}, as from an L2 penalty."
    is_correct = sample.find_matches(elements)
    if (is_correct & (sample.numerical != 0)).any():
        return (
            f"{is_correct.sum()} of {len(elements)} compared entries are correct. Look for an "
            "index or a mask that is off, or for a missing sum: `=` in place of `+=`, or repeated "
            "indices without np.add.at."
        )
    return (
        "No sign, constant factor or transpose explains it. Look for a missing factor of the "
        "chain rule, such as an activation's derivative, or a missing sum over rows or paths."
    )
