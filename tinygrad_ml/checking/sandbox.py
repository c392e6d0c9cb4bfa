"""Runs a user's function in float64, with the same random draws each time and no side effects."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import Field, Observer, mode, override_mode
from tinygrad_ml.engine.core.operands import FLOAT32, FLOAT64, as_read_only
from tinygrad_ml.engine.random import get_state, use_private_stream
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.utils.location import describe_user_line
from tinygrad_ml.engine.value import Value


class RollbackObserver(Observer):
    """Undoes the writes to Values and the random draws of the code that runs under `activate`."""

    def __init__(self) -> None:
        self._original_fields: dict[tuple[Value, Field], Any] = {}

    @contextmanager
    def activate(self) -> Iterator[None]:
        numpy_state, python_state = np.random.get_state(), random.getstate()
        try:
            with use_private_stream(*get_state()), override_mode(observer=self, recording=True):
                yield
        finally:
            for (value, field), content in self._original_fields.items():
                setattr(value, field, content)
            np.random.set_state(numpy_state)
            random.setstate(python_state)

    def before_write(self, value: Value, field: Field) -> None:
        if (value, field) not in self._original_fields:
            content = self._original_fields[value, field] = getattr(value, field)
            setattr(value, field, as_read_only(content))  # so that the function receives a copy


class Sandbox(RollbackObserver):
    """Also promotes results to float64, and holds constant what layers exclude from the gradient.

    Attributes:
        constants: The data and the reason of each `on_stop_gradient` call. Runs that share this
            list get the data of the first run.
    """

    def __init__(self) -> None:
        super().__init__()
        self.constants: list[tuple[Any, str]] = []
        self._constant_count = 0

    def on_stop_gradient(self, data: Any, reason: str) -> Any:
        if self._constant_count == len(self.constants):
            self.constants.append((data, reason))
        constant, _ = self.constants[self._constant_count]
        self._constant_count += 1
        return constant if np.shape(constant) == np.shape(data) else data

    def on_forward(self, result: Value, name: str) -> None:
        # The checked inputs are float64, and so are their descendants, except after a cast.
        if result._op is not None and result.dtype == FLOAT32:
            if result._op is primitives.cast:
                result._data, result._saved = result._saved[0], (result._saved[0], FLOAT64)
            result._data = storage.copy_as_float(result._data, FLOAT64)

    def begin_vjp_rules(self) -> None:
        """Mark that the rest of the run consists of VJP rules."""


class CallSite:
    """The user's line that is running, and the node whose VJP rule is running, if any."""

    __slots__ = ("source_line", "vjp_node")

    def __init__(self) -> None:
        self.source_line = describe_user_line()
        self.vjp_node: Value | None = None


class DetachPoint(NamedTuple):
    """Data that was read from a node without its graph."""

    method: str  # "detach", "data", "item", "numpy" or "no_grad"
    call_site: CallSite
    data: ndarray


class RecordingSandbox(Sandbox):
    """Also records the call site of each node, and each detach point.

    `frozen_data` maps the index of a detach point to the data that it returns for any input.
    """

    def __init__(self, frozen_data: dict[int, ndarray] | None = None) -> None:
        super().__init__()
        self.call_sites: dict[Value, CallSite] = {}
        self.detach_points: list[DetachPoint] = []
        self._frozen_data = frozen_data or {}
        self._current_rule_sites: list[CallSite] | None = None

    def on_forward(self, result: Value, name: str) -> None:
        super().on_forward(result, name)
        if result._op is not None:
            self.call_sites[result] = self._record_call_site()
        elif not mode.recording:
            result._data = self._record_detach("no_grad", result._data)

    def on_detach(self, value: Value, data: Any) -> Any:
        return self._record_detach(_get_detach_method(), data) if value.requires_grad else data

    def begin_vjp_rules(self) -> None:
        self._current_rule_sites = []

    def on_backward(self, node: Value, operand_index: int, cotangent: Any) -> None:
        while self._current_rule_sites:
            self._current_rule_sites.pop().vjp_node = node

    def resolve_call_site(self, call_site: CallSite) -> tuple[str, str | None]:
        """Return the user's line, and the operation's name if `call_site` is in its VJP rule."""
        op_name = None
        while call_site.vjp_node in self.call_sites:
            op_name, call_site = call_site.vjp_node.op, self.call_sites[call_site.vjp_node]
        return call_site.source_line, op_name

    def _record_call_site(self) -> CallSite:
        call_site = CallSite()
        if self._current_rule_sites is not None:
            self._current_rule_sites.append(call_site)
        return call_site

    def _record_detach(self, method: str, data: Any) -> Any:
        frozen = self._frozen_data.get(len(self.detach_points))
        self.detach_points.append(DetachPoint(method, self._record_call_site(), data))
        if frozen is None or np.shape(frozen) != np.shape(data):
            return data
        return storage.to_storage_format(np.array(frozen))


def _get_detach_method() -> str:
    """Return the name of the innermost running method of Value."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(sys.modules[Value.__module__]):
        frame = frame.f_back
    return "data" if frame is None else frame.f_code.co_name
