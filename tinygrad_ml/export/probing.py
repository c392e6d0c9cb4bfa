"""Chooses the batch sizes at which a function is traced, and builds the model that fits them."""

import dis
import itertools
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from onnx.reference import ReferenceEvaluator

from tinygrad_ml.checking.sandbox import RollbackObserver
from tinygrad_ml.compiler.frontend.guards import Snapshot
from tinygrad_ml.engine.core.modes import evaluation_mode, no_grad
from tinygrad_ml.engine.core.operands import get_data
from tinygrad_ml.engine.tracing.errors import CompileError
from tinygrad_ml.engine.utils.location import describe_line, describe_user_line, is_user_file
from tinygrad_ml.export.alignment import align_calls
from tinygrad_ml.export.errors import FIXED_SHAPE_ADVICE, make_export_error
from tinygrad_ml.export.signature import Input, Signature
from tinygrad_ml.export.tracing import MAX_ELEMENT_COUNT, TracedCall, trace_call
from tinygrad_ml.export.translation import build_model, validate_operations

_BASE_SIZE_RANGE = range(5, 65)  # where the first of three consecutive sizes may be
# Of each of these, the first that fits in memory and that the model accepts is traced.
_LARGE_SIZES, _MEDIUM_SIZES = (10007, 1009, 211), (64, 16)
_MAX_EVALUATED_SIZE = 1024  # the reference evaluator is slow
_MAX_THRESHOLD, _MAX_THRESHOLD_COUNT = 1 << 20, 8


def convert_function(signature: Signature, snapshot: Snapshot) -> Any:
    """Return the ONNX model of the function of `signature`, for every batch size.

    Raises:
        CompileError: If an operation has no translation, or no one graph fits every batch size.
    """
    example = trace_call(signature, signature.batch_size, snapshot)
    if signature.batch_size is None:  # the second trace reveals state that changes
        return build_model(signature, [example, trace_call(signature, None, snapshot)])
    validate_operations(align_calls([example]), example)
    required = [_trace_required_size(signature, n, snapshot) for n in _choose_base_sizes(example)]
    align_calls(required)  # so that a Python loop over the batch fails before a large trace

    calls = {call.batch_size: call for call in (example, *required)}

    def trace_first_accepted(sizes: Iterable[int]) -> list[TracedCall]:
        """Skip the sizes for which the model raises, as it then does in eager code."""
        for size in sizes:
            if size not in calls and _predict_constant_size(required, size) <= MAX_ELEMENT_COUNT:
                try:
                    calls[size] = trace_call(signature, size, snapshot, is_optional=True)
                except CompileError:
                    raise
                except Exception:
                    continue
            if size in calls:
                return [calls[size]]
        return []

    large = trace_first_accepted(_LARGE_SIZES)
    trace_first_accepted(_MEDIUM_SIZES)
    for size in (1, 2, *_list_threshold_sizes(snapshot)):
        trace_first_accepted([size])
    return _build_common_model(signature, snapshot, required + large, [*calls.values()])


def _build_common_model(
    signature: Signature, snapshot: Snapshot, required: list[TracedCall], calls: list[TracedCall]
) -> Any:
    """Return a model whose graph fits the `required` calls, and whose results fit all `calls`.

    At some sizes, a graph differs and is still equivalent: a size of 1 broadcasts, and a reshape
    may change nothing. So a call whose graph does not fit is compared numerically.
    """
    others = [call for call in calls if call not in required]
    with suppress(CompileError):
        return build_model(signature, required + others)
    model, errors = build_model(signature, required), {}
    for call in others:
        try:
            model = build_model(signature, [*required, call])
            required = [*required, call]
        except CompileError as error:
            errors[call] = error
    for call, mismatch in errors.items():
        is_small = (call.batch_size or 0) <= _MAX_EVALUATED_SIZE
        if not is_small or not _matches_eager(model, signature, call, snapshot):
            raise mismatch
    return model


