"""The Muon optimiser, whose update is not elementwise."""

import math
from functools import partial
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.types import Shape
from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.optimizer import Optimizer, Params
from tinygrad_ml.optim.param_groups import Options, make_option_property, read_option
from tinygrad_ml.optim.validators import validate_choice, validate_count, validate_flag

_LR_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")


def _validate_adjustment(name: str, value: Any) -> str:
    return validate_choice(name, value, _LR_ADJUSTMENTS) or "original"  # a checkpoint has no None


def _validate_coefficients(name: str, value: Any) -> tuple[float, ...]:
    if np.shape(value) != (3,) or not np.isfinite(value).all():
        raise ValueError(f"{name} must be three finite numbers, but is {value!r}")
    return tuple(map(float, value))


class Muon(Optimizer):
    """Momentum whose update is made nearly orthogonal, for the weight matrices of hidden layers.

    Give biases, embeddings and the output layer to another optimiser. The Newton-Schulz iteration
    runs in the parameter's dtype; PyTorch rounds it to bfloat16.

    Args:
        params: The leaf Values to update, each with two axes, or parameter groups.
        lr: The learning rate.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.
        momentum: The decay rate of the gradient's running mean.
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: (a, b, c). An iteration maps each singular value s to as + bs³ + cs⁵.
        eps: The lower bound of the norm by which the update is divided first.
        ns_steps: The number of iterations.
        adjust_lr_fn: The factor of `lr` for m rows and n columns. None or "original":
            sqrt(max(1, m / n)); "match_rms_adamw": 0.2 sqrt(max(m, n)); "spectral_unclamped":
            sqrt(m / n).

    Raises:
        TypeError: If `params` holds anything but Values or groups.
        ValueError: If a parameter is no matrix or no leaf, or a hyperparameter is out of range.

    >>> from tinygrad_ml import Value, optim
    >>> w = Value([[0.0, 0.0], [0.0, 0.0]])
    >>> w.grad = [[-100.0, 0.0], [0.0, -1.0]]
    >>> optim.Muon([w], lr=1.0).step()
    >>> w.data.diagonal().round(1)
    array([0.7, 0.7])
    """

    _validators = frozendict(
        lr=validate_nonnegative,
        weight_decay=validate_nonnegative,
        momentum=validate_nonnegative,
        nesterov=validate_flag,
        ns_coefficients=_validate_coefficients,
        eps=validate_nonnegative,
        ns_steps=partial(validate_count, minimum=0),
        adjust_lr_fn=_validate_adjustment,
    )
    _buffer_names = ("grad_mean",)

    weight_decay: float = make_option_property("weight_decay")
    momentum: float = make_option_property("momentum")
    nesterov: bool = make_option_property("nesterov")
    ns_coefficients: tuple[float, float, float] = make_option_property("ns_coefficients")
    eps: float = make_option_property("eps")
    ns_steps: int = make_option_property("ns_steps")
    adjust_lr_fn: str | None = make_option_property("adjust_lr_fn")
    grad_mean: list[Value]

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )

    def _validate_group(self, options: Options, params: list[Value]) -> None:
        for param in params:
            if param.ndim != 2 or not param.size:
                raise ValueError(
                    f"Muon updates matrices, but a parameter has shape {param.shape}. Pass "
                    "[p for p in model.parameters() if p.ndim == 2], and the rest to optim.AdamW."
                )

    @np.errstate(all="ignore")
    def step(self) -> None:
        """Update each parameter that is not frozen and has a gradient."""
        for stored, blocks in self._list_group_blocks(can_pack=False):
            options = {key: read_option(stored[key]) for key in self._validators}
            lr, momentum = options["lr"], options["momentum"]
            for block in blocks:
                cast, weights = block.cast_scalar, block.read(self.params)
                term = cast(1 - momentum) * block.grad
                update = block.accumulate(self.grad_mean, momentum, term)
                if options["nesterov"]:
                    update = term + cast(momentum) * update
                norm = np.maximum(np.sqrt((update * update).sum()), cast(options["eps"]))
                coefficients = map(cast, options["ns_coefficients"])
                update = _orthogonalize(update / norm, options["ns_steps"], *coefficients)
                step_size = cast(lr * _compute_lr_factor(options["adjust_lr_fn"], update.shape))
                weights = weights * cast(1 - lr * options["weight_decay"])
                block.write(self.params, weights - step_size * update)


def _orthogonalize(matrix: Any, step_count: int, a: Any, b: Any, c: Any) -> Any:
    """Move the singular values of `matrix`, which are at most 1, towards 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]  # the smaller Gram matrix gives the same result
    for _ in range(step_count):
        gram = matrix.T @ matrix if is_tall else matrix @ matrix.T
        polynomial = b * gram + c * (gram @ gram)
        matrix = a * matrix + (matrix @ polynomial if is_tall else polynomial @ matrix)
    return matrix


def _compute_lr_factor(adjustment: str | None, shape: Shape) -> float:
    if adjustment == "match_rms_adamw":
        return 0.2 * math.sqrt(max(shape))
    ratio = shape[0] / shape[1]
    return math.sqrt(ratio if adjustment == "spectral_unclamped" else max(1.0, ratio))
