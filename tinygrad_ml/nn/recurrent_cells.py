"""One time step of a recurrent network, for loops that the user writes."""

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.tape.metadata import mark_call_scope
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.checks import check_features, validate_integer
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


class _RecurrentCell(Module):
    _repr_attributes: tuple[str, ...] = ("input_size", "hidden_size")

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: DTypeLike = np.float32
    ) -> None:
        self.input_size = validate_integer("input_size", input_size)
        self.hidden_size = validate_integer("hidden_size", hidden_size)
        self.bias = bias
        weights = self._get_recurrence().create_weights(input_size, hidden_size, bias, 0, dtype)
        self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, _ = weights

    def _get_recurrence(self) -> Recurrence:
        raise NotImplementedError

    def _advance_state(self, input: ArrayLike, hx: Any, state_count: int) -> State:
        name, recurrence = type(self).__name__, self._get_recurrence()
        x = as_value(input, self.weight_ih.dtype)
        if x.ndim not in (1, 2):
            raise ValueError(
                f"{name} expects shape (batch, input_size) or (input_size,), but the input has "
                f"shape {x.shape}. For a whole sequence, use nn.{name.removesuffix('Cell')}."
            )
        check_features(name, x, self.input_size)
        state = validate_state(name, hx, [(*x.shape[:-1], self.hidden_size)] * state_count, x)
        weights = Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        h, *others = recurrence.advance_state(recurrence.project_input(x, weights), state, weights)
        operation, inputs = f"{recurrence.name}_cell", [x] if hx is None else [x, *state]
        if not others:
            return (mark_call_scope(h, operation, [*inputs, weights]),)
        c = p.cast(others[0], h.dtype)  # a node of its own, since h is computed from c
        self._mark_results(operation, {"h": h, "c": c}, inputs, [weights])
        return h, c


class _SingleStateCell(_RecurrentCell):
    def forward(self, input: ArrayLike, hx: ArrayLike | None = None) -> Value:
        """Advance the state by one step.

        Args:
            input: Shape (batch, input_size) or (input_size,).
            hx: The state h, of shape (batch, hidden_size) or (hidden_size,). By default zeros.

        Returns:
            The next h.

        Raises:
            ValueError: If a shape does not match.
        """
        return self._advance_state(input, hx, 1)[0]


class RNNCell(_SingleStateCell):
    """One step of `RNN`. Its parameters have the same names, without the suffix `_l0`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of h.
        bias: Whether to add learned biases.
        nonlinearity: "tanh" or "relu".
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Raises:
        ValueError: If a size is below 1, or `nonlinearity` is unknown.
    """

    _repr_attributes = ("input_size", "hidden_size", "nonlinearity")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias, dtype=dtype)

    def _get_recurrence(self) -> Recurrence:
        return get_elman_recurrence(self.nonlinearity)


class GRUCell(_SingleStateCell):
    """One step of `GRU`. Its parameters have the same names, without the suffix `_l0`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of h.
        bias: Whether to add learned biases.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.
    """

    def _get_recurrence(self) -> Recurrence:
        return GRU_RECURRENCE


class LSTMCell(_RecurrentCell):
    """One step of `LSTM`. Its parameters have the same names, without the suffix `_l0`.

    Args:
        input_size: The number of input features.
        hidden_size: The number of features of h and of c.
        bias: Whether to add learned biases.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    >>> import numpy as np
    >>> from tinygrad_ml import nn
    >>> h, c = nn.LSTMCell(3, 8)(np.ones((2, 3)))
    >>> h.shape, c.shape
    ((2, 8), (2, 8))
    """

    def _get_recurrence(self) -> Recurrence:
        return LSTM_RECURRENCE

    def forward(
        self, input: ArrayLike, hx: tuple[ArrayLike, ArrayLike] | None = None
    ) -> tuple[Value, Value]:
        """Advance the state by one step.

        Args:
            input: Shape (batch, input_size) or (input_size,).
            hx: The state `(h, c)`, each of shape (batch, hidden_size) or (hidden_size,). By
                default zeros.

        Returns:
            The next `(h, c)`.

        Raises:
            TypeError: If `hx` is not a pair.
            ValueError: If a shape does not match.
        """
        h, c = self._advance_state(input, hx, 2)
        return h, c
