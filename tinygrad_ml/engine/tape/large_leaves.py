"""Indexes, reshapes and transposes a large trainable leaf without a copy of it for each use."""

from typing import Any
from weakref import WeakValueDictionary

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.tape.evaluation import convert_operand, copy_if_view
from tinygrad_ml.engine.tape.float_conversions import clock
from tinygrad_ml.engine.tape.node import TapeNode
from tinygrad_ml.engine.tape.snapshots import MIN_SHARED_BYTE_COUNT, take_snapshot
from tinygrad_ml.engine.tape.sparse import INDEX_OPS, is_large_array
from tinygrad_ml.engine.tape.storage import to_storage_format

_shared_nodes: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


def is_applicable(op: Primitive, operand: Any) -> bool:
    """Return whether `apply_view` handles `op`, one of `VIEW_OPS`, on `operand`."""
    if not (isinstance(operand, TapeNode) and operand._op is None and operand.requires_grad):
        return False
    if not (is_large_array(operand._data) and mode.use_fast_path):
        return False
    return op in INDEX_OPS or operand._data.nbytes >= MIN_SHARED_BYTE_COUNT


def apply_view[Node: TapeNode](cls: type[Node], op: Primitive, leaf: Any, argument: Any) -> Node:
    """Return `op(leaf, argument)` as a node of `cls`, which must support weak references."""
    if op in INDEX_OPS:
        # Only the result is copied: the VJP rule reads nothing of `leaf` but its shape.
        is_gather = op is primitives.gather
        saved = (leaf._data, convert_operand(argument, None, True) if is_gather else argument)
        data = to_storage_format(copy_if_view(op.forward(*saved), leaf._data))
        return _make_inner_node(cls, data, op, (leaf, None) if is_gather else (leaf,), saved)

    # Every `w.T` in a loop gets the same node, because each node keeps a gradient of its size.
    snapshot, key = take_snapshot(leaf._data), (id(leaf), op, argument)
    node = _shared_nodes.get(key)
    is_reusable = node is not None and node.requires_grad and node._grad is None
    if node is None or not is_reusable or node._saved[0] is not snapshot:
        saved = (snapshot, argument)
        node = _shared_nodes[key] = _make_inner_node(cls, op.forward(*saved), op, (leaf,), saved)
    return node


def _make_inner_node[Node: TapeNode](
    cls: type[Node], data: Any, op: Primitive, inputs: tuple[Any, ...], saved: tuple[Any, ...]
) -> Node:
    node = object.__new__(cls)
    node._data, node._op, node._inputs, node._saved = data, op, inputs, saved
    node._grad, node._metadata, node._created_at, node.requires_grad = None, None, clock[0], True
    return node
