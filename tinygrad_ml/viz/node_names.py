"""Unique display names for the nodes of a drawing."""

import re
from collections import Counter

from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz import notation
from tinygrad_ml.viz.backward_trace import BackwardTrace
from tinygrad_ml.viz.call_tree import CallTree
from tinygrad_ml.viz.drawing import truncate_text
from tinygrad_ml.viz.notation import Term

MAX_SYMBOL_LENGTH = 24


class NodeNames:
    """Names each node by its label, parameter name or output name, else by a running index."""

    def __init__(self, trace: BackwardTrace, calls: CallTree, owner: dict[Value, Value]) -> None:
        self._trace, self._calls = trace, calls
        self._names: dict[Value, str] = {}
        use_counts: Counter[str] = Counter()
        for value in trace.order:
            name = value.label or calls.parameter_names.get(value) or trace.outputs.get(value, "")
            if name := truncate_text(name).strip():
                use_counts[name] += 1
                self._names[value] = name if use_counts[name] == 1 else f"{name}#{use_counts[name]}"
        self._labelled = set(self._names)

        if trace.root not in self._labelled and "out" not in use_counts:
            self._names[trace.root] = "out"
        counters: Counter[str] = Counter()
        for value in trace.order:
            prefix = "x" if value._op is None else "v"
            while owner[value] is value and value not in self._names:
                counters[prefix] += 1
                if (name := f"{prefix}{counters[prefix]}") not in use_counts:
                    self._names[value] = name

    def __getitem__(self, value: Value) -> str:
        return self._names[value]

    def __contains__(self, value: Value) -> bool:
        return value in self._names

    def get_symbol(self, value: Value, module_path: str = "") -> Term:
        """Return the term for `value` in a formula inside the module at `module_path`."""
        is_known = value in self._labelled or value in self._trace.visible_nodes or value.shape
        if not (is_known and value in self._names):
            return notation.format_constant(self._trace.get_data(value))
        name = self._names[value]
        if name == self._calls.parameter_names.get(value):
            name = name.removeprefix(f"{module_path}.")
            name = re.sub(r"\.(\d+)$", r"[\1]", name)  # w.0·2 would read as a decimal
        return notation.make_symbol(truncate_text(name, MAX_SYMBOL_LENGTH))


def format_derivative_name(numerator: str, denominator: str) -> str:
    """Format the name of a derivative, as in `∂y/∂x`."""
    terms = (
        notation.make_symbol(truncate_text(name, MAX_SYMBOL_LENGTH))
        for name in (numerator, denominator)
    )
    return "/".join(f"∂{term.format_operand(notation.ATOM)}" for term in terms)


def format_entry_name(name: str, indices: tuple[int, ...]) -> str:
    """Format the name of one entry of an array, as in `W[0,1]`."""
    suffix = f"[{','.join(map(str, indices))}]" if indices else ""
    return truncate_text(name, max(4, MAX_SYMBOL_LENGTH - len(suffix))) + suffix
