"""Dispatches `np.exp(value)` and `array * value` to `ops`, through NumPy's protocols."""

import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.ops import special
from tinygrad_ml.engine.ops.arguments import as_array, as_float_array
from tinygrad_ml.engine.tape.detachment import check_not_differentiated
lazy from tinygrad_ml.engine.array.numpy_only import NUMPY_ONLY
lazy from tinygrad_ml.engine.array.queries import QUERIES
lazy from tinygrad_ml.engine.array.scipy_only import SCIPY_ONLY
lazy from tinygrad_ml.engine.array.ufunc_methods import apply_ufunc_method


def _compute_float_power(base: ArrayLike, exponent: ArrayLike) -> Array:
    """Return `base ** exponent` in float64, whatever the dtypes of the operands."""
    return ops.power(*[ops.astype(x, np.float64, copy=False) for x in (base, exponent)])


def _compute_average(
    a: ArrayLike, axis: Any = None, weights: Any = None, returned: bool = False, **kwargs: Any
) -> Any:
    mean = ops.average(a, axis, weights, **kwargs)
    if not returned:
        return mean
    weights = ops.ones_like(a) if weights is None else as_array(weights)
    is_elementwise = weights.shape == as_array(a).shape
    return mean, ops.full_like(
        mean, ops.sum(weights, axis, **kwargs) if is_elementwise else ops.sum(weights)
    )


def _get_result_type(*args: Any) -> np.dtype[Any]:
    return np.result_type(*[getattr(arg, "dtype", arg) for arg in args])


_COMPLEX_FUNCTIONS: set[Any] = {
    np.linalg.eig,
    np.linalg.eigvals,
    np.roots,
    np.angle,
    np.sort_complex,
}

_VIEW_FUNCTION_NAMES = frozenset(
    [
        "broadcast_arrays",
        "broadcast_to",
        "diagonal",
        "matrix_power",
        "real",
        "real_if_close",
        "rollaxis",
        "rot90",
        "sliding_window_view",
    ]
)
_FUNCTIONAL_UPDATES = frozendict(
    copyto="tg.where(mask, values, x)",
    fill_diagonal="x.at[np.diag_indices(len(x))].set(values)",
    place="x.at[mask].set(values)",
    put="x.ravel().at[indices].set(values).reshape(x.shape)",
    put_along_axis="x.at[rows, indices].set(values)",
    putmask="tg.where(mask, values, x)",
)

_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}  # filled on first use, so importing is quick

# The keyword values that request the default behaviour. `sort` is always stable.
_IGNORED_KEYWORD_VALUES = {
    "out": (None,),
    "device": (None, "cpu"),
    "kind": (None, "stable", "mergesort", "quicksort", "heapsort", "introselect"),
    "stable": (None, True, False),
}


