"""`Value`: the public interface of a graph node, a scalar or an array with its gradient."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinygrad_ml.engine import ops, scalar_fast_path
from tinygrad_ml.engine.array.methods import UnambiguousMethods
from tinygrad_ml.engine.array.replacements import describe_replacement
from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.operands import as_operand, validate_float_dtype
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.scalar_fast_path import ScalarNode, make_binary_method, make_unary_method
from tinygrad_ml.engine.tape import float_conversions, large_leaves, storage, views
from tinygrad_ml.engine.tape.accumulation import accumulate_gradients
from tinygrad_ml.engine.tape.detachment import check_array_write, check_not_differentiated
from tinygrad_ml.engine.tape.evaluation import UNRECORDED
from tinygrad_ml.engine.tape.float_conversions import clock
from tinygrad_ml.engine.tape.forward import apply_primitive
from tinygrad_ml.engine.tape.metadata import get_metadata
from tinygrad_ml.engine.tape.node import TapeNode
from tinygrad_ml.engine.utils.printing import make_printable
from tinygrad_ml.pickling import get_class_reference, restore_value

_MAX_UPDATE_SEARCH_DEPTH = 4  # enough for lr * grad / (norm + eps)


class Value(TapeNode, UnambiguousMethods["Value"]):
    """A scalar or an array that records the operations applied to it, for differentiation.

    It has NumPy's operators and array methods. A method such as `x.sum(axis)` takes the same
    arguments as the function `tg.sum(x, axis)`.

    Args:
        data: A real number or an array-like of any shape. It is copied.
        label: The name shown in drawings and error messages.
        dtype: `np.float32` or `np.float64`. By default float32 data stays float32, and all other
            data becomes float64.
        requires_grad: Whether `backward` computes a gradient with respect to this Value.

    Raises:
        TypeError: If `data` is not real numbers, or `dtype` is neither float32 nor float64.

    >>> from tinygrad_ml import Value
    >>> x = Value(3.0, label="x")
    >>> y = x * x + 1
    >>> y.backward()
    >>> y.data, x.grad
    (10.0, 6.0)
    """

    __slots__ = ()
    _dispatch_priority = 1

    def __init__(
        self,
        data: ArrayLike,
        *,
        label: str | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool = True,
    ) -> None:
        if dtype is not None:
            dtype = validate_float_dtype(dtype)
        self._data = storage.copy_as_float(data, dtype)
        self._grad = self._op = self._metadata = None
        self._inputs, self._saved, self._created_at = (), views.USER_LEAF, clock[0]
        self.requires_grad = requires_grad
        if label is not None:
            self.label = label

    @staticmethod
    def _apply(op: Primitive, args: tuple[Any, ...]) -> Value:
        if op.scalar_forward:  # calls `apply_primitive` unless all operands are float64 scalars
            return scalar_fast_path.apply_scalar_primitive(op, args)
        if op in views.VIEW_OPS and large_leaves.is_applicable(op, args[0]):
            return large_leaves.apply_view(_LeafView, op, *args)
        return apply_primitive(Value, op, args)

    if not TYPE_CHECKING:  # type checkers use the inherited signatures
        # Each does what `_apply` does for its primitive, without the dispatch.
        __add__ = make_binary_method(primitives.add)
        __sub__ = make_binary_method(primitives.subtract)
        __mul__ = make_binary_method(primitives.multiply)
        __truediv__ = make_binary_method(primitives.divide)
        __pow__ = make_binary_method(primitives.power)
        __radd__ = make_binary_method(primitives.add, reflected=True)
        __rsub__ = make_binary_method(primitives.subtract, reflected=True)
        __rmul__ = make_binary_method(primitives.multiply, reflected=True)
        __rtruediv__ = make_binary_method(primitives.divide, reflected=True)
        __rpow__ = make_binary_method(primitives.power, reflected=True)
        __neg__ = make_unary_method(primitives.negative, UnambiguousMethods.__neg__)
        exp = make_unary_method(primitives.exp, ops.exp)
        log = make_unary_method(primitives.log, ops.log)
        sqrt = make_unary_method(primitives.sqrt, ops.sqrt)
        sin = make_unary_method(primitives.sin, ops.sin)
        cos = make_unary_method(primitives.cos, ops.cos)
        tanh = make_unary_method(primitives.tanh, ops.tanh)
        sigmoid = make_unary_method(primitives.sigmoid, ops.sigmoid)
        relu = make_unary_method(primitives.relu, ops.relu)

    def backward(self, gradient: ArrayLike | None = None) -> None:
        """Add the gradient of this Value to the `.grad` of every leaf that it was computed from.

        The `.grad` of an inner node is overwritten, so it holds the gradient of the latest call.

        Args:
            gradient: The cotangent, which weights the elements of this Value and has its shape.
                Optional if this Value has one element.

        Raises:
            ValueError: If `gradient` has another shape, or is required and missing.
            RuntimeError: If this Value does not require a gradient, or a conversion to float may
                have dropped part of the gradient.
            TypeError: If this Value depends on an argument of a running transform such as `grad`.
        """
        accumulate_gradients(self, gradient)

    @property
    def data(self) -> Any:
        """A Python float for a float64 scalar, else a NumPy array. Only a leaf's is writable."""
        return storage.get_public_field(self, "_data")

    @data.setter
    def data(self, data: ArrayLike) -> None:
        if self._op is not None:
            raise AttributeError(
                f"cannot assign .data: this Value is the result of '{self._op.name}', not a leaf. "
                "Change the leaves and compute it again, or take a copy with .detach()."
            )
        if self._metadata is not None:
            views.check_data_assignment(self)
        storage.assign(self, "_data", data)

    @property
    def grad(self) -> Any:
        """The gradient, with the shape and dtype of `.data`; zero until `backward`."""
        return storage.get_public_field(self, "_grad")

    @grad.setter
    def grad(self, grad: ArrayLike | None) -> None:
        if grad is None or (type(grad) is int and grad == 0):  # 0.0 may be a computed gradient
            self.zero_grad()
        else:
            storage.assign(self, "_grad", grad)

    def zero_grad(self) -> None:
        """Set `.grad` to zero."""
        if mode.use_fast_path:
            self._grad = None
        else:
            storage.write(self, "_grad", None)

    @property
    def label(self) -> str | None:
        """The name shown in drawings and error messages."""
        return self._metadata.label if self._metadata else None

    @label.setter
    def label(self, label: str | None) -> None:
        get_metadata(self).label = None if label is None else str(label)

    @property
    def op(self) -> str | None:
        """The name of the operation that computed this Value, or None for a leaf."""
        return self._op.name if self._op else None

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The operands of that operation, with plain numbers and arrays wrapped as constants."""
        return tuple(
            Value(saved, requires_grad=False) if operand is None else operand
            for operand, saved in zip(self._inputs, self._saved, strict=False)
        )

    def detach(self) -> Value:
        """Copy this Value out of its graph.

        Returns:
            A leaf with the same data and label, and `requires_grad=False`.
        """
        constant = make_node(storage.copy_as_float(storage.get_detached_data(self)))
        is_computed = self._op is not None or self._saved is UNRECORDED
        constant._saved = UNRECORDED if is_computed else views.USER_LEAF
        if self._metadata is not None and self._metadata.label is not None:
            constant.label = self._metadata.label
        return constant

    def numpy(self) -> NDArray[Any]:
        """Copy the data out of the graph.

        Returns:
            A new array with this Value's shape and dtype.
        """
        array: Any = as_operand(storage.get_detached_data(self))
        return array.copy()

    def tolist(self) -> Any:
        """Convert the data to Python floats.

        Returns:
            Lists nested once for each axis, or a float for a scalar.
        """
        return self.numpy().tolist()

    def item(self) -> float:
        """Convert a Value with one element to a Python float, through which no gradient passes.

        Returns:
            The element.

        Raises:
            ValueError: If `size` is not 1.
        """
        if self.size != 1:
            raise ValueError(
                f"a Value of shape {self.shape} is not one number: index it, or use .numpy()"
            )
        array: Any = as_operand(storage.get_detached_data(self))
        return array.item()

    def _get_raw_data(self) -> Any:
        return self._data if mode.trace is None else mode.trace.read(self, "_data")

    def _make_constant(self, data: Any) -> Any:
        return as_value(data) if data.dtype.kind == "f" else data

    def _update(self, op: Primitive, other: ArrayLike) -> Value:
        """`a -= b` makes a new node, except that under `no_grad` it updates a parameter."""
        if not mode.recording:
            if self._is_updatable():
                check_not_differentiated(other, f"`p {op.symbol}= value` under no_grad")
                self.data = op(self, other)
                return self
            views.check_augmented_assignment(self, op)
        elif self._op is None and self.requires_grad and self._would_lose_update(other):
            raise RuntimeError(
                f"`p {op.symbol}= ...` would make a new Value and leave the parameter p as it "
                f"is. To train it write `p.data {op.symbol}= ...`; to compute with it write "
                f"`y = p {op.symbol} ...`."
            )
        return self._apply(op, (self, other))

    def _is_updatable(self) -> bool:
        """Return whether this is a trainable leaf or a frozen `Parameter`."""
        return self._op is None and (self.requires_grad or type(self) is not Value)

    def _would_lose_update(self, step: Any) -> bool:
        """Return whether `step` appears to be computed from this leaf's gradient."""
        if not (isinstance(step, Value) and step.requires_grad):
            return storage.read_unchecked(self, "_grad") is not None
        frontier = [step]
        for _ in range(_MAX_UPDATE_SEARCH_DEPTH):
            if any(node._metadata and node._metadata.is_gradient for node in frontier):
                return True
            frontier = [x for node in frontier for x in node._inputs if x is not None]
        return False

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if self.requires_grad and mode.recording:
            remedy = describe_replacement(sys._getframe(1)) or (
                "Use .numpy() if you mean to. Else drop np.asarray, write `array @ value` for "
                "array.dot(value), and make one Value from a list of them with tg.array or "
                "tg.stack. Sparse arrays are not supported: convert them with .toarray()."
            )
            raise TypeError(f"turning a Value into a NumPy array would drop its gradient. {remedy}")
        check_array_write(self, sys._getframe(1))
        return np.array(self._get_raw_data(), dtype)

    def __float__(self) -> float:
        scalar = super().__float__()
        if self.requires_grad and mode.recording:
            float_conversions.record_conversion(self, sys._getframe(1))
        else:
            check_array_write(self, sys._getframe(1))
        return scalar

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies are leaves: they hold the data and the gradient, but no graph."""
        check_not_differentiated(self, "copying or pickling")
        cls, trainable = (type(self), self.requires_grad) if self._op is None else (Value, False)
        grad = storage.read_unchecked(self, "_grad")
        data = self._get_raw_data()
        return restore_value, (get_class_reference(cls), data, grad, self.label, trainable)

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __repr__(self) -> str:
        data = self._get_raw_data()
        label = "" if self.label is None else make_printable(f", label={self.label!r}")
        if self.shape:
            return f"Value(data={data!r}{label})"
        grad = storage.read_unchecked(self, "_grad")
        return f"Value(data={data!s}, grad={0.0 if grad is None else grad!s}{label})"


class ScalarValue(ScalarNode, Value):
    """The result of an operation on float64 scalars, in the layout of the scalar fast path."""

    __slots__ = ()
    if not TYPE_CHECKING:
        __init__ = object.__init__
        # It is never a leaf, so `+=` is `+`.
        __iadd__, __isub__ = Value.__add__, Value.__sub__
        __imul__, __itruediv__, __ipow__ = Value.__mul__, Value.__truediv__, Value.__pow__

    def backward(self, gradient: ArrayLike | None = None) -> None:
        if gradient is not None or not scalar_fast_path.try_backward(self):
            super().backward(gradient)


scalar_fast_path.set_result_classes(Value, ScalarValue)


class _LeafView(Value):
    """A result of `large_leaves.apply_view`, which may refer to it weakly."""

    __slots__ = ("__weakref__",)


def make_node(
    data: Any,
    op: Primitive | None = None,
    inputs: tuple[Value | None, ...] = (),
    saved: tuple[Any, ...] = (),
) -> Value:
    """Return a Value that holds `data` without copying it. Without `op` it is a constant."""
    node = object.__new__(Value)
    node._data, node._op, node._inputs = data, op, inputs
    node._saved = UNRECORDED if op is None and not mode.recording else saved
    node._grad, node._metadata, node._created_at = None, None, clock[0]
    node.requires_grad = op is not None
    return node


def as_value(x: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """Return `x` as a Value: an array becomes a constant, and a Value is cast differentiably."""
    if isinstance(x, Value) and (dtype is None or x.dtype == dtype):
        return x
    if dtype is not None:
        dtype = validate_float_dtype(dtype)
    if isinstance(x, Value):
        return primitives.cast(x, dtype)
    return make_node(storage.copy_as_float(x, dtype))


_restore = restore_value  # the name in pickles of release 0.1.0
