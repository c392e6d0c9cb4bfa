"""Records what runs while a function is traced, through `sys.monitoring`.

The walk predicts what a function can read. The monitor verifies that prediction, and detects
what static analysis cannot: reads of clocks, entropy and files, and writes by other threads.
"""

import functools
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FrameType, MethodType
from typing import Any

from tinygrad_ml.compiler.frontend.guards.bytecode import MUTATORS, ReadSite
from tinygrad_ml.compiler.frontend.guards.environment import (
    get_file_status,
    get_volatile_source,
    is_file_access,
    is_seeded_random_state,
)
from tinygrad_ml.compiler.frontend.guards.origins import (
    INERT_PACKAGES,
    NUMERICAL_PACKAGES,
    REPORTING_PACKAGES,
    Origin,
    get_namespace_origin,
    get_package_name,
)
from tinygrad_ml.compiler.frontend.guards.taint import find_consuming_calls, is_logging_or_pure
from tinygrad_ml.engine.utils.location import describe_line
from tinygrad_ml.engine.value import Value

_EVENTS = sys.monitoring.events
_DISABLE = sys.monitoring.DISABLE
_TOOL_IDS = (4, 3, 5, 2)  # the first two are reserved for no kind of tool
_VALUE_GETTERS = {vars(Value)[name].fget.__code__: name for name in ("data", "grad")}
CAPTURE_MODULE = "tinygrad_ml.compiler.frontend.capture"  # its frame is the base of a trace
_NATIVE_CALLABLE_TYPES = (BuiltinFunctionType, type(str.format))
_WRITER_NAMES = frozenset({"print", "write", "writelines", "writerow", "sleep"})
_FORMAT_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{}]*[{}])")

type ReadSites = list[tuple[CodeType, dict[int, ReadSite]]]
type ThreadStacks = dict[int, list[tuple[CodeType, dict[str, Any], int]]]


class TraceAborted(BaseException):
    """Raised before an excluded load. As a `BaseException`, it passes `except Exception`."""


@dataclass
class Activity:
    """What a thread, or all the other threads, did while tracing."""

    codes: dict[CodeType, dict[str, Any]] = field(default_factory=dict)  # with their globals
    mutated_ids: set[int] = field(default_factory=set)  # receivers of calls such as `append`
    is_active: bool = False  # whether it ran user code or this package's
    has_run_library: bool = False


