"""Sample calls of every operation. The tests in test_operations.py are generated from them."""

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import linalg, special

from tinygrad_ml.engine.array.numpy_only import NUMPY_ONLY
from tinygrad_ml.engine.utils.trees import get_leaves, map_leaves


class RandomInput:
    """A placeholder for a random input: by default of either sign, and bounded away from 0."""

    def __init__(self, *shape, bounds=None, transform=None):
        self.shape, self.bounds, self.transform = shape, bounds, transform

    def sample(self, rng):
        if self.bounds:
            x = rng.uniform(*self.bounds, self.shape)
        else:
            x = rng.uniform(0.2, 1.8, self.shape) * rng.choice([-1, 1], self.shape)
        return np.asarray(self.transform(x) if self.transform else x)

    def __repr__(self):
        return f"<{'x'.join(map(str, self.shape))}>"


def make_positive(*shape):
    return RandomInput(*shape, bounds=(0.3, 2.0))


def make_small(*shape):
    return RandomInput(*shape, bounds=(-0.8, 0.8))


def make_positive_definite(*shape):
    return RandomInput(*shape, transform=lambda x: x @ x.mT + 2 * np.eye(shape[-1]))


def make_invertible(*shape):
    return RandomInput(*shape, transform=lambda x: x - 5 * np.eye(shape[-1]))


def _gelu(x, approximate="none"):
    if approximate == "none":
        return x * special.ndtr(x)
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def _select_top_k(x, k, axis=-1, largest=True):
    indices = np.argsort(-x if largest else x, axis).take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


SPECIAL_FUNCTIONS = (
    "erf erfc erfcx erfinv ndtr ndtri log_ndtr expit logit gamma gammaln digamma i0 i1"
)
SCIPY_UFUNCS = {
    name: getattr(special, name) for name in f"{SPECIAL_FUNCTIONS} xlogy betaln".split()
}
NOT_IN_NUMPY = {
    **SCIPY_UFUNCS,
    **{name: getattr(linalg, name) for name in ("solve_triangular", "cho_solve", "expm")},
    "polygamma": lambda n, x: special.polygamma(n, x).astype(x.dtype),
    "multigammaln": lambda x, d: special.multigammaln(x, d).astype(x.dtype),
    "topk": _select_top_k,
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "gelu": _gelu,
    "logsumexp": special.logsumexp,
    "softmax": lambda x, axis=-1: special.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: special.log_softmax(x, axis),
    "index": operator.getitem,
}


@dataclass
class Case:
    name: str
    args: tuple
    kwargs: dict

    def make_inputs(self, dtype=np.float64):
        rng = np.random.default_rng(7)
        placeholders = [
            x for x in get_leaves((self.args, self.kwargs)) if isinstance(x, RandomInput)
        ]
        return [placeholder.sample(rng).astype(dtype) for placeholder in placeholders]

    def get_function(self, library):
        if self.name == "index":
            return operator.getitem
        if library is np and self.name in NOT_IN_NUMPY:
            return NOT_IN_NUMPY[self.name]
        if library is not np and self.is_numpy_only:
            return NUMPY_ONLY[self.get_function(np)]
        return reduce(getattr, self.name.split("."), library)

    @property
    def is_numpy_only(self):
        return self.name not in NOT_IN_NUMPY and self.get_function(np) in NUMPY_ONLY

    def call(self, function, inputs):
        """Return the results of `function`, always as a list."""
        remaining = iter(inputs)
        args, kwargs = map_leaves(
            lambda x: next(remaining) if isinstance(x, RandomInput) else x, (self.args, self.kwargs)
        )
        result = function(*args, **kwargs)
        return list(result) if isinstance(result, list | tuple) else [result]

    @property
    def is_compilable(self):
        is_mask = [np.asarray(x).dtype == bool for x in get_leaves(self.args[1:])]
        return not (self.name == "index" and any(is_mask))

    def __str__(self):
        # A function's repr has its address, which differs between pytest's workers.
        arguments = [getattr(arg, "__name__", None) or repr(arg) for arg in self.args]
        arguments += [f"{k}={v!r}" for k, v in self.kwargs.items()]
        return " ".join(f"{self.name}({', '.join(arguments)})".split())


CASES = []


def add_cases(names, *args, **kwargs):
    CASES.extend(Case(name, args, kwargs) for name in names.split())


X, M, V, S = RandomInput(2, 3, 4), RandomInput(3, 4), RandomInput(5), RandomInput()
EMPTY = RandomInput(0, 3)
MASK = np.array([True, False, True, True])

