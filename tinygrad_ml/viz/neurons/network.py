"""A fully connected network as plain arrays."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tinygrad_ml.viz.formatting import format_subscript

COLUMN_LETTERS = "xhkmnpqrsuvc"  # of the inputs and of each hidden layer
MAX_LAYER_COUNT = len(COLUMN_LETTERS)


@dataclass
class DenseLayer:
    """One layer, `a = activation(z)` with `z = weight @ inputs + bias`. None is not drawn.

    Attributes:
        weight: Shape `(units, inputs)`, like `weight_grad`.
        bias: Shape `(units,)`, like `bias_grad` and every array after it.
        activation: The name of the activation function, or "" for a linear layer.
        pre_activations: z for one example.
        activations: a for that example.
        deltas: The gradient with respect to z.
        slopes: The derivative of the activation function at z.
    """

    weight: Any
    bias: Any = None
    activation: str = ""
    weight_grad: Any = None
    bias_grad: Any = None
    pre_activations: Any = None
    activations: Any = None
    deltas: Any = None
    slopes: Any = None


class WeightIndex(NamedTuple):
    layer: int
    unit: int
    input: int | None  # None for the bias


@dataclass
class Network:
    """The layers of a network, and optionally one example's inputs, of shape `(inputs,)`."""

    layers: list[DenseLayer]
    inputs: Any = None
    input_labels: list[str | None] = field(default_factory=list)
    loss_name: str = "L"
    notes: list[str] = field(default_factory=list)
    selection: WeightIndex | None = None  # a weight to highlight

    def __post_init__(self) -> None:
        if len(self.layers) > MAX_LAYER_COUNT:
            raise ValueError(
                f'detail="neurons" draws at most {MAX_LAYER_COUNT} layers, but the network has '
                f'{len(self.layers)}. Use detail="modules", or draw a slice such as model[:6].'
            )

    def get_unit_name(self, column: int, unit: int) -> str:
        """Return a unit's name, such as `h₂`. Column 0 holds the inputs."""
        if column == 0 and self.input_labels and (label := self.input_labels[unit]):
            return label
        prefix = "y" if column == len(self.layers) else COLUMN_LETTERS[column]
        return prefix + format_subscript(unit + 1)

    def get_activations(self, column: int) -> Any:
        return self.layers[column - 1].activations if column else self.inputs


def make_structure_error(reason: str) -> ValueError:
    return ValueError(
        f'detail="neurons" draws a chain of fully connected layers, but {reason}. '
        'Use detail="modules" or the default detail for other networks.'
    )


def validate_example(example: int, example_count: int) -> int:
    """Return `example` as a non-negative index."""
    if not -example_count <= example < example_count:
        raise IndexError(f"example={example} is out of range for a batch of {example_count}")
    return example % example_count
