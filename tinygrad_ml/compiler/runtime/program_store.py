"""Keeps whole programs in the disk cache, so that a later process only traces and links."""

import hashlib
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tinygrad_ml import engine
from tinygrad_ml.compiler.ir.kernels import Kernel, Program
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.runtime import disk_cache, native, serialization
from tinygrad_ml.compiler.runtime.serialization import References, UnsupportedObjectError
from tinygrad_ml.engine.tracing.graph import Graph

_SOURCE_DIRECTORIES = Path(__file__).parents[1], Path(engine.__file__).parent


class StoredProgram(NamedTuple):
    """A scheduled program with its object code.

    Attributes:
        kernel_indices: For each kernel but callbacks, the index of its text in `kernel_texts`.
        kernel_texts: The distinct keys of the kernels' machine code.
        modules: Object code, and the symbol that it has for each index into `kernel_texts`.
    """

    program: Program
    kernel_indices: dict[Kernel, int]
    kernel_texts: list[str]
    modules: dict[bytes, dict[int, str]]


class ProgramEntry(NamedTuple):
    """The entry of one graph. `description` holds all that determines its program."""

    description: str
    references: References

    def load(self) -> StoredProgram | None:
        content = disk_cache.load(self.description)
        return None if content is None else serialization.deserialize(content, self.references)

    def store(self, stored: StoredProgram) -> None:
        with suppress(UnsupportedObjectError):
            disk_cache.store(self.description, serialization.serialize(stored, self.references))


def find_entry(graph: Graph, target: Target) -> ProgramEntry | None:
    """Return None if the cache is disabled, or `graph` or the compiler cannot be described."""
    if not disk_cache.is_enabled() or (source_digest := _compute_source_digest()) is None:
        return None
    try:
        description, references = serialization.describe(graph)
    except UnsupportedObjectError:
        return None
    versions = f"{source_digest} {sys.version} {np.__version__} {native.describe_backend(target)}"
    return ProgramEntry(f"{versions}\n{description}", references)


@cache
def _compute_source_digest() -> str | None:
    """Return None if the files may differ from the running code, as after an upgrade."""
    digest = hashlib.sha256()
    try:
        for directory in _SOURCE_DIRECTORIES:
            paths = [
                root / name
                for root, _, names in directory.walk()
                for name in names
                if name.endswith((".py", ".ll"))
            ]
            if directory / "__init__.py" not in paths:  # installed as bytecode, or in an archive
                return None
            for path in sorted(paths, key=str):
                content, status = path.read_bytes(), path.stat()
                if max(status.st_mtime_ns, status.st_ctime_ns) >= engine.IMPORT_TIME_NS:
                    return None
                digest.update(f"{path.name} {len(content)}\n".encode() + content)
    except OSError:
        return None
    return digest.hexdigest()
