"""A function that reads randomly nested standard-library objects sees a mutation of any."""

import argparse
import array
import configparser
import contextvars
import ctypes
import dataclasses
import functools
import io
import operator
import queue
import random
import threading
import types
import warnings
import weakref
from collections import ChainMap, OrderedDict, UserDict, UserList, deque, namedtuple

import pytest

import tinygrad_ml as tg

Pair = namedtuple("Pair", "content other")


@dataclasses.dataclass(slots=True)
class Slotted:
    content: object


def make_local(content):
    local = threading.local()
    local.content = content
    return local


def make_context_variable(content):
    variable = contextvars.ContextVar("content")
    variable.set(content)
    return variable


def make_queue(content):
    entries = queue.Queue()
    entries.put(content)
    return entries


def make_weak_pair(content):
    owner = UserList([content])
    return weakref.ref(owner), owner


def make_parser(number):
    parser = configparser.ConfigParser()
    parser["section"] = {"content": str(number)}
    return parser


def set_entry(key):
    return lambda container, content: operator.setitem(container, key, content)


def set_attribute(name):
    return lambda container, content: setattr(container, name, content)


BY_KEY = (lambda container: container["content"], set_entry("content"))
BY_INDEX = (lambda container: container[0], set_entry(0))
BY_ATTRIBUTE = (lambda container: container.content, set_attribute("content"))

# Functions that create a container, read its content, and replace it (None if immutable).
CONTAINERS = [
    (lambda x: [x], *BY_INDEX),
    (lambda x: deque([x]), *BY_INDEX),
    (lambda x: UserList([x]), *BY_INDEX),
    (lambda x: {"content": x}, *BY_KEY),
    (lambda x: OrderedDict(content=x), *BY_KEY),
    (lambda x: UserDict(content=x), *BY_KEY),
    (lambda x: ChainMap({}, {"content": x}), *BY_KEY),
    (lambda x: types.SimpleNamespace(content=x), *BY_ATTRIBUTE),
    (lambda x: argparse.Namespace(content=x), *BY_ATTRIBUTE),
    (lambda x: type("Holder", (), {"content": x}), *BY_ATTRIBUTE),
    (Slotted, *BY_ATTRIBUTE),
    (make_local, *BY_ATTRIBUTE),
    (types.CellType, lambda h: h.cell_contents, set_attribute("cell_contents")),
    (make_context_variable, lambda h: h.get(), contextvars.ContextVar.set),
    (make_queue, lambda h: h.queue[0], lambda h, x: (h.get(), h.put(x))),
    (KeyError, lambda h: h.args[0], lambda h, x: setattr(h, "args", (x,))),
    (make_weak_pair, lambda h: h[0]()[0], lambda h, x: operator.setitem(h[1], 0, x)),
    (lambda x: frozendict(content=x), BY_KEY[0], None),
    (lambda x: types.MappingProxyType({"content": x}), BY_KEY[0], None),
    (lambda x: {"content": x}.values(), lambda h: [*h][0], None),
    (lambda x: Pair(x, 0), BY_ATTRIBUTE[0], None),
    (lambda x: slice(x), lambda h: h.stop, None),
    (lambda x: t"{x}", lambda h: h.values[0], None),
    (lambda x: functools.partial(operator.getitem, [x], 0), lambda h: h(), None),
    (lambda x: [x].__getitem__, lambda h: h(0), None),
    (lambda x: lambda: x, lambda h: h(), None),
]
NUMBER_CONTAINERS = [
    (lambda n: [n], *BY_INDEX),
    (lambda n: bytearray([n]), *BY_INDEX),
    (lambda n: memoryview(bytearray([n])), *BY_INDEX),
    (lambda n: array.array("i", [n]), *BY_INDEX),
    (ctypes.c_int, lambda h: h.value, set_attribute("value")),
    (lambda n: {n}, max, set.add),
    (lambda n: io.BytesIO(bytes([n])), lambda h: h.getvalue()[0], lambda h, n: h.write(bytes([n]))),
    (
        make_parser,
        lambda h: h.getint("section", "content"),
        lambda h, n: h.set("section", "content", str(n)),
    ),
]


def build_nested(levels, number):
    """Return `number` followed by the containers around it, the innermost first."""
    nested = [number]
    for make, _, _ in levels:
        nested.append(make(nested[-1]))
    return nested


@pytest.mark.parametrize("seed", range(120))
def test_mutation_at_any_depth_matches_eager(seed):
    rng = random.Random(seed)
    levels = [rng.choice(NUMBER_CONTAINERS), *rng.choices(CONTAINERS, k=rng.randint(1, 4))]
    nested = build_nested(levels, 2)
    root, readers = nested[-1], [read for _, read, _ in reversed(levels)]

    def scale(x):
        return x * functools.reduce(lambda container, read: read(container), readers, root)

    compiled = tg.jit(scale)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert compiled(1.5) == compiled(1.5) == scale(1.5) == 3
        depth = rng.choice([index for index, level in enumerate(levels) if level[2]])
        levels[depth][2](nested[depth + 1], build_nested(levels[:depth], 4)[-1])
        assert compiled(1.5) == scale(1.5) == 6
    assert len(caught) == isinstance(nested[1], io.BytesIO)
