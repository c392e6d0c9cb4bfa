"""Detects draws from NumPy's and Python's generators in a function that `vmap` calls only once.

All examples would get the same numbers, where a loop gives each its own.
"""

import gc
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.primitive import Primitive, Tracked
from tinygrad_ml.engine.tracing.graph import make_hashable
from tinygrad_ml.engine.utils.location import is_user_file

SHARED_DRAW_MESSAGE = (
    "f draws random numbers from np.random or random, but vmap calls it once, so all examples "
    "would get the same numbers. Draw with tg.rand or tg.randn, which give each example its own, "
    "or draw outside and pass the numbers as a mapped argument."
)
_ENTROPY_NAMES = frozenset(["default_rng", "RandomState", "Random", "SystemRandom", "urandom"])
# Code with one of these names may draw from a global generator, as SciPy's `rvs` does.
_GLOBAL_DRAW_NAMES = frozenset(["random", "rvs", "sample", "shuffle", "random_state"])
_OPAQUE_TYPES = (Tracked, Primitive, np.ndarray, np.generic, str, bytes, int, float, type(None))
# These bound the time of the search, which runs in every eager call of `vmap`.
_MAX_OBJECT_COUNT, _MAX_ITEM_COUNT = 5000, 256


class GeneratorWatcher:
    """Remembers the states of the generators that `roots` can reach.

    Attributes:
        may_read_entropy: Whether the user's code may create an unseeded generator.
    """

    def __init__(self, *roots: Any) -> None:
        self._names: set[str] = set()
        generator_types = _list_generator_types()
        generators = [x for x in self._iter_objects(roots) if issubclass(type(x), generator_types)]
        if not self._names.isdisjoint(_GLOBAL_DRAW_NAMES):
            generators += _list_global_generators()
        self._states = [(generator, _get_state(generator)) for generator in {*generators}]
        self.may_read_entropy = not self._names.isdisjoint(_ENTROPY_NAMES) or any(
            state is None for _, state in self._states
        )

    def check_unchanged(self) -> None:
        if any(_get_state(generator) != state for generator, state in self._states):
            raise RuntimeError(SHARED_DRAW_MESSAGE)

    def _iter_objects(self, roots: tuple[Any, ...]) -> Iterator[Any]:
        pending, visited = deque(roots), dict[int, Any]()
        while pending and len(visited) < _MAX_OBJECT_COUNT:
            x = pending.popleft()
            if not issubclass(type(x), _OPAQUE_TYPES) and id(x) not in visited:
                visited[id(x)] = x
                yield x
                pending += self._list_referents(x)

    def _list_referents(self, x: Any) -> list[Any]:
        cls = type(x)
        if cls is FunctionType:
            referents = [*(x.__closure__ or ()), x.__defaults__, x.__kwdefaults__]
            if is_user_file(filename := x.__code__.co_filename):
                names = _list_names(x.__code__)
                if _is_installed(filename):
                    self._names.update(_GLOBAL_DRAW_NAMES.intersection(names))
                else:
                    self._names.update(names)
                    referents += [x.__globals__.get(name) for name in names]
            return referents
        if issubclass(cls, ModuleType):
            return [vars(x).get(name) for name in self._names]
        if issubclass(cls, type):
            filename = getattr(sys.modules.get(x.__module__), "__file__", "") or ""
            is_user_class = x.__module__ == "__main__" or (
                filename and is_user_file(filename) and not _is_installed(filename)
            )
            return [*vars(x).values(), *x.__bases__] if is_user_class else []
        if cls in (list, tuple, set, dict):
            return [*itertools.islice(x.values() if cls is dict else x, _MAX_ITEM_COUNT)]
        if callable(x) and cls.__dictoffset__ and "__wrapped__" in vars(x):
            return [x.__wrapped__]  # the rest of a wrapper such as that of `jit` is large
        return gc.get_referents(x)[:_MAX_ITEM_COUNT]


def _is_installed(filename: str) -> bool:
    is_standard = filename.startswith((os.path.dirname(os.__file__), "<frozen"))
    return is_standard or f"-packages{os.sep}" in filename


def _list_names(code: CodeType) -> list[str]:
    nested = [constant for constant in code.co_consts if type(constant) is CodeType]
    return [*code.co_names, *itertools.chain.from_iterable(map(_list_names, nested))]


def _list_generator_types() -> tuple[type, ...]:
    """A module that has not been imported has no generators."""
    types = [np.random.Generator, np.random.RandomState] if "numpy.random" in sys.modules else []
    return (*types, sys.modules["random"].Random) if "random" in sys.modules else tuple(types)


def _list_global_generators() -> list[Any]:
    modules = [sys.modules.get(name) for name in ("numpy.random", "random")]
    return [module.random.__self__ for module in modules if module]


def _get_state(generator: Any) -> Any:
    """Return a comparable state, or None for a generator that reads the system's entropy."""
    if hasattr(generator, "getstate"):
        try:
            return generator.getstate()
        except NotImplementedError:
            return None
    is_legacy = hasattr(generator, "get_state")
    return _freeze(
        generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    )


def _freeze(state: Any) -> Any:
    return [*map(_freeze, state.values())] if type(state) is dict else make_hashable(state)
