"""The tracer: an abstract array that records operations instead of computing them."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, Protocol

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.array.methods import ArrayMethods
from tinygrad_ml.engine.array.numpy_dispatch import may_return_view
from tinygrad_ml.engine.array.replacements import describe_replacement
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.core.primitive import Primitive, Tracked
from tinygrad_ml.engine.core.types import Array, Shape
from tinygrad_ml.engine.tape.detachment import check_not_differentiated
from tinygrad_ml.engine.tracing import inference
from tinygrad_ml.engine.tracing.errors import make_compile_error, make_unsupported_error
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.utils.advice import METHOD_ADVICE, install_advice
from tinygrad_ml.engine.utils.location import is_user_file
from tinygrad_ml.engine.utils.torch_spellings import ARRAY_ADVICE
from tinygrad_ml.engine.utils.trees import get_leaves

_PYTHON_TYPES = {"f": float, "i": int, "b": bool}
TRACER_REPR_PREFIX = "<traced "
ESCAPED_TRACER_MESSAGE = (
    "an array from inside a compiled function or vmap was kept and used afterwards. "
    "Return it from the function, or assign it to the .data of a Value made outside."
)


class Recorder(Protocol):
    """What a tracer needs from the graph builder that created it."""

    def cast(self, node: Node, dtype: np.dtype[Any]) -> Node: ...

    def to_tracer(self, data: Any) -> Tracer: ...

    def is_zero_placeholder(self, content: Tracer) -> bool: ...


class _TracerAdvice:
    """Filled by `install_advice`."""

    __slots__ = ()


class Tracer(ArrayMethods, _TracerAdvice):
    """An array with a known shape and dtype, whose data exists only at run time.

    Attributes:
        is_python_scalar: It represents a Python scalar, which adopts the other operand's dtype.
        is_array: It is an ndarray even with no axes, so `+=` updates it in place.
        is_aliased: In eager code, it would share memory with an array outside the function.
        aliases: The tracers that would be views of the same memory, itself included, or None.
    """

    __slots__ = (
        "node",
        "recorder",
        "is_python_scalar",
        "is_array",
        "is_aliased",
        "aliases",
        "__weakref__",
    )

    def __init__(
        self, node: Node, recorder: Recorder, is_python_scalar: bool = False, is_array: bool = False
    ) -> None:
        self.node = node
        self.recorder = recorder  # not named `trace`, which is an array method
        self.is_python_scalar = is_python_scalar
        self.is_array = is_array
        self.is_aliased = False
        self.aliases: list[weakref.ref[Tracer]] | None = None

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.dtype

    @property
    def itemsize(self) -> int:
        return self.node.dtype.itemsize

    @property
    def _is_constant(self) -> bool:
        return self.node.op == "constant"

    @property
    def _is_python_bool(self) -> bool:
        """Whether this is a Python bool, whose arithmetic is an int's: +True is 1, ~True is -2."""
        return self.is_python_scalar and self.dtype == bool

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The eager type, so that `isinstance` in user code takes the same branch."""
        if not is_called_by_user():
            return Tracer
        if self.shape or self.is_array:
            return np.ndarray
        return _PYTHON_TYPES[self.dtype.kind] if self.is_python_scalar else self.dtype.type

    @staticmethod
    def _apply(op: Primitive, args: tuple[Any, ...]) -> Array:
        trace: Any = mode.trace
        for arg in args:
            if type(arg) is Tracer and arg.recorder is not trace:
                if trace is None:
                    raise make_compile_error(ESCAPED_TRACER_MESSAGE)
                args = tuple([trace.import_tracer(x) if type(x) is Tracer else x for x in args])
                break
        return trace.apply(op, args)

    def _update(self, op: Callable[..., Array], other: Any) -> Array:
        result = op(self, other)
        if not (self.shape or self.is_array) or not isinstance(result, Tracer):
            return result
        if result.shape != self.shape or not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise ValueError(f"cannot update {self} in place with {result}")
        if not (
            op in (primitives.multiply, primitives.divide)
            and self.recorder.is_zero_placeholder(self)
        ):
            self._rebind_node(result)
        return self

    def __setitem__(self, index: Any, content: Any) -> None:
        if mode.recording and getattr(content, "requires_grad", False):
            raise make_compile_error(
                "`array[index] = value` would drop the gradient of a Value. Build the array with "
                "tg.stack or tg.where, or assign value.data if no gradient should pass."
            )
        check_not_differentiated(content, "`array[index] = value`")
        content = primitives.cast(as_operand(get_data(content)), self.dtype)
        if type(index) is Tracer and (index.shape, index.dtype, content.size) == (
            self.shape,
            bool,
            1,
        ):
            return self._rebind_node(ops.where(index, content.reshape(()), self))
        if not self.size:
            return
        self._check_writable()
        source_indices = np.full(self.shape, -1)  # for each element, its flat index in `content`
        source_indices[index] = np.arange(content.size).reshape(content.shape)
        if content.size > 1:
            content = self.recorder.to_tracer(content).ravel()[np.maximum(source_indices, 0)]
        else:
            content = content.reshape(())
        self._rebind_node(ops.where(self.recorder.to_tracer(source_indices >= 0), content, self))

    def _check_writable(self) -> None:
        if self.recorder is not mode.trace:
            raise make_compile_error(
                "the body of vmap, scan, cond or while_loop changes an array from outside it in "
                "place. Write `a = a + b` for `a += b`, and return the array from the body."
            )
        if self.is_aliased or self._has_live_alias():
            raise make_compile_error(
                "an array is changed in place, but is an argument or shares its memory with "
                "another. Write `a = a + b` for `a += b`, and tg.where for `a[index] = b`."
            )

    def mark_as_view(self, base: Tracer) -> None:
        """Forbid in-place changes to this tracer and to `base` for as long as both exist."""
        if self is base or (self.aliases is not None and self.aliases is base.aliases):
            return
        self.is_aliased |= base.is_aliased or base.node.op == "input"
        if base.aliases is None:
            base.aliases = [weakref.ref(base)]
        for reference in self.aliases or [weakref.ref(self)]:
            if (alias := reference()) is not None:
                alias.aliases = base.aliases
                base.aliases.append(reference)

    def _has_live_alias(self) -> bool:
        if self.aliases is None:
            return False
        self.aliases[:] = [reference for reference in self.aliases if reference() is not None]
        return len(self.aliases) > 1

    def diagonal(self, *args: Any, **kwargs: Any) -> Any:
        return np.diagonal(self, *args, **kwargs)  # which marks the result as a view

    def _rebind_node(self, result: Tracer) -> None:
        self._check_writable()
        self.node = self.recorder.cast(result.node, self.dtype)

    def _get_concrete_data(self, use: str, remedy: str) -> np.ndarray[Any, Any]:
        if self._is_constant:
            return np.array(self.node.static_params[0])
        trace: Any = mode.trace
        if trace is None:
            raise make_compile_error(ESCAPED_TRACER_MESSAGE)
        trace.import_tracer(self)  # raises if it has escaped
        raise make_compile_error(
            f"{use} needs data that is not known until the function runs. {remedy}"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        remedy = describe_replacement(sys._getframe(1)) or (
            "Write tg.where(mask, a, b) for a[mask], Value(array)[rows] for array[rows] and "
            "tg.stack for np.array, or do this outside the function."
        )
        return np.asarray(self._get_concrete_data("a boolean mask or plain NumPy", remedy), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Array:
        if "out" in kwargs:
            raise make_compile_error(
                "a NumPy array is changed in place by a traced one. Write `a = a + b`, and keep "
                "state that must last in a Value."
            )
        with _convert_type_errors(f"np.{ufunc.__name__}", args):
            result = ArrayMethods.__array_ufunc__(self, ufunc, method, *args, **kwargs)
            is_integer = self.dtype.kind != "f" and type(result) is Tracer
            if is_integer and (dtype := _infer_ufunc_dtype(ufunc, args)) != result.dtype:
                args = tuple([primitives.cast(as_operand(arg), dtype) for arg in args])
                result = ArrayMethods.__array_ufunc__(self, ufunc, method, *args)
                result = primitives.cast(result, dtype)
        if isinstance(result, Tracer) and result.is_python_scalar:
            return Tracer(result.node, result.recorder)  # NumPy gives an np.float64, not a float
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Array:
        with _convert_type_errors(f"np.{function.__name__}", args):
            result = ArrayMethods.__array_function__(self, function, types, args, kwargs)
        operands = [arg for arg in (*args, *kwargs.values()) if type(arg) is Tracer]
        if may_return_view(function.__name__, operands, kwargs):
            for view, base in product(get_leaves(result), operands):
                if type(view) is Tracer:
                    view.mark_as_view(base)
        return result

    def __hash__(self) -> int:
        return hash(self.item())

    def item(self) -> float:
        remedy = (
            "Choose with tg.where(condition, a, b) and write np.exp for math.exp, or return the "
            "value and use it outside the function."
        )
        return self._get_concrete_data(
            "an `if`, float(), .item() or the math module", remedy
        ).item()

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def __index__(self) -> int:
        remedy = "Pass a Python int, which is static, or choose with tg.where."
        return self._get_concrete_data(
            "a size, an axis, a slice or a list index", remedy
        ).__index__()

    def __pos__(self) -> Array:
        return (
            self + 0
            if self._is_python_bool
            else Tracer(self.node, self.recorder, self.is_python_scalar)
        )

    def __abs__(self) -> Any:
        return +self if self._is_python_bool else ops.abs(self)

    def __copy__(self) -> Array:
        return Tracer(self.node, self.recorder, self.is_python_scalar, self.is_array)

    def __deepcopy__(self, memo: Any) -> Array:
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise make_unsupported_error("saving or pickling")

    def copy(self, order: str = "K") -> Any:
        return Tracer(self.node, self.recorder, is_array=self.is_array or self.is_python_scalar)

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"{TRACER_REPR_PREFIX}{self.dtype}{list(self.shape)}>"

    def __invert__(self) -> Array:
        return -1 - self if self._is_python_bool else primitives.invert(self)

    def __and__(self, other: Any) -> Array:
        return _propagate_python_scalar(primitives.bitwise_and(self, other), self, other)

    def __or__(self, other: Any) -> Array:
        return _propagate_python_scalar(primitives.bitwise_or(self, other), self, other)

    def __xor__(self, other: Any) -> Array:
        return _propagate_python_scalar(primitives.bitwise_xor(self, other), self, other)

    def __rshift__(self, other: Any) -> Array:
        return primitives.right_shift(self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__


def is_called_by_user() -> bool:
    """Return whether user code called the caller, directly or through `isinstance`."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("__instancecheck__", "isscalar"):
        frame = frame.f_back
    return is_user_file(frame.f_code.co_filename)


