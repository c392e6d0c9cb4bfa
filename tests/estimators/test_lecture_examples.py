"""The two results on which the networks rest: backpropagation and universal approximation."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import tinygrad_ml as tg

DEMOS = Path(__file__).parents[2] / "demos"


def test_the_worked_example_of_baydin_et_al():
    x1, x2 = tg.Value(2.0), tg.Value(5.0)
    y = tg.log(x1) + x1 * x2 - tg.sin(x2)
    y.backward()
    assert (y.item(), x1.grad, x2.grad) == pytest.approx((11.652071, 5.5, 1.716338), abs=1e-6)


def test_built_and_learned_networks_both_improve_with_width(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(DEMOS)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(sys, "argv", ["demo", "--quick", "--out", str(tmp_path)])
    runpy.run_path(str(DEMOS / "universal_approximation.py"))
    built, learned, _ = capsys.readouterr().out.splitlines()
    for line in (built, learned):
        errors = np.array(re.findall(r"\d\.\d+", line), float)
        assert (np.diff(errors) < 0).all() and errors[-1] < errors[0] / 5, line
