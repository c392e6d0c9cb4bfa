"""The multivariate normal distribution, computed from the Cholesky factor of its covariance."""

import math
from collections.abc import Callable

import numpy as np

from tinygrad_ml.distributions.distribution import Distribution
from tinygrad_ml.distributions.normal import LOG_SQRT_TWO_PI
from tinygrad_ml.distributions.parameters import (
    DerivedParameter,
    broadcast_batch_shapes,
    broadcast_if_needed,
    convert_parameters,
    returns_value,
    select_parameter,
)
from tinygrad_ml.engine import ops, random
from tinygrad_ml.engine.core.types import Array, ArrayLike, ShapeLike
from tinygrad_ml.engine.ops.arguments import (
    get_detached_array,
    reshape_if_needed,
    transpose_if_needed,
)


def solve_lower(factor: Array, columns: Array) -> Array:
    return ops.solve_triangular(factor, columns, lower=True, check_finite=False)


def compute_log_determinant(factor: Array) -> Array:
    """Return the log-determinant of each triangular matrix."""
    return ops.sum(ops.log(ops.diagonal(factor, 0, -2, -1)), -1)


def apply_to_vectors(
    function: Callable[[Array, Array], Array], matrices: Array, vectors: Array
) -> Array:
    """Return `function(matrix, vector)` for each pair, with the leading axes broadcast.

    The vectors that share a matrix become the columns of one call, so it is not copied for each.
    """
    size = vectors.shape[-1]
    batch_shape = np.broadcast_shapes(matrices.shape[:-2], vectors.shape[:-1])
    matrix_counts = (1,) * (len(batch_shape) + 2 - matrices.ndim) + matrices.shape[:-2]
    own_axes = [axis for axis, count in enumerate(matrix_counts) if count != 1]
    shared_axes = [axis for axis, count in enumerate(matrix_counts) if count == 1]
    order = [*own_axes, len(batch_shape), *shared_axes]
    vectors = transpose_if_needed(broadcast_if_needed(vectors, (*batch_shape, size)), order)
    own_shape = vectors.shape[: len(own_axes)]
    column_count = math.prod(batch_shape[axis] for axis in shared_axes)
    results = function(
        reshape_if_needed(matrices, (*own_shape, size, size)),
        reshape_if_needed(vectors, (*own_shape, size, column_count)),
    )
    inverse_order = [order.index(axis) for axis in range(len(order))]
    return transpose_if_needed(reshape_if_needed(results, vectors.shape), inverse_order)


def _factor_covariance(covariance: Array) -> Array:
    return ops.linalg.cholesky(0.5 * (covariance + covariance.mT))  # for a symmetric gradient


def _invert_factor(factor: Array) -> Array:
    return solve_lower(factor, np.eye(factor.shape[-1], dtype=factor.dtype))


def _factor_precision(precision: Array) -> Array:
    """Reversing both axes factors `precision` as U @ U.T, and then the result is inv(U.T)."""
    upper = ops.flip(_factor_covariance(ops.flip(precision, (-2, -1))), (-2, -1))
    return _invert_factor(upper.mT)


def _drop_upper_triangle(factor: Array) -> Array:
    return ops.tril(factor)  # so that training cannot fill the upper triangle


_FACTORIZATIONS: frozendict[str, Callable[[Array], Array]] = frozendict(
    covariance_matrix=_factor_covariance,
    precision_matrix=_factor_precision,
    scale_tril=_drop_upper_triangle,
)


