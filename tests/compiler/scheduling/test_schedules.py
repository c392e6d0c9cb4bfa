"""Layouts, aliasing, tiles and stages. Accesses are checked by enumerating their offsets."""

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler.graphs import (
    AVX512,
    make_training_step,
    schedule_function,
)
from tinygrad_ml import nn
from tinygrad_ml.compiler.ir.kernels import Buffer
from tinygrad_ml.compiler.passes import views
from tinygrad_ml.compiler.scheduling.candidates import list_layouts

X = np.ones((40, 24), np.float32)


def list_offsets(offset, sizes, strides):
    return offset + sum(n * s for n, s in zip(np.indices(sizes, sparse=True), strides, strict=True))


def schedule_mlp_step(*sizes, batch_size):
    step = make_training_step(nn.MLP(sizes[0], sizes[1:]))
    return schedule_function(
        step, np.zeros((batch_size, sizes[0]), np.float32), np.zeros(batch_size, int)
    )


@pytest.mark.parametrize("seed", range(60))
def test_view_addresses_same_elements_in_any_layout(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 7, rng.integers(1, 4)).tolist())
    slices = tuple(slice(rng.choice([None, 1]), None, rng.choice([1, 2, -1])) for _ in shape)
    data, buffer = np.arange(np.prod(shape)).reshape(shape), Buffer(shape, np.dtype("f4"))
    expected, view = data[slices], views.slice_view(buffer.get_full_access(), shape, slices)
    if flat := views.reshape_view(view, expected.shape, (expected.size,)):
        expected, view = expected.ravel(), flat
    layout_count = 0
    for layout in list_layouts(shape, 4, 64):
        memory = np.full(Buffer(shape, buffer.dtype, layout=layout).extent, -1)
        memory[list_offsets(0, shape, layout)] = data
        if resolved := views.map_to_layout(view, expected.shape, layout):
            np.testing.assert_array_equal(
                memory[list_offsets(resolved[0], expected.shape, resolved[1])], expected
            )
            layout_count += 1
    assert layout_count


def test_weight_update_is_in_place_and_fused_with_its_gradient():
    program = schedule_mlp_step(24, 40, 5, batch_size=16)
    updates = [k for k in program.kernels if "sqrt" in [s.op for s in k.statements] and k.sizes[1:]]
    assert [kernel.statements[0].op for kernel in updates] == ["dot", "dot"]
    ports = program.port_buffers
    assert all(
        program.buffer_assignment[buffer] in ports
        for kernel in updates
        for buffer in kernel.stored_buffers
    )


def test_no_port_is_written_before_the_last_check():
    program = schedule_mlp_step(24, 40, 5, batch_size=16)
    last = max(n for n, k in enumerate(program.kernels) if k.statements[-1].op == "check")
    early = {
        program.buffer_assignment[buffer]
        for k in program.kernels[: last + 1]
        for buffer in k.stored_buffers
    }
    assert not early & program.port_buffers


def test_tiles_fit_in_registers():
    tilings = [
        k.tiling for k in schedule_mlp_step(300, 200, 10, batch_size=100).kernels if k.reduction
    ]
    assert 16 <= max(t.row_count * t.column_count for t in tilings) <= AVX512.register_count - 3


def test_long_chain_reuses_allocations():
    def apply_layers(x):
        for _ in range(30):
            x = tg.tanh(x @ np.eye(24, dtype=np.float32))
        return x

    assert len(set(schedule_function(apply_layers, X).buffer_assignment.values())) <= 3