class Monitor:
    """The record of one trace. `walked_codes` is the code that the walk expects to run."""

    def __init__(self, walked_codes: Iterable[CodeType], data_attributes: set[str]) -> None:
        self._walked_codes, self._data_attributes = set(walked_codes), data_attributes
        self.own, self.foreign = Activity(), Activity()
        self.unwalked: dict[CodeType, dict[str, Any]] = {}  # the user's code, with its globals
        self.library_callbacks: set[CodeType] = set()  # the subset that a library called
        self.volatile_read: tuple[str, str] | None = None  # what was read, and the user's line
        self.files: dict[str, Any] = {}  # the status of each path at its first use
        self.format_attributes: set[str] = set()
        self.global_reads: list[tuple[dict[str, Any], str]] = []
        self.has_imported_user_module = False
        self.has_called_writer = False  # `print`, or a stream's method
        self.library_packages: set[str] = set()  # those whose code the tracing thread ran
        self.excluded_loads: set[tuple[CodeType, int]] = set()  # code and offset
        self.is_aborted = False
        self.is_paused = False  # code that is no part of the trace runs, so only writes matter
        self._paused_codes: set[CodeType] = set()  # those of `own.codes` that ran only then
        # The frame's id, code and offset of a running `RandomState(seed)`.
        self._seeding_call: tuple[int, CodeType, int] | None = None
        self._tainted_calls: dict[
            tuple[CodeType, int], tuple[str, str]
        ] = {}  # the read behind each
        self._attribute_reads: dict[tuple[int | None, str], int] = {}  # None: unknown receiver
        self._last_unknown_read: tuple[FrameType, int, str] | None = None
        self._stacks = _get_other_stacks()

    @contextmanager
    def record(self, read_sites: ReadSites) -> Iterator[None]:
        """Monitor the calling thread. `read_sites` are those of the user's walked code."""
        attributes = {None, *self._data_attributes}
        excluded_codes = {code for code, _ in self.excluded_loads}
        probed = [
            (code, sites)
            for code, sites in read_sites
            if code in excluded_codes
            or any(site.attribute in attributes for site in sites.values())
        ]
        try:
            if not _dispatcher.subscribe(self, probed):
                self.volatile_read = (
                    "state that cannot be checked while other tools hold every sys.monitoring id",
                    "",
                )
                if excluded_codes:
                    self.is_aborted = True
                    raise TraceAborted
            elif excluded_codes:
                sys.monitoring.restart_events()  # another trace may have disabled these loads
            yield
        finally:
            _dispatcher.unsubscribe()
            self._last_unknown_read = None

    @property
    def has_other_threads(self) -> bool:
        return bool(self._stacks) or threading.active_count() > 1

    @property
    def has_output(self) -> bool:
        """Whether the trace printed, logged, waited or used a file, which compiled code omits."""
        has_reported = not self.library_packages.isdisjoint(REPORTING_PACKAGES)
        return self.has_called_writer or has_reported or bool(self.files)

    def was_read(self, owner_id: int, name: str) -> bool:
        reads = self._attribute_reads
        return bool(reads.get((owner_id, name)) or reads.get((None, name)))

    def update_foreign_activity(self) -> None:
        """Add the threads whose stack changed since recording began, even with no event."""
        stacks = _get_other_stacks()
        for thread_id in stacks.keys() | self._stacks.keys():
            before, after = self._stacks.get(thread_id, []), stacks.get(thread_id, [])
            if [(code, offset) for code, _, offset in before] != [(c, o) for c, _, o in after]:
                self.foreign.is_active = True
                self.foreign.codes.update({code: names for code, names, _ in before + after})

    def on_start(self, frame: FrameType) -> None:
        code = frame.f_code
        if self.is_paused:
            if code not in self.own.codes:
                self._paused_codes.add(code)
                self.own.codes[code] = frame.f_globals
            return
        if code in self._paused_codes:  # this is its first run as a part of the trace
            self._paused_codes.remove(code)
            del self.own.codes[code]
        if code in self.own.codes or code in self.unwalked:
            return
        if code not in self._walked_codes:
            packages, _ = self._list_callers(frame.f_back)
            if not packages.isdisjoint(INERT_PACKAGES) or code.co_name == "__del__":
                self.has_imported_user_module |= code.co_name == "<module>"
                return
            self.unwalked[code] = frame.f_globals
            if not packages.isdisjoint(NUMERICAL_PACKAGES):
                self.library_callbacks.add(code)
        self.own.codes[code] = frame.f_globals

    def on_call(self, frame: FrameType, function: Any, argument: Any, is_user_code: bool) -> None:
        receiver = _record_mutation(self.own, function, argument)
        if self.is_paused:
            return
        if type(function) in _NATIVE_CALLABLE_TYPES and function.__name__ in _WRITER_NAMES:
            self.has_called_writer = True
        if not is_user_code:
            self.library_packages.add(get_package_name(frame.f_globals))
        elif (read := self._tainted_calls.get((frame.f_code, frame.f_lasti))) and not (
            is_logging_or_pure(function)
        ):
            self.volatile_read = self.volatile_read or read
        if type(receiver) is str and function.__name__ in ("format", "format_map"):
            self.format_attributes.update(_FORMAT_ATTRIBUTE.findall(receiver))
        if is_seeded_random_state(function, argument):
            self._seeding_call = id(frame), frame.f_code, frame.f_lasti
        elif self._seeding_call and self._seeding_call[0] == id(frame):
            self._seeding_call = None
        is_file = is_file_access(function, argument)
        source = None if is_file else get_volatile_source(function, argument, is_user_code)
        if not (is_file or source) or self._is_inside_seeding_call(frame):
            return
        packages, caller = self._list_callers(frame)
        if caller is None or not packages.isdisjoint(INERT_PACKAGES):
            return
        if is_file:
            path = os.fsdecode(argument)
            self.files.setdefault(path, get_file_status(path))
        elif source and packages.isdisjoint(source.exempt_packages):
            line = describe_line(caller.f_code.co_filename, caller.f_lineno)
            read, code = (source.description, line), frame.f_code
            is_direct_query = source.is_query and frame is caller
            offsets = find_consuming_calls(code, frame.f_lasti) if is_direct_query else None
            if offsets is None:
                self.volatile_read = self.volatile_read or read
            else:
                self._tainted_calls.update({(code, offset): read for offset in offsets})

    def on_excluded_load(self, is_tracing_thread: bool) -> None:
        if is_tracing_thread:
            self.is_aborted = True
            raise TraceAborted
        self.volatile_read = self.volatile_read or ("unguardable state on another thread", "")

    def on_read(self, frame: FrameType, site: ReadSite) -> None:
        if site.attribute is None:
            self.global_reads.append(
                (frame.f_globals, str(frame.f_locals.get(site.variable or "")))
            )
        elif site.attribute in self._data_attributes:
            receiver = frame.f_locals.get(site.variable) if site.variable else None
            # A proxy forwards the read to another object.
            is_known = receiver is not None and _reads_own_attributes(type(receiver))
            key = (id(receiver) if is_known else None, site.attribute)
            self._attribute_reads[key] = self._attribute_reads.get(key, 0) + 1
            self._last_unknown_read = None if is_known else (frame, frame.f_lasti, site.attribute)

    def on_value_read(self, caller: FrameType | None, name: str) -> None:
        """Discard the latest read, whose receiver is a Value, as in `loss(x).data`."""
        if caller and self._last_unknown_read == (caller, caller.f_lasti, name):
            self._attribute_reads[None, name] -= 1
            self._last_unknown_read = None

    def _is_inside_seeding_call(self, frame: FrameType | None) -> bool:
        while self._seeding_call and frame is not None:
            if (id(frame), frame.f_code, frame.f_lasti) == self._seeding_call:
                return True
            frame = frame.f_back
        return False

    def _list_callers(self, frame: FrameType | None) -> tuple[set[str], FrameType | None]:
        """Return the library packages on the stack, up to the user's frame, and that frame."""
        packages: set[str] = set()
        while frame is not None and frame.f_globals.get("__name__") != CAPTURE_MODULE:
            origin = get_namespace_origin(frame.f_globals)
            if (
                origin is Origin.USER
                and frame.f_code in self.own.codes
                and frame.f_code not in self.library_callbacks
            ):
                return packages, frame
            if origin is Origin.LIBRARY:
                packages.add(get_package_name(frame.f_globals))
            frame = frame.f_back
        return packages, None


