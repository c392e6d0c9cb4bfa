"""Sequences of layers, and the layers that reshape."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, Self, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn.activations import (
    ACTIVATIONS_BY_NAME,
    ActivationName,
    Lambda,
    check_activation_name,
)
from tinygrad_ml.nn.checks import validate_fraction, validate_integer
from tinygrad_ml.nn.dropout import Dropout
from tinygrad_ml.nn.linear import Linear
from tinygrad_ml.nn.module import Module

type Layer = Callable[[Any], Any]  # inner layers may exchange any object, such as a tuple


class Sequential(Module):
    """Applies layers in order. It can be indexed, sliced and iterated.

    Args:
        *layers: Modules or functions of one argument, or one dict of them by name.

    Attributes:
        layers: The list of modules. Their parameters are named by index, as in "0.weight", unless
            the layer has a name, which is then an attribute too.

    Raises:
        TypeError: If a layer is a class, or is not callable.

    >>> from tinygrad_ml import nn
    >>> model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    >>> list(model.state_dict())
    ['0.weight', '0.bias', '2.weight', '2.bias']
    """

    _layer_indices: frozendict[str, int] = frozendict()  # of the layers that have names

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        self.layers: list[Module] = []
        if len(layers) == 1 and isinstance(layers[0], Mapping) and not callable(layers[0]):
            for name, layer in layers[0].items():
                self.add_module(name, _as_module(layer))
        else:
            self.layers += map(_as_module, layers)

    def forward(self, x: ArrayLike) -> Value:
        """Pass each layer's output to the next.

        Args:
            x: The first layer's input.

        Returns:
            The last layer's output.
        """
        output: Any = x
        for layer in self.layers:
            try:
                output = layer(output)
            except TypeError as error:
                if isinstance(output, tuple):
                    error.add_note(
                        f"{type(layer).__name__} received a tuple. To pass on only the output of "
                        "a recurrent layer, put `lambda result: result[0]` after it."
                    )
                raise
        return output

    def append(self, layer: Layer) -> Self:
        """Add a layer at the end.

        Args:
            layer: A module or a function of one argument.

        Returns:
            This module.

        Raises:
            TypeError: If `layer` is a class, or is not callable.
        """
        self.layers.append(_as_module(layer))
        return self

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a layer at the end, or replace the one that has this name.

        Args:
            name: The prefix of its parameters' names.
            module: The layer.

        Raises:
            KeyError: If `name` is empty, contains a dot, or names another attribute.
        """
        layer = _as_module(module)
        indices = {key: index for index, key in enumerate(self._list_layer_names())}
        self._check_member_name(name, name in indices)
        if name not in indices:
            self.append(layer)
        self._layer_indices |= {name: indices.get(name, len(indices))}
        setattr(self, name, layer)

    def __setattr__(self, name: str, content: Any) -> None:
        if name in self._layer_indices:
            self.layers[self._layer_indices[name]] = content = _as_module(content)
        super().__setattr__(name, content)

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Module]:
        return iter(self.layers)

    @overload
    def __getitem__(self, index: int) -> Any: ...  # Any, so that `model[0].weight` type-checks
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self.layers[index]
        if not self._layer_indices:
            return Sequential(*self.layers[index])
        return Sequential(
            dict(zip(self._list_layer_names()[index], self.layers[index], strict=True))
        )

    def __setitem__(self, index: int, layer: Layer) -> None:
        self.layers[index] = _as_module(layer)
        if (name := self._list_layer_names()[index]) in self._layer_indices:
            setattr(self, name, self.layers[index])

    def _list_layer_names(self) -> list[str]:
        names = {index: name for name, index in self._layer_indices.items()}
        return [names.get(index, str(index)) for index in range(len(self.layers))]

    def _list_members(self) -> Iterable[tuple[Any, Any]]:
        others = [pair for pair in super()._list_members() if pair[0] != "layers"]
        if not self._layer_indices:
            return [*enumerate(self.layers), *others]
        others = [pair for pair in others if pair[0] not in self._layer_indices]
        return [*zip(self._list_layer_names(), self.layers, strict=True), *others]


