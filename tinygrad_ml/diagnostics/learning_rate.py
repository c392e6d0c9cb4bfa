"""Detects a learning rate that is too high, by trial steps that are rolled back."""

import numpy as np
from numpy import ndarray

from tinygrad_ml.diagnostics.probe import Probe, Problem
from tinygrad_ml.diagnostics.report import Finding, Trial
from tinygrad_ml.diagnostics.rollback import rollback_state
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.schedule import get_rates, set_options

_STEP_COUNT, _FINAL_STEP_COUNT = 20, 6
_SUM_BATCH_SIZE = 32  # the default of `fit`: a summed loss has a gradient proportional to it
_MAX_REDUCTION_COUNT = 8
# Increases of the loss, as multiples of the larger of the initial and the baseline loss.
_MAX_FINAL_INCREASE, _MAX_UNRECOVERED_INCREASE, _MAX_PEAK_INCREASE = 0.25, 2.0, 100.0
_MIN_IMPROVEMENT = 0.2  # of the final loss at a lower rate, relative to the initial loss
_MAX_RECOVERED_LOSS_RATIO = 0.7  # relative to the baseline loss


def check_learning_rate(probe: Probe, optimizer: Optimizer) -> tuple[list[Finding], list[Trial]]:
    """Return any finding, and the trials at the optimiser's rate and at a stable one."""
    problem = probe.problem
    if _is_summed(problem):
        problem = problem.select_rows(np.arange(problem.row_count)[:_SUM_BATCH_SIZE])
        probe = Probe(problem)
    trial = _run_trial(problem, optimizer, 1)
    if not _is_unstable(trial.losses, probe):
        return [], [trial]
    for exponent in range(1, _MAX_REDUCTION_COUNT + 1):
        control = _run_trial(problem, optimizer, 10**exponent)
        final_loss = _get_final_loss(control.losses)
        scale, peak = max(abs(probe.loss), abs(final_loss)), np.max(trial.losses)
        # A transient rise on a plateau is harmless, unless the lower rate does clearly better.
        is_better = _get_final_loss(trial.losses) - final_loss > _MIN_IMPROVEMENT * scale
        is_divergent = peak - probe.loss > _MAX_PEAK_INCREASE * scale
        if _is_unstable(control.losses, probe) or not (is_better or is_divergent):
            continue
        outcome = f"peaks at {peak:.3g} and ends near {_get_final_loss(trial.losses):.3g}"
        message = (
            f"In {_STEP_COUNT} trial steps at lr={trial.lr:.3g}, the loss of "
            f"{trial.losses[0]:.3g} {outcome if np.isfinite(peak) else 'overflows'}. At "
            f"lr={control.lr:.3g} it ends near {final_loss:.3g}: use that rate or a lower one."
        )
        return [Finding("learning_rate_too_high", None, message)], [trial, control]
    return [], [trial]


def _is_summed(problem: Problem) -> bool:
    """Return whether the loss doubles when each row is repeated."""
    row_indices = np.arange(problem.row_count)[:_SUM_BATCH_SIZE]
    single, double = (Probe(problem.select_rows(np.tile(row_indices, n))).loss for n in (1, 2))
    return abs(double) > 1.6 * abs(single)


def _run_trial(problem: Problem, optimizer: Optimizer, divisor: float) -> Trial:
    """Take trial steps with each group's rate divided by `divisor`. Report the highest rate."""
    losses, rates = [], [lr / divisor for lr in get_rates(optimizer)]
    with rollback_state(problem.model, problem.loss, optimizer):
        set_options(optimizer, [{"lr": lr} for lr in rates])
        for _ in range(_STEP_COUNT + 1):
            # Unlike `backward()`, a probe writes to no inner node, which the rollback would keep.
            probe = Probe(problem)
            losses.append(probe.loss if np.isfinite(probe.loss) else np.inf)
            if np.isinf(losses[-1]):
                break
            optimizer.zero_grad()
            for parameter in filter(probe.cotangents.__contains__, optimizer.params):
                parameter.grad = probe.cotangents[parameter]
            optimizer.step()
    return Trial(max(rates), np.array(losses))


def _get_final_loss(losses: ndarray) -> float:
    return float(losses[-_FINAL_STEP_COUNT:].mean())


def _is_unstable(losses: ndarray, probe: Probe) -> bool:
    # A converged model's loss rises manyfold in a healthy step, but stays below the baseline.
    baseline = probe.baseline_loss if np.isfinite(probe.baseline_loss) else probe.loss
    reference = max(probe.loss, baseline)
    scale = max(abs(probe.loss), abs(baseline))
    final_loss, peak_increase = _get_final_loss(losses), losses.max() - reference
    has_recovered = final_loss < baseline - (1 - _MAX_RECOVERED_LOSS_RATIO) * scale
    return bool(
        final_loss - reference > _MAX_FINAL_INCREASE * scale
        or peak_increase > _MAX_PEAK_INCREASE * scale
        or (peak_increase > _MAX_UNRECOVERED_INCREASE * scale and not has_recovered)
    )