@contextmanager
def _convert_type_errors(name: str, args: tuple[Any, ...]) -> Iterator[None]:
    """Report a NumPy call that works on arrays but not on tracers as a `CompileError`."""
    try:
        yield
    except TypeError as error:
        if any(isinstance(arg, Tracked) and type(arg) is not Tracer for arg in args):
            raise
        raise make_compile_error(f"this call of {name} has no compiled form: {error}") from error


def _install_remaining_methods() -> None:
    """Give `Tracer` the remaining methods of arrays and floats, or methods that raise."""

    def make_in_place_method(op: Callable[..., Array]) -> Callable[..., Array]:
        return lambda self, other: self._update(op, other)

    def make_comparison_method(name: str) -> Callable[..., Array]:
        compare = getattr(ArrayMethods, name)

        def method(self: Tracer, other: Any) -> Array:
            result = compare(self, other)
            if result is NotImplemented:
                return (
                    _compare_with_non_numeric(self, name, other) if is_called_by_user() else result
                )
            if self.is_python_scalar and is_called_by_user():
                return _propagate_python_scalar(result, self, other)
            return result

        return method

    def make_unsupported_method(name: str) -> Callable[..., Array]:
        def method(*args: Any) -> Array:
            if name in METHOD_ADVICE:
                reason = f"an array's `{name}` has no compiled form. {METHOD_ADVICE[name]}"
                raise make_compile_error(reason)
            raise make_unsupported_error(f"an array's `{name}`")

        return method

    for name in ("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"):
        setattr(Tracer, name, make_comparison_method(name))
    for name in ("pow", "floordiv", "mod", "matmul", "and", "or", "xor", "rshift"):
        setattr(Tracer, f"__i{name}__", make_in_place_method(getattr(Tracer, f"__{name}__")))
    for name in ("lshift", "rlshift", "rrshift", "divmod", "rdivmod", "round", "trunc"):
        if not hasattr(Tracer, f"__{name}__"):
            setattr(Tracer, f"__{name}__", make_unsupported_method(name))
    for name in {*dir(np.ndarray), *dir(float)} - {*dir(Tracer)}:
        if not name.startswith("_"):
            setattr(Tracer, name, property(make_unsupported_method(name)))


