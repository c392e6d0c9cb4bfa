"""Rematerialisation: recomputes a cheap result in each kernel that reads it, instead of storing it.

This also fuses elementwise statements into the sum or maximum that consumes them. So a variance is
one pass over its input, and `x - mean` never reaches memory.
"""

import math
from collections import defaultdict
from dataclasses import replace

from tinygrad_ml.compiler.ir import costs
from tinygrad_ml.compiler.ir.kernels import Access, Buffer, Kernel, Program, Statement, TermStep
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.passes.views import map_to_layout
from tinygrad_ml.engine.core.primitives import REGISTRY
from tinygrad_ml.engine.core.types import Shape

# These bound the compile time and the size of the code.
_MAX_READER_COUNT, _MAX_RECIPE_LENGTH, _MAX_STATEMENT_COUNT = 6, 12, 48
_MIN_DUPLICATED_BYTES = 4096  # a smaller buffer is recomputed only if it has one reader
_KERNEL_OVERHEAD_CYCLES = 20
_ELEMENTWISE_IR_OPS = ("copy", "cast", "chain_step")  # those that are not primitives


def rematerialize_buffers(program: Program, target: Target) -> Program:
    """Remove each stored buffer whose recomputation lowers the estimated cycles."""
    state = _Rematerializer(program, target)
    for index in reversed(range(len(program.kernels))):
        for statement in state.kernels[index].statements[::-1]:
            if statement.target.buffer in state.kernels[index].stored_buffers:
                state.try_removal(index, statement)
    kernels = [_fold_prologue(kernel) for kernel in state.kernels if kernel.statements]
    return Program(kernels, program.port_bindings)


class _Rematerializer:
    """In `kernels`, a reduction may follow a prologue: statements over all of its loop axes."""

    def __init__(self, program: Program, target: Target) -> None:
        self.kernels, self._target = list(program.kernels), target
        self._results = {binding.result for binding in program.port_bindings}
        self._readers: dict[Buffer, set[int]] = defaultdict(set)
        self._last_writer: dict[Buffer | None, int] = {}
        for index, kernel in enumerate(self.kernels):
            self._last_writer |= dict.fromkeys(kernel.stored_buffers, index)
            for _, access in kernel.iter_reads():
                self._readers[access.buffer].add(index)
        # A port that is read after this kernel cannot be updated in place.
        self._update_index = {
            port_buffer: self._last_writer[result]
            for port_buffer, result in program.port_bindings
            if result
        }

    def try_removal(self, index: int, statement: Statement) -> None:
        """Stop storing the target of `statement`, in kernel `index`, if that pays."""
        buffer, kernel = statement.target.buffer, self.kernels[index]
        readers = self._readers[buffer]
        max_reader_count = _MAX_READER_COUNT if buffer.nbytes >= _MIN_DUPLICATED_BYTES else 1
        if (
            not buffer.shape
            or buffer.has_partial_writes
            or buffer in self._results
            or not 0 < len(readers) <= max_reader_count
        ):
            return
        recipe = self._find_stored_copy(index, statement) or _find_recipe(kernel, statement)
        if not recipe:
            return
        computed = {step.target.buffer for step in recipe}
        leaves = {operand.buffer for step in recipe for operand in step.operands} - computed
        if any(
            self._last_writer.get(leaf, index) > index  # a loop may overwrite its operand
            or self._update_index.get(leaf, math.inf) < max(readers)
            for leaf in leaves
        ):
            return
        stored = kernel.stored_buffers | (leaves & {s.target.buffer for s in kernel.statements})
        updated = {index: _remove_dead_statements(kernel.statements, stored - {buffer})}
        for reader in readers:
            if not (rewritten := _inline_recipe(self.kernels[reader], recipe, statement.target)):
                return
            updated[reader] = rewritten
        saved_cycles = sum(
            self._estimate_cycles(self.kernels[i]) - self._estimate_cycles(rewritten)
            for i, rewritten in updated.items()
        )
        if saved_cycles > 0:
            for i, rewritten in updated.items():
                self._replace_kernel(i, rewritten)

    def _find_stored_copy(self, index: int, statement: Statement) -> list[Statement]:
        """Return a recipe that reads the result back from a padded or joined array, or none."""
        last = self.kernels[index].statements[-1]
        if (
            last.op == "copy"
            and last.operands[0].buffer is statement.target.buffer
            and last.target.buffer.has_partial_writes
            and self._last_writer[last.target.buffer] == index
        ):
            return [Statement("copy", last.sizes, (last.target,), statement.target)]
        return []

    def _replace_kernel(self, index: int, kernel: Kernel) -> None:
        for _, access in self.kernels[index].iter_reads():
            self._readers[access.buffer].discard(index)
        for _, access in kernel.iter_reads():
            self._readers[access.buffer].add(index)
        self.kernels[index] = kernel

    def _estimate_cycles(self, kernel: Kernel) -> float:
        def estimate_access_cycles(statement: Statement, access: Access) -> float:
            pairs = zip(statement.loop_sizes, access.strides, strict=False)
            nbytes = access.buffer.dtype.itemsize * math.prod([n for n, stride in pairs if stride])
            return nbytes * costs.get_load_cycles(nbytes, self._target)

        reads = {access: statement for statement, access in kernel.iter_reads()}
        total = sum(estimate_access_cycles(s, access) for access, s in reads.items())
        for statement, access in kernel.iter_writes():
            total += costs.STORE_TO_LOAD_RATIO * estimate_access_cycles(statement, access)
        for statement in kernel.statements:
            nbytes = math.prod(statement.loop_sizes) * max(
                4, statement.target.buffer.dtype.itemsize
            )
            total += nbytes * costs.get_op_cycles(statement.op) / 2  # half overlaps with loads
        return total / self._target.vector_bytes + _KERNEL_OVERHEAD_CYCLES * bool(kernel.statements)


