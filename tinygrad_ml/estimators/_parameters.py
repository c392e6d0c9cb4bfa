"""The arguments that MLPClassifier and MLPRegressor share."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator

from tinygrad_ml import nn
from tinygrad_ml.pickling import StablePickle

_CHOICES: dict[str, tuple[Any, ...]] = {
    "activation": ("relu", "tanh", "logistic", "identity"),
    "solver": ("adam", "sgd", "lbfgs"),
    "learning_rate": ("constant", "invscaling", "adaptive"),
    "preprocess": ("auto", True, False, None),
}
_POSITIVE_INTEGERS = ("max_iter", "max_fun")
_POSITIVE = ("learning_rate_init", "epsilon", "n_iter_no_change")
_NON_NEGATIVE = ("alpha", "power_t", "tol")
_FRACTIONS = ("momentum", "validation_fraction", "beta_1", "beta_2", "dropout")


@dataclass(repr=False, eq=False)
class NetworkParameters(StablePickle, BaseEstimator):
    """scikit-learn's arguments with its defaults, followed by four of our own."""

    hidden_layer_sizes: int | Iterable[int] = (100,)
    activation: str = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 1e-4
    batch_size: int | Literal["auto"] = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 1e-3
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int = 10
    max_fun: int = 15000
    dropout: float = 0.0
    preprocess: bool | Literal["auto"] | None = "auto"
    categorical_features: Any = None
    dtype: DTypeLike = "auto"

    if TYPE_CHECKING:  # fitted attributes, which the dataclass must not take for arguments
        network_: nn.MLP = field(init=False)
        loss_curve_: list[float] = field(init=False)
        validation_scores_: list[float] | None = field(init=False)
        t_: int = field(init=False)

    def _get_hidden_widths(self) -> list[int]:
        sizes = self.hidden_layer_sizes
        return list(sizes) if isinstance(sizes, Iterable) else [sizes]

    def _get_architecture(self) -> dict[str, Any]:
        """Return the parameters that cannot change once the network exists."""
        sizes = tuple(self._get_hidden_widths())
        return {"hidden_layer_sizes": sizes, "activation": self.activation, "dropout": self.dropout}

    def _validate_parameters(self) -> None:
        for name, choices in _CHOICES.items():
            self._check_parameter(name, getattr(self, name) in choices, f"one of {choices}")
        for name in _POSITIVE_INTEGERS:
            self._check_parameter(
                name, _is_positive_integer(getattr(self, name)), "an integer >= 1"
            )
        for name in _POSITIVE:
            self._check_parameter(name, self._get_real_parameter(name) > 0, "a number > 0")
        for name in _NON_NEGATIVE:
            self._check_parameter(name, self._get_real_parameter(name) >= 0, "a number >= 0")
        for name in _FRACTIONS:
            self._check_parameter(name, 0 <= self._get_real_parameter(name) < 1, "in [0, 1)")
        size = self.batch_size
        self._check_parameter(
            "batch_size", size == "auto" or _is_positive_integer(size), '"auto" or an integer >= 1'
        )
        are_widths_valid = all(map(_is_positive_integer, self._get_hidden_widths()))
        self._check_parameter("hidden_layer_sizes", are_widths_valid, "integers >= 1")
        if self.solver == "lbfgs":
            self._check_parameter(
                "dropout", not self.dropout, "0 for lbfgs, which needs a deterministic loss"
            )
        if not self.preprocess:
            is_unset = self.categorical_features is None
            self._check_parameter("categorical_features", is_unset, "None unless preprocess is on")

    def _get_real_parameter(self, name: str) -> float:
        value = getattr(self, name)
        return float(value) if isinstance(value, Real) else math.nan

    def _check_parameter(self, name: str, is_valid: bool, requirement: str) -> None:
        if not is_valid:
            raise ValueError(f"{name} must be {requirement}, got {getattr(self, name)!r}.")


def _is_positive_integer(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 1
