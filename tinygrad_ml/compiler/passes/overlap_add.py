"""Graph pass: turns an overlap-add of products into a product of sliding windows.

The gradient of a convolution with respect to its input, and a transposed convolution, add each
window's products into an array of zeros. With a stride of 1 that is itself a convolution, of the
padded operand with the reversed kernel, which accumulates in registers instead of memory.
"""

import math
from collections import Counter

from tinygrad_ml.compiler.passes.simplify import eliminate_dead_code
from tinygrad_ml.compiler.passes.views import resolve_slices
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.graph import Graph, Node

# The padding adds products with zero. Above this ratio of products, the overlap-add is faster.
_MAX_PRODUCT_RATIO = 1.3


def rewrite_overlap_adds(graph: Graph) -> Graph:
    """Rewrite each `unwindows` of a `contract`, where that is faster."""
    if all(node.op != "unwindows" for node in graph.nodes):
        return graph
    use_counts = Counter(arg for node in graph.nodes for arg in node.args)
    use_counts.update(port.output for port in graph.ports if port.output)
    cropped = {n.args[0] for n in graph.nodes if n.op == "slice" and use_counts[n.args[0]] == 1}
    nodes: list[Node] = []
    replacements: dict[Node, Node] = {}
    for original in graph.nodes:
        node = original.replace_args(tuple([replacements[arg] for arg in original.args]))
        use_counts[node] = use_counts[original]
        nodes.append(node)
        if node.op == "unwindows" and original not in cropped:
            nodes += _convert_to_windows(node, (slice(None),) * len(node.shape), use_counts)
        elif node.op == "slice" and node.args[0].op == "unwindows" and original.args[0] in cropped:
            nodes += _convert_to_windows(node.args[0], node.static_params[0], use_counts)
        replacements[original] = nodes[-1]
        use_counts[nodes[-1]] = use_counts[original]
    return eliminate_dead_code(graph.replace_nodes(nodes, replacements))


def _convert_to_windows(
    overlap_add: Node, crop: tuple[slice, ...], use_counts: Counter[Node]
) -> list[Node]:
    """Return new nodes, the last of which equals `overlap_add[crop]`; or none."""
    window_shape, steps, _ = overlap_add.static_params
    rank = len(window_shape)
    ranges = resolve_slices(overlap_add.shape, crop)
    leading_shape, output_shape = overlap_add.shape[:-rank], tuple(map(len, ranges[-rank:]))
    match = _find_product(overlap_add.args[0], window_shape, use_counts)
    if (
        match is None
        or max(steps) > 1
        or any(part.step != 1 or not part for part in ranges)
        or tuple(map(len, ranges[:-rank])) != leading_shape
    ):
        return []
    product, dilation = match
    *operand_labels, labels = product.static_params
    positions, offsets = labels[-2 * rank : -rank], labels[-rank:]
    operands = sorted(
        zip(product.args, operand_labels, strict=True), key=lambda pair: offsets[0] in pair[1]
    )
    (signal, signal_labels), (kernel, kernel_labels) = operands
    input_shape, kernel_shape = product.shape[-2 * rank : -rank], product.shape[-rank:]
    if (
        _get_sizes(signal, signal_labels, positions + offsets) != (*input_shape, *[None] * rank)
        or _get_sizes(kernel, kernel_labels, positions + offsets) != (*[None] * rank, *kernel_shape)
        or math.prod(output_shape) > _MAX_PRODUCT_RATIO * math.prod(input_shape)
    ):
        return []

    nodes: list[Node] = []

    def append_node(op: str, args: tuple[Node, ...], shape: Shape, *static_params: object) -> Node:
        nodes.append(Node(op, args, static_params, shape, product.dtype))
        return nodes[-1]

    others = "".join(label for label in signal_labels if label not in positions)
    order = tuple(map(signal_labels.index, others + positions))
    outer_shape = tuple([signal.shape[axis] for axis in order[:-rank]])
    whole = (slice(None),) * len(others)
    # Output q sums the inputs q - window + 1 to q, so the padding is what of those is out of range.
    interior, padded_shape, selected = [], [], []
    for part, size, window in zip(ranges[-rank:], input_shape, window_shape, strict=True):
        before = max(0, window - 1 - part.start)
        interior.append(slice(before, before + size))
        padded_shape.append(before + max(size, part.stop))
        first_window = part.start - (window - 1) + before
        selected.append(slice(first_window, first_window + len(part)))
    x = append_node("transpose", (signal,), (*outer_shape, *input_shape), order)
    shape = (*outer_shape, *padded_shape)
    if shape != x.shape:
        x = append_node("unslice", (x,), shape, (*whole, *interior), shape)
    counts = [size - window + 1 for size, window in zip(padded_shape, window_shape, strict=True)]
    x = append_node("windows", (x,), (*outer_shape, *counts, *window_shape), window_shape, steps)
    slices = (*whole, *selected, *[slice(None, None, step) for step in dilation])
    x = append_node("slice", (x,), (*outer_shape, *output_shape, *kernel_shape), slices)
    slices = tuple([slice(None, None, -1 if label in offsets else 1) for label in kernel_labels])
    reversed_kernel = append_node("slice", (kernel,), kernel.shape, slices)
    subscripts = others + positions + offsets, kernel_labels, labels[:-rank]
    shape = (*product.shape[: -2 * rank], *output_shape)
    x = append_node("contract", (x, reversed_kernel), shape, *subscripts)
    shape = (*leading_shape, *output_shape)
    append_node("reshape", (x,), shape, shape)
    return nodes


def _find_product(
    node: Node, window_shape: Shape, use_counts: Counter[Node]
) -> tuple[Node, Shape] | None:
    """Return the `contract` that gives the windows `node`, and the step between their elements."""
    rank = len(window_shape)
    dilation = (1,) * rank
    if node.op == "unslice" and use_counts[node] == 1:
        ranges = resolve_slices(node.shape, node.static_params[0])
        if node.shape[:-rank] != node.args[0].shape[:-rank] or not all(
            part and (part[0], part[-1]) == (0, size - 1)
            for part, size in zip(ranges, node.shape, strict=True)
        ):
            return None
        node, dilation = node.args[0], tuple([max(1, part.step) for part in ranges[-rank:]])
    if node.op == "reshape" and use_counts[node] == 1:
        if node.shape[-2 * rank :] != node.args[0].shape[-2 * rank :]:
            return None
        node = node.args[0]
    is_match = node.op == "contract" and use_counts[node] == 1 and all(node.shape)
    return (node, dilation) if is_match else None


def _get_sizes(node: Node, node_labels: str, labels: str) -> tuple[int | None, ...]:
    """Return the size of the axis of `node` that has each of `labels`, or None if it has none."""
    sizes = dict(zip(node_labels, node.shape, strict=True))
    return tuple(map(sizes.get, labels))
