"""Detects gradients that were lost by converting a Value to a Python float.

`float(loss)` for a log and `math.exp(x)` in a formula both call `__float__`, and a float cannot be
tracked. So a conversion is recorded on the nodes that it depends on, and backward raises if the
float may have entered its graph: if a node created after the conversion has a constant operand.

A conversion expires once backward has passed through the converted Value, or its leaves have been
updated. Any later use of the float is then a constant from an earlier training step.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple
from weakref import ref

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.tape.metadata import get_metadata
from tinygrad_ml.engine.tape.node import TapeNode
from tinygrad_ml.engine.tape.snapshots import are_bitwise_equal, take_snapshot
from tinygrad_ml.engine.utils.call_sites import is_float_only_inspected
from tinygrad_ml.engine.utils.location import describe_user_line

# A logical clock that each conversion and backward pass advances. Nodes store it in `_created_at`.
clock = [0]

_ERROR_HINT = (
    "Use np.exp for math.exp, sum for math.fsum, and tg.stack to build an array. If no gradient "
    "should pass, as for a log or a plot, write value.item()."
)


class Conversion:
    """One conversion, or several whose graphs overlap, merged as in a union-find structure."""

    def __init__(self, time: int, location: str, source_time: int) -> None:
        self.time, self.location = time, location  # of the earliest conversion
        self.source_time = source_time  # when the newest converted Value was computed
        self.checked_at = time
        self.reported_at: int | None = None
        self.pending_count = 1  # converted Values that backward has not passed through
        self.merged_into: Conversion | None = None

    def merge(self, other: Conversion) -> None:
        self.time, self.location = min((self.time, self.location), (other.time, other.location))
        self.source_time = max(self.source_time, other.source_time)
        self.checked_at = min(self.checked_at, other.checked_at)
        self.pending_count += other.pending_count
        other.merged_into = self


class ConversionMark(NamedTuple):
    """What a node's metadata stores about a conversion that depends on the node."""

    conversion: Conversion
    leaf_data: Any = None  # for a leaf, the data that the converted Value was computed from
    is_source: bool = False  # this inner node was itself converted


@dataclass(slots=True)
class _State:
    lock: threading.RLock = field(default_factory=threading.RLock)
    conversions: set[ref[Conversion]] = field(default_factory=set)  # a WeakSet is slower to test
    # The latest conversion is marked lazily, so `float(loss); loss.backward()` walks no graph.
    deferred: tuple[TapeNode, Conversion] | None = None
    last_backward_time: int = 0
    last_root_time: int = -1  # when the newest root of any backward pass was created


_state = _State()


def record_conversion(value: TapeNode, caller: FrameType) -> None:
    """Record that `caller` converts `value`, which requires a gradient, to a float."""
    if is_float_only_inspected(caller):
        return
    if mode.variables is not None:
        raise TypeError(
            "float(), the math module and `array[i] = value` would drop the gradient of a "
            f"Value that is being differentiated. {_ERROR_HINT}"
        )
    with _state.lock:
        _mark_deferred()
        clock[0] += 1
        source_time = clock[0] if value._op is None else value._created_at
        conversion = Conversion(clock[0], describe_user_line(), source_time)
        if value._op is None or value._grad is not None:
            _mark_graph(value, conversion)
        else:
            _state.deferred = value, conversion


def begin_backward(root: TapeNode) -> bool:
    """Prepare a backward pass from `root`, and return whether it needs `check_graph`."""
    if _state.deferred is not None:
        with _state.lock:
            if _state.deferred is not None and _state.deferred[0] is root:
                _state.deferred = None
            _mark_deferred()
    return bool(_state.conversions)


def end_backward(root: TapeNode) -> None:
    """Record the time of a backward pass from `root` that has passed its check."""
    clock[0] += 1
    _state.last_backward_time = clock[0]
    if root._created_at > _state.last_root_time:
        _state.last_root_time = root._created_at


def check_backward(order: Sequence[TapeNode]) -> None:
    """Check the graph whose topological order is `order` before a backward pass through it.

    Raises:
        RuntimeError: If a converted float may have entered the graph as a constant.
    """
    if begin_backward(order[-1]):
        check_graph(order)
    end_backward(order[-1])


def check_graph(nodes: Sequence[TapeNode]) -> None:
    """Raise if the float of a pending conversion may have entered the graph made of `nodes`."""
    marked = [node for node in nodes if node._metadata and _get_conversion(node)]
    if mode.trace is not None:  # a float from outside a compiled function is its input
        marked = [node for node in marked if isinstance(node._data, Tracked)]
    if not marked:
        return
    with _state.lock:
        _expire_updated(_iterate_leaf_uses(nodes), is_backward=True)
        for conversion in filter(None, {_get_conversion(node) for node in marked}):
            if any(_may_contain_float(node, conversion) for node in nodes):
                raise _make_error(conversion)
            conversion.checked_at = clock[0] + 1
        for node in marked:
            if (pending := _get_conversion(node)) and get_metadata(node).conversion.is_source:
                pending.pending_count -= 1
                get_metadata(node).conversion = ConversionMark(pending)


def check_variables(variables: Sequence[TapeNode]) -> None:
    """Raise if another thread, which a transform's mode does not reach, converted `variables`."""
    with _state.lock:
        _mark_deferred()
        for conversion in filter(None, map(_get_conversion, variables)):
            raise _make_error(conversion)


