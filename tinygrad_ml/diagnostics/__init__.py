"""Finds out why a network does not learn."""

from tinygrad_ml.diagnostics.diagnosis import diagnose
from tinygrad_ml.diagnostics.report import Diagnosis, Finding

__all__ = ["Diagnosis", "Finding", "diagnose"]
