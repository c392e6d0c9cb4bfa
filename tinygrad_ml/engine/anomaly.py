"""`detect_anomaly`: report the operation behind a NaN or infinity that reaches a result.

A non-finite element is not an error by itself: `where` may discard it, and a softmax turns a mask
of -inf into zeros. So each one is tracked through later operations, and is reported if it is in a
Value that is read, differentiated or never used, or in the gradient of a leaf.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import Observer, override_mode
from tinygrad_ml.engine.core.primitive import Primitive, Tracked
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.ops.arguments import get_detached_array
from tinygrad_ml.engine.tape.metadata import get_metadata
from tinygrad_ml.engine.utils.call_sites import is_result_discarded
from tinygrad_ml.engine.utils.location import describe_user_line
from tinygrad_ml.engine.value import Value


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Within the block, find the operation behind a NaN or infinity, forward or backward.

    Elements that a later operation discards are ignored, and so are infinite constants such as
    an attention mask, unless they make the loss infinite.

    Yields:
        None.

    Raises:
        FloatingPointError: Names the operation and the line that called it. It is raised when
            the affected Value is read or differentiated, or at the end of the block.

    >>> import tinygrad_ml as tg
    >>> with tg.detect_anomaly():  # doctest: +ELLIPSIS
    ...     y = tg.Value(-1.0).log()
    Traceback (most recent call last):
    FloatingPointError: 'log' gave nan from -1.0, at ...
    """
    detector = _AnomalyDetector()
    with override_mode(observer=detector):
        yield
    detector.check_remaining()


class Anomaly(NamedTuple):
    """The invalid elements of one array, and the error message for the operation behind them."""

    is_invalid: Array
    origin_data: Array
    origin_is_invalid: Array
    message: str  # a format string for the first invalid element of `origin_data`

    def check(self, is_harmless: Array | bool = False) -> None:
        is_valid = ops.logical_or(ops.logical_not(self.origin_is_invalid), is_harmless)
        primitives.check(self.origin_data, is_valid, FloatingPointError, self.message)


class _AnomalyDetector(Observer):
    def __init__(self) -> None:
        self._unused: dict[Value, Anomaly] = {}  # results that no operation has consumed
        self._gradient_anomalies: dict[Value, Anomaly] = {}
        # Traced data is unknown, so these become run-time checks at the end of the block.
        self._traced_origins: list[Anomaly] = []
        self._traced_results: list[Anomaly] = []

    def on_apply(
        self, result: Value, op: Primitive, inputs: Sequence[Value | None], saved: Sequence[Any]
    ) -> None:
        metadata = get_metadata(result)
        metadata.line = describe_user_line()
        for operand in filter(_is_value, inputs):
            self._unused.pop(operand, None)  # type: ignore[arg-type]
        data = get_detached_array(result)
        if not _may_be_true(ops.logical_not(ops.isfinite(data))):
            return
        is_masked = ops.logical_and(ops.isinf(data), _find_intended_infinities(op, inputs, saved))
        is_invalid = ops.logical_not(ops.logical_or(ops.isfinite(data), is_masked))
        if not _may_be_true(is_invalid):
            return
        if isinstance(is_invalid, Tracked):
            anomaly = self._create_anomaly(data, is_invalid, f"'{op.name}' gave ", metadata.line)
        elif inherited := _find_invalid_operand(op, inputs, saved, is_invalid):
            anomaly = inherited._replace(is_invalid=is_invalid)
        else:
            operands = _describe_operands(op, saved, is_invalid)
            anomaly = self._create_anomaly(
                data, is_invalid, f"'{op.name}' gave ", metadata.line, operands
            )
        metadata.anomaly = self._unused[result] = anomaly
        if is_result_discarded(sys._getframe(2)):  # the caller of `Value._apply`
            self._report(self._unused.pop(result))

    def on_detach(self, value: Value, data: Any) -> Any:
        if anomaly := _get_anomaly(value):
            self._unused.pop(value, None)
            self._report(anomaly)
        return data

    def on_backward_start(self, root: Value) -> None:
        self._gradient_anomalies.clear()
        data = self.on_detach(root, get_detached_array(root))
        is_invalid = ops.logical_not(ops.isfinite(data))
        if not root.shape and _may_be_true(is_invalid):
            line = _get_line(root)
            self._report(self._create_anomaly(data, is_invalid, "the loss is ", line))

    def on_backward(self, node: Value, operand_index: int, cotangent: Any) -> None:
        data = get_detached_array(cotangent)
        is_invalid = ops.logical_not(ops.isfinite(data))
        if not _may_be_true(is_invalid):
            return
        inherited = self._gradient_anomalies.get(node)
        if inherited is None or isinstance(is_invalid, Tracked):
            prefix = f"in backward, '{node.op}' passed a gradient of "
            detail = f" to its input {operand_index}. It was computed"
            anomaly = self._create_anomaly(data, is_invalid, prefix, _get_line(node), detail, " ")
        else:
            anomaly = inherited._replace(is_invalid=is_invalid)
        if not isinstance(is_invalid, Tracked) and inherited is None:
            anomaly = _get_anomaly(node) or anomaly  # a forward anomaly is the root cause
        parent: Any = node._inputs[operand_index]
        if any(map(_is_value, parent._inputs)):
            self._gradient_anomalies.setdefault(parent, anomaly)
        else:  # a leaf, or the variable of a transform
            self._report(anomaly)

    def check_remaining(self) -> None:
        """Report the results that nothing consumed, and emit the checks of traced data."""
        for anomaly in self._unused.values():
            self._report(anomaly)
        if self._traced_results:
            invalid_flags = [ops.any(anomaly.is_invalid) for anomaly in self._traced_results]
            is_harmless = ops.logical_not(reduce(ops.logical_or, invalid_flags))
            for origin in self._traced_origins:
                origin.check(is_harmless)

    def _report(self, anomaly: Anomaly) -> None:
        if isinstance(anomaly.is_invalid, Tracked):
            self._traced_results.append(anomaly)
        else:
            anomaly.check()

    def _create_anomaly(
        self,
        data: Array,
        is_invalid: Array,
        prefix: str,
        line: str,
        detail: str = "",
        separator: str = ", ",
    ) -> Anomaly:
        parts = (prefix, f"{detail}{separator}at {line}")
        message = "{}".join(text.replace("{", "{{").replace("}", "}}") for text in parts)
        anomaly = Anomaly(is_invalid, data, is_invalid, message)
        if isinstance(is_invalid, Tracked):
            self._traced_origins.append(anomaly)
        return anomaly


