"""Calls whose results come from outside the program: clocks, entropy, files and the system."""

import os
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from tinygrad_ml.compiler.frontend.guards.origins import (
    NUMERICAL_PACKAGES,
    Origin,
    get_module_origin,
)


class VolatileSource(NamedTuple):
    description: str
    is_query: bool = True  # the call changes nothing, so only its result matters
    # These packages read clocks only to time themselves and to time out.
    exempt_packages: frozenset[str] = NUMERICAL_PACKAGES | {"threading", "queue", "concurrent"}


# Copying a NumPy generator first creates an unseeded one.
_ENTROPY = VolatileSource("random numbers from an unseeded generator", False, frozenset({"copy"}))
# fmt: off
_SYSTEM_MODULES = {"time", "posix", "nt", "_uuid", "_socket", "_posixsubprocess", "resource"}
_PURE_SYSTEM_FUNCTIONS = ("fspath", "_path_", "sleep", "cpu_count", "write", "close", "fstat")
_FILE_FUNCTIONS = {
    "open", "stat", "lstat", "access", "listdir", "scandir", "fromfile", "_path_exists",
    "_path_isfile", "_path_isdir",
}
# Libraries use these for their own bookkeeping, so they count only in the user's code.
_PROCESS_STATE_FUNCTIONS = {
    "get_ident", "get_native_id", "current_thread", "active_count", "_getframe", "currentframe",
    "getrefcount", "getcontext", "get_config", "get_option", "geterr", "get_printoptions", "input",
    "locked", "is_alive", "cache_info",
}
# fmt: on
_CLOCK_METHODS = {"now", "utcnow", "today"}
_TIME_PARSERS = {"datetime64", "Timestamp", "to_datetime"}
_NAMED_CALLABLES = (BuiltinFunctionType, FunctionType, MethodType, type(str.format))


def get_file_status(path: str) -> tuple[int, ...] | None:
    """Return a value that changes when the file at `path` does, or None if there is no file."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def is_file_access(function: Any, argument: Any) -> bool:
    """Return whether `function(argument, ...)` may read the file or directory named `argument`."""
    if type(function) is BuiltinFunctionType:
        is_reader = function.__name__ in _FILE_FUNCTIONS
    else:  # Polars opens files in native code
        is_polars = type(function) is FunctionType and str(function.__module__).startswith("polars")
        is_reader = is_polars and function.__name__.startswith(("read_", "scan_"))
    return is_reader and issubclass(type(argument), str | bytes | os.PathLike)


def get_volatile_source(function: Any, argument: Any, is_user_code: bool) -> VolatileSource | None:
    """Return the source that `function(argument, ...)` reads, if its result can vary."""
    names_current_time = is_user_code and type(argument) is str and argument in _CLOCK_METHODS
    if names_current_time and getattr(function, "__name__", "") in _TIME_PARSERS:
        return VolatileSource("the clock")
    if type(function) not in _NAMED_CALLABLES:
        is_cython = type(function).__name__.startswith("cython")
        return (
            VolatileSource("the clock")
            if is_cython and function.__name__ in _CLOCK_METHODS
            else None
        )
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
    is_native = type(function) is BuiltinFunctionType
    if is_native and (
        name in ("urandom", "getrandom") or (name == "seed" and _is_absent(argument))
    ):
        return _ENTROPY
    if name in _CLOCK_METHODS and issubclass(type(getattr(function, "__self__", None)), type):
        return VolatileSource("the clock")
    if is_native and module in _SYSTEM_MODULES and not name.startswith(_PURE_SYSTEM_FUNCTIONS):
        return VolatileSource(
            f"the result of `{'time' if module == 'time' else 'os'}.{name}()`",
            module == "time" or name == "getpid",
        )
    if not is_user_code:
        return None
    if name in ("import_module", "__import__") and not _is_library_name(argument):
        return VolatileSource(f"the module {argument!r}, which it imports by name", False)
    if name in _PROCESS_STATE_FUNCTIONS and (module is None or _is_library_name(module)):
        return VolatileSource(f"the result of `{name}()`", False)
    return None


def is_seeded_random_state(function: Any, argument: Any) -> bool:
    """Return whether `function(argument)` is `RandomState(seed)`, which discards its entropy."""
    numpy_random = sys.modules.get("numpy.random")
    return function is getattr(numpy_random, "RandomState", False) and not _is_absent(argument)


def _is_absent(argument: Any) -> bool:
    return argument is None or argument is sys.monitoring.MISSING


def _is_library_name(name: Any) -> bool:
    module = sys.modules.get(str(name).partition(".")[0])
    if not isinstance(module, ModuleType):
        return name in sys.stdlib_module_names
    return get_module_origin(module) is not Origin.USER
