"""The update rules. Each computes the same steps as PyTorch's optimiser of that name.

They read the data of Values without copying it, and modify in place only their own temporaries.
"""

from typing import Any

import numpy as np

from tinygrad_ml.engine.core import primitives as p
from tinygrad_ml.engine.core.primitive import Tracked
from tinygrad_ml.engine.state.hyperparameters import validate_nonnegative
from tinygrad_ml.engine.tape.storage import read, write
from tinygrad_ml.engine.value import Value
from tinygrad_ml.optim.fusion import update_rule
from tinygrad_ml.optim.optimizer import Optimizer, Params
from tinygrad_ml.optim.packing import UpdateBlock
from tinygrad_ml.optim.param_groups import Options, make_option_property, read_option
from tinygrad_ml.optim.parameters import Scalar, cast_scalar, is_zero
from tinygrad_ml.optim.validators import (
    validate_betas,
    validate_decay_rate,
    validate_flag,
    validate_fraction,
)


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum and weight decay.

    Args:
        params: The leaf Values to update, as from `model.parameters()`, or parameter groups.
        lr: The learning rate.
        momentum: The decay of the velocity, which accumulates the gradients.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        nesterov: Whether to use Nesterov momentum, which needs a positive `momentum`.

    Raises:
        TypeError: If `params` holds anything but Values or groups.
        ValueError: If `params` has a non-leaf or no trainable Value, or a hyperparameter is out
            of range.

    >>> from tinygrad_ml import Value, optim
    >>> w = Value(3.0)
    >>> optimizer = optim.SGD([w], lr=0.25)
    >>> (w * w).backward()
    >>> optimizer.step()
    >>> w.data
    1.5
    """

    _validators = frozendict(
        lr=validate_nonnegative,
        momentum=validate_nonnegative,
        weight_decay=validate_nonnegative,
        nesterov=validate_flag,
    )
    _buffer_names = ("velocity",)

    momentum: float = make_option_property("momentum")
    weight_decay: float = make_option_property("weight_decay")
    nesterov: bool = make_option_property("nesterov")
    velocity: list[Value]

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            params, lr, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov
        )

    def _validate_group(self, options: Options, params: list[Value]) -> None:
        if options["nesterov"] and not options["momentum"]:
            raise ValueError("nesterov=True needs momentum: add momentum=0.9")

    @update_rule
    def step(self) -> None:
        """Update each parameter that is not frozen and has a gradient."""
        for options, blocks in self._list_group_blocks():
            lr, momentum = read_option(options["lr"]), read_option(options["momentum"])
            decay = read_option(options["weight_decay"])
            is_nesterov = options["nesterov"] and not is_zero(momentum)
            for block in blocks:
                weights = block.read(self.params)
                grad = block.get_decayed_grad(weights, decay)
                update = block.apply_momentum(self.velocity, momentum, grad)
                if is_nesterov:
                    update = grad + block.cast_scalar(momentum) * update
                block.write(self.params, weights - block.cast_scalar(lr) * update)


class Adam(Optimizer):
    """Divides the gradient's first moment by the root of its second, so steps are about `lr`.

    Args:
        params: The leaf Values to update, as from `model.parameters()`, or parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment, each in [0, 1).
        eps: Added to the denominator, to avoid division by zero.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.

    Raises:
        TypeError: If `params` holds anything but Values or groups.
        ValueError: If `params` has a non-leaf or no trainable Value, or a hyperparameter is out
            of range.

    >>> from tinygrad_ml import Value, optim
    >>> w = Value(3.0)
    >>> optimizer = optim.Adam([w], lr=0.1)
    >>> (1000 * w).backward()
    >>> optimizer.step()
    >>> round(w.data, 6)
    2.9
    """

    _hyperparameter_names = ("decoupled_weight_decay",)
    _validators = frozendict(
        lr=validate_nonnegative,
        betas=validate_betas,
        eps=validate_nonnegative,
        weight_decay=validate_nonnegative,
    )
    # A moment is a decayed sum over an equally decayed count, which is the bias correction.
    # Each parameter has its own counts, as one may be unfrozen later than the others.
    _buffer_names = ("grad_sum", "square_sum")
    _counter_names = ("grad_count", "square_count")

    betas: tuple[float, float] = make_option_property("betas")
    eps: float = make_option_property("eps")
    weight_decay: float = make_option_property("weight_decay")
    grad_sum: list[Value]
    square_sum: list[Value]
    grad_count: Value
    square_count: Value
    decoupled_weight_decay = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, betas=betas, eps=eps, weight_decay=weight_decay)

    @update_rule
    def step(self) -> None:
        """Update each parameter that is not frozen and has a gradient."""
        for options, blocks in self._list_group_blocks():
            lr, decay = read_option(options["lr"]), read_option(options["weight_decay"])
            beta1, beta2 = map(read_option, options["betas"])
            # The counts go into these two factors, which saves two divisions for each element.
            count_sqrt = np.sqrt(_update_counts(self.square_count, beta2, blocks))
            step_sizes = lr * count_sqrt / _update_counts(self.grad_count, beta1, blocks)
            scaled_eps = read_option(options["eps"]) * count_sqrt

            for block in blocks:
                weights, grad = block.read(self.params), block.grad
                if not self.decoupled_weight_decay:
                    grad = block.get_decayed_grad(weights, decay)
                elif not is_zero(decay):
                    weights = weights * block.cast_scalar(1.0 - lr * decay)
                denominator = np.sqrt(block.accumulate(self.square_sum, beta2, grad * grad))
                denominator += block.select_factors(scaled_eps)
                update = block.accumulate(self.grad_sum, beta1, grad) / denominator
                update *= block.select_factors(step_sizes)
                block.write(self.params, weights - update)

    def _set_option(
        self, group_index: int, key: str, value: Any, as_runtime_input: bool = False
    ) -> None:
        if key != "betas":
            return super()._set_option(group_index, key, value, as_runtime_input)
        options, indices = self._group_options[group_index], self._get_param_indices(group_index)
        old_betas = read_option(options[key])
        super()._set_option(group_index, key, value, as_runtime_input)
        self._convert_moments(indices, old_betas, read_option(options[key]))

    @np.errstate(all="ignore")
    def _convert_moments(self, indices: range, old_betas: Any, new_betas: Any) -> None:
        """Preserve PyTorch's moment, (1 - beta) * sum, and its correction, 1 - beta**step_count."""
        moments = (self.grad_sum, self.grad_count), (self.square_sum, self.square_count)
        step_counts = _recover_step_counts(self.grad_count, self.square_count, *old_betas)
        is_selected = _make_mask(indices, len(self.params))
        for (sums, counts), old, new in zip(moments, old_betas, new_betas, strict=True):
            if isinstance(new, Tracked) or new != old:
                scale = (1 - old) / (1 - new)
                for buffer in sums[indices.start : indices.stop]:
                    write(buffer, "_data", read(buffer, "_data") * cast_scalar(buffer, scale))
                new_counts = (1 - new**step_counts) / (1 - new)
                write(counts, "_data", p.where(is_selected, new_counts, read(counts, "_data")))


