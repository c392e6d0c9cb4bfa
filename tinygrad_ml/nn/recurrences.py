"""The equations of the recurrent networks, which cells apply once and layers apply in a `scan`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, Shape
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.init import make_default_parameter
from tinygrad_ml.nn.linear import apply_affine
lazy from tinygrad_ml.engine.transforms.control_flow import scan

type State = tuple[Value, ...]  # (h,), or (h, c) for an LSTM


class Weights(NamedTuple):
    """The parameters of one cell, or of one direction of one layer, in PyTorch's order."""

    weight_ih: Value
    weight_hh: Value
    bias_ih: Value | None = None
    bias_hh: Value | None = None
    weight_hr: Value | None = None


class Recurrence(NamedTuple):
    """One kind of recurrent network."""

    name: str
    gate_count: int
    # Computes the next state from the projected input, the projected h, and the state.
    combine: Callable[[Value, Value, State], State]
    adds_projections: bool = True  # if so, `bias_hh` can be added with the input, outside the loop

    def create_weights(
        self, input_size: int, hidden_size: int, bias: bool, proj_size: int, dtype: Any
    ) -> Weights:
        """Return parameters that are uniform within ±1 / sqrt(hidden_size)."""

        def create(*shape: int) -> Value:
            return make_default_parameter(shape, hidden_size, dtype)

        row_count = self.gate_count * hidden_size
        return Weights(
            create(row_count, input_size),
            create(row_count, proj_size or hidden_size),
            create(row_count) if bias else None,
            create(row_count) if bias else None,
            create(proj_size, hidden_size) if proj_size else None,
        )

    def project_input(self, x: Value, weights: Weights) -> Value:
        """Return the term of the gates that does not depend on the state."""
        bias = weights.bias_ih
        if self.adds_projections and weights.bias_hh is not None:
            bias = weights.bias_hh if bias is None else bias + weights.bias_hh
        return apply_affine(self.name, x, weights.weight_ih, bias)

    def advance_state(self, projected_x: Value, state: State, weights: Weights) -> State:
        """Return the state after one step."""
        bias = None if self.adds_projections else weights.bias_hh
        projected_h = apply_affine(self.name, state[0], weights.weight_hh, bias)
        h, *others = self.combine(projected_x, projected_h, state)
        if weights.weight_hr is not None:
            h = apply_affine(self.name, h, weights.weight_hr, None)
        return h, *others

    def scan_sequence(
        self, x: Value, state: State, weights: Weights, mask: Array | None, reverse: bool
    ) -> tuple[State, Value]:
        """Return the final state, and h at each index of the first axis of `x`.

        Where `mask`, of shape (length, ..., 1), is false, the state does not change.
        """

        def run_step(state: State, row: tuple[Value, Array | None]) -> tuple[State, Value]:
            projected_x, is_valid = row
            next_state = self.advance_state(projected_x, state, weights)
            if is_valid is not None:
                pairs = zip(next_state, state, strict=True)
                next_state = tuple([p.where(is_valid, new, old) for new, old in pairs])
            return next_state, next_state[0]

        return scan(run_step, state, (self.project_input(x, weights), mask), reverse=reverse)


def _split_gates(gates: Value, count: int) -> list[Any]:
    size, axis = gates.shape[-1] // count, gates.ndim - 1
    return [p.slice_along(gates, axis, slice(k * size, (k + 1) * size)) for k in range(count)]


def _combine_tanh(projected_x: Value, projected_h: Value, state: State) -> State:
    return (p.tanh(projected_x + projected_h),)


def _combine_relu(projected_x: Value, projected_h: Value, state: State) -> State:
    return (p.relu(projected_x + projected_h),)


def _combine_lstm(projected_x: Value, projected_h: Value, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = _split_gates(projected_x + projected_h, 4)
    c = p.sigmoid(forget_gate) * state[1] + p.sigmoid(input_gate) * p.tanh(candidate)
    return p.sigmoid(output_gate) * p.tanh(c), c


def _combine_gru(projected_x: Value, projected_h: Value, state: State) -> State:
    reset_x, update_x, candidate_x = _split_gates(projected_x, 3)
    reset_h, update_h, candidate_h = _split_gates(projected_h, 3)
    candidate = p.tanh(candidate_x + p.sigmoid(reset_x + reset_h) * candidate_h)
    return (candidate + p.sigmoid(update_x + update_h) * (state[0] - candidate),)


LSTM_RECURRENCE = Recurrence("lstm", 4, _combine_lstm)
GRU_RECURRENCE = Recurrence("gru", 3, _combine_gru, adds_projections=False)
_TANH_RECURRENCE = Recurrence("rnn_tanh", 1, _combine_tanh)
_RELU_RECURRENCE = Recurrence("rnn_relu", 1, _combine_relu)


def get_elman_recurrence(nonlinearity: str) -> Recurrence:
    """Return the recurrence of `RNN` and `RNNCell`."""
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', but is {nonlinearity!r}")
    return _TANH_RECURRENCE if nonlinearity == "tanh" else _RELU_RECURRENCE


def validate_state(caller_name: str, hx: Any, shapes: list[Shape], x: Value) -> State:
    """Return the initial state in the dtype of `x`: `hx`, or zeros if that is None."""
    if hx is None:
        return tuple([as_value(np.zeros(shape), x.dtype) for shape in shapes])
    if len(shapes) == 2 and not (isinstance(hx, tuple | list) and len(hx) == 2):
        raise TypeError(
            f"{caller_name} expects hx to be a pair (h, c), but it is of type {type(hx).__name__}"
        )
    if len(shapes) == 1 and isinstance(hx, tuple) and any(hasattr(h, "shape") for h in hx):
        raise TypeError(
            f"{caller_name} expects hx to be one array, but it is a tuple. Only an LSTM has a "
            "state (h, c)."
        )
    state = tuple([as_value(part, x.dtype) for part in (hx if len(shapes) == 2 else [hx])])
    for name, part, shape in zip("hc", state, shapes, strict=False):
        if part.shape != shape:
            raise ValueError(
                f"{caller_name} expects the initial {name} to have shape {shape} for this input, "
                f"but it has shape {part.shape}"
            )
    return state
