"""`diagnose`: runs every check on a sample of the data."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tinygrad_ml.diagnostics import activations, gradient_flow, graph_checks
from tinygrad_ml.diagnostics.learning_rate import check_learning_rate
from tinygrad_ml.diagnostics.probe import Probe, Problem
from tinygrad_ml.diagnostics.report import Diagnosis, Finding
from tinygrad_ml.diagnostics.rollback import rollback_state
from tinygrad_ml.engine.utils.trees import get_leaves, map_leaves
from tinygrad_ml.nn.modes import training_mode
from tinygrad_ml.nn.module import Module
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.training.data import as_numeric_array, as_row_array, validate_same_length
from tinygrad_ml.training.fitting import validate_model_and_loss, validate_optimizer
from tinygrad_ml.training.frames import get_column_names
from tinygrad_ml.training.model_columns import validate_prediction_columns
from tinygrad_ml.training.steps import Loss
from tinygrad_ml.training.structures import Data, flatten_data

_MIN_ROW_COUNT, _MAX_ROW_COUNT = 64, 256
_MAX_ELEMENT_COUNT = 1 << 16  # of x in one sample, unless that is under `_MIN_ROW_COUNT` rows
_MAX_SAMPLE_COUNT = 12  # for parameters that only some rows or some random draws use


def diagnose(
    model: Module,
    x: Data,
    y: Data | None = None,
    *,
    loss: Loss,
    optimizer: Optimizer | None = None,
) -> Diagnosis:
    """Find the reasons why `model` would not learn from this data.

    The model runs in train mode on up to 256 random rows. Weights, gradients, buffers, modes, the
    optimiser and the random states are unchanged afterwards.

    Args:
        model: The network, untrained or trained.
        x: The inputs, with one row per example, or a tuple or dict of them, as for `fit`.
        y: The targets, with one row per example, or a tuple or dict of them. By default `x`.
        loss: `loss(prediction, y)` returns a scalar, or one loss per row.
        optimizer: If given, trial steps test its learning rate.

    Returns:
        A report that prints, displays in a notebook and plots. Its `findings` are empty for a
        healthy model.

    Raises:
        TypeError: If `model`, `loss` or `optimizer` has the wrong type, or the data is not numeric.
        ValueError: If the data is empty or has unequal row counts, the model has no trainable
            parameter, or `optimizer` belongs to another model.

    >>> import tinygrad_ml as tg
    >>> from tinygrad_ml import nn
    >>> tg.seed(0)
    >>> model, x, y = nn.MLP(4, [16, 1]), tg.randn(100, 4), tg.randn(100)
    >>> model[0].bias.data = -10.0
    >>> [(f.code, f.layer) for f in tg.diagnose(model, x, y, loss=nn.mse_loss).findings]
    [('dead_units', '1')]
    """
    validate_model_and_loss(model, loss)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("model has no parameter that requires a gradient, so it cannot learn")
    if optimizer is not None:
        validate_optimizer(optimizer, model, loss)
    validate_prediction_columns(model, x)
    x_structure, inputs = flatten_data(x, "x")
    y_structure, targets = (x_structure, inputs) if y is None else flatten_data(y, "y")
    data = inputs | targets
    validate_same_length({name: as_row_array(array, name) for name, array in data.items()})
    try:
        arrays = {name: as_numeric_array(array, name) for name, array in data.items()}
    except ValueError as error:  # `as_row_array` has ruled out every cause but NaN and infinity
        return Diagnosis([Finding("non_finite", None, str(error))])
    problem = Problem(model, loss, *map_leaves(arrays.__getitem__, (x_structure, y_structure)))
    column_names = {name: get_column_names(array) for name, array in inputs.items()}
    with rollback_state(model, loss), training_mode(model), np.errstate(all="ignore"):
        return _run_checks(_generate_samples(problem), optimizer, column_names)


def _generate_samples(problem: Problem) -> Iterator[Problem]:
    row_size = sum(array[0].size for array in get_leaves(problem.x))
    row_count = np.clip(_MAX_ELEMENT_COUNT // max(row_size, 1), _MIN_ROW_COUNT, _MAX_ROW_COUNT)
    rng = np.random.default_rng(0)
    for _ in range(_MAX_SAMPLE_COUNT):
        row_indices = rng.choice(
            problem.row_count, min(row_count, problem.row_count), replace=False
        )
        yield problem.select_rows(row_indices)


def _run_checks(
    samples: Iterator[Problem],
    optimizer: Optimizer | None,
    column_names: Mapping[str, Sequence[object] | None],
) -> Diagnosis:
    problem = next(samples)
    if findings := list(graph_checks.check_stored_values(problem)):
        return Diagnosis(findings)
    probe = Probe(problem)
    input_findings = list(graph_checks.check_input_scale(probe, column_names))
    findings = input_findings + list(graph_checks.check_double_softmax(probe))
    findings += graph_checks.check_unused_parameters(probe, samples)
    report = Diagnosis(findings)
    report._summary = f"loss {probe.loss:.4g} on {problem.row_count} rows"
    if non_finite_findings := list(graph_checks.check_non_finite(probe)):
        findings += non_finite_findings
        return report

    activation_layers = activations.find_activation_layers(probe)
    unit_findings = list(activations.check_activations(probe, activation_layers))
    findings += unit_findings
    # A gradient's size is only a symptom of unscaled inputs and of inactive units.
    if not input_findings:
        findings += gradient_flow.check_exploding_gradient(probe)
    if not input_findings and not unit_findings:
        findings += gradient_flow.check_vanishing_gradient(probe)
    if optimizer is not None and probe.loss_node.requires_grad:
        rate_findings, report._trials = check_learning_rate(probe, optimizer)
        findings += rate_findings
        # Not a finding: it is also how part of a model is fine-tuned.
        trained = set(optimizer.params)
        if names := [name for p, name in problem.parameter_names.items() if p not in trained]:
            report._notes.append(f"The optimizer does not update {', '.join(names)}.")
    report._layers = gradient_flow.measure_layers(probe, list(probe.weight_uses))
    report._activations = list(map(activations.measure_activations, activation_layers))
    report._summary += f", against {probe.baseline_loss:.4g} for a constant prediction"
    return report
