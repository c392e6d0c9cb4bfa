"""`minimize`: SciPy's L-BFGS, restarted in rescaled coordinates until the point is a minimum."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
lazy import scipy.optimize

from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.curvature import MAX_DENSE_SIZE, Curvature, LinearMap, compute_norm
from tinygrad_ml.optim.objective import Objective, Vector
from tinygrad_ml.optim.parameters import validate_params
from tinygrad_ml.pickling import StablePickle

_PROGRESS_WINDOW = 10  # the number of iterations over which the decrease is measured


@dataclass(frozen=True)
class MinimizeResult(StablePickle):
    """The outcome of `minimize`. The solution is in the parameters.

    Args:
        loss: The lowest loss found.
        converged: Whether the gradient and the Hessian confirm a local minimum.
        message: Why the search stopped.
        iterations: The number of iterations.
    """

    loss: float
    converged: bool
    message: str
    iterations: int

    def __str__(self) -> str:
        return f"Loss {self.loss:.6g} after {self.iterations} iterations: {self.message}."


def minimize(
    loss: Callable[[], Value],
    params: Value | Iterable[Value],
    *,
    max_iter: int = 1000,
    tol: float | None = None,
    callback: Callable[[float], object] | None = None,
) -> MinimizeResult:
    """Minimise `loss()` by full-batch L-BFGS, and leave the best point found in `params`.

    Args:
        loss: Computes a scalar from `params`. It must be deterministic and have no side effects.
        params: The leaf Values to optimise. Frozen ones are skipped.
        max_iter: The maximum number of iterations.
        tol: Stop once a Newton step would lower the loss by less than this fraction of it. By
            default, continue until the decrease is within rounding error.
        callback: Called with the loss after each iteration. Returning True stops the search.

    Returns:
        The final loss, and whether the point is a confirmed local minimum.

    Raises:
        TypeError: If `loss` is not a function that returns a Value, or has no second derivatives.
        ValueError: If `loss()` is not a finite scalar, does not depend on `params`, is not
            deterministic or modifies a Value.

    >>> import tinygrad_ml as tg
    >>> x, y = tg.Value(-1.2), tg.Value(1.0)
    >>> result = tg.minimize(lambda: (1 - x) ** 2 + 100 * (y - x * x) ** 2, [x, y])
    >>> result.converged, f"{x:.6f} {y:.6f}"
    (True, '1.000000 1.000000')
    """
    if isinstance(loss, Value) or not callable(loss):
        raise TypeError(
            f"loss must be a function that recomputes the loss, but is a {type(loss).__name__}: "
            "write lambda: ..."
        )
    trainable = [param for param in validate_params(params) if param.requires_grad and param.size]
    if not trainable:
        raise ValueError("none of the parameters requires a gradient, so there is nothing to fit")
    max_iter = int(validate_nonnegative("max_iter", max_iter))
    objective = Objective(loss, trainable)
    search = _Search(objective, max_iter, callback)
    try:
        with np.errstate(all="ignore"):  # trial points may overflow
            objective.initialize()
            failure_reason = search.run(0.0 if tol is None else validate_nonnegative("tol", tol))
    finally:
        objective.restore_best()
    message = (
        "converged to a local minimum"
        if failure_reason is None
        else f"not converged; {failure_reason}"
    )
    return MinimizeResult(objective.best.loss, failure_reason is None, message, search.iterations)


class _Search:
    def __init__(
        self, objective: Objective, max_iter: int, callback: Callable[[float], object] | None
    ) -> None:
        self.objective, self.max_iter, self.callback = objective, max_iter, callback
        self.iterations = 0
        self.is_stopped = False

    def run(self, tol: float) -> str | None:
        """Search, and return the reason for non-convergence, or None on convergence."""
        objective, size = self.objective, len(self.objective.start.x)
        target_tol = max(tol, objective.epsilon)
        acceptance_tol = max(tol, objective.epsilon**0.6)  # once rounding has stalled the search
        stall_tol = max(tol / 10, 10 * objective.epsilon)
        run_length = 10 + 2 * min(size, MAX_DENSE_SIZE)
        if size > MAX_DENSE_SIZE:  # the Hessian at a random initialisation preconditions poorly
            self._run_lbfgs(np.positive, np.positive, run_length, tol)
        while not self.is_stopped:
            previous_loss = objective.best.loss
            curvature = Curvature(objective)
            if not curvature.is_stationary(target_tol):
                if self.iterations >= self.max_iter:
                    is_minimum = curvature.get_failure_reason(acceptance_tol) is None
                    return None if is_minimum else f"reached max_iter={self.max_iter}"
                self._run_lbfgs(*curvature.make_preconditioner(), run_length, tol)
            if size > MAX_DENSE_SIZE:  # a restart discards more, as the Hessian is only projected
                run_length *= 2
            is_stalled = objective.best.loss >= previous_loss - stall_tol * abs(previous_loss)
            if is_stalled and not self.is_stopped:
                for x in curvature.generate_restart_points():
                    objective(x)
                if objective.best.loss >= previous_loss - acceptance_tol * abs(previous_loss):
                    return curvature.get_failure_reason(acceptance_tol)
                if self.iterations >= self.max_iter:
                    return f"reached max_iter={self.max_iter}"
                self._finish_iteration()
        return "the callback stopped it"

    def _run_lbfgs(
        self,
        precondition: LinearMap,
        precondition_transpose: LinearMap,
        run_length: int,
        tol: float,
    ) -> None:
        """Run at most `run_length` iterations over z, where x = best + precondition(z)."""
        origin = self.objective.best
        grad_norm = compute_norm(precondition_transpose(origin.grad))
        if not grad_norm or self.iterations >= self.max_iter:
            return
        # SciPy's first trial step has length 1. Make that the Newton step, or without a
        # preconditioner a tenth of the point's norm, and make the gradient's norm 1.
        step_scale = (
            grad_norm if precondition is not np.positive else 0.1 * (compute_norm(origin.x) or 1.0)
        )
        loss_scale = grad_norm * step_scale
        losses = [origin.loss]

        def evaluate_scaled(z: Vector) -> tuple[float, Vector]:
            point = self.objective(origin.x + precondition(z * step_scale))
            increase = (point.loss - origin.loss) / loss_scale
            if not (point.is_finite and np.isfinite(increase)):
                return 10.0, np.zeros_like(z)  # a barrier, so the line search backtracks
            grad = precondition_transpose(point.grad) / grad_norm
            if increase <= 0:
                return increase, grad
            return np.log1p(increase), grad / (1 + increase)  # limits how far it backtracks

        def on_iteration(z: Vector) -> None:
            self._finish_iteration()
            losses.append(self.objective.best.loss)
            window = _PROGRESS_WINDOW
            decrease = losses[-1 - window] - losses[-1] if len(losses) > window else np.inf
            if self.is_stopped or decrease < tol * abs(losses[-1]):
                raise StopIteration

        max_iter = min(run_length, self.max_iter - self.iterations)
        options = {"maxiter": max_iter, "maxfun": np.inf, "ftol": 0, "gtol": 0, "maxcor": 30}
        start, initial_iterations = np.zeros_like(origin.x), self.iterations
        scipy.optimize.minimize(
            evaluate_scaled,
            start,
            jac=True,
            method="L-BFGS-B",
            callback=on_iteration,
            options=options,
        )
        if self.iterations == initial_iterations and self.objective.best is not origin:
            self._finish_iteration()  # a failed line search may still have lowered the loss

    def _finish_iteration(self) -> None:
        self.iterations += 1
        if self.callback is not None:
            self.objective.restore_best()
            callback_result = self.callback(self.objective.best.loss)
            self.is_stopped = isinstance(callback_result, bool | np.bool_) and bool(callback_result)