def _is_value(operand: Value | None) -> bool:
    return operand is not None


def _may_be_true(mask: Array) -> bool:
    return isinstance(mask, Tracked) or bool(np.asarray(mask).any())


def _get_anomaly(value: Value | None) -> Anomaly | None:
    return None if value is None or value._metadata is None else value._metadata.anomaly


def _get_line(node: Value) -> str:
    return get_metadata(node).line or "a line outside detect_anomaly()"


def _combine_masks(op: Primitive, saved: Sequence[Any], masks: Sequence[Array | bool]) -> Any:
    """Return which elements of the result depend on a true element of the operands' `masks`."""
    if op is primitives.where:
        return primitives.where(saved[0], masks[1], masks[2])
    return reduce(ops.logical_or, masks if op.elementwise else map(ops.any, masks))


def _find_intended_infinities(
    op: Primitive, inputs: Sequence[Value | None], saved: Sequence[Any]
) -> Array:
    """Return which elements of the result depend on an infinite constant."""
    masks = []
    for operand, data in zip(inputs, saved, strict=False):
        is_parameter = operand is not None and operand._op is None and operand.requires_grad
        anomaly = _get_anomaly(operand)
        is_valid = ops.logical_not(anomaly.is_invalid) if anomaly else not is_parameter
        masks.append(ops.logical_and(ops.isinf(data), is_valid))
    return _combine_masks(op, saved, masks)


def _find_invalid_operand(
    op: Primitive, inputs: Sequence[Value | None], saved: Sequence[Any], is_invalid: Array
) -> Anomaly | None:
    """Return the anomaly of an operand that explains an invalid element of the result."""
    for operand_index, operand in enumerate(inputs):
        if anomaly := _get_anomaly(operand):
            masks = [
                anomaly.is_invalid if i == operand_index else False for i in range(len(inputs))
            ]
            if np.any(_combine_masks(op, saved, masks) & is_invalid):
                return anomaly
    return None


def _describe_operands(op: Primitive, saved: Sequence[Any], is_invalid: Array) -> str:
    """Describe the operands at the first invalid element of an elementwise result."""
    if not op.elementwise or any(isinstance(data, Tracked) for data in saved):
        return ""
    flat_index, shape = int(np.argmax(np.asarray(is_invalid))), is_invalid.shape
    operands = [str(np.broadcast_to(data, shape).flat[flat_index]) for data in saved]
    index = [int(i) for i in np.unravel_index(flat_index, shape)]
    return f" from {' and '.join(operands)}" + (f" in element {index}" if index else "")