def may_return_view(name: str, operands: list[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether NumPy's function may give a view of an operand where ours gives a copy."""
    if name in ("einsum", "diag"):
        return len(operands) == 1 and operands[0].ndim > (name == "diag")
    return name in _VIEW_FUNCTION_NAMES or (name == "meshgrid" and not kwargs.get("copy", True))


def array_ufunc(self: Any, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method == "outer" and not kwargs:
        a, b = map(as_array, args)
        return _get_implementation(ufunc)(ops.reshape(a, a.shape + (1,) * b.ndim), b)
    if method != "__call__":
        return apply_ufunc_method(ufunc, method, *args, **kwargs)
    (out,) = kwargs.pop("out", (None,))[:1]
    if kwargs:
        remedy = ". Write tg.where(mask, result, default)." if "where" in kwargs else ""
        keyword = next(iter(kwargs))
        raise TypeError(f"{_format_name(ufunc)} does not support {keyword}= on Values{remedy}")
    result = _get_implementation(ufunc)(*args)
    if out is None:
        return result
    for arg in args:
        check_not_differentiated(arg, "`array += value` or `out=`")
    return _write_output(result, out, ufunc)


def array_function(self: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    for name in [name for name in _IGNORED_KEYWORD_VALUES if name in kwargs]:
        if (
            isinstance(kwargs[name], str | bool | None)
            and kwargs[name] in _IGNORED_KEYWORD_VALUES[name]
        ):
            del kwargs[name]
    if "correction" in kwargs and "ddof" not in kwargs:  # NumPy's other name for it
        kwargs["ddof"] = kwargs.pop("correction")
    implementation = _get_implementation(function)
    try:
        return implementation(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        reason = str(error).partition("() ")[2]  # without the name of a private function
        raise TypeError(f"{_format_name(function)} on Values {reason}") from None


def _write_output(result: Array, out: Any, ufunc: np.ufunc) -> Array:
    """Copy `result` into the array `out`, unless that would drop its gradient."""
    if isinstance(out, Tracked) or (getattr(result, "requires_grad", False) and mode.recording):
        raise TypeError(
            f"{_format_name(ufunc)} cannot write a Value into an array, as `out=` and "
            "`array += value` do, without dropping its gradient. Write `total = total + value`, "
            "or use value.data."
        )
    np.copyto(out, np.asarray(as_operand(get_data(result))))
    return out


def _get_implementation(function: Any) -> Callable[..., Any]:
    if function not in _IMPLEMENTATIONS:
        if not _IMPLEMENTATIONS:
            _IMPLEMENTATIONS.update(_list_numpy_implementations())
        _register_scipy_ufuncs()
    if function in _IMPLEMENTATIONS:
        return _IMPLEMENTATIONS[function]
    name = _format_name(function)
    if name.startswith("np.fft.") or function in _COMPLEX_FUNCTIONS:
        raise TypeError(
            f"{name} is not supported on Values: they hold no complex numbers, so there are no "
            "FFTs or general eigenvalues. Use np.linalg.eigh for a symmetric matrix, or apply "
            f"{name} to .data if no gradient should pass."
        )
    if function.__name__ in _FUNCTIONAL_UPDATES:
        raise TypeError(
            f"{name} changes an array in place, which is not supported on Values. Write "
            f"`x = {_FUNCTIONAL_UPDATES[function.__name__]}`."
        )
    raise TypeError(
        f"{name} is not supported on Values. Compose it from tg's operations, give it a "
        "derivative with tg.primitive, or apply it to .data if no gradient should pass."
    )


def _list_numpy_implementations() -> dict[Any, Callable[..., Any]]:
    return {
        **{getattr(np, name): getattr(ops, name) for name in ops.__all__ if hasattr(np, name)},
        **{getattr(np.linalg, name): getattr(ops.linalg, name) for name in ops.linalg.__all__},
        **QUERIES,
        **NUMPY_ONLY,
        np.average: _compute_average,
        np.amax: ops.max,
        np.amin: ops.min,
        np.around: ops.round,
        np.rint: lambda x: ops.round(as_float_array(x)),
        np.fabs: lambda x: ops.abs(as_float_array(x)),
        np.float_power: _compute_float_power,
        np.fliplr: lambda x: ops.flip(x, 1),
        np.flipud: lambda x: ops.flip(x, 0),
        np.matrix_transpose: lambda x: x.mT,
        np.real: ops.copy,
        np.conj: ops.copy,
        np.empty_like: ops.zeros_like,
        np.where: lambda x, *branches: ops.where(x, *branches) if branches else np.nonzero(x),
        np.linalg.matmul: ops.matmul,
        np.linalg.multi_dot: lambda arrays: reduce(ops.dot, arrays),
        np.positive: ops.copy,
        np.exp2: lambda x: ops.power(2.0, x),
        np.reciprocal: lambda x: ops.divide(1.0, x),
        np.deg2rad: NUMPY_ONLY[np.radians],
        np.rad2deg: NUMPY_ONLY[np.degrees],
        np.bitwise_and: primitives.bitwise_and,
        np.bitwise_or: primitives.bitwise_or,
        np.bitwise_xor: primitives.bitwise_xor,
        np.invert: primitives.invert,
        np.right_shift: primitives.right_shift,
        np.shape: lambda x: x.shape,
        np.ndim: lambda x: x.ndim,
        np.size: lambda x, axis=None: x.size if axis is None else x.shape[axis],
        np.result_type: _get_result_type,
    }


def _register_scipy_ufuncs() -> None:
    """Add SciPy's ufuncs, without importing it: a caller that holds one has loaded the module."""
    named = {name: getattr(special, name) for name in special.__all__}
    for name, implementation in (named | SCIPY_ONLY).items():
        if ufunc := getattr(sys.modules.get("scipy.special"), name, None):
            _IMPLEMENTATIONS[ufunc] = implementation


def _format_name(function: Any) -> str:
    module = getattr(function, "__module__", None) or ""
    return f"{module.replace('numpy', 'np')}.{function.__name__}".lstrip(".")
