import math

import numpy as np
import pandas as pd
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn, optim

binary_cross_entropy = nn.binary_cross_entropy_with_logits
ELEMENTWISE_LOSSES = [
    binary_cross_entropy,
    nn.mse_loss,
    nn.l1_loss,
    nn.huber_loss,
    nn.hinge_loss,
    nn.perceptron_loss,
]


@pytest.mark.parametrize(
    ("loss", "z", "target", "expected_loss", "expected_grad"),
    [
        (binary_cross_entropy, 0, 0, math.log(2), 0.5),
        (binary_cross_entropy, -50, 1, 50, -1),
        (binary_cross_entropy, 1000, 1, 0, 0),
        (binary_cross_entropy, np.inf, 1, 0, 0),
        (binary_cross_entropy, -np.inf, 0, 0, 0),
        (nn.cross_entropy, [-np.inf, 0, 0], 1, math.log(2), [0, -0.5, 0.5]),
        (nn.cross_entropy, [-np.inf, 0, 0], [0, 1, 0], math.log(2), [0, -0.5, 0.5]),
        (nn.cross_entropy, [1000, -1000], 1, 2000, [1, -1]),
        (nn.l1_loss, 2, 2, 0, 0),
        (nn.huber_loss, 1, 0, 0.5, 1),
        (nn.huber_loss, 1e200, 0, 1e200, 1),
        (nn.hinge_loss, 1, 1, 0, 0),
        (nn.perceptron_loss, 0, -1, 0, 1),
    ],
)
def test_loss_and_gradient_at_edge_cases(loss, z, target, expected_loss, expected_grad, run):
    z = Value(z)
    result = run(lambda: ((y := loss(z, target)).backward(), y)[1])()
    assert result.item() == pytest.approx(expected_loss) and z.grad == pytest.approx(expected_grad)


def test_binary_cross_entropy_second_derivative_at_zero(run):
    assert float(run(tg.grad(tg.grad(lambda z: binary_cross_entropy(z, 0))))(0.0)) == 0.25


@pytest.mark.parametrize("target", [0, 1])
def test_binary_cross_entropy_is_precise_at_large_logits(target, run):
    z = Value(np.float32(40 * target - 20))
    loss = run(lambda: ((y := binary_cross_entropy(z, target)).backward(), y)[1])()
    assert [loss.item(), abs(z.grad)] == pytest.approx([math.exp(-20)] * 2, rel=1e-5)


def test_a_column_pairs_with_a_vector_row_by_row(run):
    vector = np.array([1.0, 2.0, 3.0])
    assert run(nn.mse_loss)(vector, vector[:, None]).item() == 0
    assert run(nn.mse_loss)(vector[:, None], vector).item() == 0


@pytest.mark.parametrize("loss", ELEMENTWISE_LOSSES)
def test_target_types_give_identical_float32_loss(loss):
    z, ones = Value(np.float32([[0.5], [-2.0]])), np.ones(2)
    expected = loss(z, np.float32(ones[:, None])).numpy()
    for target in (ones, 1, [1, 1], ones > 0, pd.Series(ones), pd.DataFrame(ones)):
        np.testing.assert_array_equal(loss(z, target).numpy(), expected, strict=True)
    assert loss([Value(0.5), Value(-2.0)], ones).item() == pytest.approx(expected)
    assert loss(z, ones, reduction="none").shape == (2,)


def test_label_types_give_identical_float32_loss():
    z, labels = Value(np.float32([[0.5, 1.0], [-2.0, 0.0]])), np.array([1, 0])
    expected = nn.cross_entropy(z, labels).numpy()
    for converted_labels in (
        labels[:, None],
        1.0 * labels,
        labels > 0,
        pd.Series(labels),
        np.eye(2)[labels],
    ):
        np.testing.assert_array_equal(
            nn.cross_entropy(z, converted_labels).numpy(), expected, strict=True
        )
    assert nn.cross_entropy(z, labels, weight=[1, 2], label_smoothing=0.1).dtype == np.float32


def test_classes_are_the_last_axis():
    rng = np.random.default_rng(0)
    z, labels = rng.normal(size=(3, 3, 3)), rng.integers(3, size=(3, 3))
    expected = np.log(np.exp(z).sum(2)) - np.take_along_axis(z, labels[..., None], 2)[..., 0]
    assert nn.cross_entropy(z, labels, axis=-1, reduction="none").numpy() == pytest.approx(expected)


@pytest.mark.parametrize("loss", ELEMENTWISE_LOSSES)
def test_nan_propagates(loss):
    assert math.isnan(loss([np.nan, 1.0], 1).item())


@pytest.mark.parametrize(
    ("loss", "valid", "invalid", "message"),
    [
        (nn.cross_entropy, [0, 1], [0, -1], "label -1 is not an integer from 0 to 1"),
        (nn.cross_entropy, [0, 1], [2, 1], "label 2 "),
        (nn.cross_entropy, [0.0, 1.0], [0.5, 1.0], "label 0.5 "),
        (nn.cross_entropy, np.eye(2), np.ones((2, 2)), "sums to 2"),
        (binary_cross_entropy, np.eye(2), -np.eye(2), r"target -1.0 .* \(t \+ 1\) / 2"),
        (nn.hinge_loss, np.ones((2, 2)), np.eye(2), r"target 0.0 .* 2 \* y - 1"),
        (nn.perceptron_loss, np.ones((2, 2)), np.eye(2), "neither -1 nor"),
    ],
)
def test_target_out_of_range_raises_and_preserves_state(loss, valid, invalid, message, run):
    model = nn.Linear(2, 2)
    optimizer = optim.Adam(model.parameters())

    @run
    def step(target):
        loss(model(np.eye(2)), target).backward()
        optimizer.step()

    step(np.array(valid))
    before = model.state_dict() | optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        step(np.array(invalid))
    np.testing.assert_equal(model.state_dict() | optimizer.state_dict(), before)


@pytest.mark.parametrize("loss", ELEMENTWISE_LOSSES)
@pytest.mark.parametrize("shapes", [[(3, 3), (3,)], [(3, 1), (1, 3)], [(3,), (1,)], [(), (3,)]])
def test_predictions_never_broadcast(loss, shapes):
    with pytest.raises(ValueError, match="one target for each output"):
        loss(*map(np.ones, shapes))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: nn.mse_loss([], []), "empty"),
        (lambda: nn.mse_loss([1], [1], reduction="avg"), "'mean', 'sum' or 'none'"),
        (lambda: nn.huber_loss([1], [1], delta=0), "delta must be positive"),
        (lambda: nn.cross_entropy(np.eye(3), [0, 1]), r"need labels of shape \(3,\)"),
        (lambda: nn.cross_entropy(np.eye(2), ["cat", "dog"]), "text|numbers"),
        (lambda: nn.cross_entropy(np.eye(2), [0, 1], weight=[1, 2, 3]), "one for each class"),
        (lambda: nn.cross_entropy(np.eye(2), [0, 1], label_smoothing=2), "between 0 and 1"),
        (lambda: binary_cross_entropy([1, 2], [0, 1], pos_weight=[1, 2]), "To weight rows"),
    ],
)
def test_invalid_argument_raises(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call()
