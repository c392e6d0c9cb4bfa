"""Resolves the external symbols of object code before it is linked.

LLVM's linker does not report a symbol that it cannot find, and the process then crashes. The names
come from the object code, because the back end adds calls, such as `memset` and `__chkstk`.
"""

import ctypes
import struct
import sys
from contextlib import suppress
from functools import cache

import llvmlite.binding as llvm

from tinygrad_ml.engine.tracing.errors import CompileError

_ELF_MAGIC, _MACH_O_MAGIC = b"\x7fELF\x02\x01", b"\xcf\xfa\xed\xfe"  # 64 bits, little-endian
_SYMBOL_TABLE = 2  # ELF's SHT_SYMTAB, and Mach-O's LC_SYMTAB
_LINKER_SYMBOLS = ("", "_GLOBAL_OFFSET_TABLE_")
# Several DLLs export C functions, and LLVM would choose by load order. NumPy uses ucrtbase's.
_WINDOWS_LIBRARY_NAMES = ("ucrtbase", "kernel32", "ntdll")


def resolve_symbols(object_code: bytes) -> None:
    """Tell LLVM the address of each symbol that `object_code` imports, or raise CompileError."""
    for name in list_undefined_symbols(object_code):
        _resolve_symbol(name)


def list_undefined_symbols(object_code: bytes) -> list[str]:
    """Return the C names that `object_code` imports. On Windows too, llvmlite's JIT emits ELF."""
    if object_code.startswith(_ELF_MAGIC):
        offsets = _find_elf_names(object_code)
    elif object_code.startswith(_MACH_O_MAGIC):
        offsets = _find_mach_o_names(object_code)
    else:
        raise CompileError("cannot compile: only 64-bit little-endian platforms are supported")
    names = [object_code[start : object_code.index(0, start)].decode() for start in offsets]
    return [name for name in names if name not in _LINKER_SYMBOLS]


def _find_elf_names(code: bytes) -> list[int]:
    """Return the file offset of the name of each symbol that has no section."""
    table_offset, section_count = struct.unpack_from("<40xQ12xH", code)
    table = code[table_offset : table_offset + 64 * section_count]
    sections = list(struct.iter_unpack("<4xI16xQQI20x", table))  # type, offset, size, link
    return [
        sections[link][1] + name_offset
        for kind, offset, size, link in sections
        if kind == _SYMBOL_TABLE
        for name_offset, section in struct.iter_unpack("<I2xH16x", code[offset : offset + size])
        if not section
    ]


def _find_mach_o_names(code: bytes) -> list[int]:
    """As `_find_elf_names`. The offsets skip the underscore that starts each Mach-O name."""
    (command_count,), position = struct.unpack_from("<16xI", code), 32
    for _ in range(command_count):
        command, command_size = struct.unpack_from("<II", code, position)
        if command == _SYMBOL_TABLE:
            offset, count, names_offset = struct.unpack_from("<8xIII", code, position)
            symbols = struct.iter_unpack("<IxB10x", code[offset : offset + 16 * count])
            return [names_offset + name + 1 for name, section in symbols if not section]
        position += command_size
    return []


@cache
def _resolve_symbol(name: str) -> None:
    for library in _load_libraries():
        with suppress(AttributeError):
            return llvm.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    raise CompileError(
        f"cannot compile: the generated code calls '{name}', which neither Python nor the C "
        f"library exports on {llvm.get_process_triple()}. Remove tg.jit, or pass jit=False to "
        "tg.fit."
    )


@cache
def _load_libraries() -> list[ctypes.CDLL]:
    """Except on Windows, `pythonapi` searches the whole process, libc and libm included."""
    names = _WINDOWS_LIBRARY_NAMES if sys.platform == "win32" else ()
    return [ctypes.pythonapi, *map(ctypes.CDLL, names)]
