"""Records one primitive in a trace, with the shape and dtype that NumPy would give its result."""

from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.types import Array, Shape
from tinygrad_ml.engine.tracing import inference
from tinygrad_ml.engine.tracing.builder import GraphBuilder, SupportPredicate
from tinygrad_ml.engine.tracing.errors import make_unsupported_error
from tinygrad_ml.engine.tracing.graph import Node, make_constant
from tinygrad_ml.engine.tracing.tracer import Tracer, get_operand_type

_VIEW_OPS = ("reshape", "transpose", "slice", "windows")
_PROMOTING_OPS = ("matmul", "contract", "join", "sum", "cumsum")
_ARITHMETIC_OPS = ("add", "subtract", "multiply", "negative", "power")


def record_primitive(builder: GraphBuilder, op: Primitive, args: tuple[Any, ...]) -> Array:
    if op is primitives.cast:  # hot path: every operand of every Value is cast
        node, dtype = args[0].node, args[1]
        return (
            Tracer(node, builder)
            if node.dtype is dtype
            else _record_cast(builder, args[0], np.dtype(dtype))
        )
    if not primitives.is_built_in(op):
        return _record_user_primitive(builder, op, args)
    if op.inlined:
        return op.forward(*args)
    if op.elementwise:
        return _record_elementwise(builder, op, args)
    return _record_structural(builder, op, args[: len(op.vjp_rules)], args[len(op.vjp_rules) :])


def _record_user_primitive(builder: GraphBuilder, op: Primitive, args: tuple[Any, ...]) -> Tracer:
    nodes = [builder.to_node(operand) for operand in args[: len(op.vjp_rules)]]
    static_params, hook = args[len(nodes) :], mode.user_primitive_hook
    with hook(op, static_params) if hook else nullcontext():
        shape, dtype = inference.infer_result_type(op, nodes, static_params)
    node = Node("callback", tuple(nodes), (op, *static_params), shape, dtype)
    return Tracer(builder.add_node(node), builder, is_array=True)


def _record_cast(builder: GraphBuilder, x: Tracer, dtype: np.dtype[Any]) -> Tracer:
    """Cast `x` as NumPy does: an out-of-range float wraps around, where LLVM would saturate."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return Tracer(builder.cast(x.node, dtype), builder)
    wide: np.dtype[Any] = np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    low = float(np.iinfo(wide).min)
    high = max(-low, np.iinfo(dtype).max + 1.0)
    result = Tracer(builder.cast(builder.cast(x.node, wide), dtype), builder)
    if dtype == np.uint64:
        result = primitives.where(x < 0, result, Tracer(builder.cast(x.node, dtype), builder))
    with np.errstate(invalid="ignore"):  # these results depend on the processor
        below, above, nan = np.array([-np.inf, np.inf, np.nan], x.dtype).astype(dtype)
    outside = primitives.where(x < low, below, primitives.where(x >= high, above, nan))
    return primitives.where((x >= low) & (x < high), result, outside)


def _record_elementwise(builder: GraphBuilder, op: Primitive, args: tuple[Any, ...]) -> Tracer:
    operand_types = tuple(map(get_operand_type, args))
    if (
        op.name in inference.COMPARISON_OPS
        and (result := _compare_integers(builder, op, args, operand_types)) is not None
    ):
        return result
    is_square = op is primitives.power and type(args[1]) is int and args[1] == 2
    if is_square and args[0].dtype == bool and (args[0].shape or args[0].is_array):
        args = (_record_cast(builder, args[0], np.dtype(np.int8)), 2)  # as np.square does
        operand_types = (args[0].dtype, int)
    dtypes, dtype, is_python_scalar, is_supported = _infer_signature(
        builder.is_supported_op, op, *operand_types
    )
    if op is primitives.power and dtype.kind == "i":
        exponent = as_operand(args[1])
        message = "an integer cannot be raised to the negative power {}: convert it to a float"
        primitives.check(exponent, exponent >= 0, ValueError, message)

    nodes: tuple[Node, ...] = ()
    shape: Shape = ()
    for arg in args:
        operand_dtype = dtypes[len(nodes)]
        has_operand_dtype = type(arg) is Tracer and arg.node.dtype is operand_dtype
        node = arg.node if has_operand_dtype else builder.to_node(arg, operand_dtype)
        nodes += (node,)
        if node.shape != shape:
            shape = inference.broadcast_shapes(shape, node.shape)
    name, static_params = (op.name, ()) if is_supported else ("callback", (op,))
    builder.nodes.append(node := Node(name, nodes, static_params, shape, dtype))
    return Tracer(node, builder, is_python_scalar)


def _compare_integers(
    builder: GraphBuilder, op: Primitive, args: tuple[Any, ...], operand_types: tuple[Any, ...]
) -> Tracer | None:
    """Compare integers that have no common dtype, exactly. Return None for other operands."""
    categories = [np.dtype(kind).kind for kind in operand_types]
    if "f" in categories:
        return None
    for position, (operand, other) in enumerate((args, args[::-1])):
        is_uint64 = operand_types[1 - position] == np.uint64
        if type(operand) is int:
            limits = np.iinfo(np.uint64 if is_uint64 else np.int64)
            if not limits.min <= operand <= limits.max:  # every element then compares as 0 does
                outcome = op.forward(*[np.sign(operand) if arg is operand else 0 for arg in args])
                return builder.to_tracer(np.full(other.shape, outcome))
        elif is_uint64 and categories[position] == "i":
            operand = as_operand(operand)
            unsigned = [other, other]
            unsigned[position] = primitives.cast(operand, np.dtype(np.uint64))
            return primitives.where(
                operand < 0, op.forward(*[(-1, 0), (0, -1)][position]), op(*unsigned)
            )
    return None


@lru_cache(maxsize=4096)
def _infer_signature(
    is_supported_op: SupportPredicate, op: Primitive, *operand_types: Any
) -> tuple[tuple[Any, ...], np.dtype[Any], bool, bool]:
    """Return the operand dtypes, the result dtype, `is_python_scalar` and `is_supported`."""
    are_python_scalars = all(type(kind) is type for kind in operand_types)
    if are_python_scalars and op.name in _ARITHMETIC_OPS:  # True + True is 2
        operand_types = tuple([int if kind is bool else kind for kind in operand_types])
    dtypes, dtype = inference.infer_elementwise_dtypes(op, *operand_types)
    if not inference.is_supported_dtype(dtype):
        raise make_unsupported_error(f"'{op.name}' on {dtypes[-1]}")
    is_python_scalar = are_python_scalars and dtype.char in "dlq" and op.name != "where"
    return dtypes, dtype, is_python_scalar, is_supported_op(op.name, dtypes[-1])


def _record_structural(
    builder: GraphBuilder, op: Primitive, operands: tuple[Any, ...], static_params: tuple[Any, ...]
) -> Tracer:
    nodes = [builder.to_node(operand) for operand in operands]
    if op is primitives.check:
        builder.add_node(Node("check", tuple(nodes), static_params, (), np.dtype(bool)))
        return Tracer(nodes[0], builder)
    shape, dtype = builder.infer_result_type(op, nodes, static_params)
    if op.name in _PROMOTING_OPS:
        nodes = [builder.cast(node, dtype) for node in nodes]
    name = op.name
    if not builder.is_supported_op(name, None):
        name, static_params = "callback", (op, *static_params)
    node = Node(name, tuple(nodes), static_params, shape, dtype) if all(shape) else None
    result = Tracer(builder.add_node(node or make_constant(np.zeros(shape, dtype))), builder)
    if op.name in _VIEW_OPS:
        result.mark_as_view(operands[0])
    return result
