"""Detects a wrong gradient at a removable singularity: a point that only appears to be a kink.

If the gradient tends to one limit from every side, the derivative exists and equals that limit,
whatever kinks the single operations have. At a domain's boundary, only the inner side counts.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy import ndarray

from tinygrad_ml.checking.differences import Derivatives
from tinygrad_ml.checking.flat_function import RecordedRun
from tinygrad_ml.checking.jacobian import JacobianRow, Probe

_RELATIVE_STEPS = (1e-6, -1e-6, 1e-8, -1e-8)  # one sign for all inputs, to stay in a domain
_RANDOM_POINT_COUNT = 4
_MIN_ERROR_TO_RANGE_RATIO = 1000.0
_MIN_ERROR = 1e-6  # relative to the limit, or to 1


class GradientLimits:
    """The analytical gradients at points that approach the point of `run`."""

    def __init__(self, run: RecordedRun) -> None:
        self._run = run

    def find_wrong_element(self, indices: ndarray) -> Probe | None:
        """Return a probe of a gradient element at one of `indices` that differs from its limit."""
        for row, limit, sample_range in self._limits:
            scale = np.maximum(np.abs(limit), 1.0)
            errors = np.where(np.isfinite(row.gradient), np.abs(row.gradient - limit), scale)
            max_errors = np.maximum(_MIN_ERROR_TO_RANGE_RATIO * sample_range, _MIN_ERROR * scale)
            is_wrong = (errors > max_errors)[indices]
            if not is_wrong.any():
                continue
            index = indices[np.argmax(np.where(is_wrong, errors[indices], 0.0))]
            probe = self._run.jacobian.probe_element(row, index)
            derivative = probe.derivative
            # Among many ties, a few samples may agree on one element by chance, but not on all.
            is_continuous = errors[index] > _MIN_ERROR_TO_RANGE_RATIO * sample_range.max()
            if derivative.is_resolved and derivative.is_wrong and not self._has_ties:
                return probe
            if is_continuous and not derivative.is_verified:
                fields = row.gradient[index], limit[index], sample_range[index], np.array(False)
                return probe._replace(derivative=Derivatives(*fields, derivative.step))
        return None

    @property
    def _has_ties(self) -> bool:
        return any(node._op and not node._op.elementwise for node in self._run.kink_nodes)

    @cached_property
    def _limits(self) -> list[tuple[JacobianRow, ndarray, ndarray]]:
        """Each row of the Jacobian, with the mean and the range of its gradients nearby."""
        rows = self._run.jacobian.rows
        samples = [
            [nearby_run.jacobian.compute_row(row.outputs).gradient for row in rows]
            for nearby_run in self._generate_nearby_runs()
        ]
        if len(samples) < 2:
            return []
        return list(zip(rows, np.mean(samples, axis=0), np.ptp(samples, axis=0), strict=True))

    def _generate_nearby_runs(self) -> Iterator[RecordedRun]:
        x, y = self._run.jacobian.x, self._run.jacobian.y
        rng = np.random.default_rng(4)
        magnitudes = np.where(np.isfinite(x), np.where(x == 0, 1.0, np.abs(x)), 0.0)
        signs = rng.choice((-1.0, 1.0), (_RANDOM_POINT_COUNT // 2, x.size))
        for steps in (*_RELATIVE_STEPS, *(1e-7 * signs), *(-1e-7 * signs)):
            point = x + steps * magnitudes * rng.uniform(0.5, 1, x.size)
            try:
                nearby_run = RecordedRun(self._run.function, point)
            except ArithmeticError, ValueError:
                continue
            if np.array_equal(np.isfinite(nearby_run.jacobian.y), np.isfinite(y)):
                yield nearby_run
