"""Visualization of computation graphs, gradients and decision regions."""

from tinygrad_ml.viz.decision_boundary import plot_boundary
from tinygrad_ml.viz.drawing import Drawing
from tinygrad_ml.viz.explanation import Explanation, explain
from tinygrad_ml.viz.graph_drawing import draw

__all__ = ["Drawing", "Explanation", "draw", "explain", "plot_boundary"]
