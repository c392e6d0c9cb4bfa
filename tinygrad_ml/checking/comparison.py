"""Compares the gradients of the whole function, input by input, and gives each a verdict."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from tinygrad_ml.checking.flat_function import RecordedRun
from tinygrad_ml.checking.jacobian import Probe, generate_nearby_points, get_worst_probe
from tinygrad_ml.checking.limits import GradientLimits
from tinygrad_ml.checking.report import TableRow, Verdict

_MAX_EXHAUSTIVE_TOTAL_SIZE = 128  # up to this many input elements in all, each is checked singly
_MAX_EXHAUSTIVE_INPUT_SIZE = 4  # beyond that, only the elements of an input this small are
_MAX_SCALAR_INPUT_COUNT = 32  # more scalar inputs than this share one table row


class Comparison(NamedTuple):
    run: RecordedRun
    input_indices: list[int]
    worst_probe: Probe
    table_row: TableRow
    is_conclusive: bool  # every element was resolved, and agreed

    @property
    def is_wrong(self) -> bool:
        return self.table_row.verdict == "WRONG"

    def describe_probe(self, probe: Probe) -> str:
        """Return the name of the derivative in `probe`, such as ∂f[1]/∂x[0, 2]."""
        function = self.run.function
        row, column = probe.row.outputs.single_index, probe.direction.single_index
        input_name = f"{self.table_row.name} in a random direction"
        if column is not None:
            input_name = function.input_layout.describe_element(column)
        output_name = "(a random projection of f)"
        if row is not None:
            output_name = self.run.output_layout.describe_element(row)
        if function.order == 1:
            return f"∂{output_name}/∂{input_name}"
        return (
            f"the derivative of order {function.order} with respect to "
            f"{output_name} and {input_name}"
        )


def compare_gradients(run: RecordedRun) -> list[Comparison]:
    sizes = [leaf.size for leaf in run.function.leaves]
    scalar_indices = [index for index, size in enumerate(sizes) if size == 1]
    if len(scalar_indices) > _MAX_SCALAR_INPUT_COUNT:
        groups = [scalar_indices] + [[index] for index, size in enumerate(sizes) if size > 1]
    else:
        groups = [[index] for index in range(len(sizes))]
    return [comparison for group in groups if (comparison := _compare_inputs(run, group))]


def resolve_kinks(
    run: RecordedRun, comparisons: list[Comparison], has_kink: bool
) -> list[Comparison]:
    """Distinguish kinks from faults: at a nearby point, a kink vanishes and a fault persists.

    A gradient that is correct nearby, but differs here from its own limit, is a fault too.
    """

    def is_ambiguous(comparison: Comparison) -> bool:
        if not comparison.is_wrong:
            return comparison.table_row.verdict in ("kink", "noisy")
        derivative = comparison.worst_probe.derivative
        # A gradient must not be NaN, but a higher derivative that does not exist may be.
        is_invalid = run.function.order == 1 and np.isnan(derivative.analytical)
        return bool(has_kink or derivative.is_kink) and not is_invalid

    if not any(map(is_ambiguous, comparisons)):
        return comparisons
    nearby_run, limits = _record_nearby_run(run), GradientLimits(run)

    def resolve_comparison(original: Comparison) -> Comparison:
        nearby = None if nearby_run is None else _compare_inputs(nearby_run, original.input_indices)
        if nearby is not None and nearby.is_wrong:
            return original if original.is_wrong else nearby
        row = original.table_row
        probe = limits.find_wrong_element(_get_element_indices(run, original.input_indices))
        if probe is not None:
            error = float(probe.derivative.relative_error)
            row = row._replace(derivative=probe.derivative, error=error, verdict="WRONG")
            return original._replace(worst_probe=probe, table_row=row)
        if row.verdict == "noisy" and nearby is not None and nearby.table_row.verdict == "noisy":
            return original
        error = 0.0 if nearby is None else nearby.table_row.error
        return original._replace(table_row=row._replace(verdict="kink", error=error))

    return [resolve_comparison(each) if is_ambiguous(each) else each for each in comparisons]


def _record_nearby_run(run: RecordedRun) -> RecordedRun | None:
    for point in generate_nearby_points(run.jacobian.x):
        try:
            nearby_run = RecordedRun(run.function, point)
        except ArithmeticError, ValueError:
            continue
        if np.isfinite(nearby_run.jacobian.y).sum() >= np.isfinite(run.jacobian.y).sum():
            return nearby_run
    return None


def _get_element_indices(run: RecordedRun, input_indices: list[int]) -> ndarray:
    return np.concatenate([run.function.input_layout.get_indices(i) for i in input_indices])


def _compare_inputs(run: RecordedRun, input_indices: list[int]) -> Comparison | None:
    """Return None if the inputs at `input_indices` have no finite element."""
    function, jacobian = run.function, run.jacobian
    is_small = jacobian.x.size <= _MAX_EXHAUSTIVE_TOTAL_SIZE
    max_column_count = _MAX_EXHAUSTIVE_TOTAL_SIZE if is_small else _MAX_EXHAUSTIVE_INPUT_SIZE
    probes = jacobian.probe_columns(_get_element_indices(run, input_indices), max_column_count)
    if not probes:
        return None

    probe, verdict = _select_verdict(probes)
    leaves = (function.leaves[index] for index in input_indices)
    if verdict == "ok" and function.order == 1 and run.used_leaves.isdisjoint(leaves):
        verdict = "unused"

    layout = function.input_layout
    name, shape = layout.names[input_indices[0]], layout.shapes[input_indices[0]]
    if len(input_indices) > 1:
        name, shape = f"{name} ... {layout.names[input_indices[-1]]}", (len(input_indices),)
    if function.order > 1:
        name = f"{name}, order {function.order}"
    is_elementwise = probe.direction.single_index is not None
    coverage = "every entry" if is_elementwise else "at random"
    error = float(probe.derivative.relative_error)
    row = TableRow(name, str(shape), coverage, probe.derivative, error, verdict)
    is_exhaustive = is_elementwise and probe.row.outputs.single_index is not None
    is_conclusive = is_exhaustive and all(each.derivative.is_verified for each in probes)
    return Comparison(run, input_indices, probe, row, is_conclusive)


def _select_verdict(probes: list[Probe]) -> tuple[Probe, Verdict]:
    """Return the most severe verdict among `probes`, and the probe that has it."""
    worst_probe = get_worst_probe(probes)
    if worst_probe.derivative.is_wrong:
        return worst_probe, "WRONG"
    for probe in probes:
        if probe.derivative.is_kink:
            return probe, "kink"
    scale = max(float(np.nan_to_num(abs(p.derivative.numerical), posinf=0.0)) for p in probes)
    max_uncertainty = 1e-5 * max(scale, 1e-3)
    for probe in probes:
        if probe.derivative.uncertainty > max_uncertainty and not probe.derivative.is_resolved:
            return probe, "noisy"
    return worst_probe, "ok"
