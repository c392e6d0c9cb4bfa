"""`History.plot_layers` and `History.save_animation`."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

import tinygrad_ml as tg
from tests.training.common import make_blobs, train
from tests.viz.browser import start_chromium
from tinygrad_ml import nn

X, Y = make_blobs()
MARKUP = "</script><b>$x$"


def record(model, x=X[:, :2], y=Y, **options):
    return train(model, x, y, record_layers=True, **options)


def test_plot_has_each_statistic_of_each_layer(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            self.parts = {r"_$\x$": nn.Linear(2, 4), "head": nn.Linear(4, 3)}

        def forward(self, x):
            first, head = self.parts.values()
            return head(first(x).relu())

    history = record(Model())
    figure, layers = history.plot_layers().figure, history.layers
    figure.savefig(tmp_path / "layers.svg")
    statistics = (layers.activation_rms, layers.gradient_rms, layers.update_ratio)
    for axes, curves in zip(figure.axes, statistics, strict=True):
        expected = [curve[np.isfinite(curve)].tolist() for curve in curves.values()]
        assert [line.get_ydata().tolist() for line in axes.lines] == expected
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == [r"parts._$\x$ (Linear)", "parts.head (Linear)"]


def test_zero_gradient_is_inside_the_plot():
    model = nn.MLP(2, [4, 3])
    model[0].bias.data = -100.0
    axes = record(model).plot_layers().figure.axes[1]
    assert not axes.lines[0].get_ydata().any() and axes.get_ylim()[0] < 0


@pytest.mark.parametrize("epochs", [0, 2])
def test_gif_has_a_frame_per_record(tmp_path, epochs):
    with Image.open(
        record(nn.MLP(2, [3]), epochs=epochs).save_animation(tmp_path / "a.GIF")
    ) as gif:
        assert gif.n_frames == epochs + 1


@pytest.mark.parametrize(
    ("model", "x", "y", "loss", "has_units", "has_regions"),
    [
        (nn.MLP(2, [40, 3]), X[:, :2], np.eye(3)[Y], nn.mse_loss, True, True),
        (nn.MLP(2, [3, 1]), X[:, :2], Y > 0, nn.mse_loss, True, True),
        (nn.MLP(2, [3, 1]), X[:, :2], X[:, 2], nn.mse_loss, True, False),
        (nn.MLP(4, [2] * 14 + [3]), X, Y, nn.cross_entropy, False, False),
        (
            nn.Sequential(nn.Embedding(3, 2), nn.Flatten(), nn.Linear(4, 3)),
            np.c_[Y, Y],
            Y,
            nn.cross_entropy,
            False,
            False,
        ),
    ],
    ids=["one_hot", "boolean", "regression", "deep", "embedding"],
)
def test_animation_shows_what_fits_the_model(tmp_path, model, x, y, loss, has_units, has_regions):
    page = record(model, x, y, loss=loss, epochs=1).save_animation(tmp_path / "a.html")
    text = page.read_text(encoding="utf-8")
    assert (">feature 1<" in text, "A line is a weight" in text) == (has_regions, has_units)
    assert ("gradient RMS" in text) is not has_units


def test_animation_survives_a_checkpoint(tmp_path):
    pages = []
    for name in ("first.html", "resumed.html"):
        history = record(nn.MLP(2, [3, 3]), epochs=1, checkpoint=tmp_path / "run")
        pages.append(history.save_animation(tmp_path / name).read_text(encoding="utf-8"))
    first, resumed = (page.partition('<div id="plots">') for page in pages)
    assert first[0] == resumed[0] and ">feature 1<" in resumed[2]


def test_unsupported_suffix_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match="use .html or .gif"):
        record(nn.MLP(2, [3])).save_animation(tmp_path / "a.mp4")
    assert not any(tmp_path.iterdir())


def test_page_plays_offline_and_by_keyboard(tmp_path):
    tg.seed(0)
    model = nn.MLP(2, [3])
    history = record(model, pd.DataFrame(X[:, :2], columns=[MARKUP, "b"]))
    with start_chromium(tmp_path / "profile") as browser:
        browser.get(history.save_animation(tmp_path / "page.html").as_uri())

        def press(keys):
            ActionChains(browser).send_keys(keys).perform()

        def get_text(selector):
            return browser.find_element("css selector", selector).text

        assert get_text("#counter") == "Before training"
        assert MARKUP in get_text("#plots") and MARKUP in get_text("#diagrams")
        press(Keys.ARROW_LEFT + Keys.ARROW_RIGHT * 2)
        assert get_text("#counter") == f"Epoch 2 of 3, loss {history.loss[1]:.3g}"
        assert get_text("#plots").count("Epoch") == 1 and "Epoch 2" in get_text("#plots")
        press(Keys.END)
        assert get_text("#diagrams").count("w ") == 6
        assert f"w {model[0].weight.data[0, 0]:.3g}" in get_text("#diagrams")
        for keys in (Keys.SPACE, Keys.TAB + Keys.SPACE):  # the second focuses the button
            press(Keys.HOME + keys)
            WebDriverWait(browser, 30, 0.02).until(lambda _: "Epoch 3" in get_text("#counter"))
            assert get_text("#play") == "Play"
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []
        assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
