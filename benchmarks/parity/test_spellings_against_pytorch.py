"""Each line that an error recommends gives PyTorch's result. Run with `make test-pytorch`."""

import numpy as np
import pytest
import torch

import tinygrad_ml as tg
from tests.engine.array.spelling_operands import evaluate_expression
from tinygrad_ml.engine.utils import torch_spellings as spellings

RANDOM_NAMES = ("x.normal_", "x.uniform_", "x.bernoulli_")
EXPRESSIONS = {
    theirs: ours
    for theirs, ours in (spellings.TENSOR_EXPRESSIONS | spellings.IN_PLACE_EXPRESSIONS).items()
    if not theirs.startswith(RANDOM_NAMES)
}
BINARY_NAMES = [
    "allclose",
    "arctan2",
    "copysign",
    "divide",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "greater",
    "greater_equal",
    "heaviside",
    "hypot",
    "inner",
    "isclose",
    "kron",
    "less",
    "less_equal",
    "logaddexp",
    "logical_and",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "not_equal",
    "subtract",
    "xlogy",
]
for library, names in [("tg", spellings.TG_FUNCTION_NAMES), ("np", spellings.NUMPY_FUNCTION_NAMES)]:
    for name in names:
        other = "y" if name in BINARY_NAMES else ""
        EXPRESSIONS[f"x.{name}({other})"] = f"{library}.{name}(x, {other})"


def convert_to_array(x):
    return x.detach().numpy() if isinstance(x, torch.Tensor | tg.Value) else np.asarray(x)


@pytest.mark.parametrize("theirs", EXPRESSIONS)
def test_recommended_expression_gives_the_same_result(theirs):
    expected = evaluate_expression(theirs, torch.tensor, torch=torch, dtype=torch.float32)
    actual = evaluate_expression(EXPRESSIONS[theirs])
    for a, b in zip(
        tg.tree_leaves(actual),
        tg.tree_leaves(list(expected) if isinstance(expected, tuple) else expected),
        strict=True,
    ):
        a, b = convert_to_array(a), convert_to_array(b)
        assert (a.shape, a.dtype.kind) == (b.shape, b.dtype.kind)
        np.testing.assert_allclose(a.astype(float), b.astype(float), 1e-6, 1e-12)
