"""Output aliasing: writes each result into its port in place if safe, else by a final copy."""

from tinygrad_ml.compiler.ir.kernels import Buffer, Kernel, Program
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.scheduling.layouts import make_copy_kernel


def alias_outputs(program: Program, target: Target) -> Program:
    """Alias a result to its port if it follows every fallible kernel and read of that port."""
    last_fallible = -1
    last_read: dict[Buffer, int] = {}
    first_write: dict[Buffer, int] = {}
    for index, kernel in enumerate(program.kernels):
        if kernel.can_fail:
            last_fallible = index
        last_read.update((access.buffer, index) for _, access in kernel.iter_reads())
        for buffer in kernel.stored_buffers:
            first_write.setdefault(buffer, index)

    aliases: dict[Buffer, Buffer] = {}
    copies = []
    for port_buffer, result in program.port_bindings:
        if result is None:
            continue
        write_index, read_index = first_write[result], last_read.get(port_buffer, -1)
        is_safe = read_index < write_index or (
            read_index == write_index
            and _is_elementwise_update(program.kernels[read_index], port_buffer, result)
        )
        if is_safe and write_index > last_fallible:
            aliases[result] = port_buffer
        else:
            copies.append(make_copy_kernel(result, port_buffer, target))
    return Program(program.kernels + copies, program.port_bindings, aliases)


def _is_elementwise_update(kernel: Kernel, source: Buffer, result: Buffer) -> bool:
    """Return whether `kernel` reads `source` only at the index at which it writes `result`."""
    (write,) = (access for _, access in kernel.iter_writes() if access.buffer is result)
    return not result.has_partial_writes and all(
        (access.offset, access.strides) == (write.offset, write.strides)
        and statement.op not in ("gather", "transpose")
        for statement, access in kernel.iter_reads()
        if access.buffer is source
    )
