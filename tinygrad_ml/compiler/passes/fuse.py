"""Loop fusion: computes each result in the kernel of its first consumer, where that is legal."""

from collections import defaultdict
from dataclasses import replace

from tinygrad_ml.compiler.ir.kernels import Access, Buffer, Kernel, PortBinding, Program, Statement
from tinygrad_ml.engine.core.types import Shape

# Keeps compile time linear, and lets a long chain of operations reuse one kernel's code.
_MAX_STATEMENT_COUNT = 48

# The reads of one buffer, by kernel index. None stands for a read that must come from memory.
type _Reads = dict[int, set[Access | None]]


def fuse_statements(statements: list[Statement], port_bindings: list[PortBinding]) -> Program:
    """Group `statements` into kernels, and drop those whose result is unused."""
    kernels: list[Kernel] = []  # in reverse execution order
    reads_by_buffer: dict[Buffer, _Reads] = defaultdict(dict)
    results = {binding.result for binding in port_bindings}
    for statement in reversed(statements):
        buffer = statement.target.buffer
        reads = reads_by_buffer[buffer]
        if not (reads or buffer.has_partial_writes or buffer in results):
            continue
        index, fused = _select_kernel(statement, reads, kernels)
        if index == len(kernels):
            kernels.append(Kernel([]))
        kernels[index].statements.insert(0, fused)
        if buffer.has_partial_writes or buffer in results or reads.keys() != {index}:
            kernels[index].stored_buffers.add(buffer)
        kernels[index].stored_buffers |= statement.updated_buffers
        for position, operand in enumerate(fused.operands):
            is_table = fused.op in ("gather", "scalar_program") and position == 0
            read = None if fused.reduced_sizes or is_table or fused.op == "callback" else operand
            reads_by_buffer[operand.buffer].setdefault(index, set()).add(read)
    for kernel in kernels:
        kernel.statements.sort(key=lambda statement: not statement.reduced_sizes)
    return Program(kernels[::-1], port_bindings)


def _select_kernel(
    statement: Statement, reads: _Reads, kernels: list[Kernel]
) -> tuple[int, Statement]:
    """Return the kernel index for `statement`, and the statement in that kernel's axis order.

    The index `len(kernels)` requests a new kernel.
    """
    if statement.target.buffer.has_partial_writes:
        return len(kernels), statement
    if reads:
        consumer = max(reads)
        access, *other_accesses = reads[consumer]
        if access and not other_accesses and _can_fuse(kernels[consumer], statement):
            order = _get_axis_order(access, kernels[consumer].sizes)
            if order is not None:
                return consumer, _permute_axes(statement, order)
    last = len(kernels) - 1
    is_independent_scalar = not statement.loop_sizes and last >= 0 and last not in reads
    if is_independent_scalar and not kernels[last].sizes and _can_fuse(kernels[last], statement):
        return last, statement
    return len(kernels), statement


def _can_fuse(kernel: Kernel, statement: Statement) -> bool:
    statements = [statement, *kernel.statements]
    reduction_count = sum(bool(s.reduced_sizes) for s in statements)
    # Long rows in main memory load faster sequentially than one tile at a time.
    max_reduction_count = 0 if any(s.gathers_long_rows for s in statements) else 1
    return (
        len(statements) <= _MAX_STATEMENT_COUNT
        and statements[-1].op not in ("scalar_program", "callback")
        and reduction_count <= max_reduction_count
    )


def _get_axis_order(access: Access, sizes: Shape) -> Shape | None:
    """Return the buffer axis of each loop axis, or None unless each element is visited once."""
    shape, strides = access.buffer.shape, access.buffer.get_full_access().strides
    if access.offset or sorted(access.strides) != sorted(strides):
        return None
    order = tuple([strides.index(stride) for stride in access.strides])
    return order if tuple([shape[axis] for axis in order]) == sizes else None


def _permute_axes(statement: Statement, order: Shape) -> Statement:
    loop_order = (*order, *range(len(order), len(order) + len(statement.reduced_sizes)))
    return replace(
        statement,
        sizes=tuple([statement.sizes[axis] for axis in order]),
        operands=tuple([operand.select_axes(loop_order) for operand in statement.operands]),
        target=statement.target.select_axes(order),
    )