_install_remaining_methods()
install_advice(Tracer, {**METHOD_ADVICE, **ARRAY_ADVICE})


def _propagate_python_scalar(result: Any, a: Tracer, b: Any) -> Array:
    """Return `result`, marked as a Python scalar if both `a` and `b` are."""
    if a.is_python_scalar and (
        type(b) in (float, int, bool) or (type(b) is Tracer and b.is_python_scalar)
    ):
        return Tracer(result.node, result.recorder, is_python_scalar=True)
    return result


def _compare_with_non_numeric(x: Tracer, operator: str, other: Any) -> Any:
    """Evaluate a comparison such as `x == None`, which NumPy does elementwise."""
    if not (other is None or isinstance(other, str | bytes) or type(other).__eq__ is object.__eq__):
        raise make_unsupported_error(f"comparing numbers with a {type(other).__name__}")
    outcome = operator == "__ne__"
    return outcome if x.is_python_scalar else np.full(x.shape, outcome)[()]


@np.errstate(all="ignore")
def _infer_ufunc_dtype(ufunc: np.ufunc, args: tuple[Any, ...]) -> np.dtype[Any]:
    """Return NumPy's result dtype, which for integers may differ from the primitive's."""
    operand_types = map(get_operand_type, args)
    return ufunc(
        *[t(1) if isinstance(t, type) else np.ones((1, 1), t) for t in operand_types]
    ).dtype


def get_operand_type(arg: Any) -> inference.OperandType:
    """Return the dtype of `arg`, or its type if it is a Python scalar."""
    if type(arg) is Tracer:
        return _PYTHON_TYPES[arg.node.dtype.kind] if arg.is_python_scalar else arg.node.dtype
    return type(arg) if type(arg) in (float, int, bool) else as_operand(arg).dtype
