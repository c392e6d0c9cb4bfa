"""micrograd's networks: one scalar Value for each weight, so that each can be drawn.

They are for teaching and for graph drawings. `nn.MLP` computes the same with arrays, far faster.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tinygrad_ml.engine.core.operands import as_operand
from tinygrad_ml.engine.random import uniform
from tinygrad_ml.engine.value import Value
from tinygrad_ml.nn.activations import ACTIVATIONS_BY_NAME, ActivationName, check_activation_name
from tinygrad_ml.nn.checks import validate_integer
from tinygrad_ml.nn.module import Module, Parameter

__all__ = ["MLP", "Layer", "Module", "Neuron"]

type Activation = ActivationName | Callable[[Value], Value]


class Neuron(Module):
    """Computes activation(w · x + b).

    Args:
        nin: The number of inputs.
        nonlin: False omits the activation.
        activation: A function, or one of the names that `nn.MLP` takes.

    Attributes:
        w: A list of `nin` scalar weights, initially uniform in [-1, 1).
        b: The scalar bias, initially 0.

    Raises:
        ValueError: If a size is below 1, or `activation` is unknown.

    >>> from tinygrad_ml.nn.scalar import Neuron
    >>> neuron = Neuron(2, activation="tanh")
    >>> neuron([1.0, -2.0]).op, len(neuron.parameters())
    ('tanh', 3)
    """

    is_scalar_network = True  # tells `viz` to pass a list with one entry per input

    def __init__(self, nin: int, nonlin: bool = True, *, activation: Activation = "relu") -> None:
        self.activation = _resolve_activation(activation)
        self.nonlin = nonlin
        self.w = [
            Parameter(2 * u - 1) for u in uniform((validate_integer("nin", nin),), float).tolist()
        ]
        self.b = Parameter(0.0)

    def forward(self, x: Any) -> Value:
        """Compute the output for one row.

        Args:
            x: `nin` numbers or scalar Values.

        Returns:
            A scalar Value.

        Raises:
            ValueError: If `x` is a batch of rows, or has another length.
        """
        inputs = _as_input_list(x)
        if len(inputs) != len(self.w):
            raise ValueError(
                f"this neuron takes one row of {len(self.w)} inputs, but got {len(inputs)}. "
                "For several rows write [model(row) for row in rows]."
            )
        total = sum(map(operator.mul, self.w, inputs, strict=True), self.b)
        return self.activation(total) if self.nonlin else total

    def __repr__(self) -> str:
        name = getattr(self.activation, "__name__", type(self.activation).__name__)
        prefix = (
            {"relu": "ReLU"}.get(name, name[:1].upper() + name[1:]) if self.nonlin else "Linear"
        )
        return f"{prefix}Neuron({len(self.w)})"


class Layer(Module):
    """Applies `nout` neurons to the same inputs.

    Args:
        nin: The number of inputs.
        nout: The number of neurons.
        nonlin: False omits the activation.
        activation: A function, or one of the names that `nn.MLP` takes.

    Attributes:
        neurons: The list of `Neuron`s.

    Raises:
        ValueError: If a size is below 1, or `activation` is unknown.

    >>> from tinygrad_ml.nn.scalar import Layer
    >>> Layer(3, 2)
    Layer of [ReLUNeuron(3), ReLUNeuron(3)]
    """

    def __init__(
        self, nin: int, nout: int, nonlin: bool = True, *, activation: Activation = "relu"
    ) -> None:
        count = validate_integer("nout", nout)
        self.neurons = [Neuron(nin, nonlin, activation=activation) for _ in range(count)]

    def forward(self, x: Any) -> Value | list[Value]:
        """Compute the output for one row.

        Args:
            x: `nin` numbers or scalar Values.

        Returns:
            A list of `nout` scalar Values, or the Value itself if `nout` is 1.

        Raises:
            ValueError: If `x` is a batch of rows, or has another length.
        """
        inputs = _as_input_list(x)
        outputs = [neuron(inputs) for neuron in self.neurons]
        return outputs[0] if len(outputs) == 1 else outputs

    def __repr__(self) -> str:
        return f"Layer of {self.neurons}"


class MLP(Module):
    """A sequence of `Layer`s, of which the last has no activation.

    Args:
        nin: The number of inputs.
        nouts: The number of neurons in each layer.
        activation: A function, or one of the names that `nn.MLP` takes.

    Attributes:
        layers: The list of `Layer`s.

    Raises:
        ValueError: If `nouts` is empty, a size is below 1, or `activation` is unknown.

    >>> from tinygrad_ml.nn.scalar import MLP
    >>> model = MLP(2, [16, 16, 1])
    >>> model([0.5, -1.0]).backward()
    >>> len(model.parameters())
    337
    """

    def __init__(self, nin: int, nouts: Iterable[int], *, activation: Activation = "relu") -> None:
        widths = [nin, *nouts]
        if len(widths) < 2:
            raise ValueError("nouts is empty: pass each layer's width, as in MLP(2, [16, 1])")
        self.layers = [
            Layer(widths[i - 1], widths[i], i < len(widths) - 1, activation=activation)
            for i in range(1, len(widths))
        ]

    def forward(self, x: Any) -> Value | list[Value]:
        """Compute the output for one row.

        Args:
            x: `nin` numbers or scalar Values.

        Returns:
            A list of `nouts[-1]` scalar Values, or the Value itself if there is one.

        Raises:
            ValueError: If `x` is a batch of rows, or has another length.
        """
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = layer(x if isinstance(x, list) else [x])
        return x

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __repr__(self) -> str:
        return f"MLP of {self.layers}"


def _resolve_activation(activation: Activation) -> Callable[[Value], Value]:
    if callable(activation):
        return activation
    check_activation_name(activation)
    return getattr(Value, activation, None) or ACTIVATIONS_BY_NAME[activation]()


def _as_input_list(x: Any) -> Sequence[Any]:
    """Return one row of inputs as a list. A layer of one neuron outputs a single Value."""
    if type(x) is list and x and isinstance(x[0], Value):
        return x  # of any shape: `plot_boundary` passes a whole column as each input
    if type(x) is not list:
        x = (
            [x]
            if getattr(x, "shape", None) == () or isinstance(x, int | float)
            else _list_entries(x)
        )
    if x and (isinstance(x[0], (list, tuple)) or getattr(x[0], "shape", ())):
        raise ValueError(
            f"a scalar network takes one row at a time, but got {len(x)} rows. "
            "Write [model(row) for row in rows], or use nn.MLP."
        )
    return x


def _list_entries(x: Any) -> list[Any]:
    return list(as_operand(x) if hasattr(x, "shape") else x)  # a data frame lists its names
