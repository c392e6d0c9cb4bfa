"""Trees: leaves nested in lists, tuples, named tuples, dicts and frozendicts.

By default, subclasses of these types are containers too, and None is an empty subtree. With
`strict=True`, both are leaves: a subclass may have state that its children do not describe.
"""

from collections.abc import Callable, Iterable
from typing import Any

DICT_TYPES = (dict, frozendict)
_CONTAINER_TYPES = (list, tuple, *DICT_TYPES)


def get_children(tree: Any, *, strict: bool = False) -> list[Any] | None:
    """Return the direct children of `tree`, or None if it is a leaf."""
    cls = type(tree)
    if not issubclass(cls, _CONTAINER_TYPES):
        return [] if tree is None and not strict else None
    if strict and cls not in _CONTAINER_TYPES and not _is_named_tuple(cls):
        return None
    return [*tree.values()] if issubclass(cls, DICT_TYPES) else [*tree]


def replace_children(tree: Any, children: list[Any]) -> Any:
    """Return a container like `tree` that holds `children`. A dict subclass becomes a dict."""
    cls = type(tree)
    if issubclass(cls, DICT_TYPES):
        return (dict if issubclass(cls, dict) else frozendict)(zip(tree, children, strict=True))
    if _is_named_tuple(cls):
        return cls._make(children) if hasattr(cls, "_make") else cls(*children)
    return None if tree is None else cls(children)


def get_leaves(tree: Any, *, strict: bool = False) -> list[Any]:
    """Return the leaves of `tree`, depth first."""
    children = get_children(tree, strict=strict)
    if children is None:
        return [tree]
    return [leaf for child in children for leaf in get_leaves(child, strict=strict)]


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Return `tree` with each leaf replaced by `function(leaf, *corresponding parts of others)`.

    Raises:
        ValueError: If one of `others` lacks the structure of `tree`.
    """
    if tree is None:
        return None
    children = get_children(tree)
    if children is None:
        return function(tree, *others)
    for other in others:
        if get_keys(other) != get_keys(tree):
            raise ValueError(f"expected the same nesting as {tree!r:.80}, but got {other!r:.80}")
    if isinstance(tree, DICT_TYPES):  # matched by key, not by order
        others = tuple([[other[key] for key in tree] for other in others])
    groups = zip(children, *others, strict=True)
    return replace_children(tree, [map_leaves(function, *group) for group in groups])


def replace_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """Return `tree` with its leaves replaced by `leaves`, in order."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), tree)


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def get_keys(tree: Any) -> set[Any] | range | None:
    if isinstance(tree, DICT_TYPES):
        return set(tree)
    return range(len(tree)) if isinstance(tree, list | tuple) else None
