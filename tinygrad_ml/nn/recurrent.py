"""Recurrent layers over whole sequences: stacked, bidirectional and padded."""

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine import ops
from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import Array, ArrayLike
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import validate_fraction, validate_integer
from tinygrad_ml.nn.dropout import dropout
from tinygrad_ml.nn.module import Module
from tinygrad_ml.nn.recurrences import (
    GRU_RECURRENCE,
    LSTM_RECURRENCE,
    Recurrence,
    State,
    Weights,
    get_elman_recurrence,
    validate_state,
)
from tinygrad_ml.nn.utils.rnn import PackedSequence, make_length_mask


class _RecurrentLayer(Module):
    _repr_attributes = ("input_size", "hidden_size", "num_layers", "batch_first", "bidirectional")
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.input_size = validate_integer("input_size", input_size)
        self.hidden_size = validate_integer("hidden_size", hidden_size)
        self.num_layers = validate_integer("num_layers", num_layers)
        for name, flag in {"bias": bias, "batch_first": batch_first}.items():
            if not isinstance(flag, bool | np.bool):  # as after RNN's positional `nonlinearity`
                raise TypeError(f"{name} must be True or False, but is {flag!r}")
        self.bias, self.batch_first, self.bidirectional = bias, batch_first, bidirectional
        self.dropout = validate_fraction("dropout", dropout)
        for layer_index in range(num_layers):
            for suffix in self._list_suffixes(layer_index):
                weights = self._get_recurrence().create_weights(
                    input_size, hidden_size, bias, self.proj_size, dtype
                )
                for name, weight in weights._asdict().items():
                    if weight is not None:
                        setattr(self, name + suffix, weight)
            input_size = (2 if bidirectional else 1) * (self.proj_size or hidden_size)

    def flatten_parameters(self) -> None:
        """Do nothing. In PyTorch this arranges the weights for a GPU."""

    def _get_recurrence(self) -> Recurrence:
        raise NotImplementedError

    def _list_suffixes(self, layer_index: int) -> list[str]:
        """Return the suffix of the parameter names in each direction."""
        suffix = f"_l{layer_index}"
        return [suffix, f"{suffix}_reverse"] if self.bidirectional else [suffix]

    def _get_weights(self, suffix: str) -> Weights:
        weights: list[Any] = [getattr(self, name + suffix, None) for name in Weights._fields]
        return Weights(*weights)

    def _run(
        self, input: Any, hx: Any, lengths: ArrayLike | None, state_sizes: list[int]
    ) -> tuple[Any, State]:
        is_packed = isinstance(input, PackedSequence)
        if is_packed and lengths is not None:
            raise TypeError("lengths must be None if the input is a PackedSequence, which has them")
        x = as_value(input.padded if is_packed else input, self._get_weights("_l0")[0].dtype)
        swaps_axes = self.batch_first and x.ndim == 3 and not is_packed
        self._check_input_shape(x, 1 if swaps_axes else 0)
        steps = x.swapaxes(0, 1) if swaps_axes else x
        cell_count = self.num_layers * (2 if self.bidirectional else 1)
        shapes = [(cell_count, *steps.shape[1:-1], size) for size in state_sizes]
        state = validate_state(type(self).__name__, hx, shapes, x)
        lengths = input.lengths if is_packed else lengths
        mask = None if lengths is None else make_length_mask(lengths, len(steps), steps.shape[1:-1])
        output, final_state = self._run_layers(steps, state, mask)
        output = output.swapaxes(0, 1) if swaps_axes else output
        suffixes = [suffix for k in range(self.num_layers) for suffix in self._list_suffixes(k)]
        self._mark_results(
            self._get_recurrence().name,
            dict(zip(("output", "h_n", "c_n"), (output, *final_state), strict=False)),
            [x] if hx is None else [x, *state],
            [*map(self._get_weights, suffixes)],
        )
        return PackedSequence(output, input.lengths) if is_packed else output, final_state

    def _run_layers(self, x: Value, state: State, mask: Array | None) -> tuple[Value, State]:
        """Return the last layer's output and each cell's final state, for time-major `x`."""
        final_states: list[State] = []
        if mask is not None:
            x = p.where(mask, x, 0.0)  # NaN padding must not reach the gradient of `weight_ih`
        for layer_index in range(self.num_layers):
            if layer_index:
                x = dropout(x, self.dropout, self.training)
            outputs = []
            for direction, suffix in enumerate(self._list_suffixes(layer_index)):
                initial_state = tuple([part[len(final_states)] for part in state])
                final_state, output = self._get_recurrence().scan_sequence(
                    x, initial_state, self._get_weights(suffix), mask, reverse=direction == 1
                )
                final_states.append(final_state)
                outputs.append(output)
            x = ops.concatenate(outputs, -1) if self.bidirectional else outputs[0]
        output = x if mask is None else p.where(mask, x, 0.0)
        return output, tuple([ops.stack(parts) for parts in zip(*final_states, strict=True)])

    def _check_input_shape(self, x: Value, length_axis: int) -> None:
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or not x.shape[length_axis]:
            axes = "batch, length" if self.batch_first else "length, batch"
            raise ValueError(
                f"{type(self).__name__} with batch_first={self.batch_first} expects shape ({axes}, "
                f"{self.input_size}) or (length, {self.input_size}), with a length of at least 1, "
                f"but the input has shape {x.shape}"
            )


