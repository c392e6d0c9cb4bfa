"""The equations in a layer's box, and the derivatives that are illegible when they are traced."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.tape.metadata import RESULT_SEPARATOR
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz import window_formulas
from tinygrad_ml.viz.call_tree import CallNode
from tinygrad_ml.viz.notation import ATOM, Term


class LayerFormulas(NamedTuple):
    equations: list[str]
    derivatives: dict[Value, list[str]]  # the lines of the edge from each operand


_INPUT_TERM, _STATE_TERM = "x @ weight_ihᵀ + bias_ih", "h @ weight_hhᵀ + bias_hh"
_AFFINE_TERMS = (f"a = {_INPUT_TERM}", f"u = {_STATE_TERM}")
_RECURRENCES = frozendict(
    rnn_tanh=(*_AFFINE_TERMS, "h = tanh(a + u)"),
    rnn_relu=(*_AFFINE_TERMS, "h = relu(a + u)"),
    gru=(
        f"a₁, a₂, a₃ = split({_INPUT_TERM})",
        f"u₁, u₂, u₃ = split({_STATE_TERM})",
        "n = tanh(a₃ + sigmoid(a₁ + u₁)·u₃)",
        "h = n + sigmoid(a₂ + u₂)·(h − n)",
    ),
    lstm=(
        *_AFFINE_TERMS,
        "i, f, n, o = split(a + u)",
        "c = sigmoid(f)·c + sigmoid(i)·tanh(n)",
        "h = sigmoid(o)·tanh(c)",
    ),
)
_ATTENTION = (
    "Q, K, V = the projected query, key and value",
    "weights = softmax(Q @ Kᵀ/sqrt(head_dim) + mask), per head",
    "output = out_proj(weights @ V, heads concatenated)",
)

# By operation: the right side of its equation, then the VJP of each argument that has one here.
# `{0}` is the first argument.
_TEMPLATES = frozendict(
    silu=("{0}·sigmoid({0})",),
    elu=("{0} where positive, else alpha·(exp({0}) − 1)",),
    leaky_relu=("{0} where positive, else negative_slope·{0}",),
    prelu=("{0} where positive, else {1}·{0}",),
    mish=("{0}·tanh(softplus({0}))",),
    glu=("a·sigmoid(b), for the halves a and b of {0}",),
    logsigmoid=("-softplus(-{0})",),
    dropout=("{0}·mask/(1 − p)",),
    normalize=("{0}/norm({0})",),
    batch_norm_inference=("({0} − {1})/sqrt({2} + eps), scaled and shifted",),
    convolution=(
        "Σ {1}·{0} over each window",
        "conv_transpose(g, {1})",
        "Σ g·{0} over the windows",
    ),
    max_pool=("the maximum of each window of {0}", "g at each window's maximum"),
    avg_pool=("the mean of each window of {0}", "g spread evenly over its window"),
    interpolate=("{0} sampled on a new grid", "g added back where it was sampled"),
)
for _rank in ("1d", "2d"):
    _TEMPLATES |= {
        f"adaptive_avg_pool{_rank}": _TEMPLATES["avg_pool"],
        f"adaptive_max_pool{_rank}": _TEMPLATES["max_pool"],
        f"dropout{_rank}": ("{0}·mask/(1 − p), one mask entry per channel",),
        f"conv_transpose{_rank}": (
            "Σ {1}·{0}, one window per entry of {0}",
            f"conv{_rank}(g, {{1}})",
            "Σ {0}·g over the windows",
        ),
    }
_NORMALIZED_SETS = frozendict(
    layer_norm="the normalised axes",
    rms_norm="the normalised axes",
    group_norm="each group of channels",
    instance_norm="each channel of each example",
    batch_norm="each channel of the batch",
)


def format_layer(
    enclosing_calls: list[CallNode],
    members: list[Value],
    result_name: str,
    get_symbol: Callable[[Value], Term],
) -> LayerFormulas:
    """Return the formulas of a box that is one layer's operation, and otherwise none."""
    operations = {value for value in members if value._op is not None}
    for call in reversed(enclosing_calls):
        is_whole_box = call.result is members[-1] and operations.isdisjoint(call.arguments)
        if call.module is not None or not (is_whole_box and call.arguments):
            continue
        names = [get_symbol(argument).format_operand(ATOM) for argument in call.arguments]
        equations, derivatives = _format_call(call, result_name, names)
        if equations:
            # The edge from an argument that is passed twice has the sum of two derivatives.
            pairs = zip(call.arguments, derivatives, strict=False)
            use_counts = Counter(call.arguments)
            return LayerFormulas(
                equations, {x: lines if use_counts[x] == 1 else [""] for x, lines in pairs}
            )
    return LayerFormulas([], {})


def _format_call(
    call: CallNode, result_name: str, names: list[str]
) -> tuple[list[str], list[list[str]]]:
    """Return the equations of `call`, and the lines of the derivatives of its first arguments."""
    name = call.name.partition(RESULT_SEPARATOR)[0]
    if name in _RECURRENCES:
        return ["in each step:", *_RECURRENCES[name]], [["backprop through time"]] * len(names)
    if name.removesuffix("_cell") in _RECURRENCES:
        equations = [*_RECURRENCES[name.removesuffix("_cell")]]
        return equations, [] if name.startswith("rnn") else [[""]] * len(names)
    if name == "multi_head_attention":
        return [*_ATTENTION], [[""]] * len(names)
    if name in _NORMALIZED_SETS:
        return _format_normalization(call, result_name, *names)
    if name in _TEMPLATES:
        right_side, *derivatives = (template.format(*names) for template in _TEMPLATES[name])
        if name.startswith("conv") and len(names) == 3:
            right_side += f", + {names[2]}"
        return [f"{result_name} = {right_side}"], [[line] for line in derivatives]
    lines = window_formulas.format_window_operation(call, result_name, names)
    return lines[:1], [[line] for line in lines[1:]]


def _format_normalization(
    call: CallNode, result_name: str, x: str, *parameters: str
) -> tuple[list[str], list[list[str]]]:
    has_bias = call.result._op is primitives.add
    weight = parameters[0] if len(parameters) > has_bias else ""
    is_centered = call.name != "rms_norm"
    equations = [
        f"{result_name} = z{weight and f'·{weight}'}{f' + {parameters[-1]}' if has_bias else ''}",
        f"z = ({x} − mean({x}))/s" if is_centered else f"z = {x}/s",
        f"s = sqrt({f'var({x})' if is_centered else f'mean({x}²)'} + eps)",
        f"means are over {_NORMALIZED_SETS[call.name]}",
    ]
    u = "u" if weight else "g"
    lines = [f"({u}{f' − mean({u})' * is_centered} − z·mean({u}·z))/s"]
    return equations, [[*lines, f"u = g·{weight}"], ["Σ g·z"]] if weight else [lines]
