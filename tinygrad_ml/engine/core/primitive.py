"""`Primitive`, the record of one operation, and `Tracked`, an operand that intercepts it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

VJPRule = Callable[..., Any]
BatchRule = Callable[..., Any]


class Batch(NamedTuple):
    """What a batching rule knows about its operands; see `batching.py`."""

    size: int
    is_batched: tuple[bool, ...]  # for each operand, whether its first axis indexes the examples


class Tracked:
    """An operand that intercepts the primitives applied to it: a Value or a tracer."""

    __slots__ = ()
    _dispatch_priority = 0  # the operand with the highest priority handles the operation

    @property
    def _is_constant(self) -> bool:
        """Whether this is a tracer whose data is known while tracing."""
        return False

    @staticmethod
    def _apply(op: Primitive, args: tuple[Any, ...]) -> Any:
        raise NotImplementedError

    def _get_raw_data(self) -> Any:
        """Return the underlying data, without a graph."""
        return self

    def _make_constant(self, data: Any) -> Any:
        """Wrap the NumPy array `data` as a constant operand of this type."""
        raise NotImplementedError


@dataclass(eq=False, repr=False, slots=True)
class Primitive:
    """An operation and its vector-Jacobian products (VJPs).

    `forward(*args)` computes on NumPy arrays. There is one VJP rule for each operand:
    `rule(grad, out, *args)` maps `grad`, the cotangent of `out`, to that operand's cotangent.
    A rule of None marks an operand without a gradient. Arguments after the operands are static
    parameters, such as axes.
    """

    name: str
    symbol: str
    forward: Callable[..., Any]
    vjp_rules: tuple[VJPRule | None, ...]
    _: KW_ONLY
    elementwise: bool = False
    scalar_forward: Callable[..., float] | None = None  # a faster `forward` for Python floats
    # is_nondifferentiable(out, *args) is true where the rules return a conventional subgradient.
    is_nondifferentiable: Callable[..., Any] | None = None
    inlined: bool = False  # `forward` uses only other primitives, so the compiler traces it
    # shape_rule(*args) is the result's (shape, dtype); it reads only those of each operand. Without
    # one, tracing runs `forward` on zeros, or on identity matrices if that raises LinAlgError.
    shape_rule: Callable[..., tuple[tuple[int, ...], np.dtype[Any]]] | None = None
    # joint_vjp(grad, out, *args)[index] equals vjp_rules[index](grad, out, *args), in one call.
    joint_vjp: Callable[..., Any] | None = None
    batch_rule: BatchRule | None = None  # for `vmap`; `batching.py` sets the built-in ones
    is_internal: bool = False  # only a compiler pass applies it, so it is in no table
    selector_indices: tuple[int, ...] = field(
        init=False
    )  # masks and indices, which keep their dtype

    def __post_init__(self) -> None:
        indices = [index for index, rule in enumerate(self.vjp_rules) if rule is None]
        self.selector_indices = tuple(indices) if any(self.vjp_rules) else ()

    def __call__(self, *args: Any) -> Any:
        """Apply the operation. The result is tracked only if an operand is."""
        operand_count = len(self.vjp_rules)
        if operand_count < 3 and type(args[0]) is ndarray is type(args[operand_count - 1]):
            return self.forward(*args)  # the most common call in VJP rules, so it is tested first
        handler = None
        for arg in args[:operand_count]:
            if isinstance(arg, Tracked) and (
                handler is None or arg._dispatch_priority > handler._dispatch_priority
            ):
                handler = arg
        if handler is not None:
            return handler._apply(self, args)
        if self.scalar_forward and isinstance(args[0], float) and isinstance(args[-1], float):
            try:
                if type(args[0]) is float and type(args[-1]) is float:
                    return self.scalar_forward(*args)
                return np.float64(self.scalar_forward(*map(float, args)))
            except ArithmeticError, ValueError:
                pass  # Python raises for 1/0 and log(-1); NumPy follows IEEE 754
        return self.forward(*args)

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"
