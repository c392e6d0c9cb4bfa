"""The step-through page, in a browser."""

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.wait import WebDriverWait

import tinygrad_ml as tg
from tests.viz.browser import start_chromium
from tests.viz.helpers import SPECIAL_LABELS, make_neuron, make_special_label_graph
from tinygrad_ml import Value, nn


class Page:
    def __init__(self, browser, directory):
        self.browser, self.directory = browser, directory

    def load(self, html):
        path = self.directory / "page.html"
        path.write_text(html, encoding="utf-8")
        self.browser.get(path.as_uri())

    def open(self, explanation):
        self.load(explanation.html())
        self.wait_for("Step 0")

    def enter_frame(self, index):
        self.browser.switch_to.default_content()
        self.browser.switch_to.frame(self.browser.find_elements("css selector", "iframe")[index])
        self.wait_for("Step")

    def wait_for(self, counter):
        WebDriverWait(self.browser, 30, 0.02).until(lambda _: counter in self.text("#counter"))

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        return self.find(selector).text

    def is_visible(self, selector):
        return self.find(selector).value_of_css_property("visibility") == "visible"

    def click(self, selector):
        self.find(selector).click()

    def press(self, keys):
        ActionChains(self.browser).send_keys(keys).perform()

    def lines(self, selector):
        """Return the text lines of each element that matches `selector`."""
        return self.browser.execute_script(
            """return [...document.querySelectorAll(arguments[0])].map((part) =>
                 [...part.querySelectorAll("text")].map((text) => text.textContent.trim()))""",
            selector,
        )

    def gradients(self):
        return {lines[0].partition(" = ")[0]: lines[-1] for lines in self.lines(".node")}

    def get_bounding_box(self, selector):
        script = "return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()"
        return self.browser.execute_script(script, selector)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    yield Page(browser, tmp_path)
    browser.switch_to.default_content()
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


def test_the_buttons_step_forward_and_back(page):
    page.open(tg.explain(make_neuron()[0]))
    assert not page.find("#back").is_enabled()
    assert page.gradients()["z"] == "grad ?"

    page.click("#next")
    assert page.text("#counter") == "Step 1 of 5"
    assert page.text("#title") == "From y back to z"
    assert "y = tanh(z), so ∂y/∂z = 1 − y² = 0.4869" in page.text("#lines")
    assert page.lines(".edge.current") == [["∂y/∂z = 1 − y²", "= 0.4869"]]
    assert page.find(".edge.current path").value_of_css_property("stroke") == "rgb(138, 43, 184)"
    assert (page.gradients()["z"], page.gradients()["w"]) == ("grad 0.4869", "grad ?")

    page.click("#back")
    assert page.gradients()["z"] == "grad ?"
    assert page.lines(".edge.current") == []
    assert page.browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_keys_and_the_slider(page):
    page.open(tg.explain(make_neuron()[0]))
    page.press(Keys.ARROW_LEFT + Keys.ARROW_RIGHT * 4)
    assert "0.4869 × (-3) = -1.461" in page.text("#lines")
    page.press(Keys.END + Keys.ARROW_RIGHT)
    assert page.text("#counter") == "Step 5 of 5"
    assert page.gradients()["w"] == "grad 0.9738"
    assert not page.find("#next").is_enabled()
    page.press(Keys.HOME)
    assert page.text("#counter") == "Step 0 of 5"

    slider = page.find("#slider")
    ActionChains(page.browser, 0).move_to_element_with_offset(slider, 40, 0).click().perform()
    assert page.text("#counter") == "Step 3 of 5"
    page.press(Keys.ARROW_LEFT)  # once, though the slider has the focus
    assert page.text("#counter") == "Step 2 of 5"


def test_keys_still_work_after_clicking_to_the_end(page):
    page.open(tg.explain(Value(1.0).exp()))
    page.click("#next")
    page.press(Keys.ARROW_LEFT)
    assert page.text("#counter") == "Step 0 of 1"


def test_partial_sums_update_and_last_step_lists_paths(page):
    x = Value(3.0, label="x")
    page.open(tg.explain(x**2 - x, wrt=x))
    page.press(Keys.END + Keys.ARROW_LEFT)
    assert (page.gradients()["x"], page.text("#conclusion")) == ("grad -1 + …", "")
    page.click("#next")
    assert page.gradients()["x"] == "grad 5"
    assert "each of the 2 paths" in page.text("#conclusion")