for shape in [(2, 3), (), (0, 2)]:
    add_cases(
        "negative abs sign floor ceil round square exp expm1 sin cos arctan", RandomInput(*shape)
    )
    add_cases(
        "sinh cosh tanh relu sigmoid softplus gelu copy zeros_like ones_like", RandomInput(*shape)
    )
    add_cases("isfinite isinf isnan logical_not", RandomInput(*shape))
    add_cases("sqrt log log1p log2 log10", make_positive(*shape))
    add_cases("tan arcsin arccos arctanh", make_small(*shape))
for a, b in [
    (M, RandomInput(4)),
    (RandomInput(3, 1), RandomInput(1, 2)),
    (S, S),
    (V, 1.5),
    (2, V),
    (EMPTY, RandomInput(3)),
]:
    add_cases("add subtract multiply divide floor_divide mod maximum minimum", a, b)
    add_cases("arctan2 logaddexp hypot", a, b)
add_cases("less less_equal greater greater_equal equal not_equal", M, RandomInput(4))
add_cases("logical_and logical_or logical_xor", M, MASK)
add_cases("power", make_positive(3, 1), RandomInput(2))
add_cases("power", make_positive(), S)
add_cases("power", V, 3)
add_cases("power", V, -2)
add_cases("power", 2.0, V)
add_cases("round", V, 1)
add_cases("gelu", V, approximate="tanh")
add_cases("clip", M, -0.5, 1.0)
add_cases("clip", M, None, RandomInput(4))
add_cases("clip", M, RandomInput(3, 1), None)
add_cases("where", MASK, M, RandomInput(3, 1))
add_cases("where", MASK, 0.0, M)
add_cases("arcsinh nan_to_num", M)
add_cases("arcsinh", RandomInput(2, transform=lambda x: x * [0, 1]))
add_cases("arccosh", RandomInput(3, bounds=(1.2, 3)))
add_cases("full_like", M, 2.5)
add_cases("astype", M, np.float64)
add_cases("astype", M, np.int32)

REDUCTIONS = "sum mean average var std prod max min median logsumexp any all count_nonzero"
for options in [{}, {"axis": -1}, {"axis": (2, 0)}, {"axis": 1, "keepdims": True}]:
    add_cases(REDUCTIONS, X, **options)
add_cases(REDUCTIONS + " argmax argmin", M, keepdims=True)
add_cases("sum mean var prod max min median logsumexp cumsum argmax", S)
add_cases("sum prod max", M, axis=())
add_cases("sum prod any all cumsum", EMPTY, axis=0)
add_cases("sum mean var prod max logsumexp softmax argmax sort", EMPTY, axis=1)
add_cases("var std", M, 0, ddof=1)
add_cases("sum mean cumsum", M, dtype=np.float64)
add_cases("average", M, 0, weights=make_positive(3))
add_cases("average", M, weights=make_positive(3, 4))
for axis in [None, 0, -1]:
    add_cases(
        "cumsum cumprod argmax argmin sort argsort softmax log_softmax",
        RandomInput(3, 5),
        axis=axis,
    )
add_cases("softmax log_softmax", X, axis=(0, 2))
add_cases("diff", M)
add_cases("ptp nansum nanmean cov", M)
add_cases("ptp nansum nanmean", X, axis=(0, 2), keepdims=True)
add_cases("cov", V, V, ddof=0)
add_cases("cov", M, rowvar=False, bias=True)
add_cases("diff", M, 2, 0)

