"""NumPy's less common functions on ties, NaN and boundaries: eager, compiled and batched."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ml as tg
from tests.engine.finite_differences import assert_derivatives_match
from tinygrad_ml import Value

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAN, INF = np.nan, np.inf
TIES = np.array([[2.0, -1.0, 2.0, 0.0, 5.0, -0.0], [0.5, 3.0, 1.0, 1.0, -4.0, 3.0]])
GAPS = np.array([[2.0, NAN, -1.0, 7.0, NAN, 0.5], [NAN, NAN, NAN, 1.0, NAN, -NAN]])
EXTREMES = np.array([[-INF, -0.0, 0.0, INF, NAN, -NAN], [5e-324, -5e-324, 1e308, 1, 2, 3]])

# Each function takes one row of its data.
CALLS = {
    "nanmedian": (lambda x: np.nanmedian(x.reshape(3, 2), 1), GAPS),
    "nanquantile": (lambda x: np.nanquantile(x.reshape(2, 3), [0, 0.4, 1], 1, keepdims=True), GAPS),
    "nanpercentile": (lambda x: np.nanpercentile(x, 30), GAPS),
    "quantile with NaN": (lambda x: np.quantile(x.reshape(3, 2), [[0.0], [0.5]], 1), GAPS),
    "quantile of traced levels": (lambda x: np.quantile(x, abs(x) / 5), TIES),
    **{
        method: (lambda x, m=method: np.quantile(x, [0, 0.1, 0.3, 0.55, 0.8, 1], method=m), TIES)
        for method in ("lower", "higher", "midpoint", "nearest")
    },
    "top_k": (lambda x: [np.top_k(x, 5, mode=m)[0] for m in ("largest", "smallest")], GAPS),
    "partition": (lambda x: [np.partition(x, 2)[2], np.partition(x, -3)[:3].sum()], TIES),
    "argpartition": (lambda x: np.sort(x[np.argpartition(x, 3)[:3]]), TIES),
    "descending": (lambda x: np.argsort(x, descending=True, stable=True), GAPS),
    "piecewise": (lambda x: np.piecewise(x, [x < 1, x < 0], [np.exp, -1, np.log]), TIES),
    "piecewise of one condition": (lambda x: np.piecewise(x, x > 0, [np.power], 0.5), TIES),
    "piecewise of a scalar": (lambda x: np.piecewise(x[0], [x[0] > 1], [np.sin, np.cos]), TIES),
    "unwrap": (lambda x: [np.unwrap(x, period=2), np.unwrap(x, 4.5), np.unwrap(x * np.pi)], TIES),
    "unwrap with NaN": (np.unwrap, GAPS),
    "unwrap of integers": (lambda x: np.unwrap(x.astype(int), period=4), TIES),
    "ldexp": (lambda x: np.ldexp(x, np.array([2000, 5000, -2000, 9999, -1074, -9999])), EXTREMES),
    "histogram": (lambda x: [*np.histogram(x, 6), *np.histogram(x, 3, (-1, 2), True)], TIES),
    "histogram with edges": (lambda x: np.histogram(x, [-1, 1, 2], weights=np.cos(x)), GAPS),
    "histogram of one value": (lambda x: np.histogram(x[:1], 2), TIES),
    "bincount": (lambda x: np.bincount(abs(x).astype(int), x, minlength=6), TIES),
    "signbit": (lambda x: [np.signbit(x), np.isneginf(x), np.isposinf(x)], EXTREMES),
    "isin": (lambda x: [np.isin(x, [0, 1, NAN]), np.isin([3, 2], x, invert=True)], EXTREMES),
    "isin nothing": (lambda x: np.isin(x, []), TIES),
    "digitize": (lambda x: [np.digitize(x, [0, 1, 2], right) for right in (False, True)], EXTREMES),
    "digitize decreasing": (lambda x: np.digitize(x, np.sort(x)[::-2], right=True), TIES),
    "nanargmax": (lambda x: [np.nanargmax(x), np.nanargmin(x, keepdims=True)], GAPS),
    "unravel_index": (lambda x: np.unravel_index(np.argsort(x, stable=True), (2, 3), "F"), TIES),
    "lexsort": (lambda x: np.lexsort((-x, x > 0)), TIES),
    "matrix_rank": (lambda x: np.linalg.matrix_rank(np.outer(x, x) + np.outer(x**2, x**2)), TIES),
    "triu_indices_from": (lambda x: np.outer(x, x)[np.triu_indices_from(np.outer(x, x), 1)], TIES),
    "reduce": (lambda x: [f.reduce(x.reshape(2, 3)) for f in (np.add, np.logaddexp)], TIES),
    "accumulate": (lambda x: [f.accumulate(x) for f in (np.maximum, np.logaddexp)], TIES),
    "average": (lambda x: np.average(x.reshape(2, 3), 1, np.exp(x[:3]), returned=True), TIES),
    "traced where": (lambda x: [f(x, where=x > 0) for f in (np.sum, np.mean, np.std)], GAPS),
    "nanvar": (lambda x: np.nanvar(x.reshape(2, 3), 1, ddof=1), GAPS),
    "polydiv by a constant": (lambda x: np.polydiv(x, x[:1]), TIES),
}


def assert_leaves_close(actual, expected):
    for a, b in zip(tg.tree_leaves(actual), tg.tree_leaves(expected), strict=True):
        a, b = np.asarray(a.numpy() if isinstance(a, Value) else a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert_allclose(a.astype(float), b.astype(float), 1e-12, 1e-14)


@pytest.mark.parametrize("name", CALLS)
def test_values_and_tracers_match_numpy(name):
    function, rows = CALLS[name]
    expected = [function(row) for row in rows]
    assert_leaves_close([function(Value(row)) for row in rows], expected)
    assert_leaves_close(list(map(tg.jit(function), rows)), expected)
    stacked = [np.stack(leaves) for leaves in zip(*map(tg.tree_leaves, expected), strict=True)]
    assert_leaves_close(tg.vmap(function)(rows), stacked)
    assert_leaves_close(tg.vmap(function)(Value(rows)), stacked)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.nanquantile(np.where([0, 1, 0, 0, 0], NAN, x), [0.2, 0.9]),
        lambda x: np.quantile(x, tg.sigmoid(x[0])),
        lambda x: np.piecewise(x, [x > 0], [np.sqrt, lambda x: np.log(-x)]),
        lambda x: np.partition(x, 2),
        lambda x: np.unique(x),
        lambda x: np.unique(np.stack([x, -x]), axis=1),
        lambda x: np.unique_counts(x).values,
        lambda x: np.trim_zeros(x * [0, 1, 0, 1, 0]),
        lambda x: np.histogram(x, 3, density=True, weights=x * x)[0],
        lambda x: np.logaddexp.accumulate(x) * np.maximum.accumulate(x),
    ],
)
def test_first_and_second_derivatives(function):
    x = np.array([0.3, -1.2, 2.5, 0.9, -0.4])
    assert_derivatives_match(lambda x: np.sum(np.sin(np.cumsum(function(x)))), [x])


@pytest.mark.parametrize("x", [TIES, GAPS], ids=["ties", "NaN"])
def test_data_dependent_shapes_match_numpy_eagerly(x):
    for function in [
        lambda x: np.unique(x, True, True, True),
        lambda x: np.unique(x, return_counts=True, axis=1),
        lambda x: [np.unique_all(x), np.unique_inverse(x), np.sort(np.unique_values(x))],
        lambda x: [np.trim_zeros(np.pad(x, 1), trim) for trim in ("fb", "f", "b")],
        lambda x: np.histogram(np.nan_to_num(x), "sturges"),
        lambda x: [np.where(x), np.argwhere(x)],
    ]:
        assert_leaves_close(function(Value(x)), function(x))


def test_equal_elements_share_the_gradient_of_unique():
    assert_array_equal(tg.grad(lambda x: np.unique(x) @ [1, 4])(np.array([5.0, 0, 5])), [2, 1, 2])


@pytest.mark.parametrize("seed", range(5))
def test_histogram_assigns_elements_on_an_edge_as_numpy_does(seed):
    x = np.random.default_rng(seed).normal(size=200).round(1)
    bin_count = round(np.ptp(x) * 10)
    assert_array_equal(np.histogram(Value(x), bin_count)[0], np.histogram(x, bin_count)[0])


@pytest.mark.parametrize("transform", [tg.jit, tg.vmap], ids=["jit", "vmap"])
@pytest.mark.parametrize(
    "function",
    [
        np.unique,
        np.unique_counts,
        np.nonzero,
        np.where,
        np.trim_zeros,
        lambda x: np.bincount(x.ravel().astype(int)),
        lambda x: np.histogram(x, "auto"),
    ],
)
def test_data_dependent_shape_raises_when_traced(function, transform):
    with pytest.raises(tg.CompileError, match="the shape of the result of"):
        transform(function)(TIES)


def test_piecewise_passes_only_the_selected_elements_or_raises():
    def center(x):
        return np.piecewise(x, [x > 0], [lambda selected: selected - selected.mean()])

    assert_leaves_close(center(Value(TIES)), center(TIES))
    with pytest.raises(tg.CompileError, match="must be elementwise"):
        tg.jit(center)(TIES)


def test_polynomials_keep_leading_zeros():
    quotient, remainder = np.polydiv(Value([1, 3, 3, 1]), [1, 2, 1])
    assert (quotient.tolist(), remainder.tolist()) == ([1, 1], [0, 0])
    assert tg.grad(lambda a: np.polymul(a, [1, 2])[0])(np.array([0.0, 1.0]))[0] == 1


@pytest.mark.parametrize(
    "transform", [lambda f: lambda x: f(Value(x)), tg.jit], ids=["eager", "jit"]
)
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.percentile(x, 50 * x), "between 0 and 100"),
        (lambda x: np.partition(x, 6), "out of bounds"),
        (lambda x: np.top_k(x, 7), "between 0 and 6"),
        (lambda x: np.histogram(x, x), "must increase"),
        (lambda x: np.histogram(x / 0), "must be finite"),
        (lambda x: np.histogram(x, weights=x[1:]), "weights must have the shape"),
        (lambda x: np.digitize(x, x), "monotonically"),
        (lambda x: np.nanargmax(x * NAN), "NaN"),
        (lambda x: np.bincount(np.array([0, -1]), x[:2]), "but got -1"),
        (lambda x: np.linalg.tensorinv(x.reshape(1, 2, 3)), "same product"),
    ],
)
def test_invalid_argument_raises(function, message, transform):
    with pytest.raises(ValueError, match=message):
        transform(function)(TIES[0])
