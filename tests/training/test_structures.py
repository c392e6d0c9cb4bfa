"""Tuple and dict inputs, targets and outputs. The reference is a model of one array."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ml as tg
from tests.training.common import assert_same_state, make_blobs, parametrize_jit, train
from tinygrad_ml import nn
from tinygrad_ml.stats.joined_matrix import JoinedMatrix
from tinygrad_ml.stats.splitting import find_row_groups
from tinygrad_ml.training import prediction

X, LABELS = make_blobs()
LEFT, RIGHT, AMOUNTS = X[:, :3], X[:, 3:], X.sum(axis=1)
Targets = namedtuple("Targets", "labels amounts")


class TwoHeads(nn.Module):
    def __init__(self, pack=lambda scores, amounts: (scores, amounts)):
        tg.seed(0)
        self.body, self.pack = nn.MLP(4, [8, 4], dtype=np.float64), pack

    def forward(self, left, right=None):
        outputs = self.body(left if right is None else tg.concatenate([left, right], axis=1))
        return self.pack(outputs[:, :3], outputs[:, 3])


def compute_losses(scores, amounts, labels, expected_amounts):
    return nn.cross_entropy(scores, labels, reduction="none") + (amounts - expected_amounts) ** 2


def train_reference(**options):
    model = TwoHeads().body
    history = train(
        model,
        X,
        np.c_[LABELS, AMOUNTS],
        loss=lambda out, y: compute_losses(out[:, :3], out[:, 3], y[:, 0], y[:, 1]),
        metrics={"error": lambda out, y: abs(out[:, 3] - y[:, 1]).mean()},
        **options,
    )
    return model, history


@parametrize_jit
@pytest.mark.parametrize("container", [tuple, dict])
def test_fit_equals_that_of_one_array(container, jit):
    options = {"validation": 0.2, "sample_weight": 1 + LABELS, "record_layers": True}
    expected_model, expected = train_reference(**options)
    if container is tuple:
        model, x, y, keys = TwoHeads(), (LEFT, RIGHT.tolist()), Targets(LABELS, AMOUNTS), (0, 1)
    else:
        model, keys = TwoHeads(lambda scores, amounts: {"b": amounts, "a": scores}), "ab"
        x, y = {"right": RIGHT, "left": LEFT}, {"a": LABELS, "b": AMOUNTS}
    first, second = keys
    history = train(
        model,
        x,
        y,
        loss=lambda out, y: compute_losses(out[first], out[second], y[first], y[second]),
        metrics={"error": lambda out, y: abs(out[second] - y[second]).mean()},
        jit=jit,
        **options,
    )
    assert history.compiled == jit
    assert_same_state(model.body, expected_model, 1e-12)
    assert_allclose(history.val_loss, expected.val_loss)
    assert_allclose(history.metrics["error"], expected.metrics["error"])
    assert_allclose(history.layers.gradient_rms["body.0"], expected.layers.gradient_rms["0"])


def train_two_heads(x, **options):
    model = TwoHeads()
    options["loss"] = lambda outputs, y: compute_losses(*outputs, *y)
    return model, train(model, x, (LABELS, AMOUNTS), **options)


def test_validation_dict_is_matched_by_key():
    x, y = {"left": X[:, :2], "right": X[:, 2:]}, (LABELS, AMOUNTS)
    expected = train_two_heads(x, validation=(x, y))[1]
    assert train_two_heads(x, validation=(dict(reversed(x.items())), y))[1] == expected


def test_target_defaults_to_the_inputs_and_none_is_passed_on():
    def loss(outputs, y):
        assert y[1] is None
        return nn.mse_loss(outputs[0], y[0][:, :3])

    history = train(TwoHeads(), (X, None), loss=loss, validation=((X, None), None))
    assert history.val_loss[-1] < history.val_loss[0]


@pytest.mark.parametrize("convert_row", [list, tuple])
def test_tuple_of_numbers_or_plain_rows_is_one_array(convert_row):
    expected, actual = TwoHeads().body, TwoHeads().body
    train(expected, X, LABELS, shuffle=False)
    train(actual, tuple(map(convert_row, X)), tuple(LABELS), shuffle=False)
    assert_same_state(actual, expected)


@pytest.mark.parametrize("row_count", [1, 256, 257, 600])
@pytest.mark.parametrize("work_to_compile", [0, np.inf], ids=["compiled", "eager"])
def test_predict_keeps_nesting_and_dtypes(row_count, work_to_compile, monkeypatch):
    def model(counts, pair):
        return counts, {"sign": pair[0] > 0, "none": None, "both": (pair[1] * 2, pair[0][:, :0])}

    monkeypatch.setattr(prediction, "_MIN_WORK_TO_COMPILE", work_to_compile - 1)
    counts = np.arange(row_count) + 2**62
    pair = np.sin(np.arange(row_count * 3.0)).reshape(-1, 3), np.arange(row_count, dtype=">f4")
    actual, expected = tg.predict(model, (counts, pair)), model(counts, pair)
    assert tg.tree_map(np.shape, actual) == tg.tree_map(np.shape, expected)
    for result, reference in zip(tg.tree_leaves(actual), tg.tree_leaves(expected), strict=True):
        assert_array_equal(result, reference, strict=True)
        assert not np.shares_memory(result, counts)


def test_frames_among_the_inputs_keep_their_columns(tmp_path):
    frame = pd.DataFrame(LEFT, columns=list("abc"))
    swapped, path, loaded = (frame[list("bac")], RIGHT), tmp_path / "model", TwoHeads()
    tg.save(path, train_two_heads((frame, RIGHT))[0])
    tg.load(path, loaded)
    assert tg.predict(loaded, (frame, RIGHT))[0].shape == (50, 3)
    with pytest.raises(ValueError, match=r"x\[0\] has its columns in another order"):
        tg.predict(loaded, swapped)
    with pytest.raises(ValueError, match=r"validation x\[0\] has its columns in another order"):
        train_two_heads((frame, RIGHT), validation=(swapped, (LABELS, AMOUNTS)))


def test_checkpoint_of_inputs_under_other_keys_raises(tmp_path):
    train_two_heads({"left": LEFT, "right": RIGHT}, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="other data"):
        train_two_heads({"right": LEFT, "left": RIGHT}, checkpoint=tmp_path / "run")


@pytest.mark.parametrize("value_count", [2, 5, 1000])
def test_duplicate_rows_are_those_of_the_concatenation(value_count):
    matrix = np.random.default_rng(0).integers(value_count, size=(100, 8))[np.arange(130) % 100]
    arrays = matrix[:, 0], matrix[:, 1:7].reshape(-1, 2, 3), matrix[:, :0], matrix[:, 7:] * 1.0
    assert_array_equal(find_row_groups(JoinedMatrix(arrays)), find_row_groups(matrix))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ((LEFT, RIGHT[:9]), {}, r"x\[0\] has 50, x\[1\] has 9"),
        (tuple(X), {}, "np.stack"),
        ({"left": LEFT, "right": RIGHT * np.nan}, {}, r"x\['right'\] has NaN in row 0"),
        ({}, {}, "x is empty"),
        ((LEFT, RIGHT), {"validation": (LEFT, RIGHT, LABELS)}, "validation x must be nested"),
        ((LEFT, RIGHT), {"validation": ((LEFT, RIGHT), LABELS)}, "validation y must be nested"),
    ],
)
def test_invalid_data_raises(x, options, message):
    with pytest.raises(ValueError, match=message):
        train_two_heads(x, **options)


def test_broadcast_of_one_output_against_its_target_raises():
    y = LABELS, AMOUNTS[:, None]
    with pytest.raises(ValueError, match="the loss combines .* broadcasts"):
        train(TwoHeads(), X, y, loss=lambda out, y: ((out[1] - y[1]) ** 2).mean())
    metrics = {"error": lambda out, y: (out[1] - y[1]).mean()}
    with pytest.raises(ValueError, match="a metric combines .* broadcasts"):
        train(TwoHeads(), X, y, loss=lambda out, y: nn.mse_loss(out[1], y[1]), metrics=metrics)


def test_tuple_of_rows_raises_with_the_line_to_write():
    model = TwoHeads().body
    with pytest.raises(TypeError, match=r"np.stack\(x\)"):
        tg.predict(model, tuple(X))
    with pytest.raises(TypeError, match=r"np.stack\(x\)"):
        train(model, tuple(X[:4]), LABELS[:4])
