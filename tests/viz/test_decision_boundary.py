import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.contour import ContourSet
from sklearn.linear_model import LogisticRegression

import tinygrad_ml as tg
from tinygrad_ml import nn

X = np.array([[-2.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [2.0, 1.0]])
Y = np.array([0, 0, 1, 1])


@pytest.fixture(autouse=True)
def use_agg_backend():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def plot_coarse(model, x=X, y=Y, **options):
    return tg.plot_boundary(model, x, y, resolution=40, **options)


def get_classes_at(ax, points=X):
    """Return the legend entry of the region under each point."""
    legend = ax.get_legend()
    names = {
        to_hex(handle.get_facecolor()[0]): text.get_text()
        for handle, text in zip(legend.legend_handles, legend.get_texts(), strict=True)
    }
    regions = [part for part in ax.collections if isinstance(part, ContourSet) and part.filled]
    return [
        names[to_hex(region.get_facecolor()[0])]
        for point in points
        for region in regions
        if region.get_paths()[0].contains_point(point)
    ]


def make_linear(weight, bias):
    layer = nn.Linear(2, len(bias))
    layer.load_state_dict({"weight": np.array(weight, float), "bias": np.array(bias, float)})
    return layer


def test_the_line_lies_where_the_output_is_zero_even_on_a_coarse_grid():
    ax = plot_coarse(make_linear([[1, 0.3]], [-0.2]))
    assert isinstance(ax, Axes)
    line = next(part for part in ax.collections if isinstance(part, ContourSet) and not part.filled)
    np.testing.assert_allclose(line.get_paths()[0].vertices @ [1, 0.3], 0.2, atol=1e-5)
    assert get_classes_at(ax) == list("0011")


@pytest.mark.parametrize(
    "model",
    [
        make_linear([[-1, 0], [1, 0]], [0, 0]),
        nn.Sequential(make_linear([[1, 0]], [0]), nn.Sigmoid()),
        LogisticRegression().fit(X, Y),
        lambda rows: rows[:, 0],
        lambda rows: rows[:, 0] > 0,
        lambda rows: np.where(rows[:, 0] > 0, np.inf, -np.inf),
    ],
    ids=["logits", "sigmoid", "estimator", "function", "booleans", "infinities"],
)
def test_supported_model_types(model):
    assert get_classes_at(plot_coarse(model)) == list("0011")


@pytest.mark.parametrize("labels", [[1, 1, 2, 2], ["a", "a", "b", "b"], [-1, -1, 1, 1]], ids=str)
def test_supported_label_types(labels):
    estimator = LogisticRegression().fit(X, labels)
    for model in (estimator, estimator.predict, make_linear([[1, 0]], [0])):
        assert get_classes_at(plot_coarse(model, X.tolist(), labels)) == list(map(str, labels))


def test_a_perceptron_and_a_scalar_neuron():
    perceptron, neuron = nn.Perceptron(2), nn.scalar.Neuron(2, activation="sigmoid")
    perceptron.weight.data = np.reshape([1.0, 0.0], perceptron.weight.shape)
    neuron.w[0].data, neuron.w[1].data = 1.0, 0.0
    assert get_classes_at(plot_coarse(perceptron, y=2 * Y - 1)) == ["-1", "-1", "1", "1"]
    assert get_classes_at(plot_coarse(neuron, y=Y[:, None])) == list("0011")


@pytest.mark.parametrize("widths", [[3, 1], [1, 1], [4, 2]])
def test_scalar_network_regions_match_row_predictions(widths):
    tg.seed(1)
    model = nn.scalar.MLP(2, widths, activation="tanh")
    outputs = [model(row) for row in X]
    expected = [int(o[1] > o[0] if widths[-1] == 2 else o > 0) for o in outputs]
    assert get_classes_at(plot_coarse(model)) == list(map(str, expected))


def test_a_class_without_rows_keeps_its_region():
    model = make_linear([[-1, 0], [0, 0], [1, 0]], [0, 0.5, 0])
    assert get_classes_at(plot_coarse(model, y=2 * Y), [(-2, 0), (0, 0), (2, 0)]) == list("012")


def test_the_threshold_is_stated_and_can_be_moved():
    ax = plot_coarse(make_linear([[1, 0]], [0]), threshold=1.5)
    assert get_classes_at(ax) == list("0001")
    assert ax.get_legend().get_title().get_text() == "split at output 1.5"


def test_constant_classifier():
    assert get_classes_at(plot_coarse(make_linear([[0, 0]], [0]))) == list("0000")


@pytest.mark.filterwarnings("error")
def test_a_data_frame_names_the_axes_and_its_text_stays_text():
    frame, labels = pd.DataFrame(X, columns=["$\\oops$", "b"]), pd.Series(["$\\a$", "_b"])[Y]
    ax = plot_coarse(LogisticRegression().fit(frame, labels), frame, labels)
    ax.figure.canvas.draw()
    assert ax.get_xlabel() == "$\\oops$"
    assert get_classes_at(ax) == list(labels)


def test_plot_uses_eval_mode_and_given_axes_without_modifying_model():
    model = nn.Sequential(nn.Dropout(0.9), make_linear([[1, 0]], [0]))
    model[1].eval()
    _, ax = pyplot.subplots()
    assert plot_coarse(model, ax=ax) is ax
    assert get_classes_at(ax) == list("0011")
    assert [part.training for part in model.modules()] == [True, True, False]


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (nn.Linear(3, 1), np.ones((4, 3)), Y, "two features"),
        (nn.Linear(2, 1), np.ones((0, 2)), [], "two features"),
        (nn.Linear(2, 1), X, Y[:3], "one label for each of 4 rows"),
        (nn.Linear(2, 1), X * np.nan, Y, "nothing to plot"),
        (nn.Linear(2, 1), X, [0, 1, 2, 2], "among 2 classes, but y has 3"),
        (lambda rows: rows * np.nan, X, Y, "returns NaN"),
    ],
)
def test_bad_input(model, x, y, message):
    with pytest.raises(ValueError, match=message):
        plot_coarse(model, x, y)
    assert not pyplot.get_fignums()
