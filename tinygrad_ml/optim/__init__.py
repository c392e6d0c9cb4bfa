"""Optimisers, learning-rate schedules and gradient clipping, as in PyTorch; and `minimize`."""

from tinygrad_ml.optim import lr_scheduler
from tinygrad_ml.optim.clipping import clip_grad_norm_, clip_grad_value_
from tinygrad_ml.optim.lambda_schedule import LambdaLR
from tinygrad_ml.optim.lbfgs import MinimizeResult, minimize
from tinygrad_ml.optim.muon import Muon
from tinygrad_ml.optim.one_cycle import OneCycleLR
from tinygrad_ml.optim.optimizer import Optimizer
from tinygrad_ml.optim.plateau import ReduceLROnPlateau
from tinygrad_ml.optim.rules import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from tinygrad_ml.optim.scaling_schedules import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    StepLR,
)
from tinygrad_ml.optim.schedule import Schedule
from tinygrad_ml.optim.sequential_schedule import SequentialLR

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MinimizeResult",
    "MultiStepLR",
    "Muon",
    "OneCycleLR",
    "Optimizer",
    "RMSprop",
    "ReduceLROnPlateau",
    "Schedule",
    "SequentialLR",
    "StepLR",
    "clip_grad_norm_",
    "clip_grad_value_",
    "lr_scheduler",
    "minimize",
]
