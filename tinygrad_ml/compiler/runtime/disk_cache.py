"""Keeps compiled code on disk, in a directory that only the user can access.

The key is a digest of all that determines the code, so an entry cannot be stale. An entry starts
with a digest of its key and its content, so a damaged or renamed one is never run. Any failure of
the file system is a cache miss.
"""

import hashlib
import os
import stat
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

DIRECTORY_VARIABLE = "TINYGRAD_ML_CACHE_DIR"
# Each of the 16 shards is evicted separately, so a write lists only a sixteenth of the entries.
MAX_SHARD_BYTES = 8 * 2**20
_BLOCK_BYTES = 4096  # the disk space of the smallest file
_DIGEST_BYTES = hashlib.sha256().digest_size
_HAS_MODE_BITS = os.name != "nt"


def is_enabled() -> bool:
    return os.environ.get(DIRECTORY_VARIABLE) != ""


def load(description: str) -> bytes | None:
    """Return the content that was stored for `description`, or None."""
    with suppress(OSError, zlib.error):
        if (path := _find_path(description)) is None:
            return None
        with path.open("rb") as file:
            # Whoever owns a parent directory could have replaced the shard since it was checked.
            entry = file.read() if _is_private(os.fstat(file.fileno())) else b""
        if entry[:_DIGEST_BYTES] == _compute_digest(path.name, compressed := entry[_DIGEST_BYTES:]):
            with suppress(OSError):
                os.utime(path)  # marks it as recently used
            return zlib.decompress(compressed)
    return None


def store(description: str, content: bytes) -> None:
    """Store `content` if that is possible, and evict the least recently used entries."""
    with suppress(OSError):
        if (path := _find_path(description)) is None:
            return
        compressed = zlib.compress(content, 1)
        if _DIGEST_BYTES + len(compressed) <= MAX_SHARD_BYTES:
            _write_atomically(path, _compute_digest(path.name, compressed) + compressed)
            _evict_oldest(path.parent)


def _compute_digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _find_path(description: str) -> Path | None:
    """Return the entry's path, or None if the cache is disabled or not private."""
    if not is_enabled() or (root := _find_root()) is None:
        return None
    key = hashlib.sha256(description.encode()).hexdigest()
    for directory in (root, root / key[0]):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.lstat()
        if not (stat.S_ISDIR(status.st_mode) and _is_private(status)):
            return None
    return root / key[0] / key


def _find_root() -> Path | None:
    default = user_cache_path("tinygrad_ml", appauthor=False)
    # Eviction deletes files, so the shards get a directory of their own inside the configured one.
    root = Path(os.environ.get(DIRECTORY_VARIABLE, default)) / "object-code"
    if DIRECTORY_VARIABLE not in os.environ and not root.is_absolute():
        return None  # the user has no home directory
    if _HAS_MODE_BITS:
        return root
    # Python cannot read a Windows directory's owner, but those in the user's profile are private.
    private_directories = (default, Path(os.path.expanduser("~")))
    return root if any(map(root.resolve().is_relative_to, private_directories)) else None


def _is_private(status: os.stat_result) -> bool:
    return not _HAS_MODE_BITS or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)


def _write_atomically(path: Path, content: bytes) -> None:
    """A file that a killed process leaves is never read, and is evicted like an entry."""
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary_path, path)  # on Windows it fails while another process reads `path`
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def _evict_oldest(shard: Path) -> None:
    entries = []
    for path in shard.iterdir():
        with suppress(OSError):  # another process has evicted it
            entries.append((path.stat(), path))
    total_bytes = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total_bytes += max(status.st_size, _BLOCK_BYTES)
        if total_bytes > MAX_SHARD_BYTES:
            with suppress(OSError):  # on Windows, another process is reading it
                path.unlink()
