"""Calls the user's metrics, which are plain NumPy and would broadcast silently."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tinygrad_ml.engine.utils.trees import get_leaves, map_leaves

type Metric = Callable[[Any, Any], Any]  # of (outputs, y): arrays, or tuples or dicts of them


def validate_metrics(metrics: Any) -> dict[str, Metric]:
    """Return the `metrics` argument of `fit` as a dict."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise TypeError(
            'metrics must map names to functions, as in {"accuracy": lambda outputs, y: '
            f"(outputs.argmax(axis=1) == y).mean()}}, got {metrics!r:.60}"
        )
    return {str(name): metric for name, metric in metrics.items()}


def compute_metric(name: str, metric: Metric, outputs: Any, targets: Any) -> float:
    """Call `metric` on copies, so that it cannot mutate the data or the next metric's inputs."""
    arrays = get_leaves((outputs, targets))
    has_column = len(arrays[0]) > 1 and (1,) in [array.shape[1:] for array in arrays]
    target_type = _Targets if has_column else np.ndarray
    targets = map_leaves(lambda array: np.array(array).view(target_type), targets)
    score = metric(map_leaves(np.array, outputs), targets)
    if np.size(score) != 1 or score is None:
        raise TypeError(f"the metric {name!r} must return one number, but returned {score!r:.60}")
    return float(score.item() if hasattr(score, "item") else score)


class _Targets(np.ndarray):
    """Targets that raise when a ufunc broadcasts a column against a vector."""

    def __array_ufunc__(self, ufunc: Any, method: Any, /, *inputs: Any, **kwargs: Any) -> Any:
        other_shapes = [
            np.shape(operand) for operand in inputs if not isinstance(operand, _Targets)
        ]
        is_elementwise = method == "__call__" and ufunc.signature is None
        column_and_vector = {(self.size,), (self.size, 1)}
        if is_elementwise and self.size > 1 and {self.shape, *other_shapes} == column_and_vector:
            raise ValueError(
                f"a metric combines shape {other_shapes[0]} with targets of shape {self.shape}, "
                "which broadcasts each row against every other. Call .ravel() on both."
            )
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_unwrap_targets, kwargs["out"]))
        return getattr(ufunc, method)(*map(_unwrap_targets, inputs), **kwargs)


def _unwrap_targets(operand: Any) -> Any:
    return operand.view(np.ndarray) if isinstance(operand, _Targets) else operand
