"""Trainable Values that a step uses, but that neither the model nor the optimiser lists."""

from collections.abc import Iterable

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.tape.backward import topological_order
from tinygrad_ml.engine.utils.trees import get_leaves
from tinygrad_ml.engine.value import Value, make_node


class UnregisteredParameterFinder:
    """Finds the trainable leaves of a step's graph that are not in `registered`.

    A loss may use some, such as a teacher's weights. In a model, one would never be trained.
    A leaf that each step creates, to differentiate with respect to it, does not count. In a trace
    it holds a tracer; in eager mode, the leaves of two steps are compared.
    """

    def __init__(self, registered: Iterable[Value]) -> None:
        self._registered = frozenset(registered)
        self._first_step_leaves: set[Value] | None = None
        self._cached_leaves: list[Value] | None = None

    def find_in_loss(self, prediction: object, loss: Value) -> list[Value]:
        """Return those that `loss` depends on. Raise ValueError if `prediction` depends on one."""
        if self._cached_leaves is not None and mode.trace is None:
            return self._cached_leaves
        leaves = self._find_unregistered_leaves(loss)
        if mode.trace is not None:
            leaves = [leaf for leaf in leaves if not isinstance(leaf._data, Tracked)]
        elif self._first_step_leaves is None:
            self._first_step_leaves, leaves = set(leaves), []
        else:
            leaves = [leaf for leaf in leaves if leaf in self._first_step_leaves]
            self._cached_leaves = leaves
        if leaves:
            _reject_model_leaves(set(self._find_unregistered_leaves(prediction)), leaves)
        return leaves

    def _find_unregistered_leaves(self, results: object) -> list[Value]:
        roots = tuple([result for result in get_leaves(results) if isinstance(result, Value)])
        return [
            value
            for value in topological_order(make_node(0.0, None, roots))
            if value._op is None and value.requires_grad and value not in self._registered
        ]


def _reject_model_leaves(model_leaves: set[Value], unregistered: list[Value]) -> None:
    for leaf in unregistered:
        if leaf in model_leaves:
            raise ValueError(
                f"the model uses a trainable Value of shape {leaf.shape} that is not among its "
                "parameters(), so it would be neither trained nor saved. Keep the Value or its "
                "layer itself in an attribute, a list or a dict, from __init__ on: write "
                "nn.Parameter(0.1 * w), not 0.1 * nn.Parameter(w). To keep it constant, "
                "set requires_grad = False."
            )
