"""What gradcheck accepts, and what it shows."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import tinygrad_ml as tg
from tests.checking.fault_injection import inject_rule_error
from tinygrad_ml import Value, nn


def get_verdicts(report):
    """Return the verdict of each row of the table, by input name."""
    rows = str(report).split("\n\n")[1].splitlines()[1:]
    return {row.split("  ")[0]: row.split()[-1] for row in rows}


def test_the_table_names_inputs_by_argument_or_label():
    report = tg.gradcheck(lambda w, x, b: (w * x).tanh(), -3, Value(0.2, label="pixel"), 6.9)
    assert get_verdicts(report) == {"w": "ok", "pixel": "ok", "b": "unused"}
    assert f"{0.2 / np.cosh(0.6) ** 2:.9g}" in str(report)


@pytest.mark.parametrize(
    "x",
    [
        [1, 2],
        np.array([1, 2]),
        np.arange(1.0, 5.0)[::2],
        np.float32(2),
        pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}),
        Value([1.0, 2.0], requires_grad=False),
        Value([1.0, 2.0]) * 2,
    ],
    ids=lambda x: type(x).__name__,
)
def test_any_array_like_is_checked(x):
    assert tg.gradcheck(tg.log, x)
    with inject_rule_error("log", 0):
        assert not tg.gradcheck(tg.log, x)


def test_labels_are_passed_unchanged_and_reported():
    report = tg.gradcheck(nn.cross_entropy, [[0.1, 0.7], [2.0, -1.0]], np.array([1, 0]))
    assert get_verdicts(report) == {"logits": "ok"}
    assert "labels holds integers" in str(report)


def test_list_inputs_and_tuple_outputs_are_checked():
    report = tg.gradcheck(lambda v: (v[0] * v[1], v[1].detach()), [Value(1.0), Value([2.0, 3.0])])
    assert get_verdicts(report) == {"v[0]": "ok", "v[1]": "WRONG"}
    assert "∂f[1][" in str(report)


def test_dict_inputs_are_checked():
    weights = {"w": Value(1.0), "layer": {"b": [0.5, 2.0]}, "name": "first"}
    report = tg.gradcheck(lambda p, x: p["w"].detach() * x + p["layer"]["b"], weights, 2.0)
    assert get_verdicts(report) == {"p['w']": "WRONG", "p['layer']['b']": "ok", "x": "ok"}


def test_wrt_takes_a_module_a_dict_or_an_iterator():
    layer = nn.Linear(2, 1)
    for wrt in (layer, dict(layer.named_parameters()), iter(layer.parameters())):
        assert get_verdicts(tg.gradcheck(layer, [[1, 2]], wrt=wrt)) == {
            "weight": "ok",
            "bias": "ok",
        }


def test_parameters_of_separate_layers_get_distinct_names():
    first, second = nn.Linear(2, 2), nn.Linear(2, 1)

    def f():
        return second(first([[1, 2]]))

    weights = [first.weight, second.weight]
    assert list(get_verdicts(tg.gradcheck(f, wrt=weights))) == ["Linear1.weight", "Linear2.weight"]
    assert list(get_verdicts(tg.gradcheck(f, wrt=dict(zip("uv", weights, strict=True))))) == [
        "u",
        "v",
    ]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tg.gradcheck(Value(1.0) * 2), TypeError, "f is Value.* must be a function"),
        (lambda: tg.gradcheck(lambda: 1.0), ValueError, "nothing to check"),
        (lambda: tg.gradcheck(lambda: 1.0, wrt=[]), ValueError, "nothing to check"),
        (lambda: tg.gradcheck(tg.exp, []), ValueError, "nothing to check"),
        (lambda: tg.gradcheck(lambda: 1.0, wrt=[Value(1.0)]), ValueError, "uses none"),
        (lambda: tg.gradcheck(lambda: 1.0, wrt=[np.ones(2)]), TypeError, "is a ndarray"),
        (lambda: tg.gradcheck(lambda: 1.0, wrt=Value(1.0) * 2), ValueError, "result of"),
        (lambda: tg.gradcheck(lambda x: None, 1.0), TypeError, "returned None"),
        (lambda: tg.gradcheck(lambda x: x, [1.0, np.nan]), ValueError, r"x\[1\] is NaN"),
        (lambda: tg.gradcheck(lambda x: x.log() + 1, -1.0), ValueError, "starts with log"),
        (lambda: tg.gradcheck(tg.sum, [[1.0]], 1), TypeError, "static argument such as an axis"),
        (lambda: tg.gradcheck(tg.exp, 1.0, order=0), ValueError, "order must"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_plot_shows_v_when_correct_and_plateau_when_wrong():
    with inject_rule_error("exp", 0):
        report = tg.gradcheck(lambda a, b: a.exp() + b.sin(), Value(0.5, label="_$a^$"), 0.5)
    ax = report.plot(Figure().subplots())
    ax.figure.draw_without_rendering()
    wrong, correct = (line.get_ydata() for line in ax.lines[:2])
    assert np.median(wrong) == pytest.approx(5e-4, rel=1e-2)
    assert correct.min() < 1e-9 < min(correct[0], correct[-1])
    assert len(ax.get_legend().get_texts()) == 3


def test_module_with_index_or_keyword_inputs_gets_the_call_to_write():
    model, tokens = tg.nn.Embedding(4, 2), np.array([1, 3])
    with pytest.raises(IndexError, match="wrt=model"):
        tg.gradcheck(model, tokens)
    cell, inputs = tg.nn.GRUCell(2, 2), {"input": np.ones((1, 2)), "hx": np.ones((1, 2))}
    with pytest.raises(TypeError, match=r"model\(\*\*x\)"):
        tg.gradcheck(cell, inputs, wrt=cell)
    assert tg.gradcheck(lambda: cell(**inputs), wrt=cell)
