"""Formulas for a box and its edges, obtained by tracing and printing the VJP rules."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import override_mode
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.tape.backward import backpropagate, topological_order
from tinygrad_ml.engine.tape.metadata import RESULT_SEPARATOR
from tinygrad_ml.engine.tape.node import get_residuals
from tinygrad_ml.engine.tape.singularities import is_at_nondifferentiable_point
from tinygrad_ml.engine.transforms.gradients import find_descendants
from tinygrad_ml.engine.value import Value, make_node
from tinygrad_ml.viz import algebra, notation
from tinygrad_ml.viz.algebra import Product
from tinygrad_ml.viz.backward_trace import BackwardTrace
from tinygrad_ml.viz.call_tree import CallNode
from tinygrad_ml.viz.formatting import format_subscript
from tinygrad_ml.viz.loss_names import name_loss_constants
from tinygrad_ml.viz.notation import MAX_FORMULA_LENGTH, ONE, Term

OUTPUT_COTANGENT = Term("g")  # of an edge's target
MAX_MEMBER_COUNT = 40  # a box with more nodes than this gets no formula
MAX_LINE_COUNT = 8
# In a formula that is too long for one line, longer forward and backward terms get names.
MAX_OPERAND_LENGTH, MAX_SUBEXPRESSION_LENGTH = 11, 20


class Temporaries:
    """Names the long subexpressions of one formula."""

    def __init__(self) -> None:
        self.placeholders: dict[str, str] = {}  # by the text that each stands for

    def bind(self, term: Term, max_length: int) -> Term:
        """Return `term`, or a placeholder for it if it is longer than `max_length`."""
        if len(term.text) <= max_length:
            return term
        # A lone surrogate cannot occur in a name.
        return Term(self.placeholders.setdefault(term.text, chr(0xD800 + len(self.placeholders))))

    def format_lines(self, formula: str) -> list[str]:
        """Return `formula`, then the definition of each temporary that it depends on."""
        lines, names = [formula], {}
        for text, placeholder in reversed(self.placeholders.items()):
            if any(placeholder in line for line in lines):
                names[ord(placeholder)] = "t" + format_subscript(len(lines))
                lines.append(f"{placeholder} = {text}")
        return [line.translate(names) for line in lines]


class Formulas:
    """The formulas of one box. `members` are its nodes in topological order, the result last.

    `enclosing_calls` are those around the result.
    """

    def __init__(
        self,
        trace: BackwardTrace,
        members: list[Value],
        collapsed_calls: Mapping[Value, CallNode],
        get_symbol: Callable[[Value], Term],
        enclosing_calls: Iterable[CallNode] = (),
    ) -> None:
        self.trace, self.members, self.result = trace, members, members[-1]
        self.collapsed_calls, self.get_symbol = collapsed_calls, get_symbol
        self.loss_names = name_loss_constants(trace, members, enclosing_calls)
        terms = self._format_terms(None)
        self.definition = self.loss_names.rename(terms[self.result].text if terms else "")

    def compute_local_derivatives(self, sources: list[Value]) -> dict[Value, float]:
        """Return the derivative of a scalar result with respect to each scalar in `sources`."""
        if self.result.shape:
            return {}
        output_cotangent = np.ones((), self.result.dtype)
        derivatives = backpropagate(
            self.members, output_cotangent, find_descendants(self.members, sources)
        )
        return {
            source: float(derivatives.get(source, 0.0)) for source in sources if not source.shape
        }

    def format_derivative(self, source: Value) -> list[str]:
        """Format the local derivative with respect to `source`; for arrays, the VJP of `g`.

        Returns:
            The formula, or "" if there is no legible one, and then its temporaries.
        """
        if len(self.members) > MAX_MEMBER_COUNT:
            return [""]
        proxies: dict[Value, Value] = {}

        def get_arguments(value: Value) -> tuple[Any, ...]:
            args = list(get_residuals(value))
            for position, operand in enumerate((value, *self.trace.operands[value])):
                if operand is not None:
                    if operand not in proxies:
                        proxies[operand] = _make_proxy(args[position])
                    args[position] = proxies[operand]
            return tuple(args)

        active_nodes = find_descendants(self.members, [source])
        cotangent = _make_proxy(np.ones(self.result.shape, self.result.dtype))
        try:
            with override_mode(recording=True):
                grads = backpropagate(self.members, cotangent, active_nodes, get_arguments)
        except Exception:  # a user's rule may accept only arrays; the edge keeps its numeric value
            return [""]

        for temporaries in (None, Temporaries()):
            terms = self._format_terms(temporaries)
            terms.pop(self.result, None)
            symbols = {cotangent: OUTPUT_COTANGENT if self.result.shape or source.shape else ONE}
            symbols |= {proxy: terms.get(x) or self._get_symbol(x) for x, proxy in proxies.items()}
            formula = _format_graph(grads.get(source, 0.0), symbols, temporaries)
            lines = temporaries.format_lines(formula) if temporaries else [formula]
            if len(lines) <= MAX_LINE_COUNT and max(map(len, lines)) <= MAX_FORMULA_LENGTH:
                return list(map(self.loss_names.rename, lines))
        return [""]

    def has_kink(self) -> bool:
        """Return whether a node of the box is at a nondifferentiable point."""
        return any(
            is_at_nondifferentiable_point(value)
            for value in self.members
            if value in self.trace.visible_nodes
        )

    def _format_terms(self, temporaries: Temporaries | None) -> dict[Value, Term]:
        """Return the expression of each operation in the box."""
        terms: dict[Value, Term] = {}

        def get_term(value: Value) -> Term:
            return terms.get(value) or self._get_symbol(value)

        for value in self.members:
            if value._op is not None:
                term = self._format_expression(value, get_term)
                # An inline log_softmax lets exp(log_softmax(x)) print as softmax(x).
                if temporaries and value._op is not primitives.log_softmax:
                    term = temporaries.bind(term, MAX_OPERAND_LENGTH)
                terms[value] = term
        return terms

    def _format_expression(self, value: Value, get_term: Callable[[Value], Term]) -> Term:
        call = self.collapsed_calls.get(value)
        if call is not None and call.name != "index":  # x[2] says more than index(x)
            others = list(call.inputs)[len(set(call.arguments)) :]
            inputs = [get_term(x) for x in (*call.arguments, *others) if x in self.trace.operands]
            return _format_call(call.name, inputs)
        args = [
            notation.format_constant(saved) if operand is None else get_term(operand)
            for operand, saved in zip(self.trace.operands[value], value._saved, strict=False)
        ]
        assert value._op is not None
        if len(self.members) > 1 and notation.is_implicit(value._op, value._saved):
            return args[0]
        return notation.format_operation(value._op, args, value._saved) if args else ONE

    def _get_symbol(self, value: Value) -> Term:
        return self.loss_names.symbols.get(value) or self.get_symbol(value)


def _format_call(scope_name: str, args: list[Term]) -> Term:
    """Format a call, as in `lstm(x, …).h_n`, without the last `args` if it is too long."""
    name, _, result_name = scope_name.partition(RESULT_SEPARATOR)
    suffix = result_name and f".{result_name}"
    texts = [arg.text for arg in args] or ["…"]
    for count in range(len(texts), 0, -1):
        text = f"{name}({', '.join(texts[:count] + ['…'] * (count < len(texts)))}){suffix}"
        if len(text) <= MAX_FORMULA_LENGTH:
            break
    return notation.truncate_term(Term(text))


def _make_proxy(data: Any) -> Value:
    value = make_node(storage.to_storage_format(data))
    value.requires_grad = True  # so that the rule's operations are recorded
    return value


def _format_graph(root: Any, symbols: dict[Value, Term], temporaries: Temporaries | None) -> str:
    """Format the graph that VJP rules have built from the Values in `symbols`."""
    if not isinstance(root, Value):
        return notation.format_constant(root).text
    products: dict[Value, Product] = {}
    for value in topological_order(root):
        if value in symbols:
            products[value] = algebra.make_symbol(symbols[value], value._data)
        elif value._op is None:
            products[value] = algebra.make_constant(value._data)
        else:
            args = [
                algebra.make_constant(saved) if operand is None else products[operand]
                for operand, saved in zip(value._inputs, value._saved, strict=False)
            ]
            products[value] = algebra.apply_operation(value, args)
            if temporaries and value is not root:
                term = products[value].to_shaped_term()
                if (bound := temporaries.bind(term, MAX_SUBEXPRESSION_LENGTH)) is not term:
                    products[value] = algebra.make_symbol(bound, value._data)
    return products[root].to_shaped_term().text
