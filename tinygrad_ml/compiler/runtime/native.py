"""Compiles LLVM IR to machine code, and frees that code after its last use."""

import os
from weakref import finalize

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.runtime import disk_cache
from tinygrad_ml.compiler.runtime.symbols import resolve_symbols

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

if hasattr(os, "register_at_fork"):
    # A child forked while another thread is inside LLVM would inherit llvmlite's lock held.
    _llvm_lock = llvm.ffi.lib._lock
    os.register_at_fork(
        before=_llvm_lock.__enter__,
        after_in_parent=_llvm_lock.__exit__,
        after_in_child=_llvm_lock.__exit__,
    )


class NativeFunction:
    """The address of `symbol` in `object_code`. Its machine code lives as long as this object."""

    def __init__(self, address: int, symbol: str, object_code: bytes, owner: object) -> None:
        self.address, self.symbol, self.object_code = address, symbol, object_code
        self._owner = owner


def describe_backend(target: Target, opt_level: int = 1) -> str:
    """Return all that determines the object code of an LLVM module, apart from its source."""
    return f"{llvmlite.__version__} {llvm.llvm_version_info} {target} {opt_level}"


def create_target_machine(target: Target, opt_level: int = 1) -> llvm.TargetMachine:
    """`opt_level` applies to the back end only. The IR is vectorised, so no IR pass runs."""
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=opt_level, jit=True
    )


def compile_module(
    source: str, names: list[str], target: Target, opt_level: int = 1, uses_disk_cache: bool = True
) -> list[NativeFunction]:
    """Compile the LLVM module `source`, and return its functions called `names`."""
    description = f"{describe_backend(target, opt_level)}\n{source}"
    object_code = disk_cache.load(description) if uses_disk_cache else None
    if object_code is None:
        object_code = _generate_object_code(source, target, opt_level)
        if uses_disk_cache:
            disk_cache.store(description, object_code)
    return link_object_code(object_code, names, target)


def link_object_code(object_code: bytes, names: list[str], target: Target) -> list[NativeFunction]:
    """Load `object_code` into memory, and return its functions called `names`."""
    resolve_symbols(object_code)
    context = llvm.create_context()
    empty_module = llvm.parse_assembly(f'target triple = "{target.triple}"', context)
    engine = llvm.create_mcjit_compiler(empty_module, create_target_machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    addresses = np.array([engine.get_function_address(name) for name in names], np.uintp)
    # The cycle collector finalises in arbitrary order, and before the last use in a `__del__`.
    # It does not track arrays, so this callback runs only when no `NativeFunction` is left.
    finalize(addresses, _dispose_engine, engine, context).atexit = False
    return [
        NativeFunction(address, name, object_code, addresses)
        for address, name in zip(addresses.tolist(), names, strict=True)
    ]


def _generate_object_code(source: str, target: Target, opt_level: int) -> bytes:
    # A context never frees its types and constants, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = target.triple
        module.verify()
        return create_target_machine(target, opt_level).emit_object(module)


def _dispose_engine(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    """Close `engine` first: disposing of its module reads `context`."""
    engine.close()
    context.close()
