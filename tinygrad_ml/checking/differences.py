"""Numerical derivatives by Richardson extrapolation, each with an estimate of its own error.

Truncation error dominates at large steps and rounding error at small ones, and the best step
depends on the function. So the function is sampled at a geometric sequence of steps, and the step
at which neighbouring estimates agree best is selected.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from tinygrad_ml.pickling import reduce_named_tuple

TOLERANCE = 1e-7  # the relative difference that is allowed in addition to the uncertainty
RESOLUTION = 1e-6  # a derivative is resolved once its relative uncertainty is below this
EPSILON = float(np.finfo(np.float64).eps)

_STEP_RATIO = 4.3  # not a power of two, so that rounding errors differ between steps
_SAFETY_FACTOR = 4.0  # an error estimate is itself inexact
_DEFAULT_STEP_INDICES = range(5, 8)  # steps around 1e-5, which suit most functions
_FINE_STEP_INDICES = range(5, 13)
_MAX_STEP_INDEX = 18  # a step of 4e-13
_MIN_UNSCALED_INPUT = 1e-20


class Derivatives(NamedTuple):
    """Analytical and numerical derivatives, element by element."""

    analytical: ndarray
    numerical: ndarray
    uncertainty: ndarray  # of `numerical`; at a kink it spans both one-sided derivatives
    is_kink: ndarray
    step: ndarray

    def __reduce__(self) -> tuple[object, ...]:
        return reduce_named_tuple(self)

    @property
    def absolute_error(self) -> ndarray:
        return np.abs(self.analytical - self.numerical)

    @property
    def magnitude(self) -> ndarray:
        return np.maximum(np.abs(self.analytical), np.abs(self.numerical))

    @property
    def is_wrong(self) -> ndarray:
        max_error = self.uncertainty + TOLERANCE * np.abs(self.numerical)
        return np.isnan(self.analytical) | (self.absolute_error > max_error)

    @property
    def is_resolved(self) -> ndarray:
        """Where `numerical` is precise enough to reveal an error in `analytical`."""
        is_precise = self.uncertainty <= RESOLUTION * np.abs(self.numerical)
        return (is_precise | (self.magnitude == 0)) & np.isfinite(self.uncertainty) & ~self.is_kink

    @property
    def is_verified(self) -> ndarray:
        return self.is_resolved & ~self.is_wrong

    @property
    def relative_error(self) -> ndarray:
        """The error relative to `magnitude`, or to the smallest resolvable one if larger."""
        min_scale = np.where(self.is_wrong, 0.0, self.uncertainty / RESOLUTION)
        error = np.nan_to_num(self.absolute_error / np.maximum(self.magnitude, min_scale), nan=0.0)
        return error + (self.is_wrong & ~np.isfinite(self.absolute_error))

    def rescale(self, scale: ndarray | float) -> Derivatives:
        """Convert derivatives with respect to x / scale to those with respect to x."""
        analytical, numerical, uncertainty, is_kink, step = self
        return Derivatives(
            analytical / scale, numerical / scale, uncertainty / scale, is_kink, step * scale
        )

    def get_element(self, index: int | np.integer) -> Derivatives:
        return Derivatives(*(field[index] for field in self))


Slopes = Derivatives  # its name in pickles of release 0.1.0


def get_step_scale(x: ndarray) -> ndarray:
    """Return the unit of the steps from `x`: max(|x|, 1), or less where 0 < |x| < 1e-20."""
    magnitude = np.abs(x)
    is_tiny = (magnitude > 0) & (magnitude < _MIN_UNSCALED_INPUT)
    return np.where(is_tiny, magnitude / _MIN_UNSCALED_INPUT, np.maximum(magnitude, 1.0))


class RichardsonEstimator:
    """Samples `compute_delta(step)`: f(x + step * get_step_scale(x)) - f(x) for each output."""

    def __init__(self, compute_delta: Callable[[float], ndarray]) -> None:
        self._compute_delta = compute_delta
        self._samples: dict[int, tuple[ndarray, ndarray]] = {}

    def estimate_derivatives(
        self, analytical: ndarray, rounding_error: ndarray, output_magnitude: ndarray, x: ndarray
    ) -> Derivatives:
        """Try the default steps first, and more only while an element is unverified.

        `rounding_error` is the error expected in f, and `x` holds the perturbed inputs. The last
        steps are small relative to each of those, and to 1.
        """
        relative_inputs = np.minimum(np.abs(x), 1.0) / get_step_scale(x)
        min_input = max(np.min(relative_inputs, where=x != 0, initial=1.0), _MIN_UNSCALED_INPUT)
        all_step_indices = range(
            _MAX_STEP_INDEX + int(-np.log(min_input) / np.log(_STEP_RATIO)) + 1
        )
        for step_indices in (_DEFAULT_STEP_INDICES, _FINE_STEP_INDICES, all_step_indices):
            samples = self._sample_deltas(step_indices)
            estimate = _select_estimate(*samples, rounding_error, output_magnitude)
            derivatives = Derivatives(analytical, *estimate)
            if derivatives.is_verified.all():
                break
        return derivatives

    def compute_central_differences(self) -> tuple[ndarray, ndarray]:
        """Return a wide range of steps, and the central difference at each."""
        steps, forward, backward = self._sample_deltas(range(2, _MAX_STEP_INDEX + 1))
        return steps[:, 0], (forward - backward) / (2 * steps)

    def _sample_deltas(self, step_indices: range) -> tuple[ndarray, ndarray, ndarray]:
        steps = 0.1 * _STEP_RATIO ** -np.array(step_indices, float)
        for step_index, step in zip(step_indices, steps, strict=True):
            if step_index not in self._samples:
                self._samples[step_index] = self._compute_delta(step), self._compute_delta(-step)
        forward, backward = np.stack([self._samples[index] for index in step_indices], axis=1)
        return steps[:, None], forward, backward


def _select_estimate(
    steps: ndarray,
    forward: ndarray,
    backward: ndarray,
    rounding_error: ndarray,
    output_magnitude: ndarray,
) -> tuple[ndarray, ...]:
    """Return each column's derivative, its uncertainty, whether it has a kink, and its step."""
    # The error of a central difference is proportional to step², which two steps eliminate.
    central = (forward - backward) / (2 * steps)
    estimates = central[1:] + (central[1:] - central[:-1]) / (_STEP_RATIO**2 - 1)
    candidate_steps = steps[1:-1]

    # Noise that is visible at a small step is present at larger ones too, with less effect.
    noise = _compute_suffix_max(np.abs(estimates[1:] - estimates[:-1]) * candidate_steps)
    noise = np.maximum(noise, noise[-3:][0])  # the last steps have too few samples of their own
    deltas = np.maximum(np.abs(forward), np.abs(backward))
    max_noise = 1e-6 * np.maximum(output_magnitude, 1.0)  # a larger change in f is not rounding
    rounding_floor = np.maximum(rounding_error, _estimate_quantization(deltas, max_noise))
    error = _SAFETY_FACTOR * (noise + rounding_floor) / candidate_steps
    error[_find_undersampled_steps(deltas, rounding_error, max_noise)] = np.inf

    # The one-sided differences differ by a multiple of the step, plus the jump at any kink.
    asymmetry = (forward + backward) / steps
    half_jump = np.abs(_STEP_RATIO * asymmetry[1:] - asymmetry[:-1]) / (_STEP_RATIO - 1) / 2
    is_kink = (half_jump[:-1] > 8 * error) & (half_jump[1:] > 0.7 * half_jump[:-1])
    half_jump = half_jump[:-1]
    half_jump = np.maximum(half_jump, _compute_suffix_max(np.where(is_kink, half_jump, 0.0)))

    uncertainty = np.nan_to_num(error + 1.05 * half_jump, nan=np.inf, posinf=np.inf)
    uncertainty[_find_inconsistent_steps(estimates[:-1], uncertainty)] = np.inf
    best_rows = np.argmin(uncertainty, axis=0)
    index = best_rows, np.arange(forward.shape[1])
    return estimates[index], uncertainty[index], is_kink[index], candidate_steps[best_rows, 0]


