"""Layers beyond the PyTorch comparison: random shapes, randomness, dtypes and invalid input."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import correlate

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

attention = nn.scaled_dot_product_attention


@pytest.mark.parametrize("seed", range(6))
def test_convolution_matches_scipy_correlate(seed, run):
    rng = np.random.default_rng(seed)
    nin, nout = rng.integers(1, 20, 2)
    kernel, stride, padding = (tuple(rng.integers(low, 4, 2)) for low in (1, 1, 0))
    layer = nn.Conv2d(nin, nout, kernel, stride, padding, bias=False)
    x = Value(rng.normal(size=(2, nin, *rng.integers(3, 20, 2))), dtype=np.float32)

    def convolve(x, weight):
        # On mixed dtypes SciPy casts its output before filling it, which may warn.
        x, weight = x.astype(float), weight.astype(float)
        padded = np.pad(x, [(0, 0), (0, 0), *[(size, size) for size in padding]])
        feature_maps = [
            correlate(padded, kernel_weights[None], "valid")[:, 0] for kernel_weights in weight
        ]
        return np.stack(feature_maps, 1)[..., :: stride[0], :: stride[1]]

    expected = convolve(x.data, layer.weight.data)
    cotangent = rng.normal(size=expected.shape)
    y = run(lambda: ((y := layer(x)).backward(cotangent), y)[1])()
    assert y.dtype == np.float32
    np.testing.assert_allclose(y.data, expected, atol=1e-4)
    # It is linear in each operand, so the gradient predicts any finite difference.
    dx, dw = rng.normal(size=x.shape), rng.normal(size=layer.weight.shape)
    directional_derivatives = [
        np.vdot(cotangent, convolve(*pair)) for pair in [(dx, layer.weight.data), (x.data, dw)]
    ]
    assert [np.vdot(x.grad, dx), np.vdot(layer.weight.grad, dw)] == pytest.approx(
        directional_derivatives, abs=0.01
    )


def test_max_pool_ties_share_gradient(run):
    x = Value([[[5.0, 5.0], [1.0, 5.0]]])
    run(lambda: nn.MaxPool2d(2)(x).backward())()
    assert x.grad.ravel() == pytest.approx([1 / 3, 1 / 3, 0, 1 / 3])


def test_second_derivatives_of_every_layer_type():
    tg.seed(0)
    layers = [nn.Embedding(3, 4), nn.Conv2d(1, 2, 2, padding=1), nn.BatchNorm2d(2)]
    layers += [
        nn.MaxPool2d(2, 1),
        nn.AvgPool2d(2, 1),
        nn.LayerNorm(3),
        lambda x: attention(x, x, x),
    ]
    model = nn.Sequential(*layers)
    assert tg.gradcheck(lambda: model([[[0, 1, 2]]]).sin().sum(), wrt=[model[1].weight], order=2)


def test_dropout_keeps_the_mean_and_draws_the_same_new_masks_when_compiled(run):
    layer, x = nn.Dropout(0.25), Value(np.ones(4000))
    expected = [layer(x).numpy() for _ in range(3)]
    tg.seed(0)
    step = run(lambda: ((y := layer(x)).sum().backward(), y)[1])
    np.testing.assert_array_equal([step().numpy() for _ in range(3)], expected)
    assert x.grad == pytest.approx(sum(expected))
    assert np.mean(np.equal(expected, 0)) == pytest.approx(0.25, abs=0.02)
    assert np.mean(expected) == pytest.approx(1, abs=0.02)
    assert (expected[0] != expected[1]).any()
    layer.eval()
    assert (step().numpy() == 1).all()


def test_dropout_with_p_one_returns_zeros():
    assert not nn.Dropout(1)([1.0, np.inf]).numpy().any()


def test_attention_dropout_applies_to_weights():
    tg.seed(0)
    weights = attention(np.zeros((50, 1)), np.zeros((4, 1)), np.eye(4), dropout_p=0.5)
    assert set(weights.numpy().ravel()) == {0.0, 0.5}


def test_batch_norm_is_exact_far_from_zero(run):
    y = run(nn.BatchNorm1d(1))(np.float32([[10001], [9999]]))
    assert y.numpy().ravel() == pytest.approx([1, -1], abs=1e-4)


def test_perceptron_predicts_signs_and_rejects_nan():
    model = nn.Perceptron(2)
    model.load_state_dict({"weight": [1, -1], "bias": 0.5})
    assert model([[0, 1], [2, 1]]).numpy().tolist() == [-0.5, 1.5]
    assert model.predict([[0, 1], [0, 0.5], [2, 1]]).tolist() == [-1, -1, 1]
    with pytest.raises(ValueError, match="NaN in the input"):
        model.predict([[np.nan, 1]])


INTEGER_MATRIX = np.array([[0, 1, 2], [3, 1, 0]])


@pytest.mark.parametrize(
    "x",
    [
        INTEGER_MATRIX.tolist(),
        INTEGER_MATRIX.astype(np.uint8),
        np.asfortranarray(INTEGER_MATRIX),
        pd.DataFrame(INTEGER_MATRIX),
    ]
    + [
        np.repeat(INTEGER_MATRIX, 2, 1)[:, ::2],
        INTEGER_MATRIX.astype(">f8"),
        Value(INTEGER_MATRIX),
    ],
    ids=["list", "uint8", "column-major", "data frame", "strided", "big-endian", "float64 Value"],
)
def test_input_types_give_identical_float32_output(x):
    for layer in (nn.Linear(3, 2), nn.LayerNorm(3), nn.BatchNorm1d(3), nn.Embedding(4, 2)):
        np.testing.assert_array_equal(
            layer(x).numpy(), layer(np.float32(INTEGER_MATRIX)).numpy(), strict=True
        )


def test_input_cast_is_differentiable():
    layer, x = nn.Linear(2, 1), Value([1.0, 2.0])
    layer(x).backward()
    assert x.grad.dtype == np.float64 and (x.grad == layer.weight.data[0]).all()


def test_an_empty_batch_gives_an_empty_result():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3))
    assert model(np.zeros((0, 1, 6, 6))).shape == (0, 3)


@pytest.mark.parametrize("index", [-1, 4, 1.5, np.nan])
def test_embedding_index_out_of_range_raises(index, run):
    with pytest.raises(IndexError, match=f"index {index} is not an integer from 0 to 3"):
        run(nn.Embedding(4, 2))(np.array([0, index]))


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.Linear(3, 2), (5, 4), r"expects 3 features .* shape \(5, 4\)"),
        (nn.Linear(1, 2), (5,), r"x.reshape\(-1, 1\)"),
        (nn.Linear(16, 2), (5, 4, 4), "nn.Flatten"),
        (nn.Conv2d(3, 2, 3), (5, 8, 8, 3), "move channels forward"),
        (nn.Conv2d(1, 2, 3), (5, 64), "Reshape it"),
        (nn.Conv2d(1, 2, 3, dilation=2), (1, 1, 4, 4), r"window of \(5, 5\) is larger than"),
        (nn.MaxPool2d(3), (1, 1, 2, 8), "is larger than"),
        (nn.LayerNorm((2, 3)), (3,), r"ends in \(2, 3\)"),
        (nn.BatchNorm1d(3), (1, 3), r"model.eval\(\)"),
        (nn.BatchNorm2d(3), (4, 3), r"\(batch, 3, height, width\)"),
        (nn.Flatten(), (3,), "start_dim"),
        (lambda x: attention(x, x.T, x), (2, 3), r"\(2, 3\), \(3, 2\) and \(2, 3\)"),
        (lambda x: attention(x, x, x, x > 0), (2, 3), "attn_mask of shape"),
    ],
)
def test_invalid_input_shape_raises(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        layer(np.zeros(shape))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: nn.Linear(2.5, 1), "in_features must be an integer"),
        (lambda: nn.Linear(2, 0), "out_features must be at least 1"),
        (lambda: nn.Linear(2, 1, dtype=int), "float"),
        (lambda: nn.MLP(2, []), "nouts is empty"),
        (lambda: nn.MLP(2, [2, 1], activation="swish"), "unknown activation 'swish'"),
        (lambda: nn.Sequential(nn.ReLU), r"write ReLU\(\)"),
        (lambda: nn.Sequential([nn.ReLU()]), r"Sequential\(\*layers\)"),
        (lambda: nn.Dropout(50), "between 0 and 1"),
        (lambda: nn.GELU("fast"), "'none' or 'tanh'"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), "needs stride 1"),
        (lambda: nn.Conv2d(1, 1, 3, padding="full"), "'same', 'valid'"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "must divide"),
        (lambda: nn.Conv2d(1, 1, (3, 3, 3)), "height, width"),
        (lambda: nn.MaxPool2d(2, padding=2), "at most half"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), "out of range"),
        (lambda: nn.LayerNorm(3, eps=-1), "eps must be at least 0"),
        (lambda: attention(*[np.eye(2)] * 3, np.eye(2, dtype=int)), "is ambiguous"),
    ],
)
def test_invalid_argument_raises(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call()