def _update_counts(counts: Value, decay: Scalar, blocks: list[UpdateBlock]) -> Any:
    """Decay and increment the `counts` of the parameters in `blocks`."""
    indices = [index for block in blocks for index in block.param_indices]
    old_counts = read(counts, "_data")
    new_counts = decay * old_counts + 1.0
    if len(indices) < len(old_counts):
        new_counts = p.where(_make_mask(indices, len(old_counts)), new_counts, old_counts)
    for block in blocks:
        if block.condition is not None:
            is_other = ~_make_mask(block.param_indices, len(old_counts))
            new_counts = p.where(block.condition | is_other, new_counts, old_counts)
    write(counts, "_data", new_counts)
    return new_counts


def _make_mask(indices: list[int] | range, length: int) -> np.ndarray:
    mask = np.zeros(length, bool)
    mask[list(indices)] = True
    return mask


def _recover_step_counts(counts1: Value, counts2: Value, beta1: Scalar, beta2: Scalar) -> Any:
    """Solve count = (1 - beta**n) / (1 - beta) for n, with the larger beta.

    The result is infinite once beta**n is lost in the rounding error of the count.
    """
    beta = p.maximum(p.maximum(beta1, beta2), 1e-6)
    power = 1 - (1 - beta) * p.where(beta1 > beta2, read(counts1, "_data"), read(counts2, "_data"))
    return p.where(power > 1e-11, p.floor(np.log(power) / np.log(beta) + 0.5), np.inf)


