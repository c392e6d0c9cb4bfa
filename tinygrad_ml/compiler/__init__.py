"""Compiles a traced graph of primitives to native code."""
