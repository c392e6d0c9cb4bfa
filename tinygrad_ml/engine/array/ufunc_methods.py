"""The methods `reduce` and `accumulate` of NumPy's ufuncs, as in `np.maximum.accumulate(x)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops.arguments import as_float_array, resolve_axis
from tinygrad_ml.engine.ops.reductions import accumulate_by_doubling


def _accumulate(combine: Callable[[Any, Any], Array], x: ArrayLike, axis: int) -> Array:
    return accumulate_by_doubling(combine, *resolve_axis(ops.copy(x), axis))


_METHODS: dict[str, Callable[..., Any]] = {
    "add.reduce": ops.sum,
    "multiply.reduce": ops.prod,
    "maximum.reduce": ops.max,
    "minimum.reduce": ops.min,
    "logaddexp.reduce": ops.logsumexp,
    "logical_and.reduce": ops.all,
    "logical_or.reduce": ops.any,
    "add.accumulate": ops.cumsum,
    "multiply.accumulate": ops.cumprod,
    "maximum.accumulate": partial(_accumulate, ops.maximum),
    "minimum.accumulate": partial(_accumulate, ops.minimum),
    "logaddexp.accumulate": lambda x, axis: _accumulate(ops.logaddexp, as_float_array(x), axis),
}


def apply_ufunc_method(ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    name = f"{ufunc.__name__}.{method}"
    if name not in _METHODS:
        remedy = "Compose it from tg's operations, or apply it to .data if no gradient should pass."
        if name == "add.at":
            remedy = "Write `x = x.at[indices].add(values)`, where x is a Value."
        raise TypeError(f"np.{name} is not supported on Values. {remedy}")
    return _METHODS[name](*args, **{"axis": 0, **kwargs})
