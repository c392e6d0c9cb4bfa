"""Records the inputs and the output of each module call, and reads the output's gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tinygrad_ml.engine.core.modes import mode, override_mode
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.utils.trees import get_leaves
from tinygrad_ml.engine.value import Value
from tinygrad_ml.nn.module import Module


class ModuleCall(NamedTuple):
    """One call of a module."""

    module: Module
    inputs: tuple[Any, ...]  # the positional arguments, then the keyword arguments
    outputs: list[Value]  # the Values in the result, which may be a tuple, list or dict

    def get_output_gradient(self, index: int = 0) -> Any:
        """Return the gradient that `backward()` left on `outputs[index]`, or None."""
        return storage.read(self.outputs[index], "_grad")


@contextmanager
def record_module_calls() -> Iterator[list[ModuleCall]]:
    """Yield a list that receives this thread's module calls, in the order in which they return.

    Nothing is copied and the graph is unchanged, so this also works inside a traced function.
    """
    calls: list[ModuleCall] = []
    enclosing_hook = mode.module_call_hook

    def record_call(module: Module, inputs: tuple[Any, ...], result: Any) -> None:
        outputs = [leaf for leaf in get_leaves(result) if isinstance(leaf, Value)]
        calls.append(ModuleCall(module, inputs, outputs))
        if enclosing_hook is not None:
            enclosing_hook(module, inputs, result)

    with override_mode(module_call_hook=record_call):
        yield calls
