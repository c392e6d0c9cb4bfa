"""Checks gradients against finite differences, and identifies the faulty operation."""

from tinygrad_ml.checking.check import gradcheck
from tinygrad_ml.checking.report import Report

__all__ = ["Report", "gradcheck"]
