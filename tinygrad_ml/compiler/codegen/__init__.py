"""Generates LLVM IR for scheduled kernels."""