class MLP(Sequential):
    """A multilayer perceptron: `Linear` layers, with an activation after all but the last.

    It maps shape (..., nin) to (..., nouts[-1]).

    Args:
        nin: The number of input features.
        nouts: The number of output features of each layer.
        activation: A function, or one of "relu", "leaky_relu", "gelu", "tanh", "sigmoid",
            "softplus" and "identity".
        dropout: If positive, a `Dropout` with this probability follows each activation.
        dtype: The dtype of the parameters, float32 or float64. Inputs are cast to it.

    Raises:
        ValueError: If `nouts` is empty, `activation` is unknown or `dropout` is outside [0, 1].

    >>> from tinygrad_ml import nn
    >>> nn.MLP(64, [32, 10])
    MLP()                                           2,410 parameters
      (0): Linear(in_features=64, out_features=32)  2,080 parameters
      (1): ReLU()
      (2): Linear(in_features=32, out_features=10)  330 parameters
    """

    def __init__(
        self,
        nin: int,
        nouts: int | Iterable[int],
        *,
        activation: ActivationName | Layer = "relu",
        dropout: float = 0.0,
        dtype: DTypeLike = np.float32,
    ) -> None:
        widths: list[Any] = [nouts] if isinstance(nouts, int | Integral) else list(nouts)
        if not widths:
            raise ValueError("nouts is empty: pass each layer's width, as in MLP(64, [32, 10])")
        if isinstance(activation, str):
            check_activation_name(activation)
        validate_fraction("dropout", dropout)
        super().__init__(Linear(nin, widths[0], dtype=dtype))
        for in_features, out_features in zip(widths, widths[1:], strict=False):
            self.append(
                ACTIVATIONS_BY_NAME[activation]() if isinstance(activation, str) else activation
            )
            if dropout:
                self.append(Dropout(dropout))
            self.append(Linear(in_features, out_features, dtype=dtype))


class Flatten(Module):
    """Merges consecutive axes into one: by default, all but the batch axis.

    Args:
        start_dim: The first axis to merge.
        end_dim: The last axis to merge.

    >>> import numpy as np
    >>> from tinygrad_ml import nn
    >>> nn.Flatten()(np.zeros((5, 3, 4))).shape
    (5, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: ArrayLike) -> Value:
        """Reshape `x`.

        Args:
            x: Shape (..., d_start, ..., d_end, ...).

        Returns:
            Shape (..., d_start * ... * d_end, ...).

        Raises:
            ValueError: If an axis is out of range, or `start_dim` is after `end_dim`.
        """
        x = as_value(x)
        start = normalize_axis_index(self.start_dim, x.ndim, "Flatten's start_dim")
        stop = normalize_axis_index(self.end_dim, x.ndim, "Flatten's end_dim") + 1
        if start >= stop:
            raise ValueError(
                f"Flatten's start_dim={self.start_dim} is after its end_dim={self.end_dim} "
                f"for shape {x.shape}"
            )
        return p.reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


class Unflatten(Module):
    """Splits one axis into several.

    Args:
        dim: The axis to split.
        unflattened_size: The lengths of the new axes. One may be -1, to be inferred.
    """

    _repr_attributes = ("dim", "unflattened_size")

    def __init__(self, dim: int, unflattened_size: Iterable[int]) -> None:
        self.dim = dim
        self.unflattened_size = tuple(
            validate_integer("unflattened_size", size, -1) for size in unflattened_size
        )

    def forward(self, x: ArrayLike) -> Value:
        """Reshape `x`."""
        x = as_value(x)
        axis = normalize_axis_index(self.dim, x.ndim, "Unflatten's dim")
        return x.reshape(*x.shape[:axis], *self.unflattened_size, *x.shape[axis + 1 :])


def _as_module(layer: Any) -> Module:
    if isinstance(layer, Module):
        return layer
    if isinstance(layer, type):
        raise TypeError(f"got the class {layer.__name__}, not a layer: write {layer.__name__}()")
    if not callable(layer):
        raise TypeError(
            f"a layer must be a module or a function, but got {type(layer).__name__}. "
            "For a list of layers write Sequential(*layers)."
        )
    return Lambda(layer)