class _SingleStateLayer(_RecurrentLayer):
    def forward(
        self,
        input: ArrayLike | PackedSequence,
        hx: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
    ) -> tuple[Any, Value]:
        """Run over N sequences of L steps, or over one without a batch axis, in D directions.

        Args:
            input: Shape (L, N, input_size), (N, L, input_size) if `batch_first`, or packed.
            hx: The initial h, of shape (D * num_layers, N, hidden_size). By default zeros.
            lengths: Integers from 0 to L, of shape (N,). The steps after a sequence's length are
                padding: they leave its state unchanged, and their output is zero.

        Returns:
            `(output, h_n)`. `output` is the last layer's h at each step, in the layout of `input`
            with D * hidden_size features. `h_n` is the final h, in the shape of `hx`.

        Raises:
            ValueError: If a shape does not match, or a length is out of range.
        """
        output, (h,) = self._run(input, hx, lengths, [self.hidden_size])
        return output, h


class RNN(_SingleStateLayer):
    """An Elman network: h' = tanh(x W_ihᵀ + b_ih + h W_hhᵀ + b_hh) at each step.

    Layer k has the parameters `weight_ih_lk`, `weight_hh_lk`, `bias_ih_lk` and `bias_hh_lk`, and
    the same with `_reverse` for its second direction. All start uniform within
    ±1 / sqrt(hidden_size).

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of h.
        num_layers: The number of stacked layers.
        nonlinearity: "tanh" or "relu".
        bias: Whether to add learned biases.
        batch_first: Whether sequences are (batch, length, features), not (length, batch, features).
            It does not affect the state.
        dropout: The dropout probability between layers, in train mode.
        bidirectional: Whether each layer also runs from the last step to the first.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Raises:
        ValueError: If a size is below 1, or `nonlinearity` is unknown.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.nonlinearity = nonlinearity
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options, dtype=dtype)

    def _get_recurrence(self) -> Recurrence:
        return get_elman_recurrence(self.nonlinearity)


class GRU(_SingleStateLayer):
    """A gated recurrent unit: h' = (1 - z) n + z h at each step.

    With x W_ihᵀ + b_ih split into (a_r, a_z, a_n) and h W_hhᵀ + b_hh into (u_r, u_z, u_n), the
    gates are r = σ(a_r + u_r) and z = σ(a_z + u_z), and n = tanh(a_n + r u_n). The parameters are
    named and initialised as in `RNN`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of h.
        num_layers: The number of stacked layers.
        bias: Whether to add learned biases.
        batch_first: Whether sequences are (batch, length, features), not (length, batch, features).
            It does not affect the state.
        dropout: The dropout probability between layers, in train mode.
        bidirectional: Whether each layer also runs from the last step to the first.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.
    """

    def _get_recurrence(self) -> Recurrence:
        return GRU_RECURRENCE


class LSTM(_RecurrentLayer):
    """A long short-term memory: c' = σ(f) c + σ(i) tanh(g) and h' = σ(o) tanh(c') at each step.

    (i, f, g, o) are the quarters of x W_ihᵀ + b_ih + h W_hhᵀ + b_hh. The parameters are named and
    initialised as in `RNN`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of c, and of h without a projection.
        num_layers: The number of stacked layers.
        bias: Whether to add learned biases.
        batch_first: Whether sequences are (batch, length, features), not (length, batch, features).
            It does not affect the state.
        dropout: The dropout probability between layers, in train mode.
        bidirectional: Whether each layer also runs from the last step to the first.
        proj_size: If positive, `weight_hr_lk` projects h' to this many features.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Raises:
        ValueError: If a size is below 1, or `proj_size` is not below `hidden_size`.

    >>> import numpy as np
    >>> from tinygrad_ml import nn
    >>> lstm = nn.LSTM(3, 8, batch_first=True, bidirectional=True)
    >>> output, (h_n, c_n) = lstm(np.ones((4, 5, 3)), lengths=np.array([5, 2, 1, 3]))
    >>> output.shape, h_n.shape
    ((4, 5, 16), (2, 4, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.proj_size = validate_integer("proj_size", proj_size, 0)
        if proj_size >= validate_integer("hidden_size", hidden_size):
            raise ValueError(f"proj_size={proj_size} must be below hidden_size={hidden_size}")
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options, dtype=dtype)

    def _get_recurrence(self) -> Recurrence:
        return LSTM_RECURRENCE

    def forward(
        self,
        input: ArrayLike | PackedSequence,
        hx: tuple[ArrayLike, ArrayLike] | None = None,
        *,
        lengths: ArrayLike | None = None,
    ) -> tuple[Any, tuple[Value, Value]]:
        """Run over N sequences of L steps, or over one without a batch axis, in D directions.

        H is `proj_size` if that is positive, and otherwise `hidden_size`.

        Args:
            input: Shape (L, N, input_size), (N, L, input_size) if `batch_first`, or packed.
            hx: The initial `(h, c)`, of shapes (D * num_layers, N, H) and
                (D * num_layers, N, hidden_size). By default zeros.
            lengths: Integers from 0 to L, of shape (N,). The steps after a sequence's length are
                padding: they leave its state unchanged, and their output is zero.

        Returns:
            `(output, (h_n, c_n))`. `output` is the last layer's h at each step, in the layout of
            `input` with D * H features. `(h_n, c_n)` is the final state, in the shapes of `hx`.

        Raises:
            TypeError: If `hx` is not a pair.
            ValueError: If a shape does not match, or a length is out of range.
        """
        state_sizes = [self.proj_size or self.hidden_size, self.hidden_size]
        output, (h, c) = self._run(input, hx, lengths, state_sizes)
        return output, (h, c)
