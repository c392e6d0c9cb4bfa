"""The class axis and the ignored label of `cross_entropy`."""

from functools import partial

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import tinygrad_ml as tg
from tinygrad_ml import nn

eager_and_compiled = pytest.mark.parametrize(
    "wrap", [lambda f: f, tg.jit], ids=["eager", "compiled"]
)


@eager_and_compiled
@pytest.mark.parametrize(
    "shape, labels",
    [
        ((2, 3, 3), np.zeros((2, 3), int)),
        ((2, 3, 3, 3), np.zeros((2, 3, 3), int)),
        ((2, 3, 4), np.array(0)),
        ((2, 3, 3), np.stack([np.eye(3)] * 2)),
    ],
)
def test_ambiguous_class_axis_raises(shape, labels, wrap):
    with pytest.raises(ValueError, match="axis=-1 or axis=1"):
        wrap(nn.cross_entropy)(np.zeros(shape), labels)


@eager_and_compiled
@pytest.mark.parametrize(
    "shape, labels",
    [
        ((3, 3), np.zeros(3, int)),
        ((2, 4, 3), np.zeros((2, 4), int)),
        ((2, 3, 4, 3), np.zeros((2, 3, 4), int)),
        ((2, 3, 3), np.zeros((2, 3, 1), int)),
        ((2, 3, 3), np.eye(3)[np.zeros((2, 3), int)]),
    ],
)
def test_last_axis_is_the_default_when_unambiguous(shape, labels, wrap):
    assert wrap(nn.cross_entropy)(np.zeros(shape), labels).item() == pytest.approx(np.log(3))


@eager_and_compiled
@pytest.mark.parametrize("seed", range(12))
def test_options_match_scipy(seed, wrap):
    rng = np.random.default_rng(seed)
    axis, smoothing = seed % 3 - 1, 0.2 * (seed % 2)
    ignore_index, label_dtype = [(-100, int), (255, np.uint8), (1, np.float32), (-1, int)][seed % 4]
    logits, labels = rng.normal(size=(3, 3, 3)), rng.integers(0, 3, (3, 3))
    labels[0, :2], labels[1, 0] = ignore_index, 0
    weights = rng.uniform(0.5, 2, 3) if seed < 6 else None

    is_counted, class_weights = labels != ignore_index, np.ones(3) if weights is None else weights
    one_hot = np.eye(3)[np.where(is_counted, labels, 0)] * is_counted[..., None]
    targets = (one_hot * (1 - smoothing) + smoothing / 3 * is_counted[..., None]) * class_weights
    losses = -(targets * log_softmax(np.moveaxis(logits, axis, -1), -1)).sum(-1)
    expected = {
        "none": losses,
        "sum": losses.sum(),
        "mean": losses.sum() / (one_hot * class_weights).sum(),
    }
    options = {"axis": axis, "ignore_index": ignore_index, "label_smoothing": smoothing}
    loss = partial(nn.cross_entropy, weight=weights, **options)
    compute = wrap(lambda *batch: {name: loss(*batch, reduction=name) for name in expected})
    for reduction, actual in compute(logits, labels.astype(label_dtype)).items():
        np.testing.assert_allclose(actual.data, expected[reduction], atol=1e-12)


def test_probabilities_along_axis_one():
    logits, scores = np.random.default_rng(0).normal(size=(2, 2, 3, 4))
    expected = -(softmax(scores, 1) * log_softmax(logits, 1)).sum(1).mean()
    assert nn.cross_entropy(logits, softmax(scores, 1), axis=1).item() == pytest.approx(expected)


@eager_and_compiled
@pytest.mark.parametrize("options", [{"ignore_index": 0}, {"weight": [0.0, 1.0]}])
def test_loss_and_gradient_are_zero_if_no_label_counts(options, wrap):
    compute = wrap(tg.value_and_grad(partial(nn.cross_entropy, **options)))
    loss, gradient = compute(np.ones((3, 2), np.float32), np.zeros(3, int))
    assert loss == 0 and not np.any(gradient)


@pytest.mark.parametrize("options", [{"ignore_index": 0}, {"weight": [2.0, 1.0]}])
def test_float32_logits_give_a_float32_loss(options):
    logits = np.ones((2, 2), np.float32)
    assert nn.cross_entropy(logits, [0, 1], label_smoothing=0.1, **options).dtype == np.float32


@pytest.mark.parametrize(
    "labels, options, message",
    [
        ([0, -1], {"ignore_index": -100}, "label -1"),
        ([0, -100], {}, "ignore_index"),
        (np.eye(2), {"ignore_index": 0}, "needs class indices"),
        ([0, 1], {"axis": 2}, "axis 2 is out of bounds"),
        ([0, 1], {"weight": [1, -1]}, "at least 0"),
    ],
)
def test_invalid_options_raise(labels, options, message):
    with pytest.raises(ValueError, match=message):
        nn.cross_entropy(np.zeros((2, 2)), labels, **options)
