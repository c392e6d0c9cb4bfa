"""The primitives that treat each matrix of a stack independently."""

from tinygrad_ml.engine.core import decomposition_primitives as decompositions
from tinygrad_ml.engine.core import linalg_primitives as linalg

# Every operand has shape (..., m, n), and the result starts with the broadcast leading axes.
MATRIX_OPS = (
    linalg.det,
    linalg.cofactors,
    linalg.cofactor_derivative,
    linalg.solve,
    linalg.inv,
    linalg.cholesky,
    linalg.cholesky_adjoint,
    linalg.slogdet,
    linalg.slogdet_sign,
    linalg.solve_triangular,
    linalg.expm,
    decompositions.eigh,
    decompositions.svd,
    decompositions.singular_values,
    decompositions.qr,
    decompositions.pinv,
)
SOLVE_OPS = (linalg.solve, linalg.solve_triangular)
