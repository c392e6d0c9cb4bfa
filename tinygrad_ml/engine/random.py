"""A counter-based generator: each random number is a hash of (seed, draw index, element index).

The hash is made of primitives, so eager and compiled code draw the same uniforms, bit for bit.
"""

import math
import operator
import os
import threading
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.modes import mode, override_mode
from tinygrad_ml.engine.core.operands import FLOAT32, FLOAT64, as_read_only, validate_float_dtype
from tinygrad_ml.engine.core.types import Array, ArrayLike, Shape, ShapeLike
from tinygrad_ml.engine.ops.arguments import (
    as_array,
    as_float_array,
    get_detached_array,
    reject_torch_keywords,
)
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.value import Value, as_value, make_node

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_DRAW_INCREMENT = np.array([0, 1, 0], np.uint64)


def _make_state(seed: int, draw_count: int = 0, shuffles: int = 0) -> Any:
    return as_read_only(np.array([operator.index(seed) % 2**64, draw_count, shuffles], np.uint64))


# A stream is a Value that holds (seed, draw count, shuffle count), so it is compiled as state.
_global_stream = make_node(_make_state(int.from_bytes(os.urandom(8))))

# Held from reading a stream until writing it back, so that no two threads use the same draw index.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


def get_current_stream() -> Value:
    return _global_stream if mode.random_state is None else mode.random_state


def seed(n: int) -> None:
    """Make every later draw, initial weight and shuffle reproducible.

    Args:
        n: The seed. It is taken modulo 2**64.

    Raises:
        TypeError: If `n` is not an integer.

    >>> import tinygrad_ml as tg
    >>> tg.seed(0)
    >>> first = tg.rand().item()
    >>> tg.seed(0)
    >>> tg.rand().item() == first
    True
    """
    set_state((n, 0))


def get_state() -> tuple[int, ...]:
    """Return the seed, the draw count and the shuffle count."""
    return tuple(get_current_stream()._get_raw_data().tolist())


def set_state(state: tuple[int, ...]) -> None:
    with lock:
        storage.write(get_current_stream(), "_data", _make_state(*state))


def reserve_shuffles(count: int) -> tuple[int, int]:
    """Advance the shuffle count by `count`. Return the seed and the first reserved index."""
    with lock:
        seed, draw_count, shuffles = get_state()
        set_state((seed, draw_count, shuffles + count))
    return seed, shuffles


def use_private_stream(
    seed: int, draw_count: int = 0, shuffles: int = 0
) -> AbstractContextManager[None]:
    """Within the block, make this thread draw from a new stream instead of the global one."""
    state = _make_state(seed, draw_count, shuffles)
    # While tracing it starts as a constant, or it would be captured as persistent state.
    return override_mode(
        random_state=make_node(state if mode.trace is None else mode.trace.to_tracer(state))
    )


