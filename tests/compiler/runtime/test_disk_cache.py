"""The disk cache returns only what was generated for the same key, and never raises."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tinygrad_ml.compiler.runtime import disk_cache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.DIRECTORY_VARIABLE, str(tmp_path))
    return tmp_path


def load(description, generated):
    """Return the cached content, or else store and return `generated`."""
    if (cached := disk_cache.load(description)) is not None:
        return cached
    disk_cache.store(description, generated)
    return generated


def list_entries(directory):
    return list(directory.glob("object-code/*/*"))


def test_damaged_entry_is_replaced(cache_directory):
    load("key", b"code")
    (path,) = list_entries(cache_directory)
    entry = path.read_bytes()
    for index in range(len(entry)):
        flipped = entry[:index] + bytes([entry[index] ^ 1]) + entry[index + 1 :]
        for damaged in (flipped, entry[:index]):
            path.write_bytes(damaged)
            assert load("key", b"regenerated") == b"regenerated"
    assert load("key", b"unused") == b"regenerated"


def test_entry_of_another_key_is_not_used(cache_directory):
    load("first", b"1"), load("second", b"2")
    one, other = list_entries(cache_directory)
    one_entry, other_entry = one.read_bytes(), other.read_bytes()
    one.write_bytes(other_entry), other.write_bytes(one_entry)
    assert (load("first", b"new 1"), load("second", b"new 2")) == (b"new 1", b"new 2")


@pytest.mark.skipif(os.name == "nt", reason="needs mode bits")
def test_directory_that_others_can_write_is_not_used(cache_directory):
    load("key", b"cached")
    root = cache_directory / "object-code"
    assert root.stat().st_mode & 0o777 == 0o700
    root.chmod(0o777)
    assert load("key", b"generated") == b"generated"


@pytest.mark.parametrize("is_disabled", [False, True])
def test_unusable_or_disabled_cache_generates_each_time(cache_directory, monkeypatch, is_disabled):
    (cache_directory / "file").touch()
    directory = "" if is_disabled else str(cache_directory / "file")
    monkeypatch.setenv(disk_cache.DIRECTORY_VARIABLE, directory)
    assert (load("key", b"1"), load("key", b"2")) == (b"1", b"2")


def test_size_is_bounded_under_concurrent_writes(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_SHARD_BYTES", 20_000)
    (cache_directory / "unrelated").write_text("kept")
    codes = [
        bytes([index % 200]) + random.Random(index % 200).randbytes(5000) for index in range(400)
    ]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda code: load(code[:1].hex(), code), codes)) == codes
    assert 0 < sum(path.stat().st_size for path in list_entries(cache_directory)) <= 16 * 20_000
    assert (cache_directory / "unrelated").read_text() == "kept"


def test_entry_larger_than_a_shard_evicts_nothing(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_SHARD_BYTES", 20_000)
    load("key", b"small")
    disk_cache.store("key", random.Random(0).randbytes(30_000))
    assert load("key", b"generated") == b"small"


def test_failed_write_leaves_no_file(cache_directory, monkeypatch):
    def deny_access(*paths):
        raise PermissionError  # as on Windows, while another process reads the entry

    monkeypatch.setattr(os, "replace", deny_access)
    assert load("key", b"code") == b"code" and not list_entries(cache_directory)


@pytest.mark.skipif(os.name == "nt", reason="needs mode bits and symbolic links")
def test_entry_or_link_that_is_not_private_is_not_used(cache_directory):
    load("key", b"cached")
    (path,) = list_entries(cache_directory)
    path.chmod(0o666)
    assert load("key", b"replaced") == b"replaced" == load("key", b"unused")
    path.parent.symlink_to(path.parent.rename(cache_directory / "elsewhere"))
    assert load("key", b"generated") == b"generated"


@pytest.mark.parametrize("is_in_profile", [False, True])
def test_without_mode_bits_only_the_profile_is_used(cache_directory, monkeypatch, is_in_profile):
    profile = cache_directory.resolve() if is_in_profile else cache_directory / "profile"
    monkeypatch.setattr(disk_cache, "_HAS_MODE_BITS", False)
    monkeypatch.setattr(disk_cache, "user_cache_path", lambda *_, **__: profile / "cache")
    monkeypatch.setattr(os.path, "expanduser", lambda _: str(profile))
    load("key", b"cached")
    assert load("key", b"generated") == (b"cached" if is_in_profile else b"generated")


def test_user_without_a_home_directory_gets_no_cache(cache_directory, monkeypatch):
    monkeypatch.delenv(disk_cache.DIRECTORY_VARIABLE)
    monkeypatch.chdir(cache_directory)
    monkeypatch.setattr(disk_cache, "user_cache_path", lambda *_, **__: "~/.cache")
    assert load("key", b"code") == b"code" and not any(cache_directory.iterdir())
