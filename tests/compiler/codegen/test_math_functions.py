"""The vectorised elementary functions against NumPy and SciPy in higher precision."""

import ctypes
import functools
import itertools
import math
from decimal import Decimal, localcontext

import llvmlite.binding as llvm
import numpy as np
import pytest
from scipy import special

from tinygrad_ml.compiler.codegen.builder import I64, PTR, Builder, Reg, Type, get_element_type
from tinygrad_ml.compiler.codegen.math_functions import MATH_EMITTERS, MAX_REDUCIBLE_ANGLE

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# The largest error allowed, in units in the last place.
VECTORIZED_MAX_ULPS = {
    "exp": 1.5,
    "expm1": 2.5,
    "log": 1.5,
    "log1p": 2,
    "tanh": 3.5,
    "sigmoid": 3,
    "normal_cdf": 4,
    "erf": 2,
    "erfc": 5,
    "sin": 3,
    "cos": 3,
}
MAX_ULPS = dict.fromkeys(MATH_EMITTERS, 3) | VECTORIZED_MAX_ULPS
BINARY_OPS = ("power", "arctan2")
DTYPES = (np.float32, np.float64)
# "host" has every feature of this CPU; "generic" has no AVX, FMA or SSE4.
TARGETS = [("host", 16), ("host", 1), ("generic", 4)]


def emit_test_module(names, dtype, lane_count):
    type = Type(get_element_type(np.dtype(dtype)), lane_count)
    functions, declarations = [], set()
    for name in names:
        b = Builder()
        with b.loop(0, Reg(I64, "%n"), lane_count) as index:
            out, *pointers = (b.gep(Reg(PTR, p), index, type.element) for p in ("%o", "%x", "%y"))
            operands = [b.load(type, pointer) for pointer in pointers[: 1 + (name in BINARY_OPS)]]
            b.store(MATH_EMITTERS[name](b, *operands), out)
        header = f"define void @run_{name}(i64 %n, ptr %o, ptr %x, ptr %y)"
        functions.append(f"{header} {{\n{b.get_body()}\nret void\n}}")
        declarations |= b.declarations
    return "\n".join([*declarations, *functions])


@functools.cache
def compile_engine(dtype, cpu, lane_count):
    module = llvm.parse_assembly(emit_test_module(MATH_EMITTERS, dtype, lane_count))
    module.verify()
    host = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(**(host if cpu == "host" else {}), jit=True)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def run_function(name, *operands, target=TARGETS[0]):
    size, dtype = len(operands[0]), operands[0].dtype.type
    padded = [np.resize(operand, size + -size % 16) for operand in operands]
    out = np.empty_like(padded[0])
    address = compile_engine(dtype, *target).get_function_address(f"run_{name}")
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)(address)
    function(len(out), out.ctypes.data, padded[0].ctypes.data, padded[-1].ctypes.data)
    return out[:size]


def compute_precise_normal_cdf(x, variance=1):
    """Sum the power series, with enough digits to absorb its cancellation in the tail."""
    if not abs(x) < 40 * variance**0.5:
        return special.ndtr(x / variance**0.5)
    with localcontext() as context:
        context.prec = 30 + int(x * x / 4 / variance)
        x = term = total = Decimal(float(x)) / Decimal(variance).sqrt()
        for n in itertools.count(3, 2):
            term *= x * x / n
            if total + term == total:
                break
            total += term
        return np.longdouble(
            str(Decimal("0.5") + total * (-x * x / 2).exp() / compute_sqrt_two_pi())
        )


@functools.cache
def compute_sqrt_two_pi():
    with localcontext() as context:
        context.prec = 450
        a, b, t = Decimal(1), Decimal("0.5").sqrt(), Decimal("0.25")
        for step in range(10):  # the Gauss-Legendre algorithm
            a, b, t = (a + b) / 2, (a * b).sqrt(), t - 2**step * ((a - b) / 2) ** 2
        return ((a + b) ** 2 / (2 * t)).sqrt()


def compute_sigmoid(x):
    """SciPy's has no subnormal results where longdouble is float64, as on Windows and macOS."""
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def compute_reference(name, *operands):
    is_double = operands[0].dtype == np.float64
    if name == "normal_cdf" and is_double:  # SciPy's loses hundreds of ulps in the tail
        return np.array([compute_precise_normal_cdf(float(x)) for x in operands[0]], np.longdouble)
    if name == "erfc" and is_double:
        tails = [compute_precise_normal_cdf(-float(x), variance=0.5) for x in operands[0]]
        return 2 * np.array(tails, np.longdouble)
    if name in ("erf", "erfc"):
        return getattr(special, name)(operands[0].astype(np.float64))
    functions = {"sigmoid": compute_sigmoid, "normal_cdf": special.ndtr}
    wide = [operand.astype(np.longdouble if is_double else np.float64) for operand in operands]
    return (functions.get(name) or getattr(np, name))(*wide)


