"""NumPy's operations, composed from the primitives.

Each takes scalars, arrays, Values or tracers, and returns a Value if an operand is a Value. Every
name in `__all__` is a `tg.` function, is dispatched to by NumPy's function of the same name, and
must have a sample call in the tests.
"""

# ruff: noqa: F403, F405
from tinygrad_ml.engine.ops import linalg
from tinygrad_ml.engine.ops.creation import *
from tinygrad_ml.engine.ops.einstein_summation import einsum
from tinygrad_ml.engine.ops.elementwise import *
from tinygrad_ml.engine.ops.grids import gradient, linspace, meshgrid
from tinygrad_ml.engine.ops.indexing import *
from tinygrad_ml.engine.ops.joining import *
from tinygrad_ml.engine.ops.logic import *
from tinygrad_ml.engine.ops.matrices import *
from tinygrad_ml.engine.ops.ordering import *
from tinygrad_ml.engine.ops.products import *
from tinygrad_ml.engine.ops.reductions import *
from tinygrad_ml.engine.ops.scipy_linalg import cho_solve, expm, solve_triangular
from tinygrad_ml.engine.ops.selection import fmax, fmin, select, sinc
from tinygrad_ml.engine.ops.shapes import *
from tinygrad_ml.engine.ops.special import *
from tinygrad_ml.engine.ops.statistics import cov, nan_to_num, nanmean, nansum, ptp
from tinygrad_ml.engine.ops.updates import masked_fill

# fmt: off
__all__ = [
    # elementwise
    "add", "subtract", "multiply", "divide", "floor_divide", "mod", "power", "negative",
    "abs", "sign", "floor", "ceil", "round", "sqrt", "square", "hypot",
    "exp", "expm1", "log", "log1p", "log2", "log10", "logaddexp",
    "sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh",
    "arcsinh", "arccosh", "arctanh", "nan_to_num",
    "maximum", "minimum", "clip", "where", "relu", "sigmoid", "softplus", "gelu",
    "fmax", "fmin", "select", "sinc",
    # special functions
    "erf", "erfc", "erfcx", "erfinv", "ndtr", "ndtri", "log_ndtr", "expit", "logit", "xlogy",
    "gamma", "gammaln", "digamma", "betaln", "i0", "i1", "polygamma", "multigammaln",
    # logic
    "less", "less_equal", "greater", "greater_equal", "equal", "not_equal",
    "isfinite", "isinf", "isnan", "logical_and", "logical_or", "logical_xor", "logical_not",
    "any", "all", "count_nonzero",
    # reductions and ordering
    "sum", "mean", "average", "var", "std", "prod", "cumsum", "cumprod", "diff",
    "logsumexp", "softmax", "log_softmax",
    "max", "min", "argmax", "argmin", "sort", "argsort", "median", "ptp",
    "nansum", "nanmean", "cov", "topk",
    # products and matrices
    "matmul", "dot", "inner", "outer", "tensordot", "einsum",
    "vdot", "kron", "cross", "convolve", "polyval",
    "trace", "diag", "diagonal", "tril", "triu", "linalg",
    "solve_triangular", "cho_solve", "expm",
    # shapes, joining and indexing
    "reshape", "ravel", "squeeze", "expand_dims", "atleast_1d", "atleast_2d",
    "transpose", "swapaxes", "moveaxis", "broadcast_to", "flip", "tile",
    "concatenate", "stack", "array", "vstack", "hstack", "column_stack", "append",
    "split", "array_split", "roll", "pad", "take", "take_along_axis", "repeat",
    "masked_fill", "one_hot", "dstack", "hsplit", "vsplit", "dsplit",
    # creation
    "astype", "copy", "full_like", "zeros_like", "ones_like",
    # grids
    "linspace", "meshgrid", "gradient",
]
# fmt: on
