"""The public functions on trees: leaves nested in lists, tuples and dicts."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from tinygrad_ml.engine.utils.trees import DICT_TYPES, get_children, map_leaves


def tree_map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply `f` to each leaf of a tree.

    Args:
        f: Takes a leaf of `tree`, and the corresponding part of each of `rest`.
        tree: Lists, tuples, named tuples and dicts, nested to any depth. None is an empty tree,
            and any other object is a leaf.
        *rest: Trees with the structure of `tree`. Dicts are matched by key.

    Returns:
        A tree with the structure of `tree` that holds the results of `f`.

    Raises:
        ValueError: If one of `rest` lacks the structure of `tree`.

    >>> import tinygrad_ml as tg
    >>> tg.tree_map(lambda w, grad: w - 0.5 * grad, {"w": [1.0, 2.0]}, {"w": [2.0, 2.0]})
    {'w': [0.0, 1.0]}
    """
    return map_leaves(f, tree, *rest)


def tree_leaves(tree: Any) -> list[Any]:
    """List the leaves of a tree.

    Args:
        tree: A tree, as for `tree_map`.

    Returns:
        The leaves, depth first. A dict other than an OrderedDict is visited in the order of its
        sorted keys, so trees with the same structure give corresponding lists.

    Raises:
        TypeError: If the keys of a dict cannot be sorted.

    >>> import tinygrad_ml as tg
    >>> tg.tree_leaves({"b": (2, None), "a": 1})
    [1, 2]
    """
    is_unordered = isinstance(tree, DICT_TYPES) and not isinstance(tree, OrderedDict)
    children = [tree[key] for key in sorted(tree)] if is_unordered else get_children(tree)
    if children is None:
        return [tree]
    return [leaf for child in children for leaf in tree_leaves(child)]