class AdamW(Adam):
    """Adam with decoupled weight decay, which does not enter the moments.

    Args:
        params: The leaf Values to update, as from `model.parameters()`, or parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment, each in [0, 1).
        eps: Added to the denominator, to avoid division by zero.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.

    Raises:
        TypeError: If `params` holds anything but Values or groups.
        ValueError: If `params` has a non-leaf or no trainable Value, or a hyperparameter is out
            of range.

    >>> from tinygrad_ml import nn, optim
    >>> optim.AdamW(nn.Linear(2, 1).parameters()).weight_decay
    0.01
    """

    decoupled_weight_decay = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


class RMSprop(Optimizer):
    """Divides the gradient by the root of its running mean square.

    The mean starts at zero, so the first step is lr / sqrt(1 - alpha), whatever the gradient.

    Args:
        params: The leaf Values to update, as from `model.parameters()`, or parameter groups.
        lr: The learning rate.
        alpha: The decay rate of the running means, in [0, 1).
        eps: Added to the denominator, to avoid division by zero.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        momentum: The decay of the velocity, which accumulates the normalised gradients.
        centered: Whether to use the running variance instead of the mean square.

    Raises:
        TypeError: If `params` holds anything but Values or groups.
        ValueError: If `params` has a non-leaf or no trainable Value, or a hyperparameter is out
            of range.

    >>> from tinygrad_ml import Value, optim
    >>> w = Value([3.0, 3.0])
    >>> w.grad = [1.0, 1000.0]
    >>> optim.RMSprop([w], lr=0.01).step()
    >>> w.data.round(6)
    array([2.9, 2.9])
    """

    _validators = frozendict(
        lr=validate_nonnegative,
        alpha=validate_decay_rate,
        eps=validate_nonnegative,
        weight_decay=validate_nonnegative,
        momentum=validate_nonnegative,
        centered=validate_flag,
    )
    _buffer_names = ("square_mean", "grad_mean", "velocity")

    alpha: float = make_option_property("alpha")
    eps: float = make_option_property("eps")
    weight_decay: float = make_option_property("weight_decay")
    momentum: float = make_option_property("momentum")
    centered: bool = make_option_property("centered")
    square_mean: list[Value]
    grad_mean: list[Value]
    velocity: list[Value]

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        options = {"weight_decay": weight_decay, "momentum": momentum, "centered": centered}
        super().__init__(params, lr, alpha=alpha, eps=eps, **options)

    @update_rule
    def step(self) -> None:
        """Update each parameter that is not frozen and has a gradient."""
        for options, blocks in self._list_group_blocks():
            lr, alpha = read_option(options["lr"]), read_option(options["alpha"])
            eps, momentum = read_option(options["eps"]), read_option(options["momentum"])
            for block in blocks:
                weights = block.read(self.params)
                grad = block.get_decayed_grad(weights, read_option(options["weight_decay"]))
                variance = _average_squares(block, self.square_mean, alpha, grad)
                if options["centered"]:
                    term = block.cast_scalar(1 - alpha) * grad
                    mean = block.accumulate(self.grad_mean, alpha, term)
                    variance = np.maximum(variance - mean * mean, 0.0)  # for rounding errors
                update = grad / (np.sqrt(variance) + block.cast_scalar(eps))
                update = block.apply_momentum(self.velocity, momentum, update)
                block.write(self.params, weights - block.cast_scalar(lr) * update)


def _average_squares(block: UpdateBlock, means: list[Value], decay: Scalar, term: Any) -> Any:
    """Update the running mean of `term`², and return it."""
    return block.accumulate(means, decay, block.cast_scalar(1 - decay) * term * term)


