"""Class means and covariances, made invertible where the data leaves them singular."""

import numpy as np
from scipy.sparse import csc_array

# A variance this far below the typical one is rounding error.
MIN_RELATIVE_VARIANCE = 1e-12


def compute_class_means(X: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return one row of means per class."""
    row_count = len(labels)
    membership = csc_array((np.ones(row_count), labels, np.arange(row_count + 1)))
    # Summing distances from a real row makes the mean of a constant column exact.
    means = X[0] + membership @ (X - X[0]) / np.bincount(labels)[:, None]
    for column, mean_range in enumerate(np.ptp(means, axis=0).tolist()):
        if mean_range and not 1e-140 < mean_range < 1e140:
            raise ValueError(
                f"The class means of column {column} differ by {mean_range:.0e}, whose square "
                "may overflow or underflow. Rescale that column."
            )
    return means


def compute_pooled_whitening(residuals: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return W such that W W' inverts the unbiased covariance within classes.

    `residuals` are the rows minus their class means. Directions in which no row differs from
    another (constant or repeated columns) are dropped, which changes no prediction. If too few
    rows remain to estimate the rest, the covariance is shrunk towards its diagonal.
    """
    degrees_of_freedom = len(residuals) - len(means)
    offsets = means - means[0]
    scale = _compute_column_scales(residuals, offsets)
    basis, covariance = _project_covariance(residuals, offsets, scale, max(degrees_of_freedom, 1))
    variances, axes = np.linalg.eigh(covariance)
    if degrees_of_freedom < len(variances):
        variances = _shrink_variances(variances, degrees_of_freedom)
    # With enough rows, a zero-variance direction separates the classes, so it gets a large weight.
    variances = np.maximum(variances, MIN_RELATIVE_VARIANCE)
    return (basis / scale[:, None]) @ (axes / np.sqrt(variances))


def compute_class_whitening(residuals: np.ndarray) -> tuple[np.ndarray, float]:
    """Return W, and the log determinant, for one class's unbiased covariance.

    The residuals come whitened by the pooled covariance, so a singular class is shrunk towards
    the shape that the classes have on average.
    """
    degrees_of_freedom = len(residuals) - 1
    variances, axes = np.linalg.eigh(residuals.T @ residuals / max(degrees_of_freedom, 1))
    if (variances <= MIN_RELATIVE_VARIANCE * variances.max(initial=1)).any():
        variances = _shrink_variances(variances, degrees_of_freedom)
    return axes / np.sqrt(variances), float(np.log(variances).sum())


def _compute_column_scales(residuals: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return each column's within-class standard deviation, which makes units irrelevant."""
    within = np.sqrt(np.einsum("ij,ij->j", residuals, residuals) / len(residuals))
    between = np.abs(offsets).max(axis=0)
    scale = np.maximum(within, 1e-6 * between)
    return np.where(scale > 0, scale, np.inf)


def _project_covariance(
    residuals: np.ndarray, offsets: np.ndarray, scale: np.ndarray, degrees_of_freedom: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal axes along which the scaled rows vary, and the covariance along them."""
    offsets = offsets / scale
    # Distant classes must not make the within-class variance negligible.
    offsets /= np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), 1)
    if len(residuals) >= len(scale):
        covariance = residuals.T @ residuals / np.outer(scale, scale) / degrees_of_freedom
        eigenvalues, axes = np.linalg.eigh(covariance + offsets.T @ offsets)
        basis = axes[:, eigenvalues > MIN_RELATIVE_VARIANCE * eigenvalues.max()]
        return basis, basis.T @ covariance @ basis
    # A wide table never gets a columns-by-columns matrix.
    scaled = residuals / scale / np.sqrt(degrees_of_freedom)
    axes, singular_values, _ = np.linalg.svd(np.vstack([scaled, offsets]).T, full_matrices=False)
    basis = axes[:, singular_values**2 > MIN_RELATIVE_VARIANCE * singular_values.max() ** 2]
    projected = scaled @ basis
    return basis, projected.T @ projected


def _shrink_variances(variances: np.ndarray, degrees_of_freedom: int) -> np.ndarray:
    """Shrink `variances` towards their mean, by oracle approximating shrinkage (OAS)."""
    if variances.mean() <= MIN_RELATIVE_VARIANCE:
        return np.ones_like(variances)
    numerator = (variances**2).sum() + variances.sum() ** 2
    denominator = (degrees_of_freedom + 1) * len(variances) * variances.var()
    shrinkage = numerator / max(denominator, numerator)
    return (1 - shrinkage) * variances + shrinkage * variances.mean()
