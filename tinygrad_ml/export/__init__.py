"""Export to ONNX: traces a model at several batch sizes, and translates the common graph."""

from tinygrad_ml.export.exporter import export_onnx

__all__ = ["export_onnx"]
