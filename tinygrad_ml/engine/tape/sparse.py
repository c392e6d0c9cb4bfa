"""Backward through many index operations on one array, at a cost proportional to what they read.

The VJP rule of each would return a cotangent of the whole array's size. No result changes.
"""

import math
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.tape.broadcasting import Cotangent
from tinygrad_ml.engine.tape.node import TapeNode

INDEX_OPS = frozenset([primitives.slice_, primitives.gather])
_MIN_ELEMENT_COUNT = 256
# For a few index operations, the VJP rules are faster than a scatter and give a clearer graph.
_MAX_DENSE_USE_COUNT = 8


def is_large_array(data: object) -> bool:
    return type(data) is np.ndarray and data.size >= _MIN_ELEMENT_COUNT


class SparseCotangents(dict[Any, list[TapeNode]]):
    """Maps an operand to the index operations whose cotangents have not been added to its own."""

    __slots__ = ()

    def defer(self, node: Any) -> bool:
        """Postpone the backward step of the index operation `node`, or return False."""
        is_observed = mode.observer is not None and not mode.observer.accepts_sparse_cotangents()
        if mode.trace is None and not is_observed and is_large_array(node._saved[0]):
            self.setdefault(node._inputs[0], []).append(node)
            return True
        return False

    def flush(self, operand: TapeNode, cotangents: dict[Any, Cotangent]) -> None:
        """Add the deferred cotangents of `operand` to its entry in `cotangents`."""
        nodes = self.pop(operand)
        parts = [cotangents[node] for node in nodes]
        if not any(isinstance(part, Tracked) for part in parts):
            total = _add_arrays(operand, nodes, parts)
        elif len(nodes) > _MAX_DENSE_USE_COUNT:
            total = _scatter_values(operand, nodes, parts)
        else:
            first, *rest = map(_apply_vjp_rule, nodes, parts, strict=True)
            total = sum(rest, first)
        cotangents[operand] = cotangents[operand] + total if operand in cotangents else total


def _apply_vjp_rule(node: Any, cotangent: Cotangent) -> Cotangent:
    return node._op.vjp_rules[0](cotangent, node, *node._saved)


def _add_arrays(operand: TapeNode, nodes: list[TapeNode], parts: list[Cotangent]) -> Cotangent:
    total = np.zeros(operand.shape, operand.dtype)
    for node, part in zip(nodes, parts, strict=True):
        add_at_index(total, node, part)
    return total


def add_at_index(total: np.ndarray, node: Any, cotangent: Any) -> None:
    """Add the `cotangent` of the index operation `node` to the entries of `total` that it read."""
    if node._op is primitives.slice_:
        total[node._saved[1]] += cotangent
    else:
        np.add.at(total, node._saved[1], cotangent)


def _scatter_values(operand: TapeNode, nodes: list[TapeNode], parts: list[Cotangent]) -> Cotangent:
    """Sum `parts` with one differentiable scatter into the flattened operand."""
    size = math.prod(operand.shape)
    flat_indices = np.arange(size).reshape(operand.shape)
    indices = np.concatenate([flat_indices[node._saved[1]] for node in nodes], axis=None)
    total = primitives.scatter(_concatenate_flat(parts), indices, size)
    return primitives.reshape(total, operand.shape)


def _concatenate_flat(parts: list[Cotangent]) -> Cotangent:
    """Join the flattened `parts` by halves, so that each element is copied log(n) times."""
    if len(parts) == 1:
        return parts[0] if parts[0].ndim == 1 else primitives.reshape(parts[0], (parts[0].size,))
    middle = len(parts) // 2
    return primitives.join(_concatenate_flat(parts[:middle]), _concatenate_flat(parts[middle:]), 0)
