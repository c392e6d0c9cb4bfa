"""Lowers a graph to statements. Reshapes, transposes and slices become their readers' strides."""

import math
from collections.abc import Callable, Container, Hashable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from tinygrad_ml.compiler.ir.kernels import (
    LOWER_TRIANGLE,
    Access,
    Buffer,
    CallbackSignature,
    PortBinding,
    Statement,
    get_row_major_strides,
    squeeze_axes,
)
from tinygrad_ml.compiler.ir.loop_program import LoopProgram
from tinygrad_ml.compiler.passes import views
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.graph import Graph, Node

_MAX_FILLED_ELEMENT_COUNT = 16_384  # a larger padded array has only its border zeroed


def lower_graph(graph: Graph) -> tuple[list[Statement], list[PortBinding]]:
    """Return the statements in execution order, and a binding for each of `graph.ports`."""
    lowering = Lowering()
    for node in graph.nodes:
        if all(node.shape) or node.op in ("input", "callback"):
            lower_node = LOWERINGS.get(node.op, Lowering.lower_elementwise)
            lowering.views[node] = lower_node(lowering, node)
        else:
            lowering.views[node] = _make_zeros_view(node)
    bindings = []
    for port in graph.ports:
        node = port.node
        view = lowering.views[node] if port.input else _make_buffer(node.shape, node.dtype)
        view.buffer.layout = None if port.layout is None else squeeze_axes(node.shape, port.layout)
        result = lowering.claim_result(port.output) if port.output and all(node.shape) else None
        bindings.append(PortBinding(view.buffer, result))
    return lowering.statements, bindings


def _make_buffer(shape: Shape, dtype: np.dtype[Any], **fields: Any) -> Access:
    """Return a row-major view of a new buffer. `fields` are further arguments of `Buffer`."""
    return Access(Buffer(squeeze_axes(shape), dtype, **fields), 0, get_row_major_strides(shape))


def _make_zeros_view(node: Node) -> Access:
    return Access(Buffer((), node.dtype, np.zeros((), node.dtype)), 0, (0,) * len(node.shape))


