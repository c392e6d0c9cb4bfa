"""Reads and writes safetensors files. Writes are atomic."""

import glob
import json
import os
import shutil
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from tinygrad_ml.nn.state import ComputedArray

FORMAT_VERSION = 2
_VERSION_KEY = "tinygrad_ml.version"
_CHECKSUM_KEY = "tinygrad_ml.crc32"
_COMPUTED_KEY = "tinygrad_ml.computed"
_RETRY_DELAYS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # seconds

type Tensors = dict[str, np.ndarray]
type PathLike = str | os.PathLike[str]


def write(path: PathLike, tensors: Tensors, metadata: dict[str, str]) -> None:
    """Write a safetensors file, with a format version and a checksum."""
    computed = [name for name, tensor in tensors.items() if isinstance(tensor, ComputedArray)]
    # safetensors copies an array's buffer directly and ignores its strides.
    tensors = {
        name: np.asarray(tensor, tensor.dtype.newbyteorder("<"), order="C")
        for name, tensor in tensors.items()
    }
    metadata = metadata | {_VERSION_KEY: str(FORMAT_VERSION), _COMPUTED_KEY: json.dumps(computed)}
    metadata[_CHECKSUM_KEY] = _compute_checksum(tensors, metadata)
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def write_atomically(path: PathLike, content: bytes) -> None:
    """Write a temporary file and rename it, so a crash or a full disk leaves `path` intact."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(temporary_path, "xb") as file:
            if target.is_file():
                shutil.copymode(target, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _replace_with_retries(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _replace_with_retries(source: Path, target: Path) -> None:
    """Rename `source`. Windows raises PermissionError while another process has `target` open."""
    for delay in _RETRY_DELAYS:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(delay)
    os.replace(source, target)


def _sync_directory(directory: Path) -> None:
    """Make a rename in `directory` survive a power failure."""
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_temporary_files(path: PathLike) -> None:
    """Delete the temporary files of processes that were killed while writing to `path`."""
    target = Path(path).resolve()
    for temporary_path in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 32}.partial"):
        temporary_path.unlink(missing_ok=True)


def read(path: PathLike) -> tuple[Tensors, dict[str, str]]:
    """Return the tensors and the metadata of any safetensors file.

    Raises:
        ValueError: If the file is damaged, or of another format or a newer version.
    """
    with open(path, "rb") as raw_file:
        prefix = raw_file.read(9)
    if prefix[8:] != b"{":  # the format begins with 8 bytes of length, and then JSON
        raise ValueError(
            f"{path} is {'not a safetensors file' if prefix else 'empty'}. Files from torch.save "
            "and pickle are not read, because loading them can run code: write the file with "
            "tg.save, or with safetensors.torch.save_file(model.state_dict(), path)."
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _validate_version(path, metadata.get(_VERSION_KEY, "1"))
            names = file.keys()
            dtypes = {name: file.get_slice(name).get_dtype() for name in names}
            for name, dtype in dtypes.items():
                _validate_dtype(path, name, dtype)
            tensors = {name: file.get_tensor(name) for name in names if dtypes[name] != "BF16"}
        if "BF16" in dtypes.values():
            tensors |= _read_bfloat16_tensors(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}): use another copy") from None
    if _CHECKSUM_KEY in metadata or not is_version_1(metadata):
        if metadata.get(_CHECKSUM_KEY) != _compute_checksum(tensors, metadata):
            raise ValueError(
                f"{path} is damaged: its contents do not match its checksum. Use another copy. To "
                "edit a file on purpose, write it without the 'tinygrad_ml.*' metadata."
            )
        for name in json.loads(metadata[_COMPUTED_KEY]):
            tensors[name] = tensors[name].view(ComputedArray)
    return tensors, metadata


def is_version_1(metadata: dict[str, str]) -> bool:
    """Return whether `metadata` is that of a version 1 file, or of another library's file."""
    return metadata.get(_VERSION_KEY, "1") == "1"


def _read_bfloat16_tensors(path: PathLike) -> Tensors:
    """Return the bfloat16 tensors as float32, of which bfloat16 is the upper 16 bits."""
    return {
        name: np.left_shift(np.frombuffer(tensor["data"], "<u2"), 16, dtype=np.uint32)
        .view(np.float32)
        .reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(Path(path).read_bytes())
        if tensor["dtype"] == "BF16"
    }


def _compute_checksum(tensors: Tensors, metadata: dict[str, str]) -> str:
    """Return the CRC-32 of our metadata and of each tensor's name, dtype, shape and data."""
    names = sorted(tensors)
    covered = sorted(key for key in metadata if key.startswith("tinygrad_ml."))
    header = [
        [[key, metadata[key]] for key in covered if key != _CHECKSUM_KEY],
        [[name, tensors[name].dtype.str, tensors[name].shape] for name in names],
    ]
    checksum = zlib.crc32(json.dumps(header).encode())
    for name in names:
        checksum = zlib.crc32(tensors[name].data, checksum)
    return f"{checksum:08x}"


def _validate_version(path: PathLike, version: str) -> None:
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version:.20}, from a newer tinygrad_ml than this one, "
            f"which reads versions up to {FORMAT_VERSION}. Upgrade tinygrad_ml to load it."
        )


def _validate_dtype(path: PathLike, name: str, dtype: str) -> None:
    if dtype not in ("BF16", "F16", "F32", "F64", "BOOL") and dtype[0] not in "IU":
        raise ValueError(
            f"{path} holds {name!r} as {dtype}, which cannot be read here. Convert the model with "
            ".float() in PyTorch, and save it again."
        )