def _reads_own_attributes(cls: type) -> bool:
    if issubclass(cls, Value):
        return True
    lookup = next(base for base in cls.__mro__ if "__getattribute__" in vars(base))
    return lookup is object and not hasattr(cls, "__getattr__")


def _record_mutation(activity: Activity, function: Any, argument: Any) -> Any:
    """Record the receiver of a call that may mutate it. Return the receiver of a native method."""
    if type(function) in (BuiltinFunctionType, MethodType):
        receiver = function.__self__
        if receiver is None or type(receiver) is type(sys):  # a function, such as `heappush`
            receiver = argument
    elif type(function) is type(str.format) or type(function).__name__.startswith("cython"):
        receiver = argument
    else:
        return None
    name = getattr(function, "__name__", "")
    if name in MUTATORS or "random" in str(type(receiver).__module__):
        activity.mutated_ids.add(id(receiver))
    return receiver if name else None


def _get_other_stacks() -> ThreadStacks:
    """Return the frames outside libraries in each other thread, with the offset of each."""
    stacks: ThreadStacks = {}
    top_frames = sys._current_frames()
    del top_frames[threading.get_ident()]  # the current frame would make a reference cycle
    for thread_id, top_frame in top_frames.items():
        frame: FrameType | None = top_frame
        while frame is not None:
            if get_namespace_origin(frame.f_globals) is not Origin.LIBRARY:
                stacks.setdefault(thread_id, []).append(
                    (frame.f_code, frame.f_globals, frame.f_lasti)
                )
            frame = frame.f_back
    return stacks


