"""The forward pass: evaluates one operation and records it in the graph."""

from typing import Any

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Primitive
from tinygrad_ml.engine.tape.evaluation import evaluate_primitive, initialize_constant
from tinygrad_ml.engine.tape.float_conversions import clock
from tinygrad_ml.engine.tape.node import TapeNode


def apply_primitive[Node: TapeNode](cls: type[Node], op: Primitive, args: tuple[Any, ...]) -> Node:
    """Return `op(*args)` as a node of class `cls` that holds what the VJP rules of `op` need."""
    inputs: tuple[Any, ...] = ()
    requires_grad = False
    for operand in args[: len(op.vjp_rules)]:
        if isinstance(operand, TapeNode):
            inputs += (operand,)
            requires_grad = requires_grad or operand.requires_grad
        else:
            inputs += (None,)

    node = object.__new__(cls)
    node.requires_grad = requires_grad and mode.recording
    node._data, saved = evaluate_primitive(op, args, inputs, node.requires_grad)
    node._grad, node._metadata, node._created_at = None, None, clock[0]
    if node.requires_grad:
        node._op, node._inputs, node._saved = op, inputs, saved
    else:
        initialize_constant(node, op, inputs, saved)
    if mode.observer is not None:
        mode.observer.on_apply(node, op, inputs, saved)
    return node
