"""Connects a program's ports to the `.data` and `.grad` of the Values that it captured.

An array that the program writes is moved into memory with the program's layout, and the Value
keeps a read-only view of it. After that, a call costs one identity test for each array.
"""

import struct
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.compiler.ir.kernels import Buffer
from tinygrad_ml.compiler.runtime import allocation
from tinygrad_ml.compiler.runtime.code_builder import CodeBuilder, join_with_commas
from tinygrad_ml.compiler.runtime.executable import Executable
from tinygrad_ml.engine.core.modes import Field, mode
from tinygrad_ml.engine.core.operands import FLOAT64
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tape.storage import is_zero_placeholder
from tinygrad_ml.engine.value import Value

_UNBOUND: Any = sentinel("UNBOUND")


class StateBinding(NamedTuple):
    """How a program accesses one field of one Value."""

    value_index: int  # in the list of Values that the program accesses
    field: Field
    shape: Shape
    port_buffer: Buffer
    is_read: bool
    is_written: bool

    @property
    def is_python_float(self) -> bool:
        return not self.shape and self.port_buffer.dtype == FLOAT64

    def format_field(self, value_names: list[str]) -> str:
        return f"{value_names[self.value_index]}.{self.field}"


class ArrayPort:
    """The memory behind a `StateBinding` whose field is an array.

    With `may_move_inputs`, an array that is only read moves to the port's memory on its second use.
    """

    __slots__ = (
        "binding", "executable", "may_move_inputs", "strides", "view", "staging", "staged_source",
        "value",
    )  # fmt: skip

    def __init__(
        self, binding: StateBinding, executable: Executable, may_move_inputs: bool
    ) -> None:
        self.binding, self.executable, self.may_move_inputs = binding, executable, may_move_inputs
        self.strides = allocation.get_byte_strides(binding.port_buffer, binding.shape)
        self.view: Any = _UNBOUND  # an array that a Value may hold, and whose data is bound
        self.staging: Any = None  # a private copy of an array that cannot be bound directly
        self.staged_source: Any = None  # the array that was last copied to `staging`
        self.value: Value | None = None  # the owner of `view`, for a write-only port

    def bind_input(self, value: Value) -> bool:
        """Bind the field of `value`. Return False if its shape or dtype is not the traced one."""
        binding = self.binding
        array = getattr(value, binding.field)
        if type(array) is not np.ndarray or array.shape != binding.shape:
            return False
        base, dtype = array.base, binding.port_buffer.dtype
        if not (array.dtype is dtype or array.dtype == dtype):
            return False
        if base is not None and is_zero_placeholder(array):
            return False
        if type(base) is allocation.Block and array.strides == self.strides:
            self._bind_array(array)
        elif binding.is_written or (array is self.staged_source and self._can_move(array)):
            self._bind_array(self._allocate_view(array))
            setattr(value, binding.field, self.view)
        else:  # it may be a different batch next time, or the user or another program may write it
            if self.staging is None:
                self.view = _UNBOUND
                self.staging = allocation.allocate_array(binding.port_buffer, binding.shape)
                self.executable.bind_buffer(binding.port_buffer, self.staging.base.address)
            self.view, self.staged_source = _UNBOUND, array if self.may_move_inputs else None
            self.staging[...] = array
            if base is None and not (self.may_move_inputs or array.flags.writeable):
                self.view = array  # it is immutable, so the copy stays valid
        return True

    @staticmethod
    def _can_move(array: Any) -> bool:
        # `predict` must not replace an array that another thread may be training.
        is_predicting = None in (mode.module_modes or ())
        return not (is_predicting or type(array.base) is allocation.Block or array.flags.writeable)

    def bind_output(self, value: Value) -> None:
        """Bind new memory to a write-only port, because the previous Value may hold the old."""
        self._bind_array(self._allocate_view(0))
        self.value = value

    def _bind_array(self, array: Any) -> None:
        self.view = self.value = _UNBOUND  # so that a KeyboardInterrupt leaves no stale binding
        self.staging = self.staged_source = None
        self.executable.bind_buffer(self.binding.port_buffer, array.base.address)
        self.view = array

    def _allocate_view(self, data: Any) -> Any:
        """Return a read-only copy of `data` in the port's layout."""
        array = allocation.allocate_array(self.binding.port_buffer, self.binding.shape)
        array[...] = data
        array.setflags(write=False)
        return array


