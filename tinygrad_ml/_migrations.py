"""Resolves the module paths that pickles of release 0.1.0 contain.

Those pickles name each object by the source file that defined it. Where that file is gone, the
import system asks this finder last, and gets a module that looks names up by their stable name.
Changes to a class's attributes are migrated by its `__setstate__`.
"""

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tinygrad_ml.pickling import resolve_stable_name

# (prefix of the stable names, package in release 0.1.0, its modules)
_RELEASED_MODULES = (
    ("", "compiler", "jit"),
    ("", "engine", "custom gradients random"),
    ("", "engine.ops", "creation einstein elementwise indexing joining logic matrices"),
    ("", "engine.ops", "ordering products reductions shapes statistics"),
    ("linalg.", "engine.ops", "linalg"),
    ("estimators.", "estimators", "_preprocessing _table bayes mlp perceptron projections"),
    ("estimators.", "estimators.tree", "classifier nodes"),
    ("nn.", "nn", "activations attention containers convolution dropout embedding linear"),
    ("nn.", "nn", "losses module normalization"),
    ("optim.", "optim", "clipping lbfgs optimizer rules schedules"),
    ("stats.", "stats", "results"),
    ("", "training", "history reuse"),
)
_PREFIXES = frozendict(
    (f"tinygrad_ml.{package}.{module}", prefix)
    for prefix, package, modules in _RELEASED_MODULES
    for module in modules.split()
)
_RENAMED = frozendict(Shelf="training.LoopCache")


def _resolve_released_name(prefix: str, name: str) -> Any:
    if name.startswith("__"):  # the import system probes for `__path__`
        raise AttributeError(name)
    return resolve_stable_name(_RENAMED.get(name, prefix + name))


class _ReleasedModuleFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _PREFIXES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_resolve_released_name, _PREFIXES[module.__name__])


sys.meta_path.append(_ReleasedModuleFinder())
