"""Lazy imports, which stay in a namespace as placeholders until their first use."""

import sys
from contextlib import suppress
from types import LazyImportType
from typing import Any

from tinygrad_ml.compiler.frontend.guards.checks import MISSING


def is_lazy(content: Any) -> bool:
    return type(content) is LazyImportType


def resolve_if_loaded(namespace: dict[str, Any], name: str) -> Any:
    """Return `namespace[name]`, after resolving a lazy import whose module is already loaded."""
    content = namespace.get(name, MISSING)
    if is_lazy(content):
        target = repr(content).split("'")[1]  # the type has no attribute for it
        parent, _, attribute = target.rpartition(".")
        if target in sys.modules or attribute in getattr(sys.modules.get(parent), "__dict__", ()):
            with suppress(Exception):  # the function raises it itself, if it uses the name
                content = namespace[name] = content.resolve()
    return content
