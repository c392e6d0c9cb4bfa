"""What an editor and a type checker infer in a user's script."""

import re
import subprocess
import sys
from pathlib import Path

import jedi
import pytest

import tinygrad_ml as tg

PROJECT_DIRECTORY = Path(tg.__file__).parents[1]
PRELUDE = """\
from typing import assert_type

import numpy as np

import tinygrad_ml as tg
from tinygrad_ml import Value

x = tg.Value([[1.0, 2.0]])
w = tg.Value(np.ones((2, 2)))

class Add(tg.nn.Module):
    def forward(self, a: Value, *, b: Value) -> Value:
        return a + b

"""
VALUE_EXPRESSIONS = [
    "(x @ w).relu()",
    "(x * 2 + 1).sum(axis=0)",
    "x.T.reshape(2).softmax()",
    "x[0].exp()",
    "tg.tanh(x)",
    "tg.maximum(0, x)",
    "tg.mean(x, (0, 1), keepdims=True)",
    "tg.where(x > 0, 0, x)",
    "tg.stack([x, x])",
    "tg.einsum('ij,jk->ik', x, w)",
    "tg.linalg.norm(x)",
    "tg.randn(2, 3)",
    "tg.nn.MLP(2, [3, 1])(x)",
    "tg.nn.mse_loss(x, 0)",
    "Add()(x, b=x)",
]
VALID_STATEMENTS = [
    "tg.sum([x, x]).backward()",
    "tg.sum(x, dtype='float32').backward()",
    "tg.exp(np.ones(2)).tolist()",
    "tg.split(x, 2, axis=1)[0].backward()",
    "tg.clip([1, 2], 0, 1.5)",
    "x[(x > 0) & (x < 2)]",
    "tg.argmax(x, axis=1).tolist()",
]
INVALID_STATEMENTS = [
    "tg.exp('1.0')",
    "tg.add(x, None)",
    "tg.matmul(x)",
    "tg.sum(x, axis='rows')",
    "x.mean(dim=0)",
    "x.gelu('fast')",
    "tg.stack([x, x], axis=0.5)",
    "tg.reshape(x, (2.0,))",
    "tg.pad(x, 1, mode='mirror')",
    "tg.seed(0.5)",
    "tg.rand('2')",
    "Add()(x)",
    "tg.nn.mse_loss(x, 0, reduction='avg')",
    "(x @ w).relu().backwards()",
]


@pytest.mark.parametrize(
    "expression", ["(x @ w).relu()", "(x + 1).sum()", "tg.maximum(0, x)", "tg.nn.mse_loss(x, 0)"]
)
def test_editor_completes_attributes_of_value(expression):
    script = jedi.Script(
        f"{PRELUDE}{expression}.",
        project=jedi.Project(PROJECT_DIRECTORY),
        environment=jedi.InterpreterEnvironment(),
    )
    assert {"backward", "grad", "relu"} <= {completion.name for completion in script.complete()}


def test_mypy_reports_exactly_the_invalid_statements(tmp_path):
    assertions = [f"assert_type({expression}, Value)" for expression in VALUE_EXPRESSIONS]
    lines = [*PRELUDE.splitlines(), *assertions, *VALID_STATEMENTS, *INVALID_STATEMENTS]
    script = tmp_path / "script.py"
    script.write_text("\n".join(lines))
    # These options would invalidate the cache of the lint run, so this run has its own.
    options = ["--follow-imports=silent", "--cache-dir=.mypy_cache/user_script"]
    command = [sys.executable, "-m", "mypy", *options, str(script)]
    result = subprocess.run(command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True)
    line_numbers = re.findall(r"script\.py:(\d+): error", result.stdout)
    reported = {lines[int(line_number) - 1] for line_number in line_numbers}
    assert reported == set(INVALID_STATEMENTS), result.stdout + result.stderr
