"""Run a Python function of loops over NumPy arrays as machine code."""

import ctypes
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from tinygrad_ml.compiler.ir import target
from tinygrad_ml.compiler.loops.ir_builder import BOOL, FLOAT, INT, IRBuilder, Scalar, View
from tinygrad_ml.compiler.loops.translator import inline_call
from tinygrad_ml.compiler.runtime.native import compile_module, create_target_machine

# Offsets of the `data` and `dimensions` pointers in an ndarray, as fixed by NumPy's C ABI.
_DATA_OFFSET = object.__basicsize__
_SHAPE_OFFSET = _DATA_OFFSET + 16
_INT64 = np.dtype(np.int64)
_SCALAR_TYPES: dict[type, tuple[str, Any]] = {
    bool: (BOOL, ctypes.c_bool),
    int: (INT, ctypes.c_int64),
    float: (FLOAT, ctypes.c_double),
}


def compile_on_first_call[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a module-level function written in the subset that `translator` supports.

    Args:
        function: Takes positional bools, ints, floats, C-contiguous arrays and named tuples of
            those, and returns None, an int or a tuple of ints. It stays available as `__wrapped__`,
            which computes the same result in the interpreter, where a debugger can step through it.

    Returns:
        A function that raises `IndexError` instead of accessing memory outside an array.
    """

    @wraps(function)
    def call_native(*arguments: Any) -> Any:
        flat_arguments: list[Any] = []
        signature = _flatten_arguments(arguments, flat_arguments)
        native_function, result_type, _ = _compile_function(
            function, signature, target.get_host_target()
        )
        results = result_type()
        if native_function(results, *flat_arguments):
            raise IndexError(f"An array index is out of bounds in {function.__name__}.")
        return results[0] if len(results) == 1 else tuple(results) or None

    return call_native  # type: ignore[return-value]


def _flatten_arguments(arguments: tuple[Any, ...], flat_arguments: list[Any]) -> tuple[Any, ...]:
    """Append the leaves of `arguments` to `flat_arguments`, and return their nested types."""
    signature: list[Any] = []
    for argument in arguments:
        if isinstance(argument, tuple):
            signature.append((type(argument), _flatten_arguments(argument, flat_arguments)))
            continue
        flat_arguments.append(argument)
        if type(argument) is not np.ndarray:
            signature.append(type(argument))
        elif argument.flags.carray:
            signature.append((argument.dtype, argument.ndim))
        else:
            raise ValueError("Native code requires C-contiguous, aligned and writable arrays.")
    return tuple(signature)


@cache
def _compile_function(
    function: Callable[..., Any], signature: tuple[Any, ...], host: target.Target
) -> tuple[Any, Any, Any]:
    """Return the ctypes function, the type of its result array, and the owner of its code."""
    builder = IRBuilder()
    parameters: dict[str, Any] = {"ptr %results": ctypes.c_void_p}
    arguments = [_declare_parameter(builder, parameters, item) for item in signature]
    returned = inline_call(builder, function, arguments)
    results = (returned,) if isinstance(returned, Scalar) else returned or ()
    for index, result in enumerate(results):
        pointer = builder.emit(f"getelementptr i64, ptr %results, i64 {index}")
        builder.store(View(pointer, _INT64), result)

    source = _promote_variables(builder.format_module("run", list(parameters)), host)
    (code,) = compile_module(source, ["run"], host)
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *parameters.values())
    return prototype(code.address), ctypes.c_int64 * len(results), code


def _declare_parameter(builder: IRBuilder, parameters: dict[str, Any], argument_type: Any) -> Any:
    """Add the LLVM declaration and the ctypes type to `parameters`, and return the argument."""
    name = f"%argument{len(parameters)}"
    match argument_type:
        case (np.dtype() as dtype, ndim):
            parameters[f"ptr {name}"] = ctypes.py_object
            return _unpack_array(builder, name, dtype, ndim)
        case (named_tuple, fields):
            return named_tuple(*[_declare_parameter(builder, parameters, item) for item in fields])
    llvm_type, c_type = _SCALAR_TYPES[argument_type]
    parameters[f"{llvm_type} {name}"] = c_type
    return Scalar(llvm_type, name)


def _unpack_array(builder: IRBuilder, array_object: str, dtype: np.dtype, ndim: int) -> View:
    def load(llvm_type: str, base: str, offset: int) -> str:
        pointer = builder.emit(f"getelementptr i8, ptr {base}, i64 {offset}")
        return builder.emit(f"load {llvm_type}, ptr {pointer}")

    shape_pointer = load("ptr", array_object, _SHAPE_OFFSET)
    shape = tuple(Scalar(INT, load(INT, shape_pointer, 8 * axis)) for axis in range(ndim))
    return View(load("ptr", array_object, _DATA_OFFSET), dtype, shape)


def _promote_variables(source: str, host: target.Target) -> str:
    """Move variables from stack slots to registers, and merge redundant blocks."""
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        options = llvm.create_pipeline_tuning_options()
        passes.run(module, llvm.create_pass_builder(create_target_machine(host), options))
        return str(module)