class _Dispatcher:
    """Routes the process-wide events to the monitors of the threads that are tracing.

    A callback returns `_DISABLE` only for a location that is of no interest to any trace.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._monitors: dict[int, Monitor] = {}
        self._read_sites: dict[CodeType, dict[int, ReadSite]] = {}
        self._probed_codes: list[CodeType] = []
        self._tool_id: int | None = None

    def subscribe(self, monitor: Monitor, sites: ReadSites) -> bool:
        with self._lock:
            if self._tool_id is None:
                self._tool_id = self._acquire_tool_id()
            if self._tool_id is None:
                return False
            self._monitors = self._monitors | {threading.get_ident(): monitor}
            self._read_sites.update(sites)
            for code, _ in sites:
                sys.monitoring.set_local_events(self._tool_id, code, _EVENTS.INSTRUCTION)
                self._probed_codes.append(code)
            sys.monitoring.set_events(self._tool_id, _EVENTS.PY_START | _EVENTS.CALL | _EVENTS.JUMP)
            return True

    def unsubscribe(self) -> None:
        with self._lock:
            thread_id = threading.get_ident()
            self._monitors = {key: m for key, m in self._monitors.items() if key != thread_id}
            if not self._monitors and self._tool_id is not None:
                sys.monitoring.set_events(self._tool_id, 0)
                while self._probed_codes:
                    sys.monitoring.set_local_events(self._tool_id, self._probed_codes.pop(), 0)
                self._read_sites = {}

    def reset_after_fork(self) -> None:
        self._lock, thread_id = threading.Lock(), threading.get_ident()
        self._monitors = {key: m for key, m in self._monitors.items() if key == thread_id}
        if not self._monitors:
            self.unsubscribe()

    def _acquire_tool_id(self) -> int | None:
        tool_id = next((n for n in _TOOL_IDS if sys.monitoring.get_tool(n) is None), None)
        if tool_id is not None:
            sys.monitoring.use_tool_id(tool_id, "tinygrad_ml")
            sys.monitoring.register_callback(tool_id, _EVENTS.PY_START, self._on_start)
            sys.monitoring.register_callback(tool_id, _EVENTS.CALL, self._on_call)
            sys.monitoring.register_callback(tool_id, _EVENTS.JUMP, self._on_jump)
            sys.monitoring.register_callback(tool_id, _EVENTS.INSTRUCTION, self._on_instruction)
        return tool_id

    def _record_foreign_code(self, frame: FrameType) -> Monitor | None:
        """Report `frame` to the other threads' monitors, and return this thread's monitor."""
        own_id = threading.get_ident()
        for thread_id, monitor in self._monitors.items():
            if thread_id != own_id:
                monitor.foreign.is_active = True
                monitor.foreign.codes[frame.f_code] = frame.f_globals
        return self._monitors.get(own_id)

    def _on_start(self, code: CodeType, offset: int) -> Any:
        frame = sys._getframe(1)
        if get_namespace_origin(frame.f_globals) is Origin.USER:
            if monitor := self._record_foreign_code(frame):
                monitor.on_start(frame)
        elif code not in _VALUE_GETTERS:
            return _DISABLE
        elif monitor := self._monitors.get(threading.get_ident()):
            monitor.on_value_read(frame.f_back, _VALUE_GETTERS[code])
        return None

    def _on_jump(self, code: CodeType, offset: int, destination: int) -> Any:
        frame = sys._getframe(1)
        if get_namespace_origin(frame.f_globals) is not Origin.USER:
            return _DISABLE
        self._record_foreign_code(frame)
        return None

    def _on_call(self, code: CodeType, offset: int, function: Any, argument: Any) -> Any:
        frame = sys._getframe(1)
        origin = get_namespace_origin(frame.f_globals)
        if origin in (Origin.CORE, Origin.FRAMEWORK) or code.co_filename.startswith(
            "<frozen importlib"
        ):
            return _DISABLE
        while type(function) is functools.partial:
            function, argument = function.func, (*function.args, argument)[0]
        own_id = threading.get_ident()
        if origin is Origin.USER:
            self._record_foreign_code(frame)
        for thread_id, monitor in self._monitors.items():
            if thread_id == own_id:
                monitor.on_call(frame, function, argument, origin is Origin.USER)
            else:
                monitor.foreign.has_run_library = True
                _record_mutation(monitor.foreign, function, argument)
        return None

    def _on_instruction(self, code: CodeType, offset: int) -> Any:
        site, is_excluded = self._read_sites.get(code, {}).get(offset), False
        for thread_id, monitor in self._monitors.items():
            if (code, offset) in monitor.excluded_loads:
                is_excluded = True
                monitor.on_excluded_load(thread_id == threading.get_ident())
        if site is None:
            return _DISABLE if code in self._read_sites and not is_excluded else None
        for monitor in self._monitors.values():  # a traced function may read through a thread pool
            monitor.on_read(sys._getframe(1), site)
        return None


_dispatcher = _Dispatcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_dispatcher.reset_after_fork)