for a, b in [
    ((3, 4), (4, 2)),
    ((4,), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((3, 0), (0, 2)),
]:
    add_cases("matmul dot", RandomInput(*a), RandomInput(*b))
add_cases("matmul", RandomInput(2, 1, 2, 3), RandomInput(3, 3, 2))
add_cases(
    "dot", RandomInput(3), RandomInput(2, 3, 2)
)  # NumPy deprecates b.ndim > 2 with a.ndim > 1
add_cases("matmul", X, RandomInput(4, 2))
add_cases("dot inner", S, V)
add_cases("inner outer", M, RandomInput(2, 4))
add_cases("vdot", M, RandomInput(2, 6))
add_cases("kron", M, RandomInput(2))
add_cases("kron", S, M)
add_cases("cross", RandomInput(2, 3), RandomInput(3))
add_cases("polyval", V, M)
for mode in ["full", "same", "valid"]:
    add_cases("convolve", V, RandomInput(3), mode)
    add_cases("convolve", RandomInput(4), V, mode)
add_cases("tensordot", X, M)
add_cases("tensordot", V, M, 0)
add_cases("tensordot", X, RandomInput(4, 2), ([0, -1], [1, 0]))
add_cases("einsum", "ij,jk->ik", M, RandomInput(4, 2))
add_cases("einsum", "kj,ji", M, RandomInput(4, 2))
add_cases("einsum", "bij, bjk -> kbi", X, RandomInput(2, 4, 2))
add_cases("einsum", "ii", RandomInput(3, 3))
add_cases("einsum", "iji->ji", RandomInput(3, 2, 3))
add_cases("einsum", "iii->i", RandomInput(2, 2, 2))
add_cases("einsum", "ij->", M)
add_cases("einsum", "i,ij,j", RandomInput(3), M, RandomInput(4))
add_cases("einsum", "i,i,i->i", V, V, V)
add_cases("einsum", "ij,kl->ik", M, RandomInput(2, 2))
add_cases("einsum", ",i", S, V)
add_cases("einsum", "...ij,...j->...i", RandomInput(2, 1, 2, 3), RandomInput(2, 3))
add_cases("einsum", "ij,ij->j", RandomInput(1, 4), M)
add_cases("einsum", "i...j,j", X, RandomInput(4))
for k in [0, 1, -2, 7]:
    add_cases("trace diagonal diag tril triu", M, k)
    add_cases("diag", RandomInput(2), k)
add_cases("trace diagonal", X, 1, -1, 0)

add_cases("reshape", X, (4, -1))
add_cases("reshape", X, (4, -1), order="F")
add_cases("ravel", M, "F")
add_cases("reshape", S, (1, 1))
add_cases("reshape", EMPTY, (3, 0))
add_cases("ravel transpose flip atleast_1d atleast_2d", X)
add_cases("ravel transpose flip atleast_1d atleast_2d squeeze", S)
add_cases("transpose", X, (1, -1, 0))
add_cases("swapaxes moveaxis", X, 0, -1)
add_cases("moveaxis", X, (0, 1), (2, 0))
add_cases("squeeze", RandomInput(1, 3, 1))
add_cases("squeeze", RandomInput(1, 3, 1), -1)
add_cases("expand_dims flip", M, (0, -1))
add_cases("broadcast_to", RandomInput(3, 1), (2, 3, 4))
add_cases("tile repeat", M, 2)
add_cases("tile", RandomInput(2), (2, 1, 3))
add_cases("tile", M, (0, 2))
add_cases("repeat", M, [2, 0, 1], axis=0)
add_cases("roll", M, 5)
add_cases("roll", M, (1, -1), (0, 1))
add_cases("roll", EMPTY, 1, 0)
add_cases("concatenate", [M, RandomInput(1, 4), RandomInput(0, 4)])
add_cases("concatenate", (M, RandomInput(3, 1), M, M, M), axis=-1)
add_cases("concatenate", [M, S], axis=None)
add_cases("concatenate stack", [M])
add_cases("stack", [M, M, M], axis=-2)
add_cases("stack hstack", [S, S])
add_cases("array", [[S, S], [S, S]])
add_cases("vstack hstack column_stack", [V, V])
add_cases("vstack hstack column_stack", [M, M])
add_cases("append", M, V)
add_cases("split", M, 2, axis=-1)
add_cases("split", V, [1, 3, 9])
add_cases("array_split", V, 3)
add_cases("pad", M, 1)
add_cases("pad", M, ((0, 2), (1, 0)), constant_values=((1, 2), (3, 4)))
for mode in ["edge", "reflect", "symmetric", "wrap"]:
    add_cases("pad", RandomInput(2, 3), (1, 4), mode)
add_cases("take", M, [[0, 5], [5, -1]])
add_cases("take", X, np.array([2, 2], np.uint8), axis=1)
add_cases("take", M, 1, axis=-1)
add_cases("take_along_axis", M, np.array([[0, 0], [3, 1], [-1, 2]]), 1)
add_cases("take_along_axis", M, np.array([[2, 0, 1, 1]]), axis=0)
for key in np.s_[1, -1, ::-1, 5:, ..., None, [1, 1, 0], [], True, np.array([True, False])]:
    add_cases("index", X, key)
add_cases("index", S, ())
add_cases("index", X, np.s_[1, 2, 3])
add_cases("index", X, np.s_[None, ..., 3:0:-2, None])
add_cases("index", X, np.s_[:, [0, 0], [-1, -1]])
add_cases("index", X, np.s_[[[0], [1]], 1:, [0, 3, 3]])
add_cases("index", X, np.s_[0, :, [1, 2]])
add_cases("index", X, np.s_[..., MASK])

for order in [None, 1, 2, 3, 0, -1.5, np.inf, -np.inf]:
    add_cases("linalg.norm", V, order)
for order in [None, "fro", 1, -1, np.inf, -np.inf]:
    add_cases("linalg.norm", X, order, (2, 0))
add_cases("linalg.norm", X)
add_cases("linalg.norm", M, axis=1, keepdims=True)
add_cases("linalg.inv linalg.slogdet linalg.det", make_invertible(3, 3))
add_cases("linalg.inv linalg.slogdet linalg.det", make_invertible(2, 2, 2))
for n in [0, 1, 5]:
    add_cases("linalg.matrix_power", make_small(2, 2, 2), n)
add_cases("linalg.matrix_power", make_invertible(3, 3), -2)
add_cases("linalg.solve", make_invertible(3, 3), RandomInput(3))
add_cases("linalg.solve", make_invertible(2, 3, 3), RandomInput(3, 2))
add_cases("linalg.solve", make_invertible(3, 3), RandomInput(2, 3, 1))
add_cases("linalg.cholesky", make_positive_definite(3, 3))
add_cases("linalg.cholesky", make_positive_definite(2, 3, 3), upper=True)
for order in [2, -2, "nuc"]:
    add_cases("linalg.norm", X, order, (2, 0))
add_cases("linalg.eigh linalg.eigvalsh", RandomInput(3, 3))
add_cases("linalg.eigh", RandomInput(2, 3, 3), "U")
for shape in [(3, 3), (2, 4, 2), (2, 3)]:
    add_cases("linalg.svd", RandomInput(*shape), full_matrices=shape == (3, 3))
    add_cases("linalg.svdvals linalg.qr linalg.pinv", RandomInput(*shape))
add_cases("linalg.qr", M, "r")
add_cases("linalg.pinv", make_invertible(3, 3), 1e-3, hermitian=True)
add_cases("linalg.lstsq", RandomInput(4, 2), RandomInput(4))
add_cases("linalg.lstsq", M, RandomInput(3, 2))
add_cases("solve_triangular", make_invertible(3, 3), RandomInput(3))
add_cases("solve_triangular", make_invertible(2, 3, 3), RandomInput(3, 2), "T", lower=True)
add_cases("solve_triangular", make_small(3, 3), RandomInput(2, 3, 1), unit_diagonal=True)
add_cases("cho_solve", (make_invertible(3, 3), True), RandomInput(3))
add_cases("cho_solve", (make_invertible(2, 3, 3), False), RandomInput(2, 3, 2))
add_cases("expm", make_small(3, 3))
add_cases("expm", make_small(2, 2, 2))

for shape in [(2, 3), ()]:
    add_cases(SPECIAL_FUNCTIONS, RandomInput(*shape, bounds=(0.1, 0.9)))
add_cases("erf erfc ndtr log_ndtr i0 i1 sinc", V)
add_cases("gammaln digamma", RandomInput(3, bounds=(-1.7, -1.3)))
add_cases("betaln xlogy", make_positive(3, 1), make_positive(2))
add_cases("polygamma", [0, 1, 2], make_positive(3))
add_cases("multigammaln", RandomInput(2, bounds=(1.2, 3)), 3)
add_cases("betaln xlogy", 2, make_positive(2))
add_cases("sinc", RandomInput(3, transform=lambda x: x * [0, 1e-5, 0.2]))
add_cases("fmax fmin", M, RandomInput(4))
add_cases("fmax fmin", 0.5, V)
add_cases("select", [MASK, MASK[::-1]], [M, RandomInput(4)], 2.0)
add_cases("masked_fill", M, MASK, -2.0)
add_cases("masked_fill", M, MASK, S)
add_cases("topk", M, 2)
add_cases("topk", X, 1, axis=1, largest=False)
add_cases("linspace", S, S, 4)
add_cases("linspace", 0, V, 3, endpoint=False, retstep=True, axis=-1)
add_cases("meshgrid", V, RandomInput(2), RandomInput(3))
add_cases("meshgrid", V, RandomInput(2), indexing="ij", sparse=True)
add_cases("gradient", M)
add_cases("gradient", M, 0.5, axis=1, edge_order=2)
add_cases("gradient", V, RandomInput(5, bounds=(0.5, 1), transform=np.cumsum), edge_order=2)
add_cases("hsplit vsplit dsplit", X, [1])
add_cases("hsplit", V, 5)
add_cases("dstack", [M, M])
add_cases("einsum", M, [0, 30], RandomInput(4, 2), [30, 2])
add_cases("einsum", X, [..., 1], RandomInput(4), [1], [1, ...])

# The functions without a `tg.` name
add_cases("cbrt trunc modf radians degrees imag atleast_3d diagflat ediff1d vander", V)
add_cases("copysign fmod divmod heaviside logaddexp2 broadcast_arrays", M, RandomInput(4))
add_cases("copysign fmod", 1.5, V)
add_cases("fmod", V, -0.7)
add_cases("rot90 unstack corrcoef linalg.matrix_transpose linalg.cond trapezoid", M)
add_cases("nanmax nanmin nanprod nanvar nanstd nancumsum nancumprod", M, 1)
add_cases("cumulative_sum cumulative_prod", M, axis=1, include_initial=True)
add_cases("delete", M, [0, -1], 1)
add_cases("insert", M, 1, RandomInput(3), 1)
add_cases("resize", M, (2, 7))
add_cases("rollaxis", X, 2)
add_cases("block", [[M, RandomInput(3, 1)], [V]])
add_cases("choose", np.array([1, 0, 0, 1]), [M, RandomInput(4)])
add_cases("compress", MASK, M, 1)
add_cases("extract", MASK, M)
add_cases("apply_along_axis", np.outer, 1, X, np.ones(2, np.float32))
add_cases("quantile", X, 0.3, (0, 2), keepdims=True)
add_cases("percentile", M, 50, 0)
add_cases("trapezoid", M, RandomInput(3), axis=0)
add_cases("interp", M, RandomInput(5, transform=np.sort), V)
add_cases("logspace", make_small(), make_small(), 3)
add_cases("geomspace", make_positive(2), make_positive(), 4)
for mode in ["full", "same", "valid"]:
    add_cases("correlate", V, RandomInput(2), mode)
    add_cases("correlate", RandomInput(2), V, mode)
add_cases("polyadd polysub", V, RandomInput(2))
add_cases("polyder", V, 2)
add_cases("polyfit", V, V, 2)
add_cases("vecdot linalg.vecdot matvec", X, RandomInput(4))
add_cases("vecmat", RandomInput(3), X)
add_cases("linalg.cross linalg.outer", RandomInput(3), RandomInput(3))
add_cases("linalg.tensordot", X, M)
add_cases("linalg.diagonal linalg.trace linalg.vector_norm linalg.matrix_norm", X)
add_cases("linalg.cond", make_invertible(3, 3), 1)
add_cases("fix real_if_close poly", V)
add_cases("ldexp", M, np.array([0, 3, -2, 1]))
add_cases("piecewise", RandomInput(4), [MASK & MASK[::-1], ~MASK], [np.sin, 2.0, np.square])
add_cases("unwrap", M, axis=0, period=1.0)
add_cases("minmax nanmedian", X, (0, 2), keepdims=True)
add_cases("nanquantile nanpercentile", M, 0.3, 1)
add_cases("top_k", M, 2, axis=0)
add_cases("polymul polydiv", V, RandomInput(3, bounds=(1, 2)))
add_cases("polydiv", RandomInput(2), V)
add_cases("polyint", V, 2, RandomInput(2))
add_cases("bincount", np.array([3, 0, 0, 1, 3]), V, 6)
add_cases("histogram", RandomInput(9), 3, weights=make_positive(9))
add_cases("histogram_bin_edges", M, 3)
add_cases("lib.stride_tricks.sliding_window_view", M, 2, 1)
add_cases(
    "linalg.tensorinv", RandomInput(4, 4, transform=lambda x: (x + 5 * np.eye(4)).reshape(2, 2, 4))
)
add_cases(
    "linalg.tensorsolve",
    RandomInput(4, 4, transform=lambda x: (x + 5 * np.eye(4)).reshape(2, 2, 4)),
    RandomInput(4),
    (0, 1),
)
add_cases("sort argsort", M, 0, descending=True)
add_cases("diff", M, prepend=S, append=RandomInput(3, 2))
add_cases("cross", M, RandomInput(3, 1), axis=0)
add_cases("logsumexp", M, 1, b=make_positive(4))
add_cases("sum prod mean var std", M, 1, where=MASK)
add_cases("var std", X, (0, 2), ddof=1, keepdims=True, where=MASK)
add_cases("max min", M, 0, initial=0.5, where=MASK)
add_cases("max min", EMPTY, 0, initial=S)
add_cases("cov", M, fweights=np.array([1, 2, 0, 3]), aweights=make_positive(4))
add_cases("zeros_like ones_like", M, shape=(2, 1))
add_cases("ediff1d", M, S, RandomInput(2))
add_cases("interp", M, V, V, period=1.5)
