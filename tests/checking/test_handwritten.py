"""`gradcheck(gradient=)` passes correct NumPy gradients, and names the mistake in wrong ones."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import tinygrad_ml as tg
from tinygrad_ml import nn


def make_problem(seed, row_count=7, feature_count=4, hidden_count=5):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(row_count, feature_count)), rng.integers(3, size=row_count)
    shapes = (feature_count, hidden_count), (hidden_count,), (hidden_count, 3)
    return *(rng.normal(size=shape) / shape[0] ** 0.5 for shape in shapes), X, y


def compute_loss_and_gradients(W1, b1, W2, X, y, mistake=None):
    hidden = np.maximum(X @ W1 + b1, 0)
    probabilities = np.exp(hidden @ W2)
    probabilities /= probabilities.sum(1, keepdims=True)
    loss = -np.log(probabilities[range(len(y)), y]).mean() + 0.05 * (W2**2).sum()
    d_logits = (probabilities - np.eye(3)[y]) / len(y)
    d_hidden = d_logits @ W2.T * (1 if mistake == "mask" else hidden > 0)
    dW1 = {
        "transpose": d_hidden.T @ X,
        "reshape": (d_hidden.T @ X).reshape(W1.shape),
        "sign": -X.T @ d_hidden,
        "batch size": X.T @ d_hidden * len(y),
        "half": X.T @ d_hidden / 2,
        "sign and transpose": -d_hidden.T @ X,
        "nan": X.T @ d_hidden * np.nan,
    }.get(mistake, X.T @ d_hidden)
    db1 = {"sum": d_hidden, "mean": d_hidden.mean(0), "keepdims": d_hidden.sum(0)[None]}
    dW2 = hidden.T @ d_logits + (0 if mistake == "penalty" else 0.1 * W2)
    return loss, (dW1, db1.get(mistake, d_hidden.sum(0)), dW2, None, None)


SIZES = [(7, 4, 5), (7, 4, 4), (7, 30, 40)]


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("seed", range(3))
def test_correct_gradient_passes(seed, sizes):
    report = tg.gradcheck(compute_loss_and_gradients, *make_problem(seed, *sizes), gradient=True)
    assert report, report
    assert "Not checked: X, y" in str(report)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(
    ("mistake", "name", "expected"),
    [
        ("transpose", "W1", "mistake: a transpose"),
        ("reshape", "W1", "transpose"),
        ("sign", "W1", "mistake: a wrong sign"),
        ("batch size", "W1", "factor 1/7 (it is 7 times too large, and N = X.shape[0]"),
        ("half", "W1", "factor 2"),
        ("sign and transpose", "W1", "layout);\n  and a wrong sign"),
        ("nan", "W1", "holds NaN"),
        ("sum", "b1", "a missing sum (a broadcast input needs .sum(axis=0))"),
        ("mean", "b1", "a mean in place of a sum"),
        ("keepdims", "b1", "an axis of length 1"),
        ("penalty", "W2", "a missing term 0.1 * W2"),
        ("mask", "W1", "Look for"),
    ],
)
def test_mistake_is_named(mistake, name, expected, sizes):
    def f(W1, b1, W2, X, y):
        return compute_loss_and_gradients(W1, b1, W2, X, y, mistake)

    report = tg.gradcheck(f, *make_problem(0, *sizes), gradient=True)
    assert not report
    (paragraph,) = (p for p in str(report).split("\n\n") if p.startswith(f"The gradient of {name}"))
    assert expected in paragraph
    report.plot(Figure().subplots())


@pytest.mark.parametrize(
    ("f", "inputs", "make_gradient"),
    [
        (lambda x: x**3, [2], lambda c: lambda x: c * 3 * x**2),
        (lambda x: x @ x, [[1, 2]], lambda c: lambda x: [c * 2 * x[0], 2 * x[1]]),
        (lambda x: x @ x, [np.float32([1, 2])], lambda c: lambda x: (c * 2 * x,)),
        (lambda x: x @ x, [tg.Value([1.0, 2.0])], lambda c: lambda x: [c * 2 * x]),
        (np.sum, [pd.DataFrame({"a": [1.5]})], lambda c: lambda x: c * np.ones_like(x)),
        (lambda a, b: a * b, [2.0, 3.0], lambda c: lambda a, b: (b, c * a)),
        (lambda a, b: a * b, [2.0, 3.0], lambda c: lambda a, b: {"da": b, "b": c * a}),
        (lambda w, x: w @ x, [[1, 2], [0.5, 3]], lambda c: lambda w, x: c * x),
        (lambda x, n: x[:n].sum(), [[1.0, 2], 1], lambda c: lambda x, n: c * np.eye(2)[0]),
        (lambda p: p["W"] @ p["W"], [{"W": [1.0, 2]}], lambda c: lambda p: {"dW": c * 2 * p["W"]}),
        (lambda p: p[0] @ p[1], [[np.ones(2), np.ones(2)]], lambda c: lambda p: [p[1], c * p[0]]),
    ],
)
def test_forms_of_inputs_and_gradients(f, inputs, make_gradient):
    assert tg.gradcheck(f, *inputs, gradient=make_gradient(1))
    assert not tg.gradcheck(f, *inputs, gradient=make_gradient(1.001))


def test_functions_may_cache_draw_and_overwrite_their_inputs():
    x, cache = np.array([1.0, -2.0, 3.0]), {}

    def f(x):
        x *= np.random.rand(3)
        cache["scaled"] = x
        return x @ x

    assert tg.gradcheck(f, x, gradient=lambda x: 2 * cache["scaled"] * np.random.rand(3))
    assert x.tolist() == [1, -2, 3]


def test_kink_passes_but_masks_no_mistake():
    x = np.array([0.0, 1.0, -1.0])
    assert tg.gradcheck(lambda x: np.abs(x).sum(), x, gradient=np.sign)
    assert not tg.gradcheck(lambda x: np.abs(x).sum(), x, gradient=np.ones_like)


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (np.sin, {"gradient": np.cos}, "must return a scalar"),
        (np.sum, {"gradient": True}, r"must return \(value, gradient\)"),
        (lambda x: (x.sum(), x), {"gradient": np.ones_like}, "pass gradient=True"),
        (np.sum, {"gradient": lambda x: None}, "`return` missing"),
        (np.sum, {"gradient": lambda x: (x, x, x)}, "has 3 arrays, but f has 1"),
        (np.sum, {"gradient": np.ones(2)}, "must be a function or True"),
        (np.sum, {"gradient": np.ones_like, "order": 2}, "cannot be combined"),
    ],
)
def test_invalid_use_raises(f, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tg.gradcheck(f, np.ones(2), **options)


@pytest.mark.parametrize(
    ("f", "inputs"),
    [
        (lambda x: (x @ x, 3 * x), [np.ones(3)]),
        (lambda x: (x * x, 3 * x), [2.0]),
        (lambda a, b: (a * b, (a, b)), [2.0, 3.0]),
        (lambda w, x: ((x @ w).sum(), x.sum(0) * 2), [np.ones(2), np.ones((3, 2))]),
    ],
)
def test_returned_gradient_is_not_mistaken_for_an_output(f, inputs):
    with pytest.raises(ValueError, match="gradient=True"):
        tg.gradcheck(f, *inputs)
    assert tg.gradcheck(f, *inputs, gradient=False)
    assert not tg.gradcheck(f, *inputs, gradient=True)


def test_other_tuple_passes_with_a_note():
    report = tg.gradcheck(lambda a, b: (a * b, a + b), 2.0, 3.0)
    assert report
    assert "gradient=True" in str(report)


@pytest.mark.parametrize("order", [1, 2])
def test_padding_row_of_embedding_passes(order):
    embedding = nn.Embedding(4, 3, padding_idx=1)
    embedding.weight.data[1] = 0.5

    def compute_tied_loss():
        return (embedding([0, 1, 1, 3]) @ embedding.weight.T).tanh().sum()

    report = tg.gradcheck(compute_tied_loss, wrt=embedding, order=order)
    assert report, report
    assert "Row 1 of an Embedding is frozen on purpose" in str(report)
    assert not tg.gradcheck(lambda: embedding([1, 2]) * embedding.weight.detach()[1], wrt=embedding)
