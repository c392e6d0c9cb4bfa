"""Runs a call whose compilation was deferred: eagerly, but with a compiled call's guarantees."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from tinygrad_ml.compiler.frontend.compilation import CompiledCapture
from tinygrad_ml.compiler.frontend.gradient_barrier import HIDDEN_LEAF, make_barrier
from tinygrad_ml.engine import random
from tinygrad_ml.engine.tape.storage import read_unchecked
from tinygrad_ml.engine.utils import trees
from tinygrad_ml.engine.value import Value, make_node


def run_deferred_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    compiled: CompiledCapture,
) -> Any:
    """Return `function(*args, **kwargs)` without its graph. If it raises, restore the Values.

    `compiled` is the function's code for another signature, and tells which Values it writes.
    """
    leaves = trees.get_leaves((args, kwargs), strict=True)
    passed = [leaf for leaf in leaves if isinstance(leaf, Value) and leaf._op is None]
    with random.lock if compiled.uses_global_stream else nullcontext():
        backups = [
            (value, _copy_array(value._data), _copy_array(read_unchecked(value, "_grad")))
            for value in {*passed, *compiled.written_values}
        ]
        try:
            return _detach_tree(function(*args, **kwargs), {*passed, *compiled.values})
        except BaseException:
            for value, data, grad in backups:
                value._data, value._grad = data, grad
            raise


def _copy_array(content: Any) -> Any:
    return content.copy() if isinstance(content, np.ndarray) else content


def _detach_tree(tree: Any, captured: set[Value]) -> Any:
    """Return a copy of `tree` that shares no array and no graph with the function."""
    if (children := trees.get_children(tree, strict=True)) is not None:
        return trees.replace_children(tree, [_detach_tree(each, captured) for each in children])
    if not isinstance(tree, Value):
        return _copy_array(tree)
    if not tree.requires_grad:
        result = make_node(_copy_array(tree._data))
    elif tree._op is None and tree not in captured:  # a leaf that the function created
        result = make_node(_copy_array(tree._data))
        result.requires_grad = True
    else:
        op, residuals = make_barrier(1)
        result = make_node(_copy_array(tree._data), op, (HIDDEN_LEAF,), residuals)
    result._grad = _copy_array(read_unchecked(tree, "_grad"))
    if tree.label is not None:
        result.label = tree.label
    return result
