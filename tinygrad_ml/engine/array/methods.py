"""The operators and methods of an array, shared by Value and the compiler's tracer."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from numbers import Real
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import numpy as np

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.array import numpy_dispatch
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Primitive, Tracked
from tinygrad_ml.engine.core.types import ArrayLike, Shape
from tinygrad_ml.engine.ops.updates import UpdateIndexer
from tinygrad_ml.engine.utils.advice import METHOD_ADVICE, install_advice
from tinygrad_ml.engine.utils.call_sites import is_loading_method, is_result_used_as_pair

# Editors infer through a TypeVar, but not through a type parameter.
Result = TypeVar("Result")


class ArrayMethods(Tracked, Generic[Result]):  # noqa: UP046
    """NumPy's array interface in terms of `ops`. Operations return the class `Result`."""

    __slots__ = ()
    __pandas_priority__ = 5000  # so that `series * value` defers to `__rmul__`

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        raise NotImplementedError

    def item(self) -> float:
        raise NotImplementedError

    def _update(self, op: Primitive, other: ArrayLike) -> Result:
        """Return the result of an augmented assignment such as `self += other`."""
        raise NotImplementedError

    def _make_constant(self, data: Any) -> Any:
        return data if mode.trace is None else mode.trace.to_tracer(data)

    @property
    def _mask(self) -> None:
        """np.ma bypasses NumPy's protocols and uses any operand's `_data`, but reads this too."""
        raise TypeError("a masked array would drop a Value's gradient. Pass array.filled(0).")

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        if is_loading_method(sys._getframe(1)):
            raise TypeError(
                "x.size is the number of elements, as in NumPy. For PyTorch's x.size(axis) write "
                "x.shape[axis], and for x.size() write x.shape."
            )
        return math.prod(self.shape)

    @property
    def T(self: Any) -> Result:
        """The array with its axes reversed."""
        return primitives.transpose(self, tuple(range(self.ndim)[::-1]))

    @property
    def mT(self: Any) -> Result:
        """The array with its last two axes swapped."""
        return ops.swapaxes(self, -1, -2)

    @property
    def real(self) -> Result:
        """The array itself, because it holds no complex numbers."""
        return self  # type: ignore[return-value]

    @property
    def at(self) -> UpdateIndexer[Result]:
        """`x.at[index].set(values)` and `x.at[index].add(values)` return an updated copy."""
        return UpdateIndexer(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a single number has no len(), and cannot be iterated")
        return self.shape[0]

    def __iter__(self) -> Iterator[Result]:
        return (self[index] for index in range(len(self)))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, ndigits: int | None = None) -> float:
        return round(self.item(), ndigits)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __add__(self, other: ArrayLike) -> Result:
        return primitives.add(self, other)

    def __radd__(self, other: ArrayLike) -> Result:
        return primitives.add(other, self)

    def __sub__(self, other: ArrayLike) -> Result:
        return primitives.subtract(self, other)

    def __rsub__(self, other: ArrayLike) -> Result:
        return primitives.subtract(other, self)

    def __mul__(self, other: ArrayLike) -> Result:
        return primitives.multiply(self, other)

    def __rmul__(self, other: ArrayLike) -> Result:
        return primitives.multiply(other, self)

    def __truediv__(self, other: ArrayLike) -> Result:
        return primitives.divide(self, other)

    def __rtruediv__(self, other: ArrayLike) -> Result:
        return primitives.divide(other, self)

    def __pow__(self, other: ArrayLike) -> Result:
        return primitives.power(self, other)

    def __rpow__(self, other: ArrayLike) -> Result:
        return primitives.power(other, self)

    def __neg__(self) -> Result:
        return primitives.negative(self)

    def __pos__(self) -> Result:
        return self  # type: ignore[return-value]

    def __rmatmul__(self: Any, other: ArrayLike) -> Result:
        return ops.matmul(other, self)

    def __rfloordiv__(self: Any, other: ArrayLike) -> Result:
        return ops.floor_divide(other, self)

    def __rmod__(self: Any, other: ArrayLike) -> Result:
        return ops.mod(other, self)

    def __divmod__(self, other: ArrayLike) -> tuple[Result, Result]:
        return self // other, self % other

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if _is_non_numeric(other) else ops.equal(self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if _is_non_numeric(other) else ops.not_equal(self, other)

    def __iadd__(self, other: ArrayLike) -> Result:
        return self._update(primitives.add, other)

    def __isub__(self, other: ArrayLike) -> Result:
        return self._update(primitives.subtract, other)

    def __imul__(self, other: ArrayLike) -> Result:
        return self._update(primitives.multiply, other)

    def __itruediv__(self, other: ArrayLike) -> Result:
        return self._update(primitives.divide, other)

    def __setitem__(self, index: Any, content: ArrayLike) -> None:
        raise TypeError(
            "a Value cannot be changed in place. Write `x = x.at[index].set(values)` or use "
            "tg.where, or change a leaf with `value.data[index] = ...`."
        )

    if TYPE_CHECKING:

        def __matmul__(self, other: ArrayLike) -> Result: ...
        def __floordiv__(self, other: ArrayLike) -> Result: ...
        def __mod__(self, other: ArrayLike) -> Result: ...
        def __abs__(self) -> Result: ...
        def __getitem__(self, index: Any) -> Result: ...

    else:  # bound directly, which saves a call
        __matmul__ = ops.matmul
        __floordiv__ = ops.floor_divide
        __mod__ = ops.mod
        __abs__ = ops.abs
        __getitem__ = ops.index

    __lt__ = ops.less
    __le__ = ops.less_equal
    __gt__ = ops.greater
    __ge__ = ops.greater_equal
    __hash__ = object.__hash__
    __array_ufunc__ = numpy_dispatch.array_ufunc
    __array_function__ = numpy_dispatch.array_function

    abs = ops.abs
    exp = ops.exp
    log = ops.log
    sqrt = ops.sqrt
    sin = ops.sin
    cos = ops.cos
    tanh = ops.tanh
    relu = ops.relu
    sigmoid = ops.sigmoid
    softplus = ops.softplus
    gelu = ops.gelu
    clip = ops.clip
    round = ops.round
    any = ops.any
    all = ops.all
    sum = ops.sum
    mean = ops.mean
    var = ops.var
    std = ops.std
    prod = ops.prod
    cumsum = ops.cumsum
    cumprod = ops.cumprod
    max = ops.max
    min = ops.min
    argmax = ops.argmax
    argmin = ops.argmin
    argsort = ops.argsort
    softmax = ops.softmax
    log_softmax = ops.log_softmax
    logsumexp = ops.logsumexp
    dot = ops.dot
    trace = ops.trace
    diagonal = ops.diagonal
    swapaxes = ops.swapaxes
    squeeze = ops.squeeze
    ravel = ops.ravel
    repeat = ops.repeat
    take = ops.take
    topk = ops.topk
    masked_fill = ops.masked_fill
    astype = ops.astype
    copy = conj = conjugate = ops.copy
    flatten = ops.ravel

    def reshape(self: Any, *shape: int | Sequence[int], order: Literal["C", "F"] = "C") -> Result:
        """Arrange the elements in another shape.

        Args:
            *shape: The new shape, as one tuple or as one integer for each axis. One size may be
                -1, and is then inferred.
            order: "C" reads and writes the elements in row-major order, "F" in column-major.

        Returns:
            An array of shape `shape`.

        Raises:
            ValueError: If `shape` has a different number of elements.
        """
        sizes: Any = shape[0] if len(shape) == 1 else shape
        return ops.reshape(self, sizes, order)

    def transpose(self: Any, *axes: int | Sequence[int] | None, **kwargs: Any) -> Result:
        """Permute the axes into the order `axes`, by default reversed."""
        return ops.transpose(self, *([axes] if len(axes) > 1 else axes), **kwargs)


def _reject_pair_use[Reduction: Callable[..., Any]](reduction: Reduction) -> Reduction:
    """Wrap `max` or `min`, which in PyTorch return (values, indices) when given an axis."""
    name = reduction.__name__

    @wraps(reduction)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is int and is_result_used_as_pair(sys._getframe(1)):
            raise TypeError(
                f"x.{name}({args[0]}) returns only the values, but is unpacked or indexed like "
                f"PyTorch's (values, indices). Write x.{name}(axis={args[0]}) for the values and "
                f"x.arg{name}(axis={args[0]}) for the indices."
            )
        return reduction(self, *args, **kwargs)

    method.__module__, method.__qualname__ = __name__, f"UnambiguousMethods.{name}"
    return method  # type: ignore[return-value]


class _ValueAdvice:
    """Filled by `install_advice`."""

    __slots__ = ()


class UnambiguousMethods(ArrayMethods[Result], _ValueAdvice):
    """Rejects the calls that NumPy and PyTorch both accept, but with different results.

    A tracer does not inherit these checks, because it stands for a NumPy array.
    """

    __slots__ = ()

    max = _reject_pair_use(ops.max)
    min = _reject_pair_use(ops.min)

    def transpose(self, *axes: int | Sequence[int] | None, **kwargs: Any) -> Result:
        """Permute the axes.

        Args:
            *axes: The new order, as one tuple or as one integer for each axis. By default the axes
                are reversed.
            **kwargs: `axes=`, as for `tg.transpose`.

        Returns:
            A Value whose axis `i` is axis `axes[i]` of this one.

        Raises:
            ValueError: For `matrix.transpose(0, 1)`, which PyTorch reads as a swap.
        """
        if len(axes) == self.ndim == 2 and axes[0] in (0, -2) and axes[1] in (1, -1):
            raise ValueError(
                f"x.transpose{axes} leaves a matrix unchanged in NumPy, but swaps its axes in "
                f"PyTorch. Write x.swapaxes{axes} to swap them, or np.transpose(x, {axes})."
            )
        return super().transpose(*axes, **kwargs)

    def repeat(self: Any, *args: Any, **kwargs: Any) -> Result:  # type: ignore[override]
        """Repeat each element, as `tg.repeat` does.

        Args:
            *args: `repeats`, one count or a count for each element along the axis; then `axis`,
                by default that of the flattened array.
            **kwargs: The same arguments by name.

        Returns:
            A Value whose size along `axis` is the sum of the counts.

        Raises:
            ValueError: If the arguments are one integer for each axis, which PyTorch tiles by.
        """
        is_tiling = not kwargs and all(type(arg) is int for arg in args)
        if is_tiling and len(args) >= self.ndim and (len(args) > 1 or self.size > 1):
            counts = ", ".join(map(str, args))
            raise ValueError(
                f"x.repeat({counts}) repeats each element in NumPy, but tiles the array in "
                f"PyTorch. Write tg.tile(x, {args}) to tile, or x.repeat(count, axis=...)."
            )
        return ops.repeat(self, *args, **kwargs)


install_advice(UnambiguousMethods, METHOD_ADVICE)


def _is_non_numeric(other: object) -> bool:
    """Return whether `other` is neither a number nor an array, so that == can only be False."""
    return not (hasattr(other, "shape") or isinstance(other, float | Real | list | tuple | range))
