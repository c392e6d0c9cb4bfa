"""Vector loads and stores.

Every buffer is followed by `SLACK_BYTES` readable bytes, so a load may overrun its last element by
up to one vector. Stores, and loads from the caller's memory, are masked instead.
"""

from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.compiler.codegen.builder import (
    I32,
    I64,
    VOID,
    Builder,
    Operand,
    Reg,
    Type,
    get_element_type,
    make_constant,
)
from tinygrad_ml.compiler.ir.kernels import Buffer


class Lanes(NamedTuple):
    """A vector's width, and the mask of its active lanes, which is None if all are active."""

    width: int
    mask: Reg | None = None
    is_full: Reg | None = None  # whether all are active, if that is known only at run time


def make_tail_mask(b: Builder, width: int, start: Operand, stop: Operand) -> Lanes:
    """Return the lanes of a vector at index `start` whose indices are below `stop`."""
    if isinstance(start, Reg) or isinstance(stop, Reg):
        count = b.convert("trunc", b.intrinsic("smin", b.op("sub", stop, start), width), "i32")
        lane_indices = make_constant(Type("i32", width), range(width))
        mask = b.compare("slt", lane_indices, b.splat(count, width))
        return Lanes(width, mask, b.compare("eq", count, width))
    is_active = [lane < stop - start for lane in range(width)]
    return Lanes(width, None if all(is_active) else make_constant(Type("i1", width), is_active))


def get_storage_type(dtype: np.dtype[Any]) -> str:
    return "i8" if dtype.kind == "b" else get_element_type(dtype)


def make_literal(buffer: Buffer, lane_count: int) -> Reg:
    type = Type(get_element_type(buffer.dtype), lane_count)
    return make_constant(type, buffer.constant_data.item())


def load_vector(
    b: Builder,
    pointer: Reg,
    dtype: np.dtype[Any],
    stride: int,
    lanes: Lanes,
    allow_overrun: bool = True,
) -> Reg:
    """Load from `pointer`, which is that of the first lane or a vector with one for each lane."""
    type = Type(get_storage_type(dtype), lanes.width)
    is_scalar_pointer = pointer.type.lane_count == 1
    if lanes.width == 1 or (stride == 0 and is_scalar_pointer):
        value = b.splat(b.load(Type(type.element), pointer), lanes.width)
    elif stride == 1 and is_scalar_pointer and (allow_overrun or lanes.mask is None):
        value = b.load(type, pointer)
    else:
        if stride != 1 and is_scalar_pointer:
            pointer = _make_lane_pointers(b, pointer, dtype, stride, lanes.width)
        operation = "load" if pointer.type.lane_count == 1 else "gather"
        name = f"llvm.masked.{operation}.{type.mangled_name}.{pointer.type.mangled_name}"
        alignment, passthrough = make_constant(I32, 1), make_constant(type, 0)
        value = b.call(type, name, pointer, alignment, _get_mask(lanes), passthrough)
    return b.compare("ne", value, 0) if dtype.kind == "b" else value


def store_vector(
    b: Builder, value: Reg, pointer: Reg, dtype: np.dtype[Any], stride: int, lanes: Lanes
) -> None:
    if dtype.kind == "b":
        value = b.convert("zext", value, "i8")
    if lanes.width == 1 or (stride == 1 and lanes.mask is None):
        b.store(value, pointer)
        return
    if stride != 1:
        pointer = _make_lane_pointers(b, pointer, dtype, stride, lanes.width)
    operation = "store" if stride == 1 else "scatter"
    name = f"llvm.masked.{operation}.{value.type.mangled_name}.{pointer.type.mangled_name}"
    b.call(VOID, name, value, pointer, make_constant(I32, 1), _get_mask(lanes))


def advance_pointer(
    b: Builder, pointer: Reg, dtype: np.dtype[Any], index: Operand, stride: int
) -> Reg:
    """Return `pointer` advanced by `index * stride` elements."""
    if stride == 0:
        return pointer
    if not isinstance(index, Reg):
        index *= stride
    elif stride != 1:
        index = b.op("mul nsw", index, stride)
    return b.gep(pointer, index, get_storage_type(dtype))


def clamp_index(b: Builder, index: Operand, maximum: int) -> Operand:
    if isinstance(index, Reg):
        return b.intrinsic("smin", index, make_constant(I64, maximum))
    return min(index, maximum)


def _make_lane_pointers(
    b: Builder, pointer: Reg, dtype: np.dtype[Any], stride: int, lane_count: int
) -> Reg:
    offsets = make_constant(Type("i64", lane_count), [lane * stride for lane in range(lane_count)])
    return b.gep(pointer, offsets, get_storage_type(dtype))


def _get_mask(lanes: Lanes) -> Reg:
    return lanes.mask or make_constant(Type("i1", lanes.width), 1)
