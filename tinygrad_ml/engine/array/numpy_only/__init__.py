"""NumPy's less common functions, composed from `ops`. They have NumPy's names and no `tg.` name."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from tinygrad_ml.engine.array.numpy_only import (
    elementwise,
    linear_algebra,
    order_statistics,
    polynomials,
    rearranging,
    sampled_functions,
    statistics,
)

# Each module's table is keyed by name: mypy takes minutes to check one of overloaded functions.
NUMPY_ONLY: dict[Any, Callable[..., Any]] = {
    attrgetter(name)(np): function
    for module in (
        elementwise,
        linear_algebra,
        order_statistics,
        polynomials,
        rearranging,
        sampled_functions,
        statistics,
    )
    for name, function in module.FUNCTIONS.items()
}