def _is_elementwise(statement: Statement) -> bool:
    op = statement.op
    return op in _ELEMENTWISE_IR_OPS or (op in REGISTRY and REGISTRY[op].elementwise)


def _find_recipe(kernel: Kernel, statement: Statement) -> list[Statement]:
    """Return the statements that compute the target of `statement` from memory, or none."""
    recipe, needed = [], {statement.target.buffer}
    for step in reversed(kernel.statements):
        buffer = step.target.buffer
        is_available = step is not statement and buffer in kernel.stored_buffers
        if buffer in needed and not is_available and _is_elementwise(step):
            recipe.append(step)
            needed.update([operand.buffer for operand in step.operands])
    return recipe[::-1] if len(recipe) <= _MAX_RECIPE_LENGTH else []


def _remove_dead_statements(statements: list[Statement], stored_buffers: set[Buffer]) -> Kernel:
    live, needed = [], set(stored_buffers)
    for statement in reversed(statements):
        if statement.target.buffer in needed:
            live.append(statement)
            needed.update([operand.buffer for operand in statement.operands])
    return Kernel(live[::-1], stored_buffers)


def _inline_recipe(kernel: Kernel, recipe: list[Statement], write: Access) -> Kernel | None:
    """Return `kernel` with `recipe` in place of each load of `write.buffer`; None if impossible."""
    statements: list[Statement] = []
    replacements: dict[Access, Access] = {}
    for statement in kernel.statements:
        for access in statement.operands:
            if access.buffer is write.buffer and access not in replacements:
                steps = _map_recipe(recipe, write, access, statement.loop_sizes)
                if not steps:
                    return None
                is_view = steps[-1].op == "copy"
                replacements[access] = steps.pop().operands[0] if is_view else steps[-1].target
                statements += steps
        operands = tuple([replacements.get(access, access) for access in statement.operands])
        if operands != statement.operands:
            if not _accepts_operands(statement, operands, statements):
                return None
            statement = replace(statement, operands=operands)
        statements.append(statement)
    if len(statements) > _MAX_STATEMENT_COUNT:
        return None
    return Kernel(statements, kernel.stored_buffers)


def _accepts_operands(
    statement: Statement, operands: tuple[Access, ...], preceding: list[Statement]
) -> bool:
    """A matrix product loads each element many times, so its operands must be in memory."""
    if statement.op == "dot" and not any(all(access.strides) for access in statement.operands):
        return {s.target.buffer for s in preceding}.isdisjoint([a.buffer for a in operands])
    return bool(statement.reduced_sizes) or _is_elementwise(statement)


def _map_recipe(
    recipe: list[Statement], write: Access, read: Access, sizes: Shape
) -> list[Statement]:
    """Return `recipe` for loops of `sizes` that visit the elements `read`; none if impossible."""
    buffer_axes = tuple(map(write.strides.index, write.buffer.get_full_access().strides))
    registers: dict[Buffer, Access] = {}
    steps = []
    for step in recipe:
        operands = []
        for operand in step.operands:
            if operand.buffer in registers:
                operands.append(registers[operand.buffer])
            elif mapped := map_to_layout(read, sizes, operand.select_axes(buffer_axes).strides):
                operands.append(Access(operand.buffer, operand.offset + mapped[0], mapped[1]))
            else:
                return []
        # It has a stride of 0 wherever `read` has, so that a product's reuse stays recognisable.
        result = Access(Buffer(sizes, step.target.buffer.dtype), 0, read.strides)
        registers[step.target.buffer] = result
        steps.append(Statement(step.op, sizes, tuple(operands), result))
    return steps


def _fold_prologue(kernel: Kernel) -> Kernel:
    """Encode the statements that precede the reduction as its `term`."""
    length = next((i for i, s in enumerate(kernel.statements) if s.reduced_sizes), 0)
    if not length:
        return kernel
    prologue, (reduction, *epilogue) = kernel.statements[:length], kernel.statements[length:]
    if reduction.op == "dot":
        prologue.append(replace(reduction, op="multiply"))
    targets = [step.target for step in prologue]
    operands = tuple(dict.fromkeys(a for s in prologue for a in s.operands if a not in targets))
    values = [*operands, *targets]
    term = tuple(
        TermStep(step.op, tuple(map(values.index, step.operands)), step.target.buffer.dtype)
        for step in prologue
    )
    op = "sum" if reduction.op == "dot" else reduction.op
    statements = [replace(reduction, op=op, operands=operands, term=term), *epilogue]
    return Kernel(statements, kernel.stored_buffers)
