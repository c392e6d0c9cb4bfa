"""The backward pass: the chain rule, applied to each node from the result to the leaves."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.tape.broadcasting import Cotangent, unbroadcast
from tinygrad_ml.engine.tape.node import TapeNode, get_residuals
from tinygrad_ml.engine.tape.singularities import SINGULARITIES, SingularityResolver
from tinygrad_ml.engine.tape.sparse import INDEX_OPS, SparseCotangents


def topological_order[Node: TapeNode](root: Node, excluded: Iterable[Node] = ()) -> list[Node]:
    """Return `root` and its ancestors, each after its inputs. The search stops at `excluded`."""
    order, visited = [], {None, root, *excluded}
    stack: list[Any] = [(root, iter(root._inputs))]  # recursion would overflow on a deep graph
    while stack:
        for operand in stack[-1][1]:
            if operand not in visited:
                visited.add(operand)
                if operand._op is not None:
                    stack.append((operand, iter(operand._inputs)))
                    break
                order.append(operand)  # a leaf has no inputs to visit first
        else:
            order.append(stack.pop()[0])
    return order


@np.errstate(all="ignore")
def backpropagate[Node: TapeNode](
    order: list[Node],
    output_cotangent: Cotangent,
    active_nodes: Container[Node],
    get_arguments: Callable[[Node], tuple[Any, ...]] = get_residuals,
) -> dict[Node, Cotangent]:
    """Return the gradient of `order[-1]` with respect to each of its ancestors in `active_nodes`.

    The VJP rules compute on what `get_arguments` returns: arrays give arrays, and Values give a
    graph that can be differentiated again.
    """
    cotangents, observer = {order[-1]: output_cotangent}, mode.observer
    sparse = SparseCotangents()
    resolver = SingularityResolver(order, cotangents, active_nodes, get_arguments)
    for node in reversed(order):  # so that a node's cotangent is complete before it is used
        if sparse and node in sparse:
            sparse.flush(node, cotangents)
        if (op := node._op) is None or node not in cotangents:
            continue
        args = (cotangents[node],) + get_arguments(node)
        joint = op.joint_vjp and op.joint_vjp(*args)  # for rules that share their work
        for index, operand in enumerate(node._inputs):
            if operand is None or operand not in active_nodes or not (rule := op.vjp_rules[index]):
                continue
            if op in INDEX_OPS and sparse.defer(node):  # x[i] in a loop: summed in one step
                continue
            cotangent = joint[index] if joint else rule(*args)  # along a path, derivatives multiply
            if cotangent is None:  # an operand of a compiled loop that only unused outputs need
                continue
            if op in SINGULARITIES:  # 0 * inf, as for sqrt at 0
                cotangent = resolver.correct_cotangent(node, index, cotangent)
            cotangent = unbroadcast(cotangent, operand)
            total = cotangents.get(operand)  # over several paths, they add
            cotangents[operand] = cotangent if total is None else total + cotangent
            if observer is not None:
                observer.on_backward(node, index, cotangent)
    while sparse:  # operands that `order` excludes, such as the variables of a transform
        sparse.flush(next(iter(sparse)), cotangents)
    return cotangents
