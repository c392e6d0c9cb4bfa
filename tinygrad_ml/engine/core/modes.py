"""Thread-local engine state: whether operations are recorded, traced or observed."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, Protocol

from tinygrad_ml.engine.core.primitive import Primitive

type Node = Any  # a `Value`, which a higher layer defines
Field = Literal["_data", "_grad"]


class Trace(Protocol):
    """Intercepts every read and write of a Value's fields while a function is traced."""

    error_message: str | None

    def read(self, value: Node, field: Field) -> Any: ...

    def write(self, value: Node, field: Field, content: Any) -> None: ...

    def get_public_field(
        self, value: Node, field: Field, content: Any, is_read_only: bool
    ) -> Any: ...

    def watch_gradient_graph(self, order: list[Node]) -> AbstractContextManager[None]: ...

    def find_gradient_conditions(self, order: list[Node]) -> dict[Node, Any]: ...

    def get_gradient_condition(self, value: Node) -> Any: ...

    def set_gradient_condition(self, value: Node, condition: Any) -> None: ...

    def is_zero_placeholder(self, content: Any) -> bool: ...

    def is_dynamic(self, data: Any) -> bool: ...

    def to_tracer(self, data: Any) -> Any: ...

    def pack_operand(self, data: Any) -> Any: ...


class Observer:
    """Hooks that the engine calls at each step. Subclasses override those that they need."""

    def on_apply(
        self, result: Node, op: Primitive, inputs: Sequence[Node | None], saved: Sequence[Any]
    ) -> None:
        """`op` has computed `result` from `inputs`, whose data is `saved`, also under `no_grad`."""
        self.on_forward(result, op.name)

    def on_backward_start(self, root: Node) -> None:
        """`root.backward()` was called."""

    def on_forward(self, result: Node, name: str) -> None:
        """The primitive called `name` has computed `result`."""

    def on_backward(self, node: Node, index: int, cotangent: Any) -> None:
        """`node` has passed `cotangent` to its operand at `index`."""

    def accepts_sparse_cotangents(self) -> bool:
        """Return whether `on_backward` may be skipped for an index operation on a large array."""
        return False

    def on_detach(self, value: Node, data: Any) -> Any:
        """Return what `.data`, `.detach()` and the like give for `value`, which holds `data`."""
        return data

    def on_stop_gradient(self, data: Any, reason: str) -> Any:
        """Return the constant for `data`, whose gradient a layer blocks by design for `reason`."""
        return data

    def before_write(self, value: Node, field: Field) -> None:
        """`field` of `value` is about to be written, or returned to a user who may write to it."""


class Mode(threading.local):
    recording = True
    trace: Trace | None = None
    observer: Observer | None = None
    random_state: Node | None = None  # overrides the global random state
    variables: frozenset[Node] | None = None  # of the running transforms, such as `grad`
    # Overrides `Module.training`, by the module's id. The key None stands for all other modules.
    module_modes: dict[int | None, bool] | None = None
    loss_terms: dict[Node, Any] | None = None  # collects the denominators of losses for `fit`
    # Receives each module that was called, with its arguments and its result.
    module_call_hook: Callable[[Any, tuple[Any, ...], Any], None] | None = None
    # Receives each user's primitive that is traced, with its static parameters. The primitive's
    # shape rule runs in the context that it returns.
    user_primitive_hook: Callable[[Primitive, Any], AbstractContextManager[None]] | None = None
    use_fast_path = True  # recording, and neither traced nor observed: one test, not three


mode = Mode()


@contextmanager
def override_mode(**overrides: Any) -> Iterator[None]:
    """Set attributes of this thread's `mode` for the duration of a `with` block."""
    previous = {name: getattr(mode, name) for name in overrides}
    _update_mode(overrides)
    try:
        yield
    finally:
        _update_mode(previous)


def _update_mode(overrides: dict[str, Any]) -> None:
    vars(mode).update(overrides)
    mode.use_fast_path = mode.recording and mode.trace is None and mode.observer is None


def evaluation_mode() -> AbstractContextManager[None]:
    """Return a context in which the current thread sees every module in eval mode."""
    return override_mode(module_modes={None: False})


def no_grad() -> AbstractContextManager[None]:
    """Compute without building a graph. Works as a `with` block and as a decorator.

    Returns:
        A context manager. Inside it, results in the current thread have `requires_grad=False`.

    >>> import tinygrad_ml as tg
    >>> with tg.no_grad():
    ...     y = tg.Value(3.0) * 2
    >>> y.requires_grad
    False
    """
    return override_mode(recording=False)
