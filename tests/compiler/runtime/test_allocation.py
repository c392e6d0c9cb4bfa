from itertools import pairwise

import numpy as np

from tinygrad_ml.compiler.ir.kernels import Buffer
from tinygrad_ml.compiler.ir.target import SLACK_BYTES
from tinygrad_ml.compiler.runtime import allocation


def test_blocks_of_an_arena_are_zero_aligned_and_separated_by_slack():
    sizes = [4, 1 << 20, 1001, 3 << 20, 8]
    blocks = allocation.allocate_blocks(sizes)
    for (block, following), size in zip(pairwise(blocks), sizes, strict=False):
        assert following.address >= block.address + size + SLACK_BYTES
    for block, size in zip(blocks, sizes, strict=True):
        assert block.address % 64 == 0 and len(block) >= size + SLACK_BYTES and not block.any()
    buffer = Buffer((2,), np.dtype(np.float32), layout=(1,))
    assert allocation.view_block(blocks[-1], buffer, (2,)).base is blocks[-1]
