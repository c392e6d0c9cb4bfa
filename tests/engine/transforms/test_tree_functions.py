from collections import OrderedDict, namedtuple

import pytest

import tinygrad_ml as tg

Point = namedtuple("Point", "x y")


def test_tree_map_keeps_the_structure_and_matches_dicts_by_key():
    first, second = {"a": Point(1, [2]), "b": None, "c": 3}, {"c": 30, "b": None, "a": (10, [20])}
    result = tg.tree_map(lambda x, y: x + y, first, second)
    assert result == {"a": (11, [22]), "b": None, "c": 33} and type(result["a"]) is Point


def test_tree_map_rejects_another_structure():
    with pytest.raises(ValueError, match="same nesting"):
        tg.tree_map(max, [1, 2], [1])


def test_tree_leaves_sorts_the_keys_of_an_unordered_dict():
    assert tg.tree_leaves([{"b": 2, "a": (1, None)}, OrderedDict(z=3, y="text")]) == [
        1,
        2,
        3,
        "text",
    ]
