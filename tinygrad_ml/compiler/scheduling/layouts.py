"""Layout assignment: gives each buffer its strides, and inserts copies where kernels conflict."""

from collections import defaultdict
from dataclasses import replace

from tinygrad_ml.compiler.ir.kernels import (
    Access,
    Buffer,
    Kernel,
    PortBinding,
    Program,
    Statement,
    Tiling,
    get_row_major_strides,
)
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.scheduling.candidates import (
    Layouts,
    estimate_copy_cycles,
    list_layouts,
    resolve_access,
)
from tinygrad_ml.compiler.scheduling.cost_model import Schedules
from tinygrad_ml.engine.core.types import Shape

_PINNED_LAYOUT_VOTE_COUNT = 1000


def assign_layouts(program: Program, schedules: Schedules, target: Target) -> Program:
    """Apply `schedules`. In the result, every access has its physical offset and strides."""
    _select_buffer_layouts(program, schedules, target)
    kernels: list[Kernel] = []
    versions: dict[Buffer, list[Buffer]] = {}

    def convert_layout(buffer: Buffer, accepted: Layouts) -> Buffer:
        for version in versions.setdefault(buffer, [buffer]):
            if version.layout in accepted:
                return version
        copy = Buffer(buffer.shape, buffer.dtype, buffer.constant_data, layout=accepted[0])
        if buffer.constant_data is None:  # a constant is stored in both layouts instead
            kernels.append(make_copy_kernel(buffer, copy, target))
        versions[buffer].append(copy)
        return copy

    for kernel in program.kernels:
        schedule, physical = schedules[kernel], {}
        for statement, access in (*kernel.iter_reads(), *kernel.iter_writes()):
            buffer = access.buffer
            if buffer not in kernel.stored_buffers:
                buffer = convert_layout(buffer, schedule.accepted_layouts[access])
            resolved = resolve_access(statement, access, buffer.layout or ())
            assert resolved is not None
            physical[access] = Access(buffer, *resolved)
        statements = [
            replace(
                statement,
                operands=tuple([physical.get(operand, operand) for operand in statement.operands]),
                target=physical.get(statement.target, statement.target),
            )
            for statement in kernel.statements
        ]
        kernels.append(Kernel(statements, kernel.stored_buffers, schedule.tiling))
    bindings = [
        PortBinding(port_buffer, result and convert_layout(result, (port_buffer.layout or (),)))
        for port_buffer, result in program.port_bindings
    ]
    return Program(kernels, bindings)


def _select_buffer_layouts(program: Program, schedules: Schedules, target: Target) -> None:
    """Give each buffer the layout that most accesses accept, among those of its last writer."""
    port_buffers = program.map_results_to_ports()
    votes: dict[Buffer, list[Layouts]] = defaultdict(list)
    writes_by_buffer: dict[Buffer, list[tuple[Statement, Access, Layouts]]] = defaultdict(list)
    for buffer, _ in program.port_bindings:
        is_pinned = buffer.layout is not None
        votes[buffer] += [(buffer.layout or (),)] * _PINNED_LAYOUT_VOTE_COUNT if is_pinned else []
    for kernel in program.kernels:
        for statement, access in (*kernel.iter_reads(), *kernel.iter_writes()):
            accepted = schedules[kernel].accepted_layouts[access]
            votes[port_buffers.get(access.buffer, access.buffer)].append(accepted)
            if access.buffer in kernel.stored_buffers:
                writes_by_buffer[access.buffer].append((statement, access, accepted))

    def select_layout(buffer: Buffer, layouts: Layouts) -> Shape:
        buffer_votes = votes[port_buffers.get(buffer, buffer)]
        return max(layouts, key=lambda layout: sum(layout in vote for vote in buffer_votes))

    for buffer, writes in writes_by_buffer.items():
        feasible = tuple(
            layout
            for layout in writes[-1][2]
            if all(resolve_access(statement, access, layout) for statement, access, _ in writes)
        )
        buffer.layout = select_layout(buffer, feasible or (get_row_major_strides(buffer.shape),))
        if buffer in port_buffers and port_buffers[buffer].layout is None:
            port_buffers[buffer].layout = buffer.layout
    for buffer in list(votes):
        if buffer.layout is None:
            layouts = list_layouts(buffer.shape, buffer.dtype.itemsize, target.cache_line_bytes)
            buffer.layout = select_layout(buffer, layouts)


def make_copy_kernel(source: Buffer, destination: Buffer, target: Target) -> Kernel:
    """Return a scheduled copy between two buffers of one shape whose layouts are assigned."""
    read = Access(source, 0, source.layout or ())
    write = Access(destination, 0, destination.layout or ())
    lane_count = target.vector_bytes // max(4, source.dtype.itemsize)
    kernel = Kernel([Statement("copy", source.shape, (read,), write)], {destination})
    if source.shape:
        write_axis, read_axis = write.strides.index(1), read.strides.index(1)
        cycles = estimate_copy_cycles(source, target)
        kernel.tiling = Tiling(lane_count, write_axis, cycles=cycles / 4)
        if write_axis != read_axis:
            width, height = (
                min(lane_count, 1 << source.shape[axis].bit_length() - 1)
                for axis in (write_axis, read_axis)
            )
            kernel.statements[0].op = "transpose"
            kernel.tiling = Tiling(width, write_axis, read_axis, height, cycles=cycles)
    return kernel
