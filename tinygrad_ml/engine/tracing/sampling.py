"""Finds the shape of a user's primitive's result, by running its forward on sample inputs."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.modes import override_mode
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tracing.errors import make_compile_error
from tinygrad_ml.engine.tracing.graph import Node
from tinygrad_ml.engine.tracing.inference import make_identity_sample
from tinygrad_ml.engine.tracing.tracer import Tracer


def sample_result_shape(name: str, forward: Callable[..., Any], args: tuple[Any, ...]) -> Shape:
    """Return the shape of the result of `forward` on the first sample inputs that it accepts.

    A sample replaces each `Node` and each tracer in `args`.

    Raises:
        CompileError: If `forward` raises for all of them.
    """
    errors = []
    for make_sample in (_make_random_sample, make_identity_sample, _make_zero_sample):
        try:
            with (
                override_mode(trace=None),
                np.errstate(all="ignore"),
                warnings.catch_warnings(action="ignore"),
            ):
                return forward(*[_replace_by_sample(arg, make_sample) for arg in args]).shape
        except Exception as error:
            errors.append(error)
    raise make_compile_error(
        f"the forward of '{name}' raised {errors[0]!r} on sample inputs, so the shape of its "
        "result is unknown. Pass tg.primitive a function shape=lambda *input_shapes: ..."
    ) from errors[0]


def _replace_by_sample(arg: Any, make_sample: Callable[[Node], Any]) -> Any:
    if type(arg) is Tracer:
        return to_eager_type(make_sample(arg.node), arg.is_python_scalar, arg.is_array)
    return make_sample(arg) if type(arg) is Node else arg


def to_eager_type(array: Any, is_python_scalar: bool, is_array: bool) -> Any:
    """Return `array` as the scalar or array that a tracer with these attributes represents."""
    return array.item() if is_python_scalar else array if is_array else array[()]


def _make_random_sample(node: Node) -> Any:
    """Return zeros for indices, else numbers in (0, 1). A square matrix is positive definite."""
    if node.dtype.kind != "f":
        return _make_zero_sample(node)
    sample = np.random.default_rng(0).uniform(0.1, 0.9, node.shape)
    if sample.ndim >= 2 and (size := node.shape[-1]) == node.shape[-2] and size:
        sample = (sample + sample.mT) / (4 * size) + np.eye(size) / 2  # diagonally dominant
    return sample.astype(node.dtype)


def _make_zero_sample(node: Node) -> Any:
    return np.zeros(node.shape, node.dtype)
