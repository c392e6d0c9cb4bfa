"""Functions that run after a module's `forward`."""

from collections.abc import Callable
from typing import Any, Self

type HookEntry = tuple[Callable[..., Any], bool]  # the hook, and whether it takes the keywords


class RemovableHandle:
    """The registration of one hook. As a context manager, it removes the hook on exit."""

    def __init__(self, module: Any, entry: HookEntry) -> None:
        self._module, self._entry = module, entry

    def remove(self) -> None:
        """Unregister the hook. Further calls do nothing."""
        entries = tuple(entry for entry in self._module._forward_hooks if entry is not self._entry)
        object.__setattr__(self._module, "_forward_hooks", entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def run_forward_hooks(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> Any:
    """Call the hooks of `module` in order, and return `output` or their replacement for it."""
    for hook, with_kwargs in module._forward_hooks:
        result = hook(module, args, kwargs, output) if with_kwargs else hook(module, args, output)
        output = output if result is None else result
    return output