def _list_threshold_sizes(snapshot: Snapshot) -> list[int]:
    """Return the sizes on both sides of each integer that the user's code may compare with.

    A trace cannot see a comparison such as `len(x) == 32`, but only the branch that it selects.
    """
    literals: set[Any] = set()
    has_comparison = False
    for code in snapshot.list_user_codes():
        for load, use in itertools.pairwise(dis.get_instructions(code)):
            if use.opname in ("COMPARE_OP", "CONTAINS_OP") or use.argrepr == "%":
                has_comparison = True
                if load.opname in ("LOAD_SMALL_INT", "LOAD_CONST"):
                    is_collection = type(load.argval) in (tuple, frozenset)
                    literals.update(load.argval if is_collection else [load.argval])
    variables = snapshot.list_guarded_integers() if has_comparison else []
    sizes = []
    for values in (literals, variables):
        thresholds = sorted({n for n in values if type(n) is int and 1 < n < _MAX_THRESHOLD})
        sizes += [n + offset for n in thresholds[:_MAX_THRESHOLD_COUNT] for offset in (0, 1)]
    return sizes


def _choose_base_sizes(example: TracedCall) -> list[int]:
    """Return three sizes near the example's that equal no other size in its graph."""
    assert example.batch_size is not None
    used_sizes = {size for node in example.nodes for size in node.shape}
    first = min(max(example.batch_size, _BASE_SIZE_RANGE[0]), _BASE_SIZE_RANGE[-1])
    return [*itertools.islice((n for n in itertools.count(first) if n not in used_sizes), 3)]


def _trace_required_size(signature: Signature, size: int, snapshot: Snapshot) -> TracedCall:
    try:
        return trace_call(signature, size, snapshot)
    except CompileError:
        raise
    except Exception as error:
        raise make_export_error(
            f"the model accepts the example's batch size, {signature.batch_size}, but at batch "
            f"size {size} it raises {type(error).__name__}: {error}\nGive batch_axis the axis of "
            f"each input that is the batch, or None for an input without one. {FIXED_SHAPE_ADVICE}",
            _describe_raising_line(error),
        ) from error


def _describe_raising_line(error: Exception) -> str:
    for frame, line_number in reversed([*traceback.walk_tb(error.__traceback__)]):
        if is_user_file(frame.f_code.co_filename):
            return describe_line(frame.f_code.co_filename, line_number)
    return describe_user_line()


def _predict_constant_size(calls: list[TracedCall], batch_size: int) -> float:
    """Return by how many elements the constants grow at `batch_size`, as a quadratic in it."""
    counts = [
        sum(node.static_params[0].size for node in call.nodes if node.op == "constant")
        for call in calls
    ]
    sizes = [call.batch_size or 0 for call in calls]
    return float(np.polyval(np.polyfit(sizes, np.subtract(counts, counts[0]), 2), batch_size))


def _matches_eager(model: Any, signature: Signature, call: TracedCall, snapshot: Snapshot) -> bool:
    """Return whether `model` gives the eager results at the batch size of `call`.

    Random inputs are tried too, because an example of zeros may hide a difference.
    """
    rng = np.random.default_rng(0)
    repeated = [_repeat_rows(x, call.batch_size) for x in signature.inputs]
    evaluator, names = ReferenceEvaluator(model), [x.name for x in model.graph.input]
    comparison_count = 0
    for arrays in (repeated, [_randomize(array, rng) for array in repeated]):
        expected = None
        snapshot.restore()
        with RollbackObserver().activate(), evaluation_mode(), no_grad(), np.errstate(all="ignore"):
            with suppress(Exception):  # random inputs may be invalid
                results = signature.call([array.copy() for array in arrays])
                expected = [np.asarray(get_data(leaf)) for _, leaf in results]
            if expected is None:
                continue
            try:
                actual: Any = evaluator.run(None, dict(zip(names, arrays, strict=True)))
            except Exception:
                return False
        if len(actual) != len(expected) or not all(map(_is_close, actual, expected, strict=True)):
            return False
        comparison_count += 1
    return comparison_count > 0


def _repeat_rows(each: Input, batch_size: int | None) -> NDArray[Any]:
    if each.batch_axis is None or batch_size is None:
        return each.example
    return each.example.take(np.arange(batch_size), each.batch_axis, mode="wrap")


def _randomize(array: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    if array.dtype.kind == "f":
        return np.asarray(array + rng.normal(size=array.shape), array.dtype)
    return np.asarray(rng.integers(0, int(array.max(initial=1)) + 1, array.shape), array.dtype)


def _is_close(actual: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Ignore axes of size 1, since `squeeze()` also removes a batch axis of that size."""
    actual, expected = np.squeeze(actual), np.squeeze(expected)
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    tolerance = 1e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    return np.allclose(actual, expected, 0.0, tolerance, equal_nan=True)