def check_gradient_read(leaf: TapeNode) -> None:
    """Raise if a backward pass may have depended on `leaf` through a converted float alone."""
    conversion = _get_conversion(leaf)
    if conversion is None or conversion.reported_at is not None or leaf._op is not None:
        return
    is_unchecked = mode.trace is None and _state.last_root_time >= conversion.checked_at
    if is_unchecked and _is_unchanged(leaf, leaf._data):
        raise _make_error(conversion)


def _make_error(conversion: Conversion) -> RuntimeError:
    """Return the error. The same graph raises again, but one that is rebuilt does not."""
    if conversion.reported_at is None:
        clock[0] += 1
        conversion.reported_at = clock[0]
    return RuntimeError(
        "the gradient may be incomplete: before the loss was computed, float(), the math module "
        "or `array[i] = value` converted a Value that requires a gradient, at "
        f"{conversion.location}\n{_ERROR_HINT}"
    )


def _get_conversion(node: TapeNode) -> Conversion | None:
    """Return the pending conversion that depends on `node`, if any."""
    if node._metadata is None or node._metadata.conversion is None:
        return None
    conversion = first = node._metadata.conversion.conversion
    while conversion.merged_into is not None:
        conversion = conversion.merged_into
    if conversion is not first:
        first.merged_into = conversion
    if conversion.pending_count > 0:
        return conversion
    node._metadata.conversion = None
    return None


def _mark_deferred() -> None:
    if _state.deferred is not None:
        deferred, _state.deferred = _state.deferred, None
        _mark_graph(*deferred)


def _mark_graph(source: TapeNode, conversion: Conversion) -> None:
    """Mark `source` and its ancestors, up to nodes that are marked or already differentiated."""
    inner_nodes, boundary, stack = set(), set(), [source]
    while stack:
        node = stack.pop()
        if node._op is None or node in inner_nodes:
            continue
        if node._grad is not None or _get_unreported_conversion(node):
            boundary.add(node)
        else:
            inner_nodes.add(node)
            stack.extend(operand for operand in node._inputs if operand is not None)
    leaf_uses = dict(_iterate_leaf_uses(inner_nodes))
    if source._op is None:
        data = source._get_raw_data()
        leaf_uses[source] = data if isinstance(data, Tracked) else take_snapshot(data)
    _expire_updated(leaf_uses.items(), is_backward=False)

    if not leaf_uses and all(node._grad is not None for node in boundary):
        conversion.source_time = 0  # it reads no leaf, so it must not delay an expiry
    source_time = conversion.source_time
    previous = {node: _get_unreported_conversion(node) for node in (*boundary, *leaf_uses)}
    is_counted = bool(previous.get(source)) and get_metadata(source).conversion.is_source
    conversion.pending_count -= is_counted
    for other in filter(None, set(previous.values())):
        other.merge(conversion)
        conversion = other
    for node in (*inner_nodes, *boundary):
        if node is source or not previous.get(node):
            get_metadata(node).conversion = ConversionMark(conversion, is_source=node is source)
    for leaf, data in leaf_uses.items():
        if not previous[leaf] or source_time >= conversion.source_time:
            get_metadata(leaf).conversion = ConversionMark(conversion, data)
    _state.conversions.add(ref(conversion, _state.conversions.discard))


def _get_unreported_conversion(node: TapeNode) -> Conversion | None:
    conversion = _get_conversion(node)
    return conversion if conversion and conversion.reported_at is None else None


def _iterate_leaf_uses(nodes: Iterable[TapeNode]) -> Iterator[tuple[TapeNode, Any]]:
    """Yield each trainable leaf that is an operand of `nodes`, with the data that forward saw."""
    for node in nodes:
        for operand, saved in zip(node._inputs, node._saved, strict=False):
            if operand is not None and operand._op is None and operand.requires_grad:
                yield operand, saved


def _expire_updated(leaf_uses: Iterable[tuple[TapeNode, Any]], is_backward: bool) -> None:
    """Expire the conversions that were computed from other leaf data than `leaf_uses` have."""
    outcomes: dict[Conversion, set[bool]] = {}
    for leaf, data in leaf_uses:
        if conversion := _get_conversion(leaf):
            outcomes.setdefault(conversion, set()).add(_is_unchanged(leaf, data))
    for conversion, unchanged in outcomes.items():
        # An optimiser step follows a backward pass, and skips the leaves whose gradient is zero.
        is_from_earlier_step = conversion.source_time < _state.last_backward_time
        if False in unchanged and (is_from_earlier_step or is_backward and True not in unchanged):
            conversion.pending_count = 0


def _is_unchanged(leaf: TapeNode, data: Any) -> bool:
    previous = get_metadata(leaf).conversion.leaf_data
    if previous is data or isinstance(previous, Tracked) or isinstance(data, Tracked):
        return True
    # A float32 leaf is saved as float64 by an operation that promotes it.
    return are_bitwise_equal(leaf.dtype.type(previous), leaf.dtype.type(data))


def _may_contain_float(node: TapeNode, conversion: Conversion) -> bool:
    is_rebuilt = conversion.reported_at is not None and node._created_at >= conversion.reported_at
    if node._created_at < conversion.time or is_rebuilt:
        return False
    return any(
        operand is None or (operand._op is None and _get_conversion(operand) is not conversion)
        for operand in node._inputs
    )
