"""Arguments that convert to an array but have other semantics, such as data frames."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.tracing.tracer import Tracer, is_called_by_user


def is_dataframe_type(cls: type) -> bool:
    is_numpy_type = cls in (np.ndarray, np.memmap) or issubclass(cls, np.generic)
    return hasattr(cls, "__array__") and not (is_numpy_type or issubclass(cls, Tracked))


def _make_unsupported_method(feature: str) -> Callable[..., Any]:
    def method(self: DataFrameProxy, *others: Any, **kwargs: Any) -> Any:
        if others and isinstance(others[0], Tracked) and type(others[0]) is not Tracer:
            return NotImplemented  # the Value converts the frame, as in eager code
        raise self._make_error(feature)

    return method


class DataFrameProxy:
    """Replaces a data frame or series while tracing. It only converts to a tracer.

    A plain tracer would be wrong: `frame.mean()` is by column, and `series[0]` looks up a label.
    """

    def __init__(self, array: Tracer, cls: type, description: str) -> None:
        self.values, self.shape, self.ndim = array, array.shape, array.ndim
        self.original_type, self._description = cls, description

    def to_numpy(self, dtype: DTypeLike | None = None) -> Any:
        return self.values if dtype is None else self.values.astype(dtype)

    def __len__(self) -> int:
        return len(self.values)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.original_type if is_called_by_user() else DataFrameProxy

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (hasattr(self.original_type, name) or is_called_by_user()):
            raise AttributeError(name)
        raise self._make_error(f"`.{name}`")

    def _make_error(self, feature: str) -> Exception:
        return make_compile_error(
            f"{self._description} is a {self.original_type.__name__}: only its data is traced, "
            f"not {feature}. Do that outside the function, or pass np.asarray(...) of it."
        )


_BINARY_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
)
_UNSUPPORTED_METHODS = {
    "its arithmetic": (
        *_BINARY_OPERATORS,
        *[f"r{name}" for name in _BINARY_OPERATORS],
        "neg",
        "abs",
    ),
    "its comparisons": ("lt", "le", "gt", "ge", "eq", "ne"),
    "its indexing and iteration": ("getitem", "iter"),
    "its conversion by NumPy": ("array",),
}
for _feature, _names in _UNSUPPORTED_METHODS.items():
    for _name in _names:
        setattr(DataFrameProxy, f"__{_name}__", _make_unsupported_method(_feature))
