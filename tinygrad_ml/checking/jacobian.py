"""Compares a function's analytical Jacobian with its numerical one.

A small Jacobian is compared element by element. A large one is compared through random projections
of its rows and columns, and a projection that fails is bisected down to one element.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from tinygrad_ml.checking.differences import (
    EPSILON,
    Derivatives,
    RichardsonEstimator,
    get_step_scale,
)

# With an output cotangent of 1, a VJP rule that ignores its `grad` would pass.
_COTANGENT_SCALE = 0.75
_RANDOM_DIRECTION_COUNT = 3


class Direction(NamedTuple):
    """A sparse vector, which holds `weights` at `indices`."""

    indices: ndarray
    weights: ndarray

    def dot(self, vector: ndarray) -> float:
        return vector[self.indices] @ self.weights

    def to_dense(self, size: int) -> ndarray:
        vector = np.zeros(size)
        vector[self.indices] = self.weights
        return vector

    def bisect(self) -> list[Direction]:
        halves = np.array_split(self.indices, 2), np.array_split(self.weights, 2)
        return list(map(Direction, *halves, strict=True))

    @property
    def single_index(self) -> int | None:
        """The index, if there is exactly one."""
        return int(self.indices[0]) if len(self.indices) == 1 else None


class JacobianRow(NamedTuple):
    """A projection of the outputs, its analytical gradient, and its expected rounding error."""

    outputs: Direction
    gradient: ndarray
    rounding_error: float


class Probe(NamedTuple):
    """The directional derivative of `row` along `direction`."""

    row: JacobianRow
    direction: Direction
    derivative: Derivatives


class Jacobian:
    """The derivatives of `function`, which maps vectors to vectors, at `x`, where it returns `y`.

    `compute_vjp(cotangent)` returns the gradient of `cotangent @ y`, and the rounding error that
    the function's intermediate results add to that product.
    """

    def __init__(
        self,
        function: Callable[[ndarray], ndarray],
        compute_vjp: Callable[[ndarray], tuple[ndarray, float]],
        x: ndarray,
        y: ndarray,
        max_row_count: int,
    ) -> None:
        self.function, self.x, self.y = function, x, y
        self._compute_vjp, self._max_row_count = compute_vjp, max_row_count
        self._rng = np.random.default_rng(0)  # seeded, so that reports are reproducible

    @cached_property
    def rows(self) -> list[JacobianRow]:
        output_indices = np.flatnonzero(np.isfinite(self.y))
        directions = self._generate_directions(output_indices, self._max_row_count, 1.0)
        return [self.compute_row(direction) for direction in directions]

    def probe_columns(self, indices: ndarray, max_column_count: int) -> list[Probe]:
        """Probe the columns at `indices`: singly up to `max_column_count`, else by projection."""
        is_finite = np.isfinite(self.x[indices])
        indices = indices[is_finite]
        scales = get_step_scale(self.x[indices])
        return [
            probe
            for direction in self._generate_directions(indices, max_column_count, scales)
            for probe in self._probe_direction(self.rows, direction)
        ]

    def compute_row(self, outputs: Direction) -> JacobianRow:
        """Compute the analytical gradient of the projection `outputs`."""
        gradient, inner_error = self._compute_vjp(_COTANGENT_SCALE * outputs.to_dense(self.y.size))
        gradient = gradient / _COTANGENT_SCALE
        input_error = estimate_rounding_error(gradient, self.x)
        output_error = estimate_rounding_error(outputs.weights, self.y[outputs.indices])
        rounding_error = inner_error / _COTANGENT_SCALE + (input_error + output_error)
        return JacobianRow(outputs, gradient, rounding_error)

    def probe_element(self, row: JacobianRow, index: int) -> Probe:
        """Probe the derivative of `row` with respect to `x[index]`."""
        return self._probe_direction([row], Direction(np.array([index]), np.ones(1)))[0]

    def bisect_probe(self, probe: Probe) -> Probe:
        """Return the element that contributes most to a wrong `probe`, if it is wrong alone."""
        row, direction, step = probe.row, probe.direction, float(probe.derivative.step)
        while direction.single_index is None:
            halves = direction.bisect()
            errors = [
                _compute_error(row, half, self._compute_central_difference(half, step))
                for half in halves
            ]
            direction = halves[np.argmax(errors)]
        numerical = self._compute_central_difference(direction, step)
        while row.outputs.single_index is None:
            rows = [self.compute_row(half) for half in row.outputs.bisect()]
            row = rows[np.argmax([_compute_error(half, direction, numerical) for half in rows])]
        unit_row = self.compute_row(Direction(row.outputs.indices, np.ones(1)))
        element_probe = self.probe_element(unit_row, direction.single_index)
        return element_probe if element_probe.derivative.is_wrong else probe

    def compute_error_curve(self, probe: Probe) -> tuple[ndarray, ndarray]:
        """Return steps, and the relative error of `probe` against a central difference at each."""
        estimator = self._make_estimator([probe.row], probe.direction)
        steps, numerical = estimator.compute_central_differences()
        scale = self._get_step_scale(probe.direction)
        errors = np.abs(numerical[:, 0] / scale - probe.derivative.analytical)
        return steps * scale, errors / probe.derivative.magnitude

    def _generate_directions(
        self, indices: ndarray, max_count: int, scales: ndarray | float
    ) -> Iterator[Direction]:
        if len(indices) <= max_count:
            yield from (Direction(index, np.ones(1)) for index in indices[:, None])
        else:
            for _ in range(_RANDOM_DIRECTION_COUNT):
                yield Direction(indices, scales * sample_weights(self._rng, len(indices)))

    def _probe_direction(self, rows: list[JacobianRow], direction: Direction) -> list[Probe]:
        if not rows:
            return []
        scale = self._get_step_scale(direction)
        derivatives = self._make_estimator(rows, direction).estimate_derivatives(
            analytical=scale * np.array([_project_gradient(row, direction) for row in rows]),
            rounding_error=np.array([row.rounding_error for row in rows]),
            output_magnitude=np.array([np.abs(self.y[row.outputs.indices]).max() for row in rows]),
            x=self.x[direction.indices],
        )
        derivatives = derivatives.rescale(scale)
        return [Probe(row, direction, derivatives.get_element(i)) for i, row in enumerate(rows)]

    def _get_step_scale(self, direction: Direction) -> float:
        """Return the unit of the steps. A random direction has the units in its weights."""
        index = direction.single_index
        return 1.0 if index is None else float(get_step_scale(self.x[index]))

    def _make_estimator(self, rows: list[JacobianRow], direction: Direction) -> RichardsonEstimator:
        scale = self._get_step_scale(direction)

        def compute_delta(step: float) -> ndarray:
            delta = self._evaluate_perturbed(direction, step * scale) - self.y
            return np.array([row.outputs.dot(delta) for row in rows])

        return RichardsonEstimator(compute_delta)

    def _evaluate_perturbed(self, direction: Direction, step: float) -> ndarray:
        """Return the outputs at x + step * direction, or NaN if that is outside the domain."""
        x = self.x.copy()
        x[direction.indices] += step * direction.weights
        try:
            y = self.function(x)
        except ArithmeticError, ValueError:
            self.function(self.x)  # propagates an error that the step did not cause
            return np.full(self.y.shape, np.nan)
        return y if y.shape == self.y.shape else np.full(self.y.shape, np.nan)

    def _compute_central_difference(self, direction: Direction, step: float) -> ndarray:
        forward, backward = (self._evaluate_perturbed(direction, h) for h in (step, -step))
        return (forward - backward) / (2 * step)


def _compute_error(row: JacobianRow, direction: Direction, numerical: ndarray) -> float:
    analytical = _project_gradient(row, direction)
    if np.isnan(analytical):
        return np.inf
    return np.nan_to_num(abs(analytical - row.outputs.dot(numerical)))


def _project_gradient(row: JacobianRow, direction: Direction) -> float:
    analytical = direction.dot(row.gradient)
    if np.isnan(analytical) and not np.isnan(row.gradient[direction.indices]).any():
        return np.inf  # infinite derivatives of both signs: the gradient itself has no NaN
    return analytical


def get_worst_probe(probes: list[Probe]) -> Probe:
    return max(probes, key=lambda p: (p.derivative.is_wrong, p.derivative.relative_error))


def sample_weights(rng: np.random.Generator, size: int) -> ndarray:
    """Return weights of random sign with magnitude in [0.5, 1), so that every element counts."""
    return rng.uniform(0.5, 1.0, size) * rng.choice((-1.0, 1.0), size)


def estimate_rounding_error(gradient: ndarray | float, data: ndarray) -> float:
    """Return the error that rounding `data` causes in a result with this `gradient`."""
    effects = np.abs(gradient * data)
    max_effect = np.max(effects, where=np.isfinite(effects), initial=0.0)
    if max_effect == 0:
        return 0.0
    # Scaled by `max_effect`, so that the squares cannot overflow.
    sum_of_squares = np.sum((effects / max_effect) ** 2, where=np.isfinite(effects))
    return EPSILON * max_effect * np.sqrt(sum_of_squares)


def generate_nearby_points(x: ndarray) -> Iterator[ndarray]:
    """Yield tie-breaking perturbations of `x`, in both directions: one may leave the domain."""
    magnitudes = np.where(x == 0, 1.0, np.abs(x))
    relative_shift = np.random.default_rng(1).uniform(1e-4, 1e-3, x.shape)
    shift = np.where(np.isfinite(x), magnitudes * relative_shift, 0)
    yield x + shift
    yield x - shift
