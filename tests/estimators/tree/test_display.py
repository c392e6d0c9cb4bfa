from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from tinygrad_ml.estimators import DecisionTree


def get_svg_texts(drawing):
    elements = ElementTree.fromstring(drawing.svg()).findall(".//{*}text")
    return [element.text.replace("\xa0", " ").strip() for element in elements if element.text]


def test_printed_rules_partition_the_training_rows():
    x, y = load_iris(return_X_y=True)
    frame = pd.DataFrame(x, columns=list("abcd"))
    tree = DecisionTree(None).fit(frame, y)
    match_counts = np.zeros(len(y))
    for rule in str(tree).splitlines():
        premise, conclusion = rule.removeprefix("if ").split(" then ")
        rows = frame.eval(premise)
        assert (y[rows] == int(conclusion[0])).all()
        assert f"(0 of {rows.sum()} wrong" in conclusion
        match_counts += rows
    assert (match_counts == 1).all()


def test_rules_use_feature_names_and_class_names():
    tree = DecisionTree().fit([[0.1], [0.1], [0.2], [0.2]], [0, 0, 1, 1])
    assert tree.rules(feature_names=["dose"], class_names=["ill", "well"]).splitlines() == [
        "if dose <= 0.15 then ill  (0 of 2 wrong, error at most 50.0%)",
        "if dose > 0.15 then well  (0 of 2 wrong, error at most 50.0%)",
    ]
    with pytest.raises(ValueError, match="class_names has 1 names, but the tree needs 2"):
        tree.rules(class_names=["ill"])


def test_the_drawing_shows_every_nodes_bound():
    tree = DecisionTree().fit(*load_iris(return_X_y=True))
    labels = [text for text in get_svg_texts(tree.draw()) if text.startswith("error at most")]
    assert sorted(labels) == sorted(f"error at most {bound:.1%}" for bound in tree.error_bounds_)


@pytest.mark.parametrize("text", ["\\", r"\N", "<b>", "a::b", '"', "{x|y}", "</script>", "权重"])
def test_drawing_escapes_user_text(text):
    tree = DecisionTree().fit(pd.DataFrame({text: [text, "other"] * 4}), [text, "plain"] * 4)
    assert {f"{text}?", f"= {text}", text} <= set(get_svg_texts(tree.draw()))


def test_a_large_tree_is_folded():
    x = [[f"kind {number}"] for number in range(500)] * 3
    tree = DecisionTree(None).fit(x, [0, 1] * 750)
    labels = get_svg_texts(tree.draw(max_nodes=10, feature_names=["long" * 5000]))
    assert {"491 of 501 nodes are folded", "branches folded: 491"} <= set(labels)