class Lowering:
    """Has a `lower_<op>` method for each operation, which returns a view of the node's result."""

    def __init__(self) -> None:
        self.views: dict[Node, Access] = {}
        self.callback_operands: dict[Node, Access] = {}  # so that callbacks share a copy
        self.statements: list[Statement] = []
        self.unbound_buffers: set[Buffer] = set()  # computed, and not yet the result of a port
        self.loop_outputs: dict[Node, list[Access]] = {}

    def emit_statement(
        self,
        op: str,
        shape: Shape,
        operands: list[Access],
        target: Access,
        reduced_sizes: Shape = (),
        static_params: tuple[Any, ...] = (),
        sequential_axes: Container[int] = (),
        unvectorizable_axes: Container[int] = (),
    ) -> Access:
        """Append a statement without its axes of size 1, and return `target`."""
        if not all(shape):
            return target
        output_axes = tuple([axis for axis, size in enumerate(shape) if size != 1])
        reduced_axes = tuple([a for a, size in enumerate(reduced_sizes, len(shape)) if size != 1])
        if op in ("dot", "sum", "max") and not reduced_axes:
            op = "multiply" if op == "dot" else "copy"
        statement = Statement(
            op,
            squeeze_axes(shape),
            tuple([operand.select_axes(output_axes + reduced_axes) for operand in operands]),
            target.select_axes(output_axes),
            squeeze_axes(reduced_sizes),
            static_params,
            tuple([i for i, axis in enumerate(output_axes) if axis in sequential_axes]),
            tuple([i for i, axis in enumerate(output_axes) if axis in unvectorizable_axes]),
        )
        self.statements.append(statement)
        self.unbound_buffers.add(target.buffer)
        return target

    def emit_copy(self, node: Node, target: Access | None = None) -> Access:
        """Copy `node` into `target`, by default a new buffer."""
        target = target or _make_buffer(node.shape, node.dtype)
        return self.emit_statement("copy", node.shape, [self.views[node]], target)

    def emit_zero_fill(self, node: Node) -> Access:
        target = _make_buffer(node.shape, node.dtype, has_partial_writes=True)
        return self.emit_statement("copy", node.shape, [_make_zeros_view(node)], target)

    def emit_zero_border(self, node: Node, interior: list[range]) -> Access:
        """Return a new buffer for `node` that is zero outside the box `interior`."""
        output = box = _make_buffer(node.shape, node.dtype, has_partial_writes=True)
        shape, zeros = list(node.shape), _make_zeros_view(node)
        for axis, part in enumerate(interior):
            for start, stop in ((0, part.start), (part.stop, node.shape[axis])):
                shape[axis] = stop - start
                side = box._replace(offset=box.offset + start * box.strides[axis])
                self.emit_statement("copy", tuple(shape), [zeros], side)
            shape[axis] = len(part)
            box = box._replace(offset=box.offset + part.start * box.strides[axis])
        return output

    def emit_reduction(
        self,
        node: Node,
        op: str,
        operand_labels: Sequence[Sequence[Hashable]],
        output_labels: Sequence[Hashable],
    ) -> Access:
        """Reduce over the axis labels that are not in `output_labels`, as in einsum."""
        sizes: dict[Hashable, int] = {}
        strides_by_label = []
        for arg, labels in zip(node.args, operand_labels, strict=True):
            arg_strides = self.get_broadcast_view(arg, arg.shape).strides
            strides_by_label.append(dict(zip(labels, arg_strides, strict=True)))
            for label, size in zip(labels, arg.shape, strict=True):
                sizes[label] = sizes.get(label, 1) if size == 1 else size
        reduced_labels = [label for label in sizes if label not in output_labels]
        shape = tuple(sizes[label] for label in output_labels)
        reduced_sizes = tuple(sizes[label] for label in reduced_labels)
        if not all(reduced_sizes):
            return _make_zeros_view(node)
        loop_labels = (*output_labels, *reduced_labels)
        operands = [
            self.views[arg]._replace(strides=tuple(strides.get(label, 0) for label in loop_labels))
            for arg, strides in zip(node.args, strides_by_label, strict=True)
        ]
        target = _make_buffer(shape, node.dtype)
        self.emit_statement(op, shape, operands, target, reduced_sizes)
        return target._replace(strides=get_row_major_strides(node.shape))

    def emit_scatter(self, output: Access, shape: Shape, x: Node, indices: Node) -> Access:
        first_row = output._replace(strides=(0,) * len(indices.shape) + output.strides[1:])
        index_axes = range(len(indices.shape))  # an index may repeat
        self.emit_statement(
            "scatter",
            x.shape,
            [self.views[x], self.get_index_view(indices, x.shape)],
            first_row,
            static_params=(output.strides[0], shape[0]),
            sequential_axes=index_axes,
            unvectorizable_axes=index_axes,
        )
        return output

    def claim_result(self, node: Node) -> Buffer:
        """Return a buffer that holds exactly `node` and is the result of no other port."""
        buffer = self.get_temporary_view(node).buffer
        self.unbound_buffers.discard(buffer)
        return buffer

    def get_temporary_view(self, node: Node) -> Access:
        """Return `node` as the whole of a buffer in `unbound_buffers`, copying it if necessary."""
        view = self.views[node]
        squeezed_view = view._replace(strides=squeeze_axes(node.shape, view.strides))
        is_full_view = (
            view.buffer.shape == squeeze_axes(node.shape)
            and view.buffer.get_full_access() == squeezed_view
        )
        return (
            view if is_full_view and view.buffer in self.unbound_buffers else self.emit_copy(node)
        )

    def get_broadcast_view(self, node: Node, shape: Shape) -> Access:
        return views.broadcast_view(self.views[node], node.shape, shape)

    def get_index_view(self, indices: Node, shape: Shape) -> Access:
        """Return `indices` broadcast along the trailing axes of `shape`."""
        view = self.views[indices]
        return view._replace(strides=view.strides + (0,) * (len(shape) - len(indices.shape)))

    def lower_input(self, node: Node) -> Access:
        return _make_buffer(node.shape, node.dtype)

    def lower_constant(self, node: Node) -> Access:
        return _make_buffer(node.shape, node.dtype, constant_data=node.static_params[0].squeeze())

    def lower_elementwise(self, node: Node) -> Access:
        """Compute only along the axes on which some operand varies, and broadcast the result."""
        operands = [self.get_broadcast_view(arg, node.shape) for arg in node.args]
        varies = [any(strides) for strides in zip(*[o.strides for o in operands], strict=True)]
        shape = tuple([size if v else 1 for size, v in zip(node.shape, varies, strict=True)])
        result = self.emit_statement(node.op, shape, operands, _make_buffer(shape, node.dtype))
        return views.broadcast_view(result, shape, node.shape)

    def lower_reshape(self, node: Node) -> Access:
        (x,) = node.args
        view = views.reshape_view(self.views[x], x.shape, node.shape)
        return view or self.emit_copy(x)._replace(strides=get_row_major_strides(node.shape))

    def lower_transpose(self, node: Node) -> Access:
        return self.views[node.args[0]].select_axes(node.static_params[0])

    def lower_broadcast(self, node: Node) -> Access:
        return self.get_broadcast_view(node.args[0], node.shape)

    def lower_slice(self, node: Node) -> Access:
        (x,) = node.args
        return views.slice_view(self.views[x], x.shape, node.static_params[0])

    def lower_windows(self, node: Node) -> Access:
        return views.make_window_view(self.views[node.args[0]], *node.static_params)

    def lower_sum(self, node: Node) -> Access:
        axes = range(len(node.args[0].shape))
        output_axes = [axis for axis in axes if axis not in node.static_params[0]]
        return self.emit_reduction(node, node.op, [axes], output_axes)

    lower_max = lower_sum

    def lower_matmul(self, node: Node) -> Access:
        left_batch, right_batch, batch = (range(2 - len(x.shape), 0) for x in (*node.args, node))
        operand_labels = [(*left_batch, "i", "k"), (*right_batch, "k", "j")]
        return self.emit_reduction(node, "dot", operand_labels, (*batch, "i", "j"))

    def lower_contract(self, node: Node) -> Access:
        return self.emit_reduction(node, "dot", node.static_params[:2], node.static_params[2])

    def lower_triangular_contract(self, node: Node) -> Access:
        output, statement = self.lower_contract(node), self.statements[-1]
        if statement.op == "dot":
            statement.static_params, output.buffer.has_partial_writes = (LOWER_TRIANGLE,), True
        return output

    def lower_cumsum(self, node: Node) -> Access:
        x, axis = self.views[node.args[0]], node.static_params[0] % len(node.shape)
        output = _make_buffer(node.shape, node.dtype, has_partial_writes=True)
        leading, size, trailing = node.shape[:axis], node.shape[axis], node.shape[axis + 1 :]
        self.emit_statement("copy", (*leading, 1, *trailing), [x], output)
        next_x, next_output = (v._replace(offset=v.offset + v.strides[axis]) for v in (x, output))
        self.emit_statement(
            "add",
            (*leading, size - 1, *trailing),
            [output, next_x],
            next_output,
            sequential_axes=[axis],
            unvectorizable_axes=[axis],
        )
        return output

    def lower_unslice(self, node: Node) -> Access:
        (x,), slices = node.args, node.static_params[0]
        ranges = views.resolve_slices(node.shape, slices)
        has_thin_border = _MAX_FILLED_ELEMENT_COUNT < math.prod(node.shape) < 2 * math.prod(x.shape)
        is_padding = has_thin_border and all(part.step == 1 for part in ranges)
        output = self.emit_zero_border(node, ranges) if is_padding else self.emit_zero_fill(node)
        self.emit_copy(x, views.slice_view(output, node.shape, slices))
        return output

    def lower_join(self, node: Node) -> Access:
        axis = node.static_params[0]
        output = target = _make_buffer(node.shape, node.dtype, has_partial_writes=True)
        for part in node.args:
            self.emit_copy(part, target)
            target = target._replace(offset=target.offset + part.shape[axis] * output.strides[axis])
        return output

    def lower_unwindows(self, node: Node) -> Access:
        (x,), (window_shape, steps, _) = node.args, node.static_params
        tiles_exactly = window_shape == steps and math.prod(x.shape) == math.prod(node.shape)
        if tiles_exactly:
            output = _make_buffer(node.shape, node.dtype, has_partial_writes=True)
            self.emit_copy(x, views.make_window_view(output, window_shape, steps))
            return output
        output = self.emit_zero_fill(node)
        windows = views.make_window_view(output, window_shape, steps)
        window_axes = range(len(node.shape) - len(window_shape), len(x.shape))
        operands = [windows, self.views[x]]
        self.emit_statement("add", x.shape, operands, windows, sequential_axes=window_axes)
        return output

    def lower_gather(self, node: Node) -> Access:
        table, indices = node.args
        if not all(table.shape):
            return _make_zeros_view(node)  # every index is out of range, so a check has failed
        view = self.views[table]
        if node.op == "rows":  # the caller owns the table, and has checked the indices
            view, row_count = view._replace(strides=node.static_params[0]), None
        else:
            row_count = table.shape[0]
        first_row = view._replace(strides=(0,) * len(indices.shape) + view.strides[1:])
        return self.emit_statement(
            "gather",
            node.shape,
            [first_row, self.get_index_view(indices, node.shape)],
            _make_buffer(node.shape, node.dtype),
            static_params=(view.strides[0], row_count),
        )

    lower_rows = lower_gather

    def lower_scatter(self, node: Node) -> Access:
        return self.emit_scatter(self.emit_zero_fill(node), node.shape, *node.args)

    def lower_fused_scatter_add(self, node: Node) -> Access:
        slices = [params[0] for op, params in node.static_params if op == "unslice"]
        if len(slices) == len(node.args) and views.is_exact_cover(node.shape, slices):
            output = _make_buffer(node.shape, node.dtype, has_partial_writes=True)
            for x, part in zip(node.args, slices, strict=True):
                self.emit_copy(x, views.slice_view(output, node.shape, part))
            return output
        output, args = self.emit_zero_fill(node), iter(node.args)
        for op, static_params in node.static_params:
            x = next(args)
            if op == "scatter":
                self.emit_scatter(output, node.shape, x, next(args))
            else:
                target = views.slice_view(output, node.shape, static_params[0])
                self.emit_statement("add", x.shape, [target, self.views[x]], target)
        return output

    def lower_check(self, node: Node) -> Access:
        x, is_valid = node.args
        invalid_value = Buffer((), x.dtype, has_partial_writes=True)
        self.emit_statement(
            "check",
            x.shape,
            [self.views[x], self.get_broadcast_view(is_valid, x.shape)],
            Access(invalid_value, 0, (0,) * len(x.shape)),
            static_params=node.static_params,
            sequential_axes=range(len(x.shape)),
        )
        return _make_zeros_view(node)

    def lower_callback(self, node: Node) -> Access:
        """Each operand must fill a temporary, whose address is fixed; any other is copied."""
        op, *static_params = node.static_params
        operands, operand_types = [], []
        for arg in node.args:
            order = arg.static_params[0] if arg.op == "transpose" else tuple(range(len(arg.shape)))
            x = arg.args[0] if arg.op == "transpose" else arg
            operand_types.append((x.shape, x.dtype, order))
            if all(x.shape):
                view = self.callback_operands.get(x) or self.get_temporary_view(x)
                operands.append(self.callback_operands.setdefault(x, view))
        signature = CallbackSignature(op, tuple(static_params), tuple(operand_types), node.shape)
        buffer_shape = node.shape if all(node.shape) else ()
        output = _make_buffer(buffer_shape, node.dtype, has_partial_writes=True)
        self.emit_statement("callback", (), operands, output, static_params=(signature,))
        return output if all(node.shape) else _make_zeros_view(node)

    def lower_loop(self, node: Node) -> Access:
        """Copy the operands to flat buffers in the body's layouts, where the loop uses them."""
        loop: LoopProgram = node.static_params[0]
        operands, outputs = [self.emit_copy(node.args[0])], []
        for port, arg in zip_longest(loop.ports, node.args[1:]):
            view = _make_buffer((port.extent,), port.buffer.dtype, has_partial_writes=True)
            if all(port.shape):
                view = view._replace(strides=port.strides)
                is_shared = not port.is_output and arg.op == "loop_output"
                if is_shared and self.views[arg].strides == view.strides:
                    view = self.views[arg]
                elif arg is not None:
                    self.emit_copy(arg, view)
                operands.append(view)
            if port.is_output:
                outputs.append(view)
        self.loop_outputs[node] = outputs
        status = _make_buffer((), node.dtype, has_partial_writes=True)
        self.emit_statement("callback", (), operands, status, static_params=(loop,))
        self.statements[-1].updated_buffers = frozenset(x.buffer for x in outputs if x in operands)
        return status

    def lower_loop_output(self, node: Node) -> Access:
        view = self.loop_outputs[node.args[0]][node.static_params[0]]
        self.unbound_buffers.discard(view.buffer)  # the loop needs it at a fixed address
        return view

    def lower_scalar_program(self, node: Node) -> Access:
        bytecode, constants, *inputs = node.args
        registers = _make_buffer(node.shape, node.dtype, has_partial_writes=True)
        self.emit_copy(constants, registers)
        for index, x in enumerate(inputs, constants.shape[0]):
            self.emit_statement("cast", (), [self.views[x]], Access(registers.buffer, index, ()))
        self.emit_statement(
            "scalar_program",
            (),
            [self.views[bytecode], Access(registers.buffer, 0, ())],
            Access(registers.buffer, constants.shape[0] + len(inputs), ()),
            static_params=node.static_params[0],
        )
        return registers


# The lowering of each operation that is not elementwise.
LOWERINGS: dict[str, Callable[[Lowering, Node], Access]] = {
    op: getattr(Lowering, f"lower_{op}")
    for op in (
        *(
            "input",
            "constant",
            "rows",
            "scalar_program",
            "check",
            "callback",
            "loop",
            "loop_output",
        ),
        *("reshape", "transpose", "broadcast", "slice", "windows"),
        *("sum", "max", "matmul", "contract", "triangular_contract", "cumsum"),
        *("unslice", "join", "unwindows", "gather", "scatter", "fused_scatter_add"),
    )
}
