"""The `repr` of a module: its submodules, and the parameter count of each."""

from typing import Protocol

from tinygrad_ml.engine.state.search import Member
from tinygrad_ml.engine.value import Value


class _Summarizable(Protocol):
    def parameters(self) -> list[Value]: ...
    def extra_repr(self) -> str: ...
    def _find_members(self) -> list[Member]: ...


def format_summary(model: _Summarizable) -> str:
    """Return one line for `model` and for each submodule, indented by depth."""
    rows = []
    prefixes: list[str] = []  # the dotted prefixes of the current module's ancestors
    submodules = [(name, x) for name, x, _ in model._find_members() if not isinstance(x, Value)]
    for name, module in [("", model), *submodules]:
        while prefixes and not name.startswith(prefixes[-1]):
            prefixes.pop()
        title = f"{'  ' * len(prefixes)}({name.removeprefix(prefixes[-1])}): " if prefixes else ""
        title += f"{type(module).__name__}({module.extra_repr()})"
        rows.append((title, _format_parameter_count(module.parameters())))
        prefixes.append(f"{name}." if name else "")
    width = max(len(title) for title, _ in rows)
    return "\n".join(f"{title:{width}}  {count}".rstrip() for title, count in rows)


def _format_parameter_count(parameters: list[Value]) -> str:
    total = sum(parameter.size for parameter in parameters)
    frozen = sum(parameter.size for parameter in parameters if not parameter.requires_grad)
    if not total:
        return ""
    return f"{total:,} parameter{'s' * (total != 1)}" + (f", {frozen:,} frozen" if frozen else "")
