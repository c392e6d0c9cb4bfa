"""Reports print to a stream of any encoding, and files hold UTF-8 whatever the stream's is."""

import contextlib
import io

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml import Value, nn

X, Y = np.array([[0.0, 1.0], [1.0, 0.0]] * 4), np.array([0, 1] * 4)


def explain_square():
    return tg.explain(Value(3.0, label="w₁") ** 2 - 1)


def check_wrong_gradient():
    return tg.gradcheck(lambda x: x * x.detach(), Value(3.0, label="重"))


REPORTS = {
    "explain": explain_square,
    "neurons": lambda: tg.explain(nn.MLP(2, [2, 1])(X[0]).sum(), detail="neurons"),
    "gradcheck": lambda: tg.gradcheck(tg.exp, 1.0),
    "failed gradcheck": check_wrong_gradient,
    "label": lambda: Value(1.0, label="∂y/∂重"),
    "history": lambda: tg.History(loss=[1.0], metrics={"φ": [0.5]}),
    "tree": lambda: tg.estimators.DecisionTree().fit(X, np.array(["α", "β"])[Y]),
}


def print_encoded(item, encoding):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding, newline="")) as stream:
        print(item, flush=True)
    return stream.buffer.getvalue().decode(encoding)


@pytest.mark.parametrize("name", REPORTS)
def test_report_prints_in_legacy_encodings(name):
    report = REPORTS[name]()
    expected = print_encoded(report, "utf-8")
    assert not expected.isascii()
    for encoding in ("ascii", "cp1252", "cp932"):
        assert print_encoded(report, encoding).count("\n") == expected.count("\n")


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [("ascii", r"dy/dx1*x^2 \u91cd"), ("cp1252", r"dy/dx1·x² \u91cd"), ("utf-8", "∂y/∂x₁·x² 重")],
)
def test_only_characters_outside_the_encoding_are_replaced(encoding, expected):
    assert f"label='{expected}'" in print_encoded(Value(1.0, label="∂y/∂x₁·x² 重"), encoding)


def test_table_stays_aligned_in_ascii():
    heading, row = print_encoded(tg.gradcheck(tg.exp, 1.0), "ascii").splitlines()[2:4]
    assert "+/-" in heading and heading.index("verdict") == row.index("ok")


def test_saved_text_does_not_depend_on_stdout(tmp_path):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")):
        path = explain_square().save(tmp_path / "steps.txt")
    assert "∂w₁" in path.read_text("utf-8")


def test_label_is_unchanged_without_stdout():
    with contextlib.redirect_stdout(None):
        assert "∂" in repr(Value(1.0, label="∂"))
