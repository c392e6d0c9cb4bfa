"""Every primitive has a translation or a refusal, and every translation gives the eager result."""

import operator
import re

import numpy as np
import pytest
from scipy import special

import tinygrad_ml as tg
from tests.engine.op_samples import CASES
from tests.engine.random_programs import generate_program
from tests.export.runtimes import BATCH_SIZES, ONNXRUNTIME_PYTHON, draw_normal
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.export.elementwise import ELEMENTWISE_TRANSLATIONS
from tinygrad_ml.export.structural import STRUCTURAL_TRANSLATIONS
from tinygrad_ml.export.translation import REFUSALS

FLOAT_DTYPES = (np.float32, np.float64)
TOLERANCES = {np.float32: 1e-5, np.float64: 1e-7}
# ONNX Runtime gets every sample. The slower reference evaluator gets the last of each operation.
SAMPLES = [case for case in CASES if case.is_compilable and case.make_inputs()]
SAMPLES = SAMPLES if ONNXRUNTIME_PYTHON else [*{case.name: case for case in SAMPLES}.values()]
SEEDS = range(150 if ONNXRUNTIME_PYTHON else 12)


def is_refusal_of_primitive(error):
    match = re.search(r"'(\w+)' has no translation: ", str(error))
    return match is not None and match[1] in REFUSALS


def export_sample(export, case, inputs, axes):
    """Pass the inputs by name, because a tuple of scalars would be one array."""

    def function(**inputs):
        return case.call(case.get_function(tg), inputs.values())

    example, batch_axis = ({f"x{i}": x for i, x in enumerate(items)} for items in (inputs, axes))
    return export(function, example, batch_axis=batch_axis)


def test_every_primitive_has_a_translation_or_a_refusal():
    translated = {*ELEMENTWISE_TRANSLATIONS, *STRUCTURAL_TRANSLATIONS}
    inlined = {name for name, op in primitives.REGISTRY.items() if op.inlined}
    assert translated | inlined | set(REFUSALS) == set(primitives.REGISTRY)
    assert translated.isdisjoint(REFUSALS)