def make_edge_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 2, 3, 1000, info.max, np.inf]
    return np.array([*sizes, *(-dtype(size) for size in sizes), np.nan], dtype)


def draw_samples(dtype, count, seed=0):
    """Draw random bit patterns, typical magnitudes, and each algorithm's worst cases."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    thresholds = np.log([info.max, info.tiny, info.smallest_subnormal])
    near_zero = rng.normal(size=count) * 2.0 ** rng.integers(-60, 0, count)
    random_bits = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    parts = [
        np.where(
            np.isnan(random_bits), np.nan, random_bits
        ),  # pow treats a signalling NaN specially
        *(rng.uniform(-size, size, count) for size in (1, 4, 15, 40, 800, 2 * MAX_REDUCIBLE_ANGLE)),
        rng.choice(thresholds, count) + rng.normal(size=count),
        rng.choice([-1, 0, 1], count) + near_zero,
        np.round(2 ** rng.uniform(0, 20, count)) * (math.pi / 2),
        rng.uniform(0, 2, count) * info.tiny,
    ]
    return np.concatenate([make_edge_values(dtype), *(part.astype(dtype) for part in parts)])


@functools.cache
@np.errstate(all="ignore")
def make_test_case(name, dtype):
    is_slow = name in ("normal_cdf", "erfc") and dtype == np.float64
    operands = [draw_samples(dtype, 60 if is_slow else 4000)]
    if name in BINARY_OPS:
        grid = np.meshgrid(make_edge_values(dtype), make_edge_values(dtype))
        pair = operands[0], np.random.default_rng(1).permutation(operands[0])
        operands = [np.append(corner, rest) for corner, rest in zip(grid, pair, strict=True)]
    return operands, compute_reference(name, *operands)


@np.errstate(all="ignore")
def compute_ulp_errors(result, exact):
    rounded = exact.astype(result.dtype)
    error = abs(result - exact) / np.spacing(
        np.minimum(abs(rounded), np.finfo(result.dtype).max * 0.75)
    )
    agrees = (result == rounded) | (np.isnan(result) & np.isnan(rounded))
    return np.where(agrees, 0, np.nan_to_num(error, nan=np.inf))


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", MATH_EMITTERS)
def test_within_a_few_ulps_over_the_whole_range(name, dtype, target):
    operands, exact = make_test_case(name, dtype)
    result = run_function(name, *operands, target=target)
    errors = compute_ulp_errors(result, exact)
    is_reference_wider = np.finfo(exact.dtype).eps < np.finfo(dtype).eps
    max_ulps = MAX_ULPS[name] + (0 if is_reference_wider else 2)
    assert errors.max() <= max_ulps, [operand[errors.argmax()] for operand in operands]
    zeros = exact == 0
    assert np.array_equal(np.signbit(result[zeros]), np.signbit(exact[zeros]))


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("exp", [0, -1000, 1000], [1, 0, np.inf]),
        ("expm1", [0, -1000, 1000], [0, -1, np.inf]),
        ("log", [1, 0], [0, -np.inf]),
        ("log1p", [0, -1], [0, -np.inf]),
        ("tanh", [0, -1000, 1000], [0, -1, 1]),
        ("sigmoid", [0, -1000, 1000], [0.5, 0, 1]),
        ("normal_cdf", [0, -1000, 1000], [0.5, 0, 1]),
        ("sin", [0, math.pi / 2], [0, 1]),
        ("cos", [0, math.pi], [1, -1]),
    ],
)
def test_special_values_are_exact(name, inputs, expected, dtype, target):
    assert run_function(name, np.array(inputs, dtype), target=target).tolist() == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_large_angle_does_not_affect_other_lanes(name, dtype):
    angles = np.random.default_rng(0).uniform(-10, 10, 1600).astype(dtype)
    expected = run_function(name, angles)
    angles[::16] = 1e30
    assert np.array_equal(
        run_function(name, angles).reshape(-1, 16)[:, 1:], expected.reshape(-1, 16)[:, 1:]
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("triple", ["aarch64-linux-gnu", "x86_64-linux-gnu"])
def test_baseline_cpus_need_no_libm_call(triple, dtype):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(
        emit_test_module(VECTORIZED_MAX_ULPS.keys() - {"sin", "cos"}, dtype, 4)
    )
    assembly = llvm.Target.from_triple(triple).create_target_machine().emit_assembly(module)
    assert "run_exp" in assembly
    assert not {"bl", "call", "callq"} & set(assembly.split())
