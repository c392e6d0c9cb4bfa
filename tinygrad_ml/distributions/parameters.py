"""Converts and stores the parameters of distributions.

A parameter that is not a Value stays an array, so that it adopts the dtype of the Values that it
meets.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.types import Array, ArrayLike, Shape
from tinygrad_ml.engine.ops.arguments import as_common_float_arrays
from tinygrad_ml.engine.state.substitution import ValueReferrer
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.pickling import StablePickle, find_stable_name, resolve_stable_name


def convert_parameters(*parameters: ArrayLike) -> list[Array]:
    """Return the parameters in one float dtype. Only Values are kept by reference."""
    return [x if isinstance(x, Value) else ops.copy(x) for x in as_common_float_arrays(*parameters)]


def select_parameter(**candidates: ArrayLike | None) -> tuple[str, ArrayLike]:
    """Return the name and the content of the one candidate that is not None."""
    given = {name: content for name, content in candidates.items() if content is not None}
    if len(given) != 1:
        raise ValueError(
            f"pass exactly one of {', '.join(candidates)}, but got {' and '.join(given) or 'none'}"
        )
    return given.popitem()


def broadcast_batch_shapes(**shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"{shape} of {name}" for name, shape in shapes.items())
        raise ValueError(f"the batch shapes {listed} do not broadcast") from None


def broadcast_if_needed(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else ops.broadcast_to(x, shape)


def returns_value[**P](function: Callable[P, Any]) -> Callable[P, Value]:
    """Make `function` return a Value, and compute on arrays without warnings, as on Values."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Value:
        with np.errstate(all="ignore"):
            return as_value(function(*args, **kwargs))

    return call


class DerivedParameter(StablePickle, ValueReferrer):
    """`compute(source)`, cached unless `source` is a leaf, which an optimiser may update."""

    def __init__(self, compute: Callable[[Array], Array], source: Array) -> None:
        self._compute, self._source = compute, source
        self._fill_cache()

    def __getstate__(self) -> tuple[str, Array]:
        return find_stable_name(self._compute.__module__, self._compute.__name__), self._source

    def __setstate__(self, state: tuple[str, Array]) -> None:
        self._compute, self._source = resolve_stable_name(state[0]), state[1]
        self._fill_cache()

    def _fill_cache(self) -> None:
        source = self._source
        is_leaf = isinstance(source, Value) and source.op is None
        with np.errstate(all="ignore"):
            self._cached_result = None if is_leaf else self._compute(source)

    def get_current(self) -> Array:
        return self._compute(self._source) if self._cached_result is None else self._cached_result