@pytest.mark.parametrize("case", SAMPLES, ids=str)
def test_sample_matches_eager_code_or_names_a_refused_primitive(case, export):
    def function(*inputs):
        return case.call(case.get_function(tg), inputs)

    for dtype in FLOAT_DTYPES if ONNXRUNTIME_PYTHON else [FLOAT_DTYPES[len(case.name) % 2]]:
        inputs = case.make_inputs(dtype)
        try:
            file = export_sample(export, case, inputs, [None] * len(inputs))
        except tg.CompileError as error:
            assert is_refusal_of_primitive(error), error
        else:
            file.assert_matches(function, *inputs, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("case", SAMPLES[:: 1 if ONNXRUNTIME_PYTHON else 5], ids=str)
def test_sample_with_a_dynamic_first_axis_is_right_at_every_size_or_refused(case, export):
    def function(*inputs):
        return case.call(case.get_function(tg), inputs)

    inputs = case.make_inputs()
    axes = [0 if x.shape[:1] == inputs[0].shape[:1] != (0,) else None for x in inputs]
    try:
        file = export_sample(export, case, inputs, axes)
    except tg.CompileError as error:
        assert re.search(r"cannot export to ONNX: .*\n  at .*\.py, line \d+", str(error), re.S)
        return
    for size in (*BATCH_SIZES, None):
        resized = [
            x if None in (axis, size) or not x.ndim else x.take(range(size), 0, mode="wrap")
            for x, axis in zip(inputs, axes, strict=True)
        ]
        try:
            with np.errstate(all="ignore"):
                function(*resized)
        except ValueError, IndexError:
            assert size is not None
        else:
            file.assert_matches(function, *resized, tolerance=1e-7, may_squeeze=size in (1, None))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program_and_its_gradient_match_at_every_batch_size(seed, export):
    dtype = FLOAT_DTYPES[seed % 2]
    program, inputs = generate_program(seed, dtype=dtype)
    function = tg.vmap(tg.value_and_grad(lambda inputs: program(*inputs)))
    file = export(function, (tuple([x[None] for x in inputs]),))
    for size in BATCH_SIZES:
        batch = tuple([np.stack([x * dtype(1 + 1e-7 * n) for n in range(size)]) for x in inputs])
        file.assert_matches(function, batch, tolerance=10 * TOLERANCES[dtype])


NUMPY_NAMES = "expm1 log1p tan arcsin arccos arctan sinh cosh sign"
SCIPY_NAMES = "erf erfc erfcx ndtr log_ndtr expit"
COMPOSED_FUNCTIONS = {name: getattr(np, name) for name in NUMPY_NAMES.split()}
COMPOSED_FUNCTIONS |= {name: getattr(special, name) for name in SCIPY_NAMES.split()}


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("name", COMPOSED_FUNCTIONS)
def test_function_keeps_its_relative_accuracy_at_extremes(name, dtype, export):
    magnitudes = np.r_[0, np.geomspace(1e-20, 8, 150), np.linspace(0.01, 1, 100), 25, 1e6, np.inf]
    x = np.r_[magnitudes, -magnitudes, np.nan].astype(dtype)
    with np.errstate(all="ignore"):
        expected = COMPOSED_FUNCTIONS[name](x.astype(np.float64)).astype(dtype)
    (actual,) = export(COMPOSED_FUNCTIONS[name], x, batch_axis=None).run(x)
    tolerance = 2e-5 if dtype is np.float32 else 1e-11
    np.testing.assert_allclose(actual, expected, tolerance, 100 * np.finfo(dtype).tiny)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_binary_functions_match_at_zeros_infinities_and_nan(dtype, export):
    def function(a, b):
        return [f(a, b) for f in (np.arctan2, np.mod, np.floor_divide, np.maximum, np.power)]

    values = np.array([0.0, -0.0, 1, -1, 2.5, -7, np.inf, -np.inf, np.nan], dtype)
    inputs = (values[:, None], values)
    export(function, inputs, batch_axis=None).assert_matches(function, *inputs)


def test_reductions_and_sorts_treat_nan_as_numpy_does(export):
    def function(x):
        return x.max(1), x.min(1), x.argmax(1), tg.sort(x), tg.argsort(x), tg.median(x, 1)

    x = np.array([[1, np.nan, 3, 0], [np.nan, np.inf, 2, 2], [2, 1, 2, -np.inf]], np.float32)
    export(function, x).assert_matches(function, x)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
)
def test_integer_operations_match_with_overflow_and_zero_divisors(dtype, export):
    operations = [
        "add",
        "mul",
        "floordiv",
        "mod",
        "rshift",
        "and_",
        "or_",
        "xor",
        "lt",
        "le",
        "eq",
        "ne",
    ]

    def function(a, b):
        results = [getattr(operator, name)(a, b) for name in operations]
        results += [~a, abs(a), tg.maximum(a, b), tg.where(a > b, a, b), a.T @ a, tg.pad(a, 1)]
        results += [] if dtype == "bool" else [a - b, -a, a ** (b & 71), tg.sign(a)]
        return [*results, a.sum(0), a.max(0), a.cumsum(0), tg.sort(a, 0), a.astype(np.float32)]

    values = np.array([0, 1, -1, 2, -7, 100, 127, 64]).astype(dtype)
    inputs = (values[:, None], values)
    export(function, inputs, batch_axis=(0, None)).assert_matches(function, *inputs)


def test_large_integers_stay_exact(export):
    def function(x):
        return x.sum(), x.max(), x.cumsum(), x * 3, x // 7, x**3, x @ x, x.astype(np.uint64) < 5

    x = np.array([2**60 + 1, -(2**55) - 3, 2**60 + 2, 4])
    export(function, x).assert_matches(function, x)


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(side, export):
    def function(x):
        return np.searchsorted(np.array([-1.0, 0, 0, 0.5, 2]), x, side)

    x = np.array([-3, -1, 0, 0.2, 2, 5, np.nan])
    export(function, x).assert_matches(function, x)


@pytest.mark.parametrize("key", np.s_[::2, ::-1, 1:, -2::-3], ids=str)
def test_gradient_of_a_slice(key, export):
    function = tg.grad(lambda x: tg.sin(x[:, key]).sum())
    export(function, draw_normal(2, 7)).assert_matches(function, draw_normal(5, 7))
