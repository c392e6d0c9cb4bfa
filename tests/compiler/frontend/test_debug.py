import re

import numpy as np
import pytest

import tinygrad_ml as tg
from tinygrad_ml.compiler.frontend.debug import print_stages


def compute_cube(x):
    return x**3


@pytest.mark.parametrize("function", [compute_cube, tg.jit(compute_cube)], ids=["eager", "jit"])
def test_print_stages_prints_each_representation(function, capsys):
    function(np.ones(4))
    print_stages(function, x=np.ones(4))
    sections = re.split(r"^=== (.+) ===$", capsys.readouterr().out, flags=re.MULTILINE)
    assert sections[1::2] == ["graph", "optimised graph", "kernels", "LLVM IR"]
    graph, optimized_graph, kernels, llvm_ir = sections[2::2]
    assert "power(" in graph and "power(" not in optimized_graph
    assert "kernel 0" in kernels and "multiply(" in kernels
    assert "define i64 @k0" in llvm_ir and "fmul" in llvm_ir


def test_print_stages_shows_callbacks(capsys):
    print_stages(np.sort, np.ones(4))
    assert "callback(v0, <primitive sort>" in capsys.readouterr().out


def test_later_compilations_print_nothing(capsys):
    print_stages(compute_cube, np.ones(4))
    capsys.readouterr()
    tg.jit(compute_cube)(np.ones(5))
    assert capsys.readouterr().out == ""
