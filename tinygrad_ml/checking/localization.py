"""Locates the cause of a failed check: a wrong VJP rule, or a path detached from the graph."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from tinygrad_ml.checking.flat_function import RecordedRun
from tinygrad_ml.checking.jacobian import Probe
from tinygrad_ml.checking.operations import RuleFinding
from tinygrad_ml.checking.report import format_mismatch
from tinygrad_ml.checking.sandbox import RecordingSandbox

_DETACH_SYNTAX = frozendict(
    data=".data",
    detach=".detach()",
    item=".item() or float()",
    numpy=".numpy()",
    no_grad="no_grad()",
)


class Fault(NamedTuple):
    op_name: str | None
    source_line: str | None
    message: str


def describe_wrong_rules(run: RecordedRun, findings: list[RuleFinding]) -> list[Fault]:
    """Return one fault per operation, in order of decreasing error."""
    faults: dict[str | None, Fault] = {}
    wrong_findings = [finding for finding in findings if finding.is_wrong]
    for finding in sorted(wrong_findings, key=lambda each: -float(each.derivative.relative_error)):
        node = finding.node
        if node.op in faults:
            continue
        operand = f" for operand {finding.operand_index + 1}" if len(node._inputs) > 1 else ""
        element = f"entry {finding.element_label} of " if finding.element_label else ""
        point = "in a random direction"
        if finding.element_value is not None:
            point = f"where {element}its input is {finding.element_value:.6g}"
        source_line = run.get_source_line(node)
        message = (
            f"The rule of {node.op}{operand} is wrong.\n  at {source_line}\n"
            f"  Tested alone, {point}, {format_mismatch('the rule', finding.derivative)}."
        )
        faults[node.op] = Fault(node.op, source_line, message)
    return list(faults.values())


def describe_graph_fault(run: RecordedRun, probe: Probe) -> Fault:
    """Explain why `probe` is wrong although every VJP rule is correct."""
    if np.isnan(probe.derivative.analytical):
        message = "No single rule is wrong: backward computed 0 * inf or inf - inf."
        return Fault(None, None, message)
    if fault := _find_faulty_detach(run, probe):
        return fault
    if run.kink_nodes:
        node = run.kink_nodes[0]
        source_line = run.get_source_line(node)
        message = (
            f"Every rule is correct, but {node.op} is at a kink.\n  at {source_line}\n"
            "  If f as a whole is smooth here, the subgradient chosen at the kink makes its "
            "derivative wrong. Write f without the kink."
        )
        return Fault(node.op, source_line, message)
    if any(node not in run.sandbox.call_sites for node in run.op_nodes):
        message = (
            "The result uses a Value that was computed before f was called, so it does not change "
            "when the inputs are perturbed. Compute it inside f."
        )
    else:
        message = (
            "Every rule is correct, so the graph must differ from the function. Look for a Value "
            "that is wrapped again, as in Value(x), a compiled function, whose results have no "
            "graph, or a `where` or `if` that changes branch at exactly this point."
        )
    return Fault(None, None, message)


def _find_faulty_detach(run: RecordedRun, probe: Probe) -> Fault | None:
    """Find the detach point that changes the derivative most when frozen. Many are harmless."""
    sandbox = run.sandbox
    candidates: dict[tuple[str, str, str | None], dict[int, ndarray]] = {}
    for index, point in enumerate(sandbox.detach_points):
        key = point.method, *sandbox.resolve_call_site(point.call_site)
        candidates.setdefault(key, {})[index] = point.data
    if not candidates:
        return None
    baseline = _compute_frozen_derivative(run, probe, {})
    effects = {
        key: abs(_compute_frozen_derivative(run, probe, frozen_data) - baseline)
        for key, frozen_data in candidates.items()
    }
    key = max(effects, key=lambda key: np.nan_to_num(effects[key]))
    if not effects[key] > 0.01 * probe.derivative.absolute_error:
        return None
    method, source_line, op_name = key
    syntax = _DETACH_SYNTAX.get(method, method)
    if op_name is not None:
        message = (
            f"The rule of {op_name} cannot be differentiated again.\n  at {source_line}\n"
            f"  It uses {syntax}, which detaches a path from the graph. Compute with the rule's "
            "arguments directly."
        )
        return Fault(op_name, source_line, message)
    message = (
        f"A path is detached by {syntax}.\n  at {source_line}\n"
        "  The result depends on the data read there, but backward cannot propagate through it."
    )
    return Fault(method, source_line, message)


def _compute_frozen_derivative(
    run: RecordedRun, probe: Probe, frozen_data: dict[int, ndarray]
) -> float:
    """Return the central difference of `probe` with the detach points in `frozen_data` constant."""
    x, step = run.jacobian.x, float(probe.derivative.step)
    shift = step * probe.direction.to_dense(x.size)
    forward, backward = (
        run.function.build_graph(point, RecordingSandbox(frozen_data))._data
        for point in (x + shift, x - shift)
    )
    return probe.row.outputs.dot(forward - backward) / (2 * step)