def _compute_suffix_max(rows: ndarray) -> ndarray:
    return np.maximum.accumulate(rows[::-1], axis=0)[::-1]


def _estimate_quantization(deltas: ndarray, max_noise: ndarray) -> ndarray:
    """Return an upper bound on the quantisation of an f that is constant at small steps."""
    min_delta = np.min(deltas, axis=0, where=deltas > 0, initial=np.inf)
    quantum = np.where(min_delta <= max_noise, min_delta, 1e-5 * max_noise)  # else f is constant
    return np.where((deltas == 0).any(axis=0), quantum, 0.0)


def _find_undersampled_steps(
    deltas: ndarray, rounding_error: ndarray, max_noise: ndarray
) -> ndarray:
    """Mask the steps that span a discontinuity or oscillations: a smaller one changes f as much."""
    finer_deltas, deltas = _compute_suffix_max(deltas)[2:], deltas[1:-1]
    mask = _compute_suffix_max(finer_deltas > np.maximum(0.6 * deltas, max_noise))
    # Where the spacing of floats exceeds the period, as for sin(1e20), no step is small enough.
    return mask | (mask[0] & (rounding_error > np.maximum(1e-3 * deltas, max_noise)))


def _find_inconsistent_steps(estimates: ndarray, uncertainty: ndarray) -> ndarray:
    """Mask the steps whose estimate a smaller step contradicts: they missed a narrow feature."""
    estimates, margin = np.nan_to_num(estimates), 3 * uncertainty
    lower_bound = _compute_suffix_max(estimates - margin)
    upper_bound = -_compute_suffix_max(-estimates - margin)
    return (estimates + margin < lower_bound) | (estimates - margin > upper_bound)
