"""Kernel memory next to a protected page, so that an out-of-bounds access faults."""

import ctypes
import mmap
import sys
from unittest import mock

import numpy as np

from tinygrad_ml.compiler.ir.target import SLACK_BYTES
from tinygrad_ml.compiler.runtime import allocation

PAGE_BYTES = mmap.PAGESIZE
CANARY = 0xFF  # NaN as a float, so it propagates to any result that uses it
_PAGE_NOACCESS, _PROT_NONE = 1, 0  # Windows, POSIX


def protect_page(address):
    """Make every access to the page at `address` fault. Return whether that succeeded."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(PAGE_BYTES)
    if sys.platform == "win32":
        previous = ctypes.byref(ctypes.c_ulong())
        return ctypes.windll.kernel32.VirtualProtect(*page, _PAGE_NOACCESS, previous) != 0
    return ctypes.pythonapi.mprotect(*page, _PROT_NONE) == 0


def map_guarded_bytes(size, side):
    """Return a mapping, and the offset of `size` bytes with a guard page "before" or "after"."""
    padded_size = -(-size // PAGE_BYTES) * PAGE_BYTES
    options = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}  # private after a fork
    pages = mmap.mmap(-1, padded_size + 2 * PAGE_BYTES, **options)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    assert protect_page(start) and protect_page(start + PAGE_BYTES + padded_size)
    return pages, PAGE_BYTES if side == "before" else PAGE_BYTES + padded_size - size


def copy_with_guard_pages(array, side):
    copy = np.ndarray(array.shape, array.dtype, *map_guarded_bytes(array.nbytes, side))
    copy[...] = array
    return copy


class GuardPageAllocator:
    """In this context, kernels may read a buffer's slack, but not write it or read past it."""

    def __init__(self, side):
        self.side, self.slacks = side, []
        self.patch = mock.patch.multiple(
            allocation,
            allocate_block=self.allocate_block,
            allocate_blocks=lambda sizes: list(map(self.allocate_block, sizes)),
        )

    def allocate_block(self, size):
        block = allocation.Block(
            size + SLACK_BYTES, np.uint8, *map_guarded_bytes(size + SLACK_BYTES, self.side)
        )
        block.start, block.address = 0, block.__array_interface__["data"][0]
        block[:size], block[size:] = 0, CANARY
        self.slacks.append(block[size:])
        return block

    def __enter__(self):
        self.patch.start()

    def __exit__(self, *exc_info):
        self.patch.stop()
        assert all((slack == CANARY).all() for slack in self.slacks), (
            "out-of-bounds store into a buffer's slack"
        )
