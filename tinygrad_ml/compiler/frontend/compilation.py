"""The second step: compiles a capture, and binds its ports to the Values that it uses."""

from typing import Any

from tinygrad_ml.compiler.frontend.capture import Capture
from tinygrad_ml.compiler.ir.kernels import get_row_major_strides
from tinygrad_ml.compiler.runtime import allocation
from tinygrad_ml.compiler.runtime.code_builder import CodeBuilder
from tinygrad_ml.compiler.runtime.executable import Executable
from tinygrad_ml.compiler.runtime.state import StateAdapter, StateBinding
from tinygrad_ml.engine import random
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.tracing.graph import Graph, Port
from tinygrad_ml.engine.value import Value


class CompiledCapture:
    """Native code for a capture. Create it in the thread and the mode of the trace.

    Args:
        capture: The traced function. Its ports come first among the program's.
        arguments: The Values that the function received as arguments.
        keep_layouts: Keep the layouts that another compiled function chose for the Values'
            arrays, so that the two can alternate without copying.
        is_implicit: Whether the code replaces a part of an eager program. Other arrays then stay
            row-major, which is what NumPy computes on, and an array that is only read stays in
            its Value.

    Attributes:
        values: `arguments`, followed by every other Value that the function reads or writes.
        written_values: The Values that the function writes, other than `arguments`.
        is_repeatable: Whether a run may follow another with no Python code in between.
        uses_global_stream: Whether it draws from the global random stream. Other threads do so
            too, so a run must hold `random.lock`.
    """

    def __init__(
        self,
        capture: Capture,
        arguments: list[Value],
        keep_layouts: bool,
        is_implicit: bool = False,
    ) -> None:
        self.snapshot = capture.snapshot
        self._random_state, self._recording = mode.random_state, mode.recording
        self._module_modes = mode.module_modes and mode.module_modes.copy()
        self.is_repeatable = True

        value_indices = {value: index for index, value in enumerate(arguments)}
        ports, fields, unset_before, unset_after = list(capture.ports), [], [], []
        for value, field, was_read, input_node, output_node, _ in capture.state_accesses:
            value_index = value_indices.setdefault(value, len(value_indices))
            if was_read and input_node is None:
                unset_before.append(value_index)
            elif output_node is None:
                unset_after.append(value_index)
            if was_read and (input_node is None) != (output_node is None):
                self.is_repeatable = False
            if input_node or output_node:
                layout = allocation.get_layout(getattr(value, field)) if keep_layouts else None
                if layout is None and is_implicit:
                    layout = get_row_major_strides(value.shape)
                output = None if output_node is input_node else output_node
                ports.append(Port(input_node, output, layout))
                fields.append((value_index, field))

        conditional = [access for access in capture.state_accesses if access.condition]
        condition_ports = {value_indices[x.value]: i for i, x in enumerate(conditional, len(ports))}
        ports += [Port(None, access.condition) for access in conditional]

        self.values = list(value_indices)
        self.written_values = {
            access.value
            for access in capture.state_accesses
            if not access.was_read or access.output is not access.input
        }.difference(arguments)
        self.uses_global_stream = (
            self._random_state is None and random.get_current_stream() in value_indices
        )
        self.executable = Executable(Graph(capture.nodes, ports))
        self.port_buffers = [each.port_buffer for each in self.executable.program.port_bindings]
        self._port_shapes = [port.node.shape for port in ports]
        bindings = []
        for index, (value_index, field) in enumerate(fields, len(capture.ports)):
            shape, buffer = self._port_shapes[index], self.port_buffers[index]
            is_read, is_written = bool(ports[index].input), bool(ports[index].output)
            bindings.append(StateBinding(value_index, field, shape, buffer, is_read, is_written))
        self.state = StateAdapter(
            self.executable, bindings, unset_before, unset_after, not is_implicit
        )
        for value_index, port_index in condition_ports.items():
            self.state.add_gradient_condition(value_index, self.allocate_port(port_index))

    def allocate_port(self, index: int) -> Any:
        """Allocate and bind the array for the port of an argument or a result."""
        buffer = self.port_buffers[index]
        array = allocation.allocate_array(buffer, self._port_shapes[index])
        self.executable.bind_buffer(buffer, array.base.address)
        return array

    def format_validity_test(self, builder: CodeBuilder) -> str:
        """Return an expression that is true while the mode and the Python state are as traced."""
        bind = builder.bind_object
        return (
            f"{bind(mode)}.random_state is {bind(self._random_state)}"
            f" and {bind(mode)}.recording is {bind(self._recording)}"
            f" and {bind(mode)}.module_modes == {bind(self._module_modes)}"
            f" and {bind(self.snapshot.is_valid)}()"
        )
