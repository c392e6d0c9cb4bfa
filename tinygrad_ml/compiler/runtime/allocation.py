"""Memory for generated code: aligned, and followed by the slack that its loads rely on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.compiler.ir.kernels import Buffer
from tinygrad_ml.compiler.ir.target import SLACK_BYTES, get_host_target
from tinygrad_ml.engine.core.types import Shape

_ALIGNMENT = get_host_target().cache_line_bytes  # so that threads' ranges start at a line
_HUGE_PAGE_BYTES = 1 << 21


class Block(np.ndarray[Any, Any]):
    """The bytes of one buffer. Kernels may use an array directly only if its `base` is a Block."""

    start: int  # the offset of the first aligned byte
    address: int  # the address of that byte


def allocate_block(nbytes: int) -> Block:
    block = Block(nbytes + SLACK_BYTES + _ALIGNMENT, np.uint8)
    block.fill(0)  # kernels compute on padding too, and subnormal garbage would slow them down
    unaligned_address = block.__array_interface__["data"][0]
    block.start = -unaligned_address % _ALIGNMENT
    block.address = unaligned_address + block.start
    return block


def allocate_blocks(sizes: list[int]) -> list[Block]:
    """Return a block of each of `sizes`, all of which will be freed together.

    Large ones share an arena, for which NumPy requests huge pages. That saves page faults at the
    first run, and TLB misses at every run.
    """
    spans = [nbytes + SLACK_BYTES + -nbytes % _ALIGNMENT for nbytes in sizes]
    if sum(spans) < _HUGE_PAGE_BYTES // 2:
        return [allocate_block(nbytes) for nbytes in sizes]
    page_count = -(-sum(spans) // _HUGE_PAGE_BYTES) + 1
    arena = np.zeros(page_count * _HUGE_PAGE_BYTES, np.uint8).view(Block)
    arena_address = arena.__array_interface__["data"][0]
    blocks, offset = [], -arena_address % _HUGE_PAGE_BYTES
    for span in spans:
        block = Block(span, np.uint8, arena, offset)
        block.start, block.address = 0, arena_address + offset
        blocks.append(block)
        offset += span
    return blocks


def get_byte_strides(buffer: Buffer, shape: Shape) -> Shape:
    """Return the strides of an array of `shape`, which is `buffer.shape` plus axes of size 1."""
    strides = iter(buffer.layout or ())
    return tuple([0 if size == 1 else next(strides) * buffer.dtype.itemsize for size in shape])


def allocate_array(buffer: Buffer, shape: Shape) -> Any:
    """Return new memory for `buffer` as an array, whose address is `array.base.address`."""
    return view_block(allocate_block(buffer.nbytes), buffer, shape)


def view_block(block: Block, buffer: Buffer, shape: Shape) -> NDArray[Any]:
    return np.ndarray(shape, buffer.dtype, block, block.start, get_byte_strides(buffer, shape))


def get_layout(array: NDArray[Any] | float | None) -> Shape | None:
    """Return the strides, in elements, of an array from `allocate_array`; else None."""
    if not isinstance(array, np.ndarray) or type(array.base) is not Block:
        return None
    return tuple([stride // array.itemsize for stride in array.strides])
