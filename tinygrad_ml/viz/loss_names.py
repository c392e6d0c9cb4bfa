"""Specific names for the constant arrays inside a loss, in place of `mask` and `array`."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz import notation
from tinygrad_ml.viz.backward_trace import BackwardTrace
from tinygrad_ml.viz.call_tree import CallNode
from tinygrad_ml.viz.notation import SUM, Term

_ELEMENTWISE_LOSSES = ("mse_loss", "l1_loss", "huber_loss", "hinge_loss", "perceptron_loss")


class LossNames(NamedTuple):
    symbols: Mapping[Value, Term] = frozendict()
    # For constants that simplification must be free to fold, by their generic name.
    replacements: Mapping[str, str] = frozendict()

    def rename(self, formula: str) -> str:
        return re.sub(r"\b(mask|array)\b", lambda m: self.replacements.get(m[0], m[0]), formula)


def name_loss_constants(
    trace: BackwardTrace, members: list[Value], enclosing_calls: Iterable[CallNode]
) -> LossNames:
    """Name the constants of the box `members`, if it lies within one call of a loss."""
    calls = [call for call in enclosing_calls if call.module is None]
    call = calls[-1] if calls else None
    if call is None or not call.arguments or not set(members).isdisjoint(call.arguments):
        return LossNames()
    constants = [
        value
        for value in members[:-1]
        if value._op is None and not notation.is_uniform(np.asarray(value._data))
    ]
    if call.name in _ELEMENTWISE_LOSSES:
        return LossNames(dict.fromkeys(constants, Term("target")))
    if call.name == "binary_cross_entropy_with_logits" and len(constants) == 2:
        is_weighted = not np.allclose(constants[0]._data + constants[1]._data, 1.0)
        positive = Term("pos_weight·target", notation.PRODUCT) if is_weighted else Term("target")
        return LossNames({constants[0]: positive, constants[1]: Term("1 − target", SUM)})
    if call.name != "cross_entropy":
        return LossNames()
    weights = [value for value in constants if value.size < call.arguments[0].size]
    labels = " ".join(x.label or "" for v in members for x in (v, *trace.inputs[v]))
    replacements = {"mask": "onehot", "array": "targets"}
    return LossNames(
        dict.fromkeys(weights, Term("class_weight")),
        {generic: name for generic, name in replacements.items() if generic not in labels},
    )