class Adagrad(Optimizer):
    """Divides the gradient by the root of the sum of all its squares so far.

    Args:
        params: The leaf Values to update, as from `model.parameters()`, or parameter groups.
        lr: The learning rate.
        lr_decay: After n steps, the rate is lr / (1 + n * lr_decay).
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.
        initial_accumulator_value: The sum of squares before the first step.
        eps: Added to the denominator, to avoid division by zero.

    Raises:
        TypeError: If `params` holds anything but Values or groups.
        ValueError: If `params` has a non-leaf or no trainable Value, or a hyperparameter is out
            of range.

    >>> from tinygrad_ml import Value, optim
    >>> w = Value([3.0, 3.0])
    >>> w.grad = [1.0, 1000.0]
    >>> optim.Adagrad([w], lr=0.1).step()
    >>> w.data.round(6)
    array([2.9, 2.9])
    """

    _validators = frozendict(
        lr=validate_nonnegative,
        lr_decay=validate_nonnegative,
        weight_decay=validate_nonnegative,
        initial_accumulator_value=validate_nonnegative,
        eps=validate_nonnegative,
    )
    _buffer_names = ("square_sum",)
    _counter_names = ("step_count",)

    lr_decay: float = make_option_property("lr_decay")
    weight_decay: float = make_option_property("weight_decay")
    initial_accumulator_value: float = make_option_property("initial_accumulator_value")
    eps: float = make_option_property("eps")
    square_sum: list[Value]
    step_count: Value

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        options = {"initial_accumulator_value": initial_accumulator_value, "eps": eps}
        super().__init__(params, lr, lr_decay=lr_decay, weight_decay=weight_decay, **options)

    def _extend_state(self, options: Options, params: list[Value]) -> None:
        super()._extend_state(options, params)
        for square_sum in self.square_sum[len(self.params) :]:
            square_sum.data = options["initial_accumulator_value"]

    @update_rule
    def step(self) -> None:
        """Update each parameter that is not frozen and has a gradient."""
        for options, blocks in self._list_group_blocks():
            lr, lr_decay = read_option(options["lr"]), read_option(options["lr_decay"])
            step_sizes = lr / (1 + (_update_counts(self.step_count, 1.0, blocks) - 1) * lr_decay)
            for block in blocks:
                weights = block.read(self.params)
                grad = block.get_decayed_grad(weights, read_option(options["weight_decay"]))
                denominator = np.sqrt(block.accumulate(self.square_sum, 1.0, grad * grad))
                denominator += block.cast_scalar(read_option(options["eps"]))
                update = grad / denominator * block.select_factors(step_sizes)
                block.write(self.params, weights - update)


class Adadelta(Optimizer):
    """Scales the gradient by the ratio of two running root mean squares: the updates' to its own.

    Args:
        params: The leaf Values to update, as from `model.parameters()`, or parameter groups.
        lr: The factor of each update.
        rho: The decay rate of the running means, in [0, 1].
        eps: Added to both mean squares. Its root sets the size of the first steps.
        weight_decay: The L2 penalty: this multiple of the weights is added to the gradient.

    Raises:
        TypeError: If `params` holds anything but Values or groups.
        ValueError: If `params` has a non-leaf or no trainable Value, or a hyperparameter is out
            of range.

    >>> from tinygrad_ml import Value, optim
    >>> w = Value(3.0)
    >>> w.grad = 1000.0
    >>> optim.Adadelta([w], rho=0.75).step()
    >>> round(w.data, 6)
    2.998
    """

    _validators = frozendict(
        lr=validate_nonnegative,
        rho=validate_fraction,
        eps=validate_nonnegative,
        weight_decay=validate_nonnegative,
    )
    _buffer_names = ("square_mean", "update_square_mean")

    rho: float = make_option_property("rho")
    eps: float = make_option_property("eps")
    weight_decay: float = make_option_property("weight_decay")
    square_mean: list[Value]
    update_square_mean: list[Value]

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, lr, rho=rho, eps=eps, weight_decay=weight_decay)

    @update_rule
    def step(self) -> None:
        """Update each parameter that is not frozen and has a gradient."""
        for options, blocks in self._list_group_blocks():
            lr, rho = read_option(options["lr"]), read_option(options["rho"])
            for block in blocks:
                eps = block.cast_scalar(read_option(options["eps"]))
                weights = block.read(self.params)
                grad = block.get_decayed_grad(weights, read_option(options["weight_decay"]))
                square_mean = _average_squares(block, self.square_mean, rho, grad)
                update = grad * np.sqrt(
                    (block.read(self.update_square_mean) + eps) / (square_mean + eps)
                )
                _average_squares(block, self.update_square_mean, rho, update)
                block.write(self.params, weights - block.cast_scalar(lr) * update)
