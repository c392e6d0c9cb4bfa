import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import tinygrad_ml as tg
from tests.training.common import (
    assert_same_state,
    compute_accuracy,
    make_blobs,
    make_network,
    parametrize_jit,
    train,
)
from tinygrad_ml import nn, optim
from tinygrad_ml.engine import random

X, Y = make_blobs()


def inject_invalid_value(array, index, element):
    array = array.astype(object if element is None else np.result_type(array, element))
    array[index] = element
    return array


INVALID_ARGUMENTS = [
    ({"x": inject_invalid_value(X, (7, 2), np.nan)}, "x has NaN in row 7, column 2"),
    ({"x": inject_invalid_value(X, (7, 2), -np.inf)}, "x has -inf in row 7, column 2"),
    ({"x": inject_invalid_value(X, (7, 2), None)}, "None in row 7, column 2"),
    (
        {"x": inject_invalid_value(np.ones((50, 100, 100)), (49, 1, 2), np.nan)},
        r"row 49, position \(1, 2\)",
    ),
    (
        {"x": np.ma.masked_equal(inject_invalid_value(X, (7, 2), -99), -99)},
        "NaN in row 7, column 2",
    ),
    (
        {"x": pd.DataFrame(inject_invalid_value(X, (7, 2), np.nan), columns=[*"abcd"])},
        r"column 2 \('c'\)",
    ),
    ({"x": pd.DataFrame({"age": Y, "town": "Ulm"})}, "column 'town' of x .* 'Ulm' in row 0"),
    ({"x": sparse.csr_array(X)}, "toarray"),
    ({"x": [[1, 2], [3]]}, "differ in length"),
    ({"x": X[:0], "y": Y[:0]}, "x is empty"),
    ({"x": X[:, :3]}, "expects 4 features"),
    ({"x": "data.csv"}, "got 'data.csv'"),
    ({"y": Y[:49]}, "x has 50, y has 49"),
    ({"y": inject_invalid_value(Y, 3, np.nan)}, "y has NaN in row 3"),
    ({"y": ["cat", "dog"] * 25}, "'cat' in row 0.*np.unique"),
    ({"y": inject_invalid_value(Y, 49, 3), "shuffle": False}, "label 3 "),
    ({"y": inject_invalid_value(Y, 49, -1)}, "label -1 "),
    ({"validation": (X, inject_invalid_value(Y, 49, 3))}, "(?s)label 3 .*validation data"),
    (
        {"validation": (inject_invalid_value(X, (1, 0), np.nan), Y)},
        "validation x has NaN in row 1, column 0",
    ),
    ({"x": pd.DataFrame(X), "validation": (pd.DataFrame(X)[[1, 0, 2, 3]], Y)}, "another order"),
    ({"validation": 20}, "fraction between 0 and 1"),
    ({"validation": 0.999}, "leaves none"),
    ({"sample_weight": -Y}, "-2.0 in row 2"),
    ({"sample_weight": 0 * Y}, "zero for every row"),
    ({"sample_weight": [1, 2, 3]}, "one for each of 50 rows"),
    ({"sample_weight": Y, "loss": lambda out, y: out.mean()}, "one loss per row"),
    ({"loss": lambda out, y: out.mean(axis=0)}, "one number, or one loss per row"),
    ({"loss": lambda out, y: 1.0}, "has no gradient"),
    ({"loss": "mse"}, "must be a function"),
    ({"optimizer": optim.Adam(nn.Linear(1, 1).parameters())}, "none of this model's"),
    ({"optimizer": optim.Adam}, "must be an optim.Optimizer"),
    ({"metrics": ["accuracy"]}, "must map names to functions"),
    ({"metrics": {"score": lambda out, y: out}}, "'score' must return one number"),
    ({"y": Y[:, None], "metrics": {"score": compute_accuracy}}, "each row against every other"),
    ({"callbacks": [3]}, "must be functions"),
    ({"lr": 0.01}, r"write optimizer=optim.Adam\(model.parameters\(\), lr=0.01\)"),
    ({"validation_split": 0.2}, "write validation=0.2"),
    ({"batch_size": 0}, "batch_size must be at least 1"),
    ({"epochs": 2.5}, "epochs must be an integer"),
    ({"patience": -1}, "patience must be at least 0"),
]


@parametrize_jit
@pytest.mark.parametrize(
    ("overrides", "message"), INVALID_ARGUMENTS, ids=[case[1] for case in INVALID_ARGUMENTS]
)
def test_invalid_argument_raises_and_leaves_state_unchanged(overrides, message, jit):
    model = make_network(dropout=0.2)
    optimizer = optim.Adam(model.parameters())
    before = model.state_dict(), optimizer.state_dict(), random.get_state()
    arguments = {"x": X, "y": Y, "loss": nn.cross_entropy, "optimizer": optimizer, "batch_size": 16}
    with pytest.raises((TypeError, ValueError), match=message):
        tg.fit(model, **(arguments | overrides), jit=jit)
    assert_same_state(model, before[0])
    assert_same_state(optimizer, before[1])
    assert random.get_state() == before[2]


@parametrize_jit
def test_loss_that_broadcasts_column_against_vector_raises(jit):
    with pytest.raises(ValueError, match="each row against every other"):
        train(nn.Linear(4, 1), loss=lambda out, y: ((out - y) ** 2).mean(), jit=jit)
    assert train(nn.Linear(4, 1), loss=lambda out, y: (out[:, 0] - y) ** 2, jit=jit).epochs == 3


def test_metric_cannot_broadcast_column_or_mutate_data():
    model, y = nn.Linear(4, 1), Y.astype(float)
    with pytest.raises(ValueError, match="each row against every other"):
        train(model, X, y, loss=nn.mse_loss, metrics={"mae": lambda out, y: abs(out - y).mean()})
    metrics = {
        "in place": lambda out, y: abs(np.subtract(out[:, 0], y, out=y)).mean(),
        "pairs": lambda out, y: (y[:, None] > y).mean(),
    }
    history = train(model, X, y, loss=nn.mse_loss, metrics=metrics)
    assert history.metrics["in place"][-1] == abs(tg.predict(model, X)[:, 0] - Y).mean()
    assert history.metrics["pairs"][-1] == (Y[:, None] > Y).mean() and (y == Y).all()


def make_linear_descent():
    """Return a model and an optimiser that lower one weight from 10.5 by 1 per step."""
    model = nn.Linear(1, 1, bias=False, dtype=np.float64)
    model.weight.data = 10.5
    return model, optim.SGD(model.parameters(), lr=1.0)


@parametrize_jit
def test_nan_loss_reports_epoch_and_keeps_last_finite_weights(jit):
    model, optimizer = make_linear_descent()
    options = {"optimizer": optimizer, "batch_size": 1, "epochs": 50, "jit": jit}
    with pytest.raises(FloatingPointError, match="NaN in epoch 6, batch 2"):
        train(model, [[1], [1]], loss=lambda out, _: out + 0 * out.detach().sqrt(), **options)
    assert model.weight.item() == -0.5 and not model.training


@parametrize_jit
def test_non_finite_weights_after_last_step_are_neither_returned_nor_saved(jit, tmp_path):
    for checkpoint in (None, tmp_path / "run"):
        model, optimizer = make_linear_descent()
        options = {"optimizer": optimizer, "epochs": 1, "checkpoint": checkpoint, "jit": jit}
        with pytest.raises(FloatingPointError, match="weights became NaN or infinite in epoch 1"):
            train(model, [[1]], loss=lambda out, _: (out - 10.5).sqrt(), **options)
        assert model.weight.item() == 10.5
    assert not any(tmp_path.iterdir())
