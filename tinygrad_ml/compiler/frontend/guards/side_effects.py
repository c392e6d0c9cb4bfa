"""Side-effect checks: guards on state that matters only if tracing itself changes it.

If a function draws nothing from a random generator, the trace does not depend on the generator's
state, and the rest of the program may use it. So these checks do not run before each call.
"""

import gc
import operator
import pickle
import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tinygrad_ml.compiler.frontend.guards.checks import (
    MISSING,
    Guard,
    Path,
    has_same_entries,
    iterate_leaves,
    set_binding,
)
from tinygrad_ml.engine.core.primitive import Tracked


class StateCheck(Guard):
    """Checks state that `read` returns as a list, and that `write` restores from that list."""

    def __init__(
        self,
        path: Path,
        subject: Any,
        read: Callable[[], list[Any]],
        write: Callable[..., object] | None = None,
    ) -> None:
        before = read()
        super().__init__(path, "{1}()", subject, lambda: has_same_entries(read(), list, before))
        self.write, self.before = write, before

    def restore(self) -> None:
        if self.write is not None and self.before:
            self.write(*self.before)


class NewAttributeCheck(Guard):
    """Detects new attributes for which `is_relevant` is true: reached code may have set them."""

    def __init__(
        self,
        path: Path,
        namespace: Any,
        is_relevant: Callable[[str], bool],
        owner: type | None = None,
    ) -> None:
        super().__init__(path, "")
        self.namespace, self.before = namespace, set(namespace)
        self.is_relevant, self.owner = is_relevant, owner

    def list_added_names(self) -> list[str]:
        new = [
            name for name in self.namespace if name not in self.before and self.is_relevant(name)
        ]
        return [name for name in new if type(self.namespace[name]) is not ModuleType]

    def is_valid(self) -> bool:
        return not self.list_added_names()

    def get_current_content(self) -> Any:
        return [self.namespace[name] for name in self.list_added_names()]

    def get_changed_path(self) -> Path:
        return Path(self.path, f".{self.list_added_names()[0]}")

    def restore(self) -> None:
        for name in self.list_added_names():
            set_binding(self.namespace, name, MISSING, self.owner)


class CacheCheck(Guard):
    """Checks that a `functools.cache` stores no tracer."""

    def __init__(self, path: Path, function: Any) -> None:
        super().__init__(path, "")
        self.function = function

    def is_valid(self) -> bool:
        return not contains_tracer(self.get_current_content())

    def get_current_content(self) -> Any:
        return list_cached_results(self.function)

    def restore(self) -> None:
        self.function.cache_clear()


def contains_tracer(nested: Any) -> bool:
    """Return whether `nested` holds a tracer, or a Value that was made while tracing."""
    tracked = (leaf for leaf in iterate_leaves(nested) if issubclass(type(leaf), Tracked))
    return any(issubclass(type(getattr(leaf, "_data", leaf)), Tracked) for leaf in tracked)


def list_cached_results(function: Any) -> list[Any]:
    """Return the results that a `functools.cache` wrapper stores.

    Only `gc` exposes them: in a dict, or as direct referents if the cache has a `maxsize`.
    """
    namespace = vars(function)
    referents = [x for x in gc.get_referents(function) if x is not namespace and not callable(x)]
    if function.cache_parameters()["maxsize"] is not None:
        # Its own dict maps keys to list nodes, which hold the same results again.
        return [x for x in referents if not _is_lru_index(x)]
    return [result for x in referents for result in (x.values() if type(x) is dict else [x])]


def _is_lru_index(item: Any) -> bool:
    return type(item) is dict and any(type(x).__name__ == "_lru_list_elem" for x in item.values())


def make_random_state_check(path: Path, generator: Any) -> Guard | None:
    """Return a check on `generator`, if it is a random generator of Python or NumPy."""
    cls = type(generator)
    if issubclass(cls, random.SystemRandom):
        return Guard(path, "True")  # it has no state, and the monitor sees its draws
    if issubclass(cls, random.Random):
        return _make_state_check(path, generator, random.Random.getstate, random.Random.setstate)
    if not any(str(base.__module__).startswith("numpy.random") for base in cls.__mro__):
        return None
    if issubclass(cls, np.random.RandomState):
        read = operator.methodcaller("get_state", legacy=False)
        return _make_state_check(path, generator, read, np.random.RandomState.set_state)
    if issubclass(cls, np.random.Generator | np.random.BitGenerator):
        return _make_state_check(path, generator, _get_generator_state, _set_generator_state)
    if issubclass(cls, np.random.SeedSequence):
        return _make_state_check(path, generator, operator.attrgetter("state"), _set_seed_state)
    return None


def _get_generator_state(generator: Any) -> tuple[Any, Any]:
    bits = getattr(generator, "bit_generator", generator)
    return bits.state, getattr(bits.seed_seq, "state", None)  # `spawn` changes only the second


def _set_generator_state(generator: Any, state: tuple[Any, Any]) -> None:
    bits = getattr(generator, "bit_generator", generator)
    bits.state = state[0]
    if state[1] is not None:
        _set_seed_state(bits.seed_seq, state[1])


def _set_seed_state(seed_sequence: Any, state: dict[str, Any]) -> None:
    seed_sequence.__init__(**state)


def _make_state_check(path: Path, generator: Any, read: Any, write: Any) -> StateCheck:
    state = read(generator)
    # Pickling is only a quick way to compare nested states with arrays in them.
    return StateCheck(
        path, generator, lambda: [pickle.dumps(read(generator))], lambda _: write(generator, state)
    )


def make_global_random_checks() -> list[Guard]:
    generators: dict[str, Any] = {"np.random": np.random.rand, "random": random.random}
    side_effect_checks = (
        make_random_state_check(Path(None, name), draw.__self__)
        for name, draw in generators.items()
    )
    return [check for check in side_effect_checks if check]
