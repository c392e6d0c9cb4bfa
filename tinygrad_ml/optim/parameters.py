"""Parameter validation and dtype-preserving scalars, for optimisers, clipping and `minimize`."""

from collections.abc import Iterable
from typing import Any

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.value import Value

type Scalar = Any  # a float in eager code, and possibly a tracer in compiled code


def validate_params(params: Value | Iterable[Value], allow_empty: bool = False) -> list[Value]:
    """Return `params` as a list without duplicates, or raise unless all are leaf Values."""
    if hasattr(params, "parameters"):
        raise TypeError(f"params must be Values, not a {type(params).__name__}: pass .parameters()")
    if callable(params):
        raise TypeError("params must be Values, not a function: call it, as in model.parameters()")
    values = [params] if isinstance(params, Value) else list(params)
    for index, param in enumerate(values):
        if not isinstance(param, Value):
            raise TypeError(
                f"params[{index}] is of type {type(param).__name__}, which has no gradient. "
                "Pass model.parameters(), or a list of Values."
            )
        if param._op is not None:
            raise ValueError(
                f"params[{index}] is the result of '{param.op}', not a leaf, so it cannot be "
                "updated. Do the arithmetic first and wrap the result: Value(0.1 * array)."
            )
    if not values and not allow_empty:
        raise ValueError("params is empty: pass model.parameters(), or a list of Values")
    return list(dict.fromkeys(values))


def cast_scalar(param: Value, scalar: Any) -> Any:
    """Return `scalar` in a form that does not promote the dtype of `param`."""
    return primitives.cast(scalar, param.dtype) if isinstance(scalar, Tracked) else float(scalar)


def is_zero(scalar: Scalar) -> bool:
    """Return whether `scalar` is known to be zero, which a tracer is not."""
    return type(scalar) is float and not scalar


def make_state(data: ArrayLike) -> Value:
    """Return `data` as a buffer: a leaf Value that needs no gradient."""
    return Value(data, requires_grad=False)
