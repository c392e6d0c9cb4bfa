"""Classifies functions, classes and modules by package name, not by install path."""

import functools
import os
import sys
from collections.abc import Mapping
from enum import Enum
from types import ModuleType
from typing import Any


class Origin(Enum):
    USER = "the user's program or packages"
    FRAMEWORK = "this package's layers, optimisers and training, which are guarded like user code"
    CORE = "this package's engine and compiler, which manage their own state"
    LIBRARY = "Python itself, and libraries that users call but do not change"


_OWN_PACKAGE = __name__.partition(".")[0]
_IMMUTABLE_TYPE_FLAG = 1 << 8
# fmt: off
NUMERICAL_PACKAGES = frozenset({
    "PIL", "dask", "jax", "jaxlib", "llvmlite", "mpmath", "numba", "numpy", "pandas", "polars",
    "pyarrow", "safetensors", "scipy", "sklearn", "sympy", "torch",
})
# These packages report, schedule or import. What they compute does not enter a result.
INERT_PACKAGES = frozenset({
    "IPython", "_frozen_importlib", "_frozen_importlib_external", "_pytest", "annotationlib",
    "graphviz", "hypothesis", "importlib", "ipykernel", "joblib", "linecache", "logging", "loguru",
    "matplotlib", "mlflow", "pygraphviz", "pytest", "rich", "structlog", "tempfile", "tensorboard",
    "tqdm", "traceback", "typing", "wandb", "warnings", "_py_warnings",
})
# Those of them that produce output. The others also run as hooks of an import.
REPORTING_PACKAGES = frozenset({
    "IPython", "graphviz", "logging", "loguru", "matplotlib", "mlflow", "pygraphviz", "rich",
    "structlog", "tensorboard", "tqdm", "wandb", "warnings", "_py_warnings",
})
# fmt: on


def get_package_name(namespace: Mapping[str, Any]) -> str:
    """Return the top-level package of the module whose globals are `namespace`."""
    return str(namespace.get("__name__")).partition(".")[0]


def get_namespace_origin(namespace: Mapping[str, Any]) -> Origin:
    """Return the origin of the module whose globals are `namespace`."""
    return _classify_module(str(namespace.get("__name__")), str(namespace.get("__file__") or ""))


@functools.lru_cache(maxsize=4096)
def _classify_module(name: str, filename: str) -> Origin:
    package, _, submodule = name.partition(".")
    if package == _OWN_PACKAGE:
        return Origin.CORE if submodule.startswith(("engine", "compiler")) else Origin.FRAMEWORK
    if package.startswith("namedtuple_"):  # the globals of a named tuple's `__new__`
        return Origin.LIBRARY
    if package in sys.stdlib_module_names:
        # A user's module may shadow a standard one, as `statistics.py` does.
        is_standard = not filename.endswith(".py") or filename.startswith(
            os.path.dirname(os.__file__) + os.sep
        )
        return Origin.LIBRARY if is_standard else Origin.USER
    is_package = bool(submodule) or os.path.basename(filename).startswith("__init__.")
    is_known = package in NUMERICAL_PACKAGES or package in INERT_PACKAGES
    return Origin.LIBRARY if is_known and is_package else Origin.USER


def get_module_origin(module: ModuleType) -> Origin:
    return get_namespace_origin(object.__getattribute__(module, "__dict__"))


def get_class_origin(cls: type) -> Origin:
    if cls.__flags__ & _IMMUTABLE_TYPE_FLAG:  # only extension types have it
        return Origin.LIBRARY
    module = sys.modules.get(str(cls.__module__))
    if not isinstance(module, ModuleType):
        return Origin.USER
    # A class made by a factory, such as make_dataclass, names the factory's module as its own.
    is_defined_there = cls.__qualname__.partition(".")[0] in vars(module)
    return get_module_origin(module) if is_defined_there else Origin.USER