class StateAdapter:
    """Generates the Python prologue and epilogue of a run, which exchange state with the Values.

    `zero_grad_inputs` are the indices of the Values whose gradient must be zero before a run, and
    `zero_grad_outputs` of those whose gradient is zero after it. For `may_move_inputs`, see
    `ArrayPort`.
    """

    def __init__(
        self,
        executable: Executable,
        bindings: list[StateBinding],
        zero_grad_inputs: list[int],
        zero_grad_outputs: list[int],
        may_move_inputs: bool,
    ) -> None:
        self._zero_grad_inputs, self._zero_grad_outputs = zero_grad_inputs, zero_grad_outputs
        indices = [*zero_grad_inputs, *zero_grad_outputs, *[b.value_index for b in bindings]]
        self._value_count = 1 + max(indices, default=-1)
        self._array_ports = [
            ArrayPort(b, executable, may_move_inputs) for b in bindings if not b.is_python_float
        ]

        # Python floats pass through one array: read-only, then read-write, then write-only ones.
        floats = [binding for binding in bindings if binding.is_python_float]
        floats.sort(key=lambda binding: binding.is_written - binding.is_read)
        block = allocation.allocate_block(8 * len(floats))
        for index, binding in enumerate(floats):
            executable.bind_buffer(binding.port_buffer, block.address + 8 * index)
        self._float_data = block.data[block.start :][: 8 * len(floats)].cast("d")
        self._float_inputs = [binding for binding in floats if binding.is_read]
        self._float_outputs = [binding for binding in floats if binding.is_written]
        self._gradient_conditions: dict[int, memoryview] = {}

    def add_gradient_condition(self, value_index: int, flag: Any) -> None:
        """Unset a Value's gradient after each run that leaves the 0-d array `flag` false."""
        self._gradient_conditions[value_index] = flag.data

    def emit_prologue(self, code: CodeBuilder, value_names: list[str], failure: object) -> None:
        """Add code that binds the ports, or returns `failure` if a Value differs from the trace."""
        for index in self._zero_grad_inputs:
            grad = f"{value_names[index]}._grad"
            code.add_guard(
                f"{grad} is None or {code.bind_object(is_zero_placeholder)}({grad})", failure
            )
        for array_port in self._array_ports:
            binding = array_port.binding
            port, value = code.bind_object(array_port), value_names[binding.value_index]
            if binding.is_read:
                condition = f"{value}.{binding.field} is {port}.view or {port}.bind_input({value})"
                code.add_guard(condition, failure)
            else:
                code.add_lines(f"if {value} is not {port}.value: {port}.bind_output({value})")
        if fields := [binding.format_field(value_names) for binding in self._float_inputs]:
            for field in fields:
                code.add_guard(f"type({field}) is float", failure)
            pack = code.bind_object(struct.Struct(f"{len(fields)}d").pack_into)
            data = code.bind_object(self._float_data)
            code.add_lines(f"{pack}({data}, 0, {join_with_commas(fields)})")

    def get_epilogue(self, code: CodeBuilder, value_names: list[str]) -> str:
        """Return one line that assigns the fields that a run did not write in place.

        It has no call and no loop, so Python cannot raise KeyboardInterrupt within it.
        """
        assignments = [f"{value_names[index]}._grad = None" for index in self._zero_grad_outputs]
        assignments += [
            f"{port.binding.format_field(value_names)} = {code.bind_object(port)}.view"
            for port in self._array_ports
            if not port.binding.is_read
        ]
        if fields := [binding.format_field(value_names) for binding in self._float_outputs]:
            data = code.bind_object(self._float_data[-len(fields) :])
            assignments.append(f"{join_with_commas(fields)}= {data}")
        for index, flag in self._gradient_conditions.items():
            grad = f"{value_names[index]}._grad"
            assignments.append(f"{grad} = {grad} if {code.bind_object(flag)}[()] else None")
        return "; ".join(assignments) or "pass"

    @cached_property
    def run_prologue(self) -> Callable[[list[Value]], bool]:
        """The prologue as a function of the Values, which returns whether they match the trace."""
        code = CodeBuilder()
        self.emit_prologue(code, [f"values[{i}]" for i in range(self._value_count)], False)
        code.add_lines("return True")
        return code.define_function("values")

    @cached_property
    def run_epilogue(self) -> Callable[[list[Value]], None]:
        """The epilogue as a function of the Values."""
        code = CodeBuilder()
        code.add_lines(self.get_epilogue(code, [f"values[{i}]" for i in range(self._value_count)]))
        return code.define_function("values")
