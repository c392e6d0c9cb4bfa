"""The Python side of `callback.ll`: evaluates a primitive in the middle of a compiled program."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.compiler.ir.kernels import Buffer, CallbackSignature, Statement
from tinygrad_ml.compiler.ir.target import get_host_target
from tinygrad_ml.compiler.runtime import native
from tinygrad_ml.compiler.runtime.factorizations import record_routine
from tinygrad_ml.compiler.runtime.parallel_routines import ParallelRoutine
from tinygrad_ml.compiler.runtime.routines import Routine, RoutineBuilder
from tinygrad_ml.engine.core.operands import as_read_only
from tinygrad_ml.engine.core.primitives import is_built_in
from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.tape.evaluation import FLOAT_ERRORS_IGNORED


class Callback(ctypes.Structure):
    """Mirrors `%Callback` in `callback.ll`."""

    _fields_ = [
        ("function", ctypes.py_object),
        ("exceptions", ctypes.py_object),
        ("routine", Routine),
    ]
    routine_builder: RoutineBuilder | None = None  # owns the memory of any routine


def make_callback(
    statement: Statement,
    get_array: Callable[[Buffer, Shape], NDArray[Any]],
    exceptions: list[BaseException],
) -> Callback:
    """Return the argument of the kernel that runs the `callback` statement `statement`.

    `get_array(buffer, shape)` returns a view of a temporary buffer. `exceptions` receives the
    exception of each call that fails.
    """
    (signature,) = statement.static_params
    buffers = (access.buffer for access in statement.operands)
    operands = []
    for shape, dtype, order in signature.operand_types:
        array = get_array(next(buffers), shape) if all(shape) else np.empty(shape, dtype)
        operands.append(as_read_only(array.transpose(order)))
    target, shape = statement.target.buffer, signature.result_shape
    output = get_array(target, shape) if all(shape) else np.empty(shape, target.dtype)
    if not is_built_in(signature.op):
        run = partial(_run_user_code, threading.Lock(), signature, operands, output)
        return Callback(run, exceptions)
    # A pass may have added operands for the routine alone.
    own_operands = operands if signature.op.is_internal else operands[: len(signature.op.vjp_rules)]
    run = partial(_run_forward, signature, own_operands, output)
    builder = record_routine(signature, operands, output)
    routine = builder.build() if builder else Routine()
    if isinstance(routine, ParallelRoutine):
        callback = Callback(partial(_run_parallel_routine, routine, run), exceptions)
    else:
        callback = Callback(run, exceptions, routine)
    callback.routine_builder = builder
    return callback


def _run_parallel_routine(routine: ParallelRoutine, run_fallback: Callable[[], None]) -> None:
    if not routine.run():
        run_fallback()


def _run_user_code(
    lock: threading.Lock,
    signature: CallbackSignature,
    operands: list[NDArray[Any]],
    output: NDArray[Any],
) -> None:
    if lock.locked():  # the inner run has overwritten the outer run's temporaries
        raise RecursionError(
            f"'{signature.op.name}' calls the compiled function that is running it. Call the "
            "function without tg.jit there."
        )
    with lock:  # it may keep its operands, whose memory the program reuses, so it gets copies
        _run_forward(signature, [operand.copy() for operand in operands], output)


def _run_forward(
    signature: CallbackSignature, operands: list[NDArray[Any]], output: NDArray[Any]
) -> None:
    op = signature.op
    context = FLOAT_ERRORS_IGNORED.copy()
    result = np.asarray(context.run(op.forward, *operands, *signature.static_params))
    if result.shape != output.shape or result.dtype != output.dtype:
        raise ValueError(
            f"'{op.name}' returned {result.dtype}{list(result.shape)}, but was compiled for a "
            f"result of {output.dtype}{list(output.shape)}. In a compiled function, the shape and "
            "dtype of a result must depend only on those of the inputs. Otherwise remove tg.jit, "
            "or pass jit=False to tg.fit."
        )
    output[...] = result


@cache
def get_callback_kernel() -> native.NativeFunction:
    """Return the machine code that all callbacks share."""
    source = files(__package__).joinpath("callback.ll").read_text()
    return native.compile_module(source, ["call_python"], get_host_target())[0]