def _mix_bits(bits: Any) -> Any:
    """Apply the SplitMix64 finaliser, in which each input bit affects every output bit."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def _generate_bits(shape: Shape) -> Any:
    """Consume one draw, and return 64 random bits for each element."""
    element_keys = np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * _GOLDEN_GAMMA
    stream = get_current_stream()
    with lock:
        state = stream._get_raw_data()
        storage.write(stream, "_data", state + _DRAW_INCREMENT)
        key = _mix_bits(_mix_bits(state[:1] + _GOLDEN_GAMMA) + state[1:2] * _GOLDEN_GAMMA)
    return p.reshape(_mix_bits(key + element_keys), shape)


def split_stream(count: int) -> Any:
    """Consume one draw, and return the states of `count` independent streams, one in each row."""
    return _generate_bits((count, 1)) * np.array([1, 0, 0], np.uint64)


def uniform(shape: Shape, dtype: DTypeLike) -> Any:
    """Consume one draw, and return samples from [0, 1) as an array or a tracer."""
    dtype = validate_float_dtype(dtype)
    significand_bits = 24 if dtype == FLOAT32 else 53
    return p.cast(_generate_bits(shape) >> (64 - significand_bits), dtype) * 2.0**-significand_bits


def _normalize_shape(shape: tuple[Any, ...]) -> Shape:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    return np.broadcast_shapes(tuple(sizes))


@reject_torch_keywords
def rand(*shape: ShapeLike, dtype: DTypeLike = np.float64) -> Value:
    """Sample from the uniform distribution on [0, 1).

    Args:
        *shape: The sizes of the axes, separately or as one tuple.
        dtype: float32 or float64.

    Returns:
        A Value of shape `shape` that requires no gradient.

    Raises:
        ValueError: If a size is negative.
        TypeError: If `dtype` is not float32 or float64.

    >>> import tinygrad_ml as tg
    >>> tg.rand(2, 3).shape
    (2, 3)
    """
    return as_value(uniform(_normalize_shape(shape), dtype))


@reject_torch_keywords
def randn(*shape: ShapeLike, dtype: DTypeLike = np.float64) -> Value:
    """Sample from the standard normal distribution.

    Args:
        *shape: The sizes of the axes, separately or as one tuple.
        dtype: float32 or float64.

    Returns:
        A Value of shape `shape` that requires no gradient.

    Raises:
        ValueError: If a size is negative.
        TypeError: If `dtype` is not float32 or float64.

    >>> import tinygrad_ml as tg
    >>> tg.randn(4, dtype="float32").dtype
    dtype('float32')
    """
    radius, angle = uniform((2, *_normalize_shape(shape)), dtype)  # the Box-Muller transform
    return as_value(p.sqrt(-2.0 * p.log(1.0 - radius)) * p.cos(2.0 * math.pi * angle))


@reject_torch_keywords
def rand_like(x: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """Sample from the uniform distribution on [0, 1), in the shape of `x`.

    Args:
        x: The array whose shape and dtype to use. Integers give float64.
        dtype: float32 or float64, to override the dtype of `x`.

    Returns:
        A Value of the shape of `x` that requires no gradient.
    """
    x = as_float_array(x)
    return rand(x.shape, dtype=x.dtype if dtype is None else dtype)


@reject_torch_keywords
def randn_like(x: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """Sample from the standard normal distribution, in the shape of `x`.

    Args:
        x: The array whose shape and dtype to use. Integers give float64.
        dtype: float32 or float64, to override the dtype of `x`.

    Returns:
        A Value of the shape of `x` that requires no gradient.
    """
    x = as_float_array(x)
    return randn(x.shape, dtype=x.dtype if dtype is None else dtype)


@reject_torch_keywords
def randperm(n: int) -> NDArray[np.int64]:
    """Sample a permutation uniformly.

    Args:
        n: The number of elements.

    Returns:
        An int64 NumPy array with each of 0, ..., n - 1 once.

    Raises:
        ValueError: If `n` is negative.
    """
    if operator.index(n) < 0:
        raise ValueError(f"n must not be negative, but is {n}")
    return ops.argsort(uniform((n,), FLOAT64))


@reject_torch_keywords
def randint(low: int, high: ShapeLike | None = None, size: ShapeLike | None = ()) -> Any:
    """Sample integers uniformly from [low, high).

    Args:
        low: The inclusive lower bound, or the exclusive upper bound if `high` is None.
        high: The exclusive upper bound. A tuple is read as `size`, as in PyTorch.
        size: The shape of the result.

    Returns:
        An int64 NumPy array of shape `size`, or a NumPy scalar by default.

    Raises:
        ValueError: If the range is empty or exceeds int64.

    >>> import tinygrad_ml as tg
    >>> tg.randint(5, 6, size=3)
    array([5, 5, 5])
    """
    if isinstance(high, tuple | list):  # PyTorch's randint(high, size)
        high, size = None, high
    bounds: tuple[Any, Any] = (0, low) if high is None else (low, high)
    low, high = map(operator.index, bounds)
    if not -(2**63) <= low < high <= 2**63 or high - low == 2**64:
        raise ValueError(f"randint needs low < high, both within int64, but got {low} and {high}")
    shape = _normalize_shape(() if size is None else (size,))
    offsets = ops.mod(_generate_bits((math.prod(shape),)), np.uint64(high - low))
    return p.reshape(p.cast(offsets, np.dtype(np.int64)) + low, shape)[()]


def multinomial(
    weights: ArrayLike, num_samples: int = 1, replacement: bool = False
) -> NDArray[np.int64]:
    """Sample indices along the last axis, with probabilities proportional to `weights`.

    Args:
        weights: Non-negative weights of shape (..., n). They need not sum to 1.
        num_samples: The number of indices to sample from each row.
        replacement: Whether an index can be sampled more than once.

    Returns:
        An int64 NumPy array of shape (..., num_samples).

    Raises:
        ValueError: If `weights` is a scalar, has a negative or non-finite element or too few
            positive ones, or if `num_samples` is less than 1.

    >>> import tinygrad_ml as tg
    >>> tg.multinomial([[0, 1, 0], [0, 0, 5]])
    array([[1],
           [2]])
    """
    weights = as_array(p.cast(get_detached_array(weights), FLOAT64))
    if not weights.shape or operator.index(num_samples) < 1:
        raise ValueError(
            "multinomial needs a vector or rows of weights and num_samples of at least 1, but got "
            f"shape {weights.shape} and {num_samples}"
        )
    message = "a weight is {}, but must be finite and not negative. For logits, pass their softmax."
    p.check(weights, (weights >= 0) & ops.isfinite(weights), ValueError, message)
    positive_count = ops.count_nonzero(weights, -1, keepdims=True)
    required_count = 1 if replacement else num_samples
    message = f"only {{}} weights are above zero, but the draw needs {required_count}"
    p.check(positive_count, positive_count >= required_count, ValueError, message)

    weights = weights / ops.max(weights, -1, keepdims=True)  # so that their sum cannot overflow
    if required_count == 1:
        totals = ops.cumsum(weights, -1)
        thresholds = uniform((*weights.shape[:-1], num_samples), FLOAT64) * totals[..., -1:]
        return _search_sorted(totals, thresholds)
    with np.errstate(all="ignore"):  # sort exponential variates whose rates are the weights
        log_variates = p.log(-p.log1p(-uniform(weights.shape, FLOAT64))) - p.log(weights)
    return ops.argsort(log_variates)[..., :num_samples]


def _search_sorted(totals: Array, thresholds: Array) -> NDArray[np.int64]:
    """Return for each threshold the first index at which `totals` exceeds it, by bisection."""
    last_index = totals.shape[-1] - 1
    indices = np.zeros(thresholds.shape, np.int64)
    for bit in reversed(range(last_index.bit_length())):
        candidates = p.minimum(indices + 2**bit, last_index)
        indices = p.where(
            ops.take_along_axis(totals, candidates - 1) <= thresholds, candidates, indices
        )
    return indices
