"""Infers the shape and dtype of a primitive's result, where possible by running NumPy."""

from functools import lru_cache
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.graph import Node

# A dtype, or the type of a Python scalar, which adopts the other operand's dtype.
type OperandType = np.dtype[Any] | type
COMPARISON_OPS = ("less", "less_equal", "equal", "not_equal")

broadcast_shapes = lru_cache(maxsize=4096)(np.broadcast_shapes)


@lru_cache(maxsize=64)
def is_supported_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype.char in "fd")


def infer_elementwise_dtypes(
    op: Primitive, *operand_types: OperandType
) -> tuple[tuple[Any, ...], np.dtype[Any]]:
    """Return the dtypes to which `op` converts its operands, and the dtype of its result."""
    samples = [each(1) if isinstance(each, type) else np.ones(0, each) for each in operand_types]
    with np.errstate(all="ignore"):
        result = np.result_type(op.forward(*samples))
    if op.name == "where":
        return (np.dtype(bool), result, result), result
    if op.name not in COMPARISON_OPS:
        return (result,) * len(operand_types), result
    common = np.result_type(*samples)
    if common.kind in "iu" and common.itemsize < 8:
        common = np.dtype(np.int64)  # NumPy compares a uint8 with -1 or 300 without overflow
    return (common, common), result


def infer_result_type(
    op: Primitive, args: list[Node], static_params: tuple[Any, ...]
) -> tuple[Shape, Any]:
    """Return the result's shape and dtype, for a primitive that is not elementwise."""
    if op.shape_rule is not None:
        return op.shape_rule(*args, *static_params)
    dtype = np.result_type(*[arg.dtype for arg in args])
    if op.name == "matmul":
        a, b = args[0].shape, args[1].shape
        if a[-1] != b[-2]:
            raise ValueError(f"cannot multiply shapes {a} and {b}: {a[-1]} is not {b[-2]}")
        return (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]), dtype
    if op.name == "contract":
        sizes: dict[str, int] = {}
        for axis, size in zip(
            "".join(static_params[:2]), args[0].shape + args[1].shape, strict=True
        ):
            if sizes.setdefault(axis, size) != size:
                raise ValueError(f"cannot multiply shapes {args[0].shape} and {args[1].shape}")
        return tuple(sizes[axis] for axis in static_params[2]), dtype
    if op.name in ("unslice", "unwindows"):  # these are slow, and only VJP rules call them
        return static_params[-1], dtype
    with np.errstate(all="ignore"):
        try:
            result = op.forward(*[np.zeros(arg.shape, arg.dtype) for arg in args], *static_params)
        except np.linalg.LinAlgError:
            result = op.forward(*map(make_identity_sample, args), *static_params)
    return result.shape, result.dtype


def make_identity_sample(node: Node) -> Any:
    """Return an array of the type of `node`: identity matrices, or ones if it has under 2 axes."""
    if len(node.shape) < 2:
        return np.ones(node.shape, node.dtype)
    row_count, column_count = node.shape[-2:]
    return np.broadcast_to(np.eye(row_count, column_count, dtype=node.dtype), node.shape).copy()
