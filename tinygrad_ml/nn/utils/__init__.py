"""Utilities under PyTorch's module path."""

from typing import NoReturn

from tinygrad_ml.nn.utils import rnn

__all__ = ["rnn"]


def __getattr__(name: str) -> NoReturn:
    advice = f". Write tinygrad_ml.optim.{name}." if name.startswith("clip_grad_") else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")
