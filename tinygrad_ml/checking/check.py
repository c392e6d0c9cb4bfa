"""`gradcheck`: compare the gradients, recheck them near any kink, then locate the fault."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.checking.arguments import (
    ParameterSource,
    assign_parameter_names,
    parse_inputs,
    parse_wrt,
)
from tinygrad_ml.checking.comparison import Comparison, compare_gradients, resolve_kinks
from tinygrad_ml.checking.flat_function import FlatFunction, RecordedRun, flatten_arrays
from tinygrad_ml.checking.handwritten import HandwrittenFunction
from tinygrad_ml.checking.localization import describe_graph_fault, describe_wrong_rules
from tinygrad_ml.checking.mistakes import NumericalSample, describe_mistake
from tinygrad_ml.checking.operations import check_vjp_rules
from tinygrad_ml.checking.report import ErrorCurve, Report, format_mismatch
from tinygrad_ml.checking.sandbox import Sandbox
from tinygrad_ml.engine.value import Value

_MAX_CURVE_COUNT = 4
_MAX_KINK_COUNT = 5
_HANDWRITTEN_HINT = "If f returns (value, gradient), pass gradient=True to check that gradient."
_MODULE_HINT = (
    "gradcheck passes each input as one argument, and without wrt it perturbs them. To check the "
    "weights, write gradcheck(lambda: model(*x), wrt=model), or model(**x) for a dict."
)
_STATIC_ARGUMENT_HINT = (
    "gradcheck perturbs every scalar input. Keep a static argument such as an axis out of the "
    "inputs: gradcheck(lambda x: f(x, 1), x)."
)


def gradcheck(
    f: Callable[..., Any],
    *inputs: object,
    wrt: ParameterSource | None = None,
    order: int = 1,
    gradient: Callable[..., Any] | bool | None = None,
) -> Report:
    """Check the gradients of `f(*inputs)` against finite differences.

    The check computes in float64, replays random draws, and leaves every value, gradient and
    random state unchanged.

    Args:
        f: A function that returns a Value of any shape, or a list, tuple or dict of Values. With
            `gradient`, it takes NumPy arrays and returns a scalar.
        *inputs: The arguments of `f`. Without `wrt`, the gradients with respect to their scalars,
            arrays and Values are checked. Integer arrays beside real inputs are passed unchanged.
        wrt: The leaves to check instead of `inputs`: a Value, a list or dict of them, or a module.
        order: The highest order of derivative to check.
        gradient: A hand-written gradient to check instead of `backward`. `gradient(*inputs)`
            returns one array for the first input, or one per input, with None for an input to
            skip. True means that `f` returns `(value, gradient)`, and False that such a pair is
            two ordinary outputs.

    Returns:
        A report, which is truthy if the gradients agree. Print it for the details.

    Raises:
        TypeError: If `f` is not callable or returns None, or `wrt` holds anything but Values.
        ValueError: If there is nothing to check, `order` is below 1, `f` is NaN or not
            deterministic at `inputs`, or `gradient` is combined with `wrt` or `order`. Also if `f`
            appears to return `(value, gradient)` and `gradient` is None.

    >>> import tinygrad_ml as tg
    >>> bool(tg.gradcheck(lambda w, x, b: (w * x + b).tanh(), -3.0, 2.0, 6.9))
    True
    >>> report = tg.gradcheck(lambda x: x * x.detach(), 3.0)
    >>> bool(report), report.culprit
    (False, 'detach')
    >>> bool(tg.gradcheck(lambda x: x @ x, [1.0, 2.0], gradient=lambda x: 2 * x))
    True
    """
    if not callable(f):
        raise TypeError(
            f"f is {reprlib.repr(f)}, but must be a function, since it is called many times. "
            "Write gradcheck(lambda w, x: (w * x).tanh(), 0.5, 2.0), or for a model, "
            "gradcheck(lambda: loss(model(x), y), wrt=model.parameters())."
        )
    if not isinstance(order, int | np.integer) or order < 1:
        raise ValueError(f"order must be a positive integer, got {order!r}")
    with Sandbox().activate(), np.errstate(all="ignore"):
        if gradient is None or gradient is False:
            try:
                return _check_backward(f, inputs, wrt, order, may_return_gradient=gradient is None)
            except (TypeError, IndexError) as error:
                if hasattr(f, "named_parameters"):
                    error.add_note(_MODULE_HINT)
                raise
        if gradient is not True and not callable(gradient):
            raise TypeError(
                f"gradient must be a function or True, got {reprlib.repr(gradient)}. For an array "
                "that you have already computed, write gradient=lambda *inputs: array."
            )
        if wrt is not None or order != 1:
            raise ValueError(
                "gradient= checks first derivatives with respect to the inputs, so it cannot be "
                "combined with wrt or order. Pass the arrays as inputs."
            )
        return _check_handwritten(HandwrittenFunction(f, inputs, gradient))


def _check_backward(
    f: Callable[..., Any],
    inputs: tuple[object, ...],
    wrt: ParameterSource | None,
    order: int,
    may_return_gradient: bool,
) -> Report:
    arguments = parse_inputs(f, inputs) if wrt is None else parse_wrt(inputs, wrt)
    x = flatten_arrays(leaf._data for leaf in arguments.leaf_names)
    report = Report()
    for current_order in range(1, order + 1):
        try:
            run = RecordedRun(FlatFunction(f, arguments, current_order), x)
        except TypeError as error:
            if wrt is None and any(type(argument) is int for argument in inputs):
                error.add_note(_STATIC_ARGUMENT_HINT)
            if wrt is None and may_return_gradient:
                error.add_note(_HANDWRITTEN_HINT)
            raise
        if current_order == 1:
            assign_parameter_names(arguments, run.iterate_modules())
            run.function.input_layout.names = list(arguments.leaf_names.values())
            if may_return_gradient:
                arguments.notes.extend(_check_for_returned_gradient(run.function))
            arguments.notes.extend(
                f"{reason}, so its lookups were held constant."
                for _, reason in run.function.constants
            )
            _validate_run(run)
        _check_run(run, report)
        if not report:
            break  # higher derivatives are built from the same VJP rules
    if report and wrt is not None and all(row.verdict == "unused" for row in report._table_rows):
        raise ValueError("f uses none of the Values in wrt. Do they belong to another model?")
    report._paragraphs = list(dict.fromkeys(report._paragraphs + arguments.notes))
    return report


def _check_for_returned_gradient(function: FlatFunction) -> list[str]:
    """Raise if `function` appears to return (value, gradient), or return a note if it may."""
    if len(function.result_shapes) < 2:
        return []
    value_shapes, *items = function.result_shapes
    if [math.prod(shape) for shape in value_shapes] != [1]:
        return []
    # Sizes, since a wrong gradient may be transposed. A list of scalars counts as one array.
    sizes = [math.prod(shape) for item in items for shape in item]
    input_sizes = [leaf.size for leaf in function.leaves]
    is_scalar_tuple = max(sizes) == 1 and len(items) > 1
    covers_leading_inputs = sizes == input_sizes[: len(sizes)] and max(sizes) > 1
    if covers_leading_inputs or (sum(sizes) == sum(input_sizes) and not is_scalar_tuple):
        raise ValueError(
            "f returns a scalar and arrays of its inputs' sizes, like (value, gradient). To check "
            "that gradient, pass gradient=True. To check backward for all the outputs, pass "
            "gradient=False."
        )
    return [f"Each item that f returns was checked as an output of backward. {_HANDWRITTEN_HINT}"]


def _check_handwritten(function: HandwrittenFunction) -> Report:
    arguments = function.arguments
    x = flatten_arrays(leaf._data for leaf in arguments.leaf_names)
    run = RecordedRun(FlatFunction(function, arguments, order=1), x)
    _validate_run(run)
    comparisons = resolve_kinks(run, compare_gradients(run), has_kink=False)
    report = Report(passed=not any(each.is_wrong for each in comparisons))
    report._source_name = "gradient"
    layout, leaves = run.function.input_layout, run.function.leaves
    for comparison in _rank_comparisons(comparisons):
        if not comparison.is_wrong:
            break
        probe = comparison.run.jacobian.bisect_probe(comparison.worst_probe)
        element_index = probe.direction.single_index
        index = comparison.input_indices[0]
        if element_index is not None:
            index = layout.get_array_index(element_index)
        gradient = function.gradients[leaves[index]]
        sample = NumericalSample(run.jacobian, layout.get_indices(index), gradient, element_index)
        text = describe_mistake(layout.names[index], gradient, sample, function.input_shapes)
        if gradient.shape == leaves[index].shape:
            mismatch = format_mismatch("your gradient", probe.derivative)
            text += f"\n  Worst entry: {comparison.describe_probe(probe)}: {mismatch}."
        report._paragraphs.append(text)
    _add_comparisons(report, run, comparisons, kink_nodes=[])
    gradients = function.gradients
    misshapen = {arguments.leaf_names[x] for x in leaves if gradients[x].shape != x.shape}
    report._table_rows = [
        row._replace(coverage="wrong shape") if row.name in misshapen else row
        for row in report._table_rows
    ]
    report._paragraphs += arguments.notes
    return report


def _validate_run(run: RecordedRun) -> None:
    x, y = run.jacobian.x, run.jacobian.y
    if np.isnan(x).any():
        element = run.function.input_layout.describe_element(int(np.argmax(np.isnan(x))))
        raise ValueError(f"{element} is NaN, so f has no derivative there. Pass finite inputs.")
    if not np.isfinite(x).any() or not y.size:
        raise ValueError(
            "there is nothing to check: the inputs or the result have no finite element"
        )
    if np.isnan(y).any() or not np.isfinite(y).any():
        node = next((v for v in run.op_nodes if not np.isfinite(v._data).all()), None)
        origin = (
            "" if node is None else f" It starts with {node.op}, at {run.get_source_line(node)}."
        )
        raise ValueError(
            f"f returns NaN or infinity at these inputs, so it has no derivative there.{origin} "
            "Check it at a point where it is finite."
        )
    if not np.array_equal(run.function.evaluate(x), y):
        raise ValueError(
            "f returned two different results for the same inputs, so finite differences do not "
            "apply. Draws from tg.rand, dropout, np.random and random are replayed, but a "
            "Generator or a counter is not: create it inside f, or draw beforehand."
        )


def _check_run(run: RecordedRun, report: Report) -> None:
    """Add the results for one order of derivative to `report`."""
    comparisons = compare_gradients(run)
    if not comparisons:
        report._paragraphs.append(
            f"Order {run.function.order} was not checked: the lower derivatives are infinite."
        )
        return
    findings = []
    if run.kink_nodes or not all(each.is_conclusive for each in comparisons):
        findings = list(check_vjp_rules(run))
    kink_nodes = run.kink_nodes + [each.node for each in findings if not each.is_wrong]
    faults = describe_wrong_rules(run, findings)
    comparisons = resolve_kinks(run, comparisons, has_kink=bool(kink_nodes))

    worst = _rank_comparisons(comparisons)[0]
    if worst.is_wrong:
        probe = worst.run.jacobian.bisect_probe(worst.worst_probe)
        if not faults and worst.run is not run:
            faults = describe_wrong_rules(worst.run, list(check_vjp_rules(worst.run)))
        faults = faults or [describe_graph_fault(worst.run, worst.worst_probe)]
        location = "" if worst.run is run else ", just beside the kink"
        mismatch = format_mismatch("backward", probe.derivative)
        report._paragraphs.append(
            f"Worst entry: {worst.describe_probe(probe)}{location}: {mismatch}."
        )
        report.max_error = max(report.max_error, float(probe.derivative.relative_error))
    elif faults:
        report._paragraphs.append("The whole gradient agrees, but one operation fails alone.")
        errors = (each.derivative.relative_error for each in findings if each.is_wrong)
        report.max_error = max(map(float, errors))
    if faults:
        report.passed, report.culprit, report.line = False, faults[0].op_name, faults[0].source_line
        report._paragraphs += [fault.message for fault in faults]

    _add_comparisons(report, run, comparisons, kink_nodes)


def _rank_comparisons(comparisons: list[Comparison]) -> list[Comparison]:
    return sorted(comparisons, key=lambda each: (not each.is_wrong, -each.table_row.error))


def _add_comparisons(
    report: Report, run: RecordedRun, comparisons: list[Comparison], kink_nodes: list[Value]
) -> None:
    report.max_error = max(report.max_error, *(each.table_row.error for each in comparisons))
    report._table_rows += [each.table_row for each in comparisons]
    report._curves = [
        ErrorCurve(each.table_row, *each.run.jacobian.compute_error_curve(each.worst_probe))
        for each in _rank_comparisons(comparisons)[:_MAX_CURVE_COUNT]
    ]
    verdicts = {each.table_row.verdict for each in comparisons}
    # VJP rules have kinks of their own, which are reported only if they affected a verdict.
    if not report.kinks and ("kink" in verdicts or (kink_nodes and run.function.order == 1)):
        report.kinks = list(dict.fromkeys(str(node.op) for node in kink_nodes))
        lines = list(dict.fromkeys(f"  {v.op}, at {run.get_source_line(v)}" for v in kink_nodes))
        lines = lines or ["  where f changes branch or reaches the boundary of its domain"]
        heading = "Evaluated at a kink, where the derivative is a convention and not a fault:"
        report._paragraphs.append("\n".join([heading, *lines[:_MAX_KINK_COUNT]]))
    if "noisy" in verdicts:
        is_backward = report._source_name == "backward"
        report._paragraphs.append(
            "noisy: finite differences cannot estimate this derivative to five digits"
            + (", so the operations were also tested one at a time." if is_backward else ".")
        )
