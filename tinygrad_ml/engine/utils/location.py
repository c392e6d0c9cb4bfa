"""Finds the executing line of the user's program, for error messages."""

import linecache
import os
import sys
from types import FrameType

import numpy as np

_LIBRARY_DIRECTORIES = (
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    os.path.dirname(np.__file__) + os.sep,
)


def is_user_file(filename: str) -> bool:
    return not filename.startswith(_LIBRARY_DIRECTORIES) and not filename.endswith("contextlib.py")


def describe_line(filename: str, line_number: int) -> str:
    source = linecache.getline(filename, line_number).strip()
    return f"{filename}, line {line_number}" + (f": {source}" if source else "")


def describe_user_line() -> str:
    """Return the innermost executing line outside this package, as 'file, line 12: source'."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            return describe_line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return "an unknown line"