def test_pan_and_zoom(page):
    page.open(tg.explain(make_neuron()[0]))
    page.click("#fit")
    start = page.get_bounding_box(".node")
    page.click("#zoom-in")
    assert page.get_bounding_box(".node")["width"] == pytest.approx(1.25 * start["width"], rel=0.02)
    page.press("-")
    assert page.get_bounding_box(".node") == pytest.approx(start, abs=1)

    drawing = page.find("#drawing")
    ActionChains(page.browser, 0).drag_and_drop_by_offset(drawing, 60, 30).perform()
    moved = page.get_bounding_box(".node")
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == pytest.approx((60, 30), abs=2)

    wheel = ScrollOrigin.from_element(drawing)
    ActionChains(page.browser, 0).scroll_from_origin(wheel, 0, -200).perform()
    WebDriverWait(page, 30, 0.02).until(
        lambda _: page.get_bounding_box(".node")["width"] > moved["width"] + 9
    )
    page.press("0")
    assert page.get_bounding_box(".node") == pytest.approx(start, abs=1)


def test_the_view_follows_the_steps_through_a_tall_graph(page):
    h = Value(1.0)
    for _ in range(30):
        h = h.sin()
    page.open(tg.explain(h))
    for key in (Keys.ARROW_RIGHT, Keys.END):
        page.press(key)
        frame, box = page.get_bounding_box("#drawing"), page.get_bounding_box(".node.current")
        assert frame["top"] <= box["top"] and box["bottom"] <= frame["bottom"]
        assert box["height"] > 50


def test_labels_stay_text(page):
    page.open(tg.explain(make_special_label_graph()))
    assert set(SPECIAL_LABELS) <= set(page.gradients())
    page.press(Keys.ARROW_RIGHT)
    titles = set()
    for _ in SPECIAL_LABELS:
        page.press(Keys.ARROW_RIGHT)
        titles.add(page.text("#title"))
    assert titles == {f"From v1 back to {label}" for label in SPECIAL_LABELS}
    assert page.browser.find_elements("css selector", "b") == []


def test_two_pages_share_a_notebook(page):
    first, second = tg.explain(make_neuron()[0]), tg.explain(Value(3.0, label='"a"') ** 2)
    frames = first._repr_html_() + second._repr_html_()
    page.load(f'<!DOCTYPE html><meta charset="utf-8"><body style="columns: 2">{frames}')
    page.enter_frame(0)
    page.click("#next")
    page.press(Keys.ARROW_RIGHT)
    page.wait_for("Step 2 of 5")

    page.enter_frame(1)
    assert page.text("#counter") == "Step 0 of 1"
    page.click("#next")
    page.wait_for("Step 1 of 1")
    assert page.gradients()['"a"'] == "grad 6"

    page.enter_frame(0)
    assert page.text("#counter") == "Step 2 of 5"


def test_a_page_that_was_built_while_hidden(page):
    frame = tg.explain(make_neuron()[0])._repr_html_()
    page.load(f'<!DOCTYPE html><meta charset="utf-8"><details><summary>Open</summary>{frame}')
    page.click("summary")
    page.enter_frame(0)
    assert page.gradients()["y"] == "grad 1"
    assert page.get_bounding_box(".node")["width"] > 40


def test_forward_steps_reveal_values_and_then_gradient_grids(page):
    page.open(tg.explain(Value([1.0, 2.0]).exp().sum(), forward=True))
    ids = ["value_grid_box0", "value_grid_box1", "value_box2", "grad_grid_box1", "grad_grid_box0"]
    visible_counts = []
    for _ in range(6):
        visible_counts.append(sum(page.is_visible(f"#a_{id}") for id in ids))
        page.press(Keys.ARROW_RIGHT)
    assert visible_counts == [1, 2, 3, 3, 4, 5]
    page.press(Keys.HOME)
    assert sum(page.is_visible(f"#a_{id}") for id in ids) == 1


def test_network_fits_the_window_and_takes_one_key_press_per_layer(page):
    loss = nn.cross_entropy(nn.MLP(3, [4, 2])([[1.0, 2.0, 3.0]]), [0])
    page.open(tg.explain(loss, detail="neurons"))
    assert (
        page.get_bounding_box(".graph")["height"] <= page.get_bounding_box("#drawing")["height"] + 1
    )
    page.press(Keys.ARROW_RIGHT)
    assert page.text("#title") == "Back through the output layer"
    assert page.is_visible("#grad_2_0_0") and not page.is_visible("#grad_1_0_0")
    page.press(Keys.ARROW_RIGHT)
    assert page.text("#counter") == "Step 2 of 2" and page.is_visible("#delta_1_3")


def test_shift_and_arrow_keys_pan(page):
    page.open(tg.explain(make_neuron()[0]))
    start = page.get_bounding_box(".node")
    ActionChains(page.browser).key_down(Keys.SHIFT).send_keys(Keys.ARROW_RIGHT).key_up(
        Keys.SHIFT
    ).perform()
    assert page.get_bounding_box(".node")["x"] == pytest.approx(start["x"] - 80, abs=1)
    assert page.text("#counter") == "Step 0 of 5"
