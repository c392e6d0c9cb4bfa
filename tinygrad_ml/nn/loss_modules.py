"""Losses as modules, which store the options of a function in `nn.functional`."""

from typing import Any, Literal

from tinygrad_ml.engine.core.types import ArrayLike
from tinygrad_ml.engine.value import Value, as_value
from tinygrad_ml.nn import loss_functions, losses
from tinygrad_ml.nn.losses import Reduction
from tinygrad_ml.nn.module import Module


class _Loss(Module):
    reduction: str

    def forward(
        self, input: ArrayLike, target: ArrayLike, *, reduction: Reduction | None = None
    ) -> Value:
        """Compute the loss.

        Args:
            input: The model's output, in the shape that the loss's function takes.
            target: The labels or the true values.
            reduction: Replaces the module's own for this call, as `fit` does to weight the rows.

        Returns:
            A scalar, or the unreduced losses if `reduction` is "none".
        """
        return self._compute_loss(input, target, reduction or self.reduction)

    def _compute_loss(self, input: ArrayLike, target: ArrayLike, reduction: Any) -> Value:
        raise NotImplementedError

    def _register_weight(self, name: str, weight: ArrayLike | None) -> None:
        self.register_buffer(name, None if weight is None else as_value(weight))


class MSELoss(_Loss):
    """Computes `functional.mse_loss`.

    Args:
        reduction: "mean", "sum", or "none" for the unreduced losses.
    """

    _repr_attributes = ("reduction",)

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        self.reduction = reduction

    def _compute_loss(self, input: ArrayLike, target: ArrayLike, reduction: Any) -> Value:
        return losses.mse_loss(input, target, reduction=reduction)


class L1Loss(_Loss):
    """Computes `functional.l1_loss`.

    Args:
        reduction: "mean", "sum", or "none" for the unreduced losses.
    """

    _repr_attributes = ("reduction",)

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        self.reduction = reduction

    def _compute_loss(self, input: ArrayLike, target: ArrayLike, reduction: Any) -> Value:
        return losses.l1_loss(input, target, reduction=reduction)


class HuberLoss(_Loss):
    """Computes `functional.huber_loss`.

    Args:
        delta: The absolute error at which the loss becomes linear.
        reduction: "mean", "sum", or "none" for the unreduced losses.
    """

    _repr_attributes = ("reduction", "delta")

    def __init__(self, reduction: Reduction = "mean", delta: float = 1.0) -> None:
        self.reduction = reduction
        self.delta = delta

    def _compute_loss(self, input: ArrayLike, target: ArrayLike, reduction: Any) -> Value:
        return losses.huber_loss(input, target, reduction=reduction, delta=self.delta)


class SmoothL1Loss(_Loss):
    """Computes `functional.smooth_l1_loss`.

    Args:
        beta: The absolute error at which the loss becomes linear.
        reduction: "mean", "sum", or "none" for the unreduced losses.
    """

    _repr_attributes = ("reduction", "beta")

    def __init__(self, *, reduction: Reduction = "mean", beta: float = 1.0) -> None:
        self.reduction = reduction
        self.beta = beta

    def _compute_loss(self, input: ArrayLike, target: ArrayLike, reduction: Any) -> Value:
        return loss_functions.smooth_l1_loss(input, target, reduction=reduction, beta=self.beta)


class CrossEntropyLoss(_Loss):
    """Computes `functional.cross_entropy`.

    Args:
        weight: One non-negative number per class.
        ignore_index: A label that counts towards neither the loss nor the mean's denominator.
        label_smoothing: The fraction of each label's probability to spread over all classes.
        reduction: "mean", "sum", or "none" for the unreduced losses.
    """

    _repr_attributes = ("ignore_index", "reduction", "label_smoothing")
    weight: Value | None

    def __init__(
        self,
        weight: ArrayLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        self._register_weight("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing

    def _compute_loss(self, input: ArrayLike, target: ArrayLike, reduction: Any) -> Value:
        return loss_functions.cross_entropy(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(_Loss):
    """Computes `functional.nll_loss`.

    Args:
        weight: One non-negative number per class.
        ignore_index: A label that counts towards neither the loss nor the mean's denominator.
        reduction: "mean", "sum", or "none" for the unreduced losses.
    """

    _repr_attributes = ("ignore_index", "reduction")
    weight: Value | None

    def __init__(
        self,
        weight: ArrayLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
    ) -> None:
        self._register_weight("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = reduction

    def _compute_loss(self, input: ArrayLike, target: ArrayLike, reduction: Any) -> Value:
        return loss_functions.nll_loss(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=reduction,
        )


class BCELoss(_Loss):
    """Computes `functional.binary_cross_entropy`.

    Args:
        weight: A factor on each element's loss, which broadcasts to the input's shape.
        reduction: "mean", "sum", or "none" for the unreduced losses.
    """

    _repr_attributes = ("reduction",)
    weight: Value | None

    def __init__(self, weight: ArrayLike | None = None, *, reduction: Reduction = "mean") -> None:
        self._register_weight("weight", weight)
        self.reduction = reduction

    def _compute_loss(self, input: ArrayLike, target: ArrayLike, reduction: Any) -> Value:
        return loss_functions.binary_cross_entropy(
            input, target, weight=self.weight, reduction=reduction
        )


class BCEWithLogitsLoss(_Loss):
    """Computes `functional.binary_cross_entropy_with_logits`.

    Args:
        weight: A factor on each element's loss, which broadcasts to the input's shape.
        pos_weight: The factor on the loss of positives: a scalar, or one for each column.
        reduction: "mean", "sum", or "none" for the unreduced losses.
    """

    _repr_attributes = ("reduction",)
    weight: Value | None
    pos_weight: Value | None

    def __init__(
        self,
        weight: ArrayLike | None = None,
        *,
        reduction: Reduction = "mean",
        pos_weight: ArrayLike | None = None,
    ) -> None:
        self._register_weight("weight", weight)
        self.reduction = reduction
        self._register_weight("pos_weight", pos_weight)

    def _compute_loss(self, input: ArrayLike, target: ArrayLike, reduction: Any) -> Value:
        return loss_functions.binary_cross_entropy_with_logits(
            input, target, weight=self.weight, reduction=reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(_Loss):
    """Computes `functional.kl_div`.

    Args:
        reduction: "batchmean" divides the sum by the length of axis 0, which gives the mean
            divergence. "mean", "sum" and "none" act on the elements.
        log_target: Whether the target holds log-probabilities.
    """

    _repr_attributes = ("reduction", "log_target")

    def __init__(
        self, *, reduction: Reduction | Literal["batchmean"] = "mean", log_target: bool = False
    ) -> None:
        self.reduction = reduction
        self.log_target = log_target

    def _compute_loss(self, input: ArrayLike, target: ArrayLike, reduction: Any) -> Value:
        return loss_functions.kl_div(input, target, reduction=reduction, log_target=self.log_target)
