"""Guards: they detect a change of the Python state that a trace treated as constant."""

from tinygrad_ml.compiler.frontend.guards.snapshot import Snapshot

__all__ = ["Snapshot"]
