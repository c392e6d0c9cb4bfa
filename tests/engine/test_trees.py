"""The tree utility, in its default mode (transforms) and its strict mode (`jit`)."""

from collections import OrderedDict, namedtuple

from tinygrad_ml.engine.utils.trees import get_leaves, map_leaves, replace_leaves

Pair = namedtuple("Pair", "first second")


def test_none_and_subclasses_are_leaves_only_in_strict_mode():
    ordered = OrderedDict(a=3)
    tree = [Pair(1, None), frozendict(a=2), ordered]
    assert get_leaves(tree) == [1, 2, 3]
    assert get_leaves(tree, strict=True) == [1, None, 2, ordered]


def test_replace_leaves_keeps_container_types():
    result = replace_leaves([Pair(1, None), frozendict(a=2), OrderedDict(a=3)], "xyz")
    assert result == [("x", None), {"a": "y"}, {"a": "z"}]
    assert [*map(type, result)] == [Pair, frozendict, dict]


def test_map_leaves_matches_dict_entries_by_key():
    assert map_leaves(pow, {"a": 2, "b": 3}, {"b": 2, "a": 5}) == {"a": 32, "b": 9}
