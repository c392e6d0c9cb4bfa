"""Partitions, stages and tasks. Races are found by enumerating each task's bytes."""

from collections import defaultdict

import numpy as np
import pytest

import tinygrad_ml as tg
from tests.compiler.graphs import make_random_network, make_training_step, schedule_function
from tests.compiler.scheduling.test_schedules import list_offsets, schedule_mlp_step
from tests.compiler.threads import force_thread_count, randomize_partitions
from tests.engine.random_programs import generate_program
from tinygrad_ml import nn
from tinygrad_ml.compiler.ir.kernels import IndexRange
from tinygrad_ml.compiler.scheduling.tasks import distribute_tasks


def list_accessed_elements(kernel, statement, access, start, stop):
    """Return the offsets that `access` reaches for the parallel indices `start` to `stop`."""
    if statement.is_indirect_access(access) and statement.op == "gather":
        return np.arange(access.buffer.extent)
    sizes = statement.loop_sizes[: len(access.strides)]
    offsets = np.broadcast_to(list_offsets(access.offset, sizes, access.strides), sizes)
    offsets = np.moveaxis(offsets, kernel.parallel_axes, range(len(kernel.parallel_axes)))
    offsets = offsets.reshape(kernel.parallel_size, -1)[start:stop]
    if statement.is_indirect_access(access):
        stride, row_count = statement.static_params
        offsets = np.add.outer(offsets, stride * np.arange(row_count))
    return offsets.ravel()


def iter_accessed_bytes(program, task):
    for kernel in task.group.kernels:
        scale, remainder = divmod(kernel.parallel_size, task.group.index_range.size)
        assert remainder == 0
        for is_write, uses in ((False, kernel.iter_reads()), (True, kernel.iter_writes())):
            for statement, access in uses:
                bounds = (task.start * scale, task.stop * scale)
                elements = list_accessed_elements(kernel, statement, access, *bounds)
                assert elements.min() >= 0 and elements.max() < access.buffer.extent
                size = access.buffer.dtype.itemsize
                offsets = np.add.outer(size * elements, np.arange(size)).ravel()
                yield program.get_allocation(access.buffer), is_write, offsets


def assert_no_data_race(program, thread_count):
    for stage in program.parallel_stages:
        readers, writers = {}, {}  # for each byte: 0, the only task's number, or -1 for several
        tasks = [task for queue in distribute_tasks(stage, thread_count) for task in queue]
        for number, task in enumerate(tasks, 1):
            for allocation, is_write, offsets in iter_accessed_bytes(program, task):
                read_by = readers.setdefault(allocation, np.zeros(allocation.nbytes, np.int16))
                written_by = writers.setdefault(allocation, np.zeros(allocation.nbytes, np.int16))
                assert np.isin(written_by[offsets], (0, number)).all(), str(program)
                is_exclusive = np.isin(read_by[offsets], (0, number))
                assert is_exclusive.all() or not is_write, str(program)
                (written_by if is_write else read_by)[offsets] = np.where(is_exclusive, number, -1)


@pytest.mark.parametrize("seed", range(12))
def test_tasks_of_a_stage_have_no_data_race(seed):
    model, x, y = make_random_network(seed)
    function, inputs = generate_program(seed)
    with randomize_partitions(seed):
        for program in (
            schedule_function(make_training_step(model), x, y),
            schedule_function(tg.grad(function), *inputs),
        ):
            assert program.parallel_stages
            assert_no_data_race(program, 2 + seed % 3)


@pytest.mark.parametrize("thread_count", [1, 2, 3, 7, 64])
def test_tasks_cover_each_index_range_once(thread_count):
    for stage in schedule_mlp_step(300, 200, 100, 10, batch_size=250).parallel_stages:
        queues, ranges = distribute_tasks(stage, thread_count), defaultdict(list)
        assert 0 < len(queues) <= thread_count and all(queues)
        for group, start, stop in [task for queue in queues for task in queue]:
            assert start < stop and start % group.index_range.alignment == 0
            ranges[group] += range(start, stop)
        assert all(sorted(ranges[g]) == list(range(g.index_range.size)) for g in stage)


@pytest.mark.parametrize("seed", range(20))
def test_coarsened_range_has_the_common_boundaries(seed):
    def list_boundaries(index_range):
        return {i / index_range.size for i in range(0, *index_range)}

    rng = np.random.default_rng(seed)
    first, second = (
        IndexRange(12 * int(rng.integers(1, 30)), int(rng.integers(1, 9))) for _ in "ab"
    )
    assert list_boundaries(first.coarsen(second)) == list_boundaries(first) & list_boundaries(
        second
    )


def test_only_large_programs_are_parallel():
    assert not schedule_mlp_step(2, 16, 16, 2, batch_size=100).parallel_stages
    assert schedule_mlp_step(784, 128, 10, batch_size=64).parallel_stages


def test_independent_small_kernels_run_on_different_threads():
    def apply_layers(x, w):
        for _ in range(3):
            x = np.tanh(x @ w)
        return x

    inputs = [np.ones((12, 48), np.float32) for _ in range(32)]
    program = schedule_function(
        lambda inputs, w: [apply_layers(x, w) for x in inputs],
        inputs,
        np.ones((48, 48), np.float32),
    )
    assert max(len(distribute_tasks(stage, 8)) for stage in program.parallel_stages) == 8


def test_long_chain_of_small_kernels_is_serial():
    def apply_layers(x, w):
        for _ in range(200):
            x = np.tanh(w @ x)
        return x

    x, w = np.ones(64, np.float32), np.ones((64, 64), np.float32)
    assert not schedule_function(apply_layers, x, w).parallel_stages


def test_kernels_share_tasks_across_reshapes():
    def compute(x):
        rows = np.tanh(x).reshape(64 * 32, 64)
        heads = np.exp(rows - rows.max(axis=1, keepdims=True)).reshape(64, 32, 4, 16)
        return np.sin(heads / heads.sum(axis=3, keepdims=True))

    (stage,) = schedule_function(compute, np.ones((64, 32, 64), np.float32)).parallel_stages
    assert len(stage) == 1 and stage[0].index_range.size >= 64


def test_convolution_weight_gradient_has_many_tasks():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Flatten())
    x, y = np.ones((64, 4, 20, 20), np.float32), np.zeros(64, int)
    program = schedule_function(make_training_step(model), x, y)
    total_cycles = sum(kernel.tiling.cycles for kernel in program.kernels)
    large_kernels = [k for k in program.kernels if k.tiling.cycles > total_cycles / 10]
    assert sum(bool(kernel.reduction) for kernel in large_kernels) >= 2
    assert all(kernel.parallel_size >= 16 for kernel in large_kernels)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, bool])
@pytest.mark.parametrize("reduce", [np.sum, np.max])
@pytest.mark.parametrize("axis", [None, (0, 1), (0, 2)])
def test_split_reduction_matches_numpy(dtype, reduce, axis):
    x = np.random.default_rng(0).integers(-99, 2, size=(1200, 20, 18)).astype(dtype)
    compiled = tg.jit(lambda x: reduce(x, axis=axis))
    with force_thread_count(3):
        actual = compiled(x)
    expected = reduce(x, axis=axis, dtype=np.float64) if reduce is np.sum else reduce(x, axis=axis)
    assert "parallel on axes" in compiled.kernels()
    np.testing.assert_array_equal(actual, expected.astype(np.result_type(actual)))