class MultivariateNormal(Distribution):
    """The normal distribution over vectors. Pass exactly one of the three matrices.

    Args:
        loc: The mean, of shape (..., n).
        covariance_matrix: Symmetric and positive definite, of shape (..., n, n).
        precision_matrix: The inverse of the covariance.
        scale_tril: The lower Cholesky factor of the covariance, with a positive diagonal.
        validate_args: Whether invalid parameters and outcomes raise.

    Raises:
        ValueError: If the shapes do not match, or the matrix lacks these properties.

    >>> from tinygrad_ml.distributions import MultivariateNormal
    >>> MultivariateNormal([0, 0], scale_tril=[[2, 0], [1, 1]]).covariance_matrix.tolist()
    [[4.0, 2.0], [2.0, 2.0]]
    """

    has_rsample = True

    def __init__(
        self,
        loc: ArrayLike,
        covariance_matrix: ArrayLike | None = None,
        precision_matrix: ArrayLike | None = None,
        scale_tril: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, parameter = select_parameter(
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        self._loc, matrix = convert_parameters(loc, parameter)
        event_shape = self._loc.shape[-1:]
        if not event_shape or matrix.shape[-2:] != event_shape * 2:
            raise ValueError(
                f"loc must have shape (..., n) and {name} (..., n, n), but they have shapes "
                f"{self._loc.shape} and {matrix.shape}"
            )
        batch_shape = broadcast_batch_shapes(loc=self._loc.shape[:-1], **{name: matrix.shape[:-2]})
        super().__init__(batch_shape, event_shape, validate_args)
        if self._validate_args:
            self._validate_real("loc", self._loc)
            self._validate_matrix(name, get_detached_array(matrix))
        try:
            self._factor = DerivedParameter(_FACTORIZATIONS[name], matrix)
            if self._validate_args:
                self._factor.get_current()
        except np.linalg.LinAlgError as error:
            raise ValueError(f"MultivariateNormal: {name} must be positive definite") from error

    def _validate_matrix(self, name: str, matrix: Array) -> None:
        self._validate(name, matrix, ops.isfinite(matrix), "finite")
        diagonal = ops.diagonal(matrix, 0, -2, -1)
        self._validate(f"the diagonal of {name}", diagonal, diagonal > 0, "positive")
        if name == "scale_tril":
            self._validate(name, matrix, ops.triu(matrix, 1) == 0, "zero above the diagonal")
            return
        # Rounding errors are proportional to the variances, not to the entry itself.
        scales = ops.sqrt(diagonal[..., None] * diagonal[..., None, :])
        differences = matrix - matrix.mT
        is_symmetric = abs(differences) <= 1e-6 + 1e-5 * scales
        self._validate(f"{name} minus its transpose", differences, is_symmetric, "zero")

    @property
    @returns_value
    def loc(self) -> Array:
        """The mean, of shape batch_shape + (n,)."""
        return broadcast_if_needed(self._loc, self._extended_shape())

    mean = mode = loc

    @property
    @returns_value
    def scale_tril(self) -> Array:
        """The lower Cholesky factor of the covariance, of shape batch_shape + (n, n)."""
        return self._broadcast_matrices(self._factor.get_current())

    @property
    @returns_value
    def covariance_matrix(self) -> Array:
        """The covariance, of shape batch_shape + (n, n)."""
        factor = self._factor.get_current()
        return self._broadcast_matrices(factor @ factor.mT)

    @property
    @returns_value
    def precision_matrix(self) -> Array:
        """The inverse of the covariance, of shape batch_shape + (n, n)."""
        inverse = _invert_factor(self._factor.get_current())
        return self._broadcast_matrices(inverse.mT @ inverse)

    @property
    @returns_value
    def variance(self) -> Array:
        variances = ops.sum(ops.square(self._factor.get_current()), -1)
        return broadcast_if_needed(variances, self._extended_shape())

    @returns_value
    def rsample(self, sample_shape: ShapeLike = ()) -> Array:
        noise = random.randn(self._extended_shape(sample_shape), dtype=self._loc.dtype)
        return self._loc + apply_to_vectors(ops.matmul, self._factor.get_current(), noise)

    @returns_value
    def log_prob(self, value: ArrayLike) -> Array:
        outcomes, shape = self._convert_outcomes(value)
        self._validate_real("value", outcomes)
        factor = self._factor.get_current()
        standardized = apply_to_vectors(solve_lower, factor, outcomes - self._loc)
        log_normalizer = compute_log_determinant(factor) + factor.shape[-1] * LOG_SQRT_TWO_PI
        log_probs = -0.5 * ops.sum(ops.square(standardized), -1) - log_normalizer
        return broadcast_if_needed(log_probs, shape)

    @returns_value
    def entropy(self) -> Array:
        factor = self._factor.get_current()
        entropies = compute_log_determinant(factor) + factor.shape[-1] * (0.5 + LOG_SQRT_TWO_PI)
        return broadcast_if_needed(entropies, self._batch_shape)

    def _broadcast_matrices(self, matrices: Array) -> Array:
        return broadcast_if_needed(matrices, self._extended_shape() + self._event_shape)
