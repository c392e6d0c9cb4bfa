"""Blocks: the parameters that an update rule treats as one array.

Update rules are elementwise, so concatenating parameters does not change the result. On small
arrays NumPy's cost is per call, so eager code packs them. Compiled code has no such cost.
"""

import weakref
from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives
from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.core.types import Array
from tinygrad_ml.engine.tape import storage
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.parameters import Scalar, cast_scalar, is_zero

_MAX_PACKED_SIZE = 8192  # elements; above this, packing a gradient costs more than it saves


class UpdateBlock:
    """One parameter. Its methods take lists with one entry per parameter of the optimiser.

    Attributes:
        condition: In compiled code, when the parameter has a gradient, if that depends on the data.
    """

    def __init__(self, params: list[Value], param_indices: list[int], grad: Any) -> None:
        self._params, self.param_indices, self.grad = params, param_indices, grad
        self.condition = storage.get_gradient_condition(params[param_indices[0]])

    def read(self, values: list[Value]) -> Array:
        return storage.read(values[self.param_indices[0]], "_data")

    def write(self, values: list[Value], data: Array) -> None:
        if self.condition is not None:
            data = primitives.where(self.condition, data, self.read(values))
        storage.write(values[self.param_indices[0]], "_data", data)

    def accumulate(self, accumulators: list[Value], decay: Scalar, term: Array) -> Any:
        """Set this block's accumulator to decay * accumulator + term, and return its new data."""
        if type(decay) is not float:
            decay = self.cast_scalar(decay)
        data = decay * self.read(accumulators)
        data += term
        self.write(accumulators, data)
        return data

    def apply_momentum(self, velocities: list[Value], momentum: Scalar, term: Array) -> Any:
        """Like `accumulate`, but a `momentum` of zero leaves `velocities` unchanged."""
        if type(momentum) is float:
            return self.accumulate(velocities, momentum, term) if momentum else term
        previous = self.read(velocities)
        velocity = self.accumulate(velocities, momentum, term)
        self.write(velocities, primitives.where(momentum == 0, previous, velocity))
        return velocity

    def get_decayed_grad(self, weights: Array, decay: Scalar) -> Array:
        """Return the gradient plus that of the L2 penalty `decay` / 2 * weights²."""
        return self.grad if is_zero(decay) else self.grad + self.cast_scalar(decay) * weights

    def cast_scalar(self, scalar: float | Array) -> Array:
        """Return `scalar` in a form that does not promote the block's dtype."""
        return cast_scalar(self._params[self.param_indices[0]], scalar)

    def select_factors(self, factors: Any) -> Array:
        """Like `cast_scalar`, for `factors` with one entry per parameter of the optimiser."""
        return self.cast_scalar(factors[self.param_indices[0]])


class _PackedBuffer(np.ndarray):
    """The storage of several Values, each of which holds a read-only view of its slice."""

    view_refs: list[weakref.ref[Any]]


class _PackedBlock(UpdateBlock):
    """Several parameters of one dtype, as a vector."""

    def read(self, values: list[Value]) -> Array:
        arrays = [values[index]._data for index in self.param_indices]
        buffer = arrays[0].base
        if type(buffer) is _PackedBuffer and len(buffer.view_refs) == len(arrays):
            for view_ref, array in zip(buffer.view_refs, arrays):  # noqa: B905
                if view_ref() is not array:
                    break  # it was assigned to, or exposed to the user
            else:
                return np.asarray(buffer)
        return _pack_values([values[index] for index in self.param_indices])

    def write(self, values: list[Value], data: Array) -> None:
        """Overwrite the packed buffer. `read` must have packed `values` first."""
        values[self.param_indices[0]]._data.base[...] = data

    def select_factors(self, factors: Any) -> Array:
        factor_list = factors.tolist()
        if len(factor_list) > len(self.param_indices):
            factor_list = [factor_list[index] for index in self.param_indices]
        if factor_list.count(factor_list[0]) == len(factor_list):
            return factor_list[0]
        sizes = [self._params[index].size for index in self.param_indices]
        return np.array(factor_list, self.grad.dtype).repeat(sizes)


def _pack_values(values: list[Value]) -> Array:
    buffer = _PackedBuffer(sum(value.size for value in values), values[0]._data.dtype)
    vector = np.concatenate([value._data for value in values], None, np.asarray(buffer))
    buffer.view_refs, offset = [], 0
    for value in values:
        view = np.ndarray(value.shape, buffer.dtype, buffer, offset)
        view.setflags(write=False)
        buffer.view_refs.append(weakref.ref(view))
        value._data, offset = view, offset + view.nbytes
    return vector


def make_update_blocks(
    params: list[Value], indices: range, can_pack: bool = True
) -> list[UpdateBlock]:
    """Return blocks of the parameters at `indices` that are not frozen and have a gradient."""
    blocks = []
    packable_indices: dict[Any, list[int]] = {}
    can_pack = can_pack and mode.trace is mode.observer is None
    for index in indices:
        param = params[index]
        if not param.requires_grad or (grad := storage.read(param, "_grad")) is None:
            continue
        if can_pack and type(grad) is np.ndarray and 0 < grad.size <= _MAX_PACKED_SIZE:
            packable_indices.setdefault(grad.dtype, []).append(index)
        else:
            blocks.append(UpdateBlock(params, [index], grad))
    for param_indices in packable_indices.values():
        grads = [params[index]._grad for index in param_indices]
        blocks.append(_PackedBlock(params, param_indices, np.concatenate(grads, None)))
    return blocks
