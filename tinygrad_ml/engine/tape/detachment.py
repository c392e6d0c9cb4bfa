"""Rejects copies that would detach a Value from the variables of a running transform."""

from types import FrameType
from typing import Any

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.utils.call_sites import is_storing_item


def check_array_write(value: Any, caller: FrameType) -> None:
    """Raise if `caller` converts `value` for `weight.data[index] = value`, even under `no_grad`."""
    if mode.variables and is_storing_item(caller):
        check_not_differentiated(value, "`array[index] = value`")


def check_not_differentiated(value: Any, action: str) -> None:
    """Raise if `value` depends on an argument that `grad` or another transform differentiates.

    Args:
        value: Any object. Only a Value can depend on such an argument.
        action: What would drop the gradient, as the subject of the error message.

    Raises:
        TypeError: If `action` would drop a gradient.
    """
    variables = mode.variables
    if not variables or not getattr(value, "requires_grad", False):
        return
    # A node that is older than every variable depends on none.
    start_time = min(variable._created_at for variable in variables)
    visited, stack = {value}, [value]
    while stack:
        node = stack.pop()
        if node in variables:
            raise TypeError(
                f"{action} would drop the gradient of a Value that is being differentiated. "
                "Compute with the Value itself (`layer.weight = w` replaces a weight), use "
                "tg.gradients for an inner gradient, or pass .detach() if no gradient should pass."
            )
        if getattr(node, "_created_at", -1) >= start_time:
            operands = [operand for operand in node._inputs if operand is not None]
            stack.extend(operand for operand in operands if operand not in visited)
            visited.update(operands)
