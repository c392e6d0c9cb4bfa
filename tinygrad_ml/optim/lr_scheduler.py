"""The schedules, under the module name that they have in PyTorch."""

from typing import Never

from tinygrad_ml.optim.lambda_schedule import LambdaLR
from tinygrad_ml.optim.one_cycle import OneCycleLR
from tinygrad_ml.optim.plateau import ReduceLROnPlateau
from tinygrad_ml.optim.scaling_schedules import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    StepLR,
)
from tinygrad_ml.optim.sequential_schedule import SequentialLR

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


def __getattr__(name: str) -> Never:
    raise AttributeError(
        f"optim.lr_scheduler has no {name!r}. It has {', '.join(__all__)}. For another schedule, "
        "write optim.LambdaLR(optimizer, function), or subclass optim.Schedule and define "
        "next_lr(self, lr, count). Schedules are chained by stepping each."
    )
