"""A stored program is used only for the same graph and compiler, and gives the same bits."""

import dataclasses
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import engine
from tinygrad_ml.compiler import pipeline
from tinygrad_ml.compiler.ir.kernels import Buffer
from tinygrad_ml.compiler.ir.target import get_host_target
from tinygrad_ml.compiler.runtime import compile_cache, disk_cache, program_store, serialization
from tinygrad_ml.engine.tracing.graph import Graph, Port, make_constant

SCRIPT = """
import sys, numpy as np, tinygrad_ml as tg
from tinygrad_ml.compiler import pipeline
from tinygrad_ml.compiler.runtime import native

if sys.argv[1] == "second":
    pipeline.schedule_graph = native._generate_object_code = None
matrix, labels = np.eye(3) + 0.1, np.array([0, 2, 1, 0])

def compute_loss(x, labels):
    rows = tg.scan(lambda carry, row: (np.arctan(carry @ matrix + row),) * 2, np.zeros(3), x)[1]
    total = tg.while_loop(lambda y: y < 9, lambda y: 2 * y, np.abs(x).sum(), max_steps=9)
    solved = np.linalg.solve(matrix, np.sort(rows, axis=1).T).T
    return tg.nn.cross_entropy(solved, labels) * total

# The second graph shares kernels with the first, and the order differs between the processes.
functions = [tg.jit(compute_loss), tg.jit(tg.grad(compute_loss))]
x = np.linspace(-0.5, 0.5, 12).reshape(4, 3)
results = {f: f(x, labels) for f in functions[:: 1 if sys.argv[1] == "first" else -1]}
print(functions[0](x, labels).item().hex(), results[functions[1]].tobytes().hex())
print(functions[1].kernels())
try:
    functions[0](x, labels + 1)
except ValueError as error:
    print("raised", error)
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    compile_cache._compile_cached_program.cache_clear()
    return tmp_path / "cache"


def describe_constant(array):
    node = make_constant(array)
    return program_store.find_entry(Graph([node], [Port(None, node)]), get_host_target())


def test_second_process_compiles_nothing_and_gets_the_same_bits():
    expected, actual = (
        subprocess.check_output([sys.executable, "-c", SCRIPT, name], text=True)
        for name in ("first", "second")
    )
    assert actual == expected and "raised" in actual


def test_captured_data_is_in_the_key_but_not_on_disk(cache_directory, monkeypatch):
    def multiply(factors):
        compile_cache._compile_cached_program.cache_clear()
        return tg.jit(lambda x: x * factors)(np.ones(10_000))

    first, second = np.random.default_rng(0).random((2, 10_000))
    assert (multiply(first) == first).all() and (multiply(second) == second).all()
    monkeypatch.setattr(pipeline, "schedule_graph", None)
    assert (multiply(first.copy()) == first).all()
    sizes = [len(zlib.decompress(p.read_bytes()[32:])) for p in cache_directory.glob("*/*/*")]
    assert max(sizes) < first.nbytes / 2


def test_constants_that_compare_equal_have_different_keys():
    arrays = [0.0, -0.0, 0, False, np.float32(0), [0.0], [[0.0]], [0], np.zeros(2, np.float32)]
    assert len({describe_constant(array).description for array in arrays}) == len(arrays)


def test_key_depends_on_the_cpu_and_the_libraries(monkeypatch):
    graph, target = Graph([], []), get_host_target()
    targets = [
        target,
        dataclasses.replace(target, features=""),
        dataclasses.replace(target, cpu=""),
    ]
    keys = [program_store.find_entry(graph, each).description for each in targets]
    for module in (np, program_store.native.llvmlite):
        monkeypatch.setattr(module, "__version__", "99")
        keys.append(program_store.find_entry(graph, target).description)
    assert len(set(keys)) == 5


def test_key_depends_on_the_source(tmp_path, monkeypatch):
    source = Path(program_store.__file__).parent
    # `copy2` keeps the modification time, and Windows has no change time to reveal the copy.
    copy_file = shutil.copy if sys.platform == "win32" else shutil.copy2
    directory = shutil.copytree(source, tmp_path / "source", copy_function=copy_file)
    monkeypatch.setattr(program_store, "_SOURCE_DIRECTORIES", [directory])
    compute_digest = program_store._compute_source_digest.__wrapped__
    assert compute_digest() is None  # the files are newer than the running code
    monkeypatch.setattr(engine, "IMPORT_TIME_NS", 2**63)
    before = compute_digest()
    (directory / "driver.ll").write_text("; changed")
    assert compute_digest() not in (before, None) and before is not None


def test_round_trip_preserves_types_and_identity():
    buffer = Buffer((2,), np.dtype(np.int8), np.array([1, 2], np.int8))
    scalars = (1, True, 1.0, -0.0, None, "a", b"b", slice(1, None, -1), np.float32(0.1), [np.inf])
    data = {"scalars": scalars, buffer: [buffer, {buffer}, buffer.get_full_access()]}
    decoded = serialization.deserialize(serialization.serialize(data, {}), {})
    assert repr(decoded.pop("scalars")) == repr(scalars)
    ((key, (same, (member,), access)),) = decoded.items()
    assert key is same is member is access.buffer and repr(key) == repr(buffer)


@pytest.mark.parametrize("item", [abs, object(), np.array(["a"]), ValueError], ids=range(4))
def test_unknown_object_is_rejected(item):
    with pytest.raises(serialization.UnsupportedObjectError):
        serialization.serialize([item], {})


@pytest.mark.parametrize("tag", ["pathlib:Path", "tinygrad_ml.compiler.runtime.driver:Driver"])
def test_decoding_builds_only_records_of_the_compiler(tag):
    with pytest.raises(serialization.UnsupportedObjectError):
        serialization.deserialize(f'["{tag}"]'.encode(), {})
