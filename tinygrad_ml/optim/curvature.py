"""The Hessian at a point: a preconditioner for L-BFGS, and a test for a local minimum.

Every quantity here is a ratio, so that nothing depends on the scale of the loss.
"""

from collections.abc import Callable, Iterator

import numpy as np

from tinygrad_ml.optim.objective import Objective, Vector

type LinearMap = Callable[[Vector], Vector]

MAX_DENSE_SIZE = 100  # up to this dimension, the dense Hessian costs about one run of L-BFGS
_PROBE_COUNT = 8
_KRYLOV_STEPS = 40
_MIN_EIGENVALUE = 1e-14  # an eigenvalue of the scaled Hessian below this is rounding error


class Curvature:
    """The eigendecomposition of the Hessian at the best point, equilibrated to a unit diagonal.

    A large Hessian is projected onto a Krylov subspace, which contains the gradient and
    approximates the extreme eigenvectors.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective, self.point = objective, objective.best
        size = len(self.point.x)
        multiply = objective.make_hessian_product(self.point.x)
        self.probes = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBE_COUNT, size))
        self.magnitudes = np.maximum(np.maximum(abs(self.point.x), abs(objective.start.x)), 1.0)
        if size <= MAX_DENSE_SIZE:
            basis = np.eye(size)
            hessian = _zero_nonfinite(np.array([multiply(row) for row in basis]))
            self._equilibrate(lambda scales: np.linalg.norm(hessian * scales, axis=1))
            scaled = self.scales[:, None] * hessian * self.scales
        else:
            self._equilibrate(
                lambda scales: _compute_rms([multiply(scales * s) for s in self.probes])
            )
            basis, scaled = _project_onto_krylov_subspace(
                lambda vector: _zero_nonfinite(self.scales * multiply(self.scales * vector)),
                [self.scales * self.point.grad, self.probes[0]],
            )
        self.eigenvalues, subspace_eigenvectors = np.linalg.eigh(scaled)
        self.eigenvectors = basis.T @ subspace_eigenvectors
        self.grad_components = (self.scales * self.point.grad) @ self.eigenvectors

    def _equilibrate(self, compute_row_norms: LinearMap) -> None:
        """Find the diagonal D that gives each row of D^-1/2 H D^-1/2 a norm near 1 (Ruiz)."""
        self.diagonal = self.scales = np.ones(len(self.point.x))
        for _ in range(7):
            self.diagonal = diagonal = _zero_nonfinite(
                np.sqrt(self.diagonal) * compute_row_norms(self.scales)
            )
            self.scales = np.where(diagonal > 0, diagonal, diagonal.max() or 1.0) ** -0.5

    def make_preconditioner(self) -> tuple[LinearMap, LinearMap]:
        """Return a linear map under which the Hessian is near the identity, and its transpose.

        It is damped, so that a Newton step in a flat direction is no longer than the point's norm.
        """
        scaled_x_norm = np.linalg.norm(self.point.x / self.scales)
        damping = np.linalg.norm(self.grad_components) / scaled_x_norm if scaled_x_norm else 1.0
        eigen_scales = (abs(self.eigenvalues) + damping + _MIN_EIGENVALUE) ** -0.5
        default_scale = (1.0 + damping) ** -0.5  # outside the subspace

        def apply_inverse_sqrt(z: Vector) -> Vector:
            components = (eigen_scales - default_scale) * (z @ self.eigenvectors)
            return default_scale * z + self.eigenvectors @ components

        return (
            lambda z: self.scales * apply_inverse_sqrt(z),
            lambda grad: apply_inverse_sqrt(self.scales * grad),
        )

    def is_stationary(self, tol: float) -> bool:
        """Return whether a Newton step gains at most `tol` of the loss plus rounding error."""
        x, start, epsilon = self.point.x, self.objective.start.x, self.objective.epsilon
        newton_decrease = (
            np.sum(self.grad_components**2 / np.maximum(abs(self.eigenvalues), _MIN_EIGENVALUE)) / 2
        )
        if np.any(self.point.grad[self.diagonal == 0]):
            return False  # the loss is linear along a coordinate
        if np.all(abs(x) <= epsilon * abs(start)) and start.any():
            x = epsilon * start  # a minimum at the origin would otherwise be pursued to underflow
        rounding_error = self.diagonal @ (10 * epsilon * x) ** 2
        return bool(newton_decrease <= tol * abs(self.point.loss) + rounding_error)

    def get_failure_reason(self, tol: float) -> str | None:
        """Return why the point is not a confirmed local minimum, or None if it is one."""
        if not self.is_stationary(tol):
            return (
                "the gradient is nonzero but no step lowers the loss: a nondifferentiable point, "
                "a domain boundary or an overflow"
            )
        if self.eigenvalues[0] < -1e-4:
            return "the Hessian has a negative eigenvalue, but no step lowers the loss"
        noise = 1e3 * self.objective.epsilon * abs(self.point.loss)
        is_flat = self.diagonal * self.magnitudes**2 <= noise
        if is_flat.all() or np.any(is_flat & (self.objective.start.grad != 0)):
            return "some parameters have zero curvature, as on a plateau: try another initial point"
        return None

    def generate_restart_points(self) -> Iterator[Vector]:
        """Yield trial points for leaving a saddle or a plateau, where the gradient vanishes."""
        x = self.point.x
        for mask in np.eye(len(x)) if len(x) <= MAX_DENSE_SIZE else [1.0]:
            for shrinkage in (0.5, 0.9, 0.99):
                yield x * (1 - shrinkage * mask)
        # Higher-order terms appear at a short distance, or at any where the curvature is zero.
        offsets = [
            probe * self.magnitudes * np.where(self.diagonal > 0, length, 1.0)
            for probe, length in zip(
                self.probes, np.geomspace(1e-5, 1e-2, _PROBE_COUNT), strict=True
            )
        ]
        if self.eigenvalues[0] < 0:
            direction = self.scales * self.eigenvectors[:, 0]
            max_length = (
                np.sqrt(abs(self.point.loss) / -self.eigenvalues[0])
                or np.abs(direction).max() ** -1
            )
            offsets += [length * direction for length in max_length * 10.0 ** np.arange(-5, 1)]
        for offset in offsets:
            yield from (x + offset, x - offset)


def _project_onto_krylov_subspace(
    multiply: LinearMap, start_vectors: list[Vector]
) -> tuple[Vector, Vector]:
    """Return an orthonormal basis (rows) of the Krylov subspace, and the matrix in that basis."""
    basis = np.zeros((_KRYLOV_STEPS, len(start_vectors[0])))
    products: list[Vector] = []
    queue = list(start_vectors)
    while queue and len(products) < _KRYLOV_STEPS:
        vector = queue.pop(0)
        length = compute_norm(vector)
        for _ in range(2):  # one pass leaves too much rounding error
            vector = vector - (basis @ vector) @ basis
        if compute_norm(vector) > 1e-10 * length:
            basis[len(products)] = vector = vector / compute_norm(vector)
            products.append(multiply(vector))
            queue.append(products[-1])
    basis = basis[: len(products)]
    return basis, basis @ np.transpose(products)


def compute_norm(vector: Vector) -> float:
    """Return the Euclidean norm, without overflow or underflow in the squares."""
    largest = np.abs(vector).max()
    return largest and largest * np.linalg.norm(vector / largest)


def _compute_rms(rows: list[Vector]) -> Vector:
    return np.sqrt(np.mean(np.square(rows), axis=0))


def _zero_nonfinite(array: Vector) -> Vector:
    return np.where(np.isfinite(array), array, 0.0)
