"""The errors for functions that cannot be exported."""

from tinygrad_ml.engine.tracing.errors import CompileError

ERROR_PREFIX = "cannot export to ONNX"
FIXED_SHAPE_ADVICE = "Pass batch_axis=None to export the example's shapes only."


class TranslationError(Exception):
    """One node has no translation. The message continues a sentence that names the operation."""


def make_export_error(reason: str, line: str) -> CompileError:
    return CompileError(f"{ERROR_PREFIX}: {reason}\n  at {line}")
