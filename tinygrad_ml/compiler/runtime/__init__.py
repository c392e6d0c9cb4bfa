"""Compiles LLVM IR to machine code, allocates its memory, and runs it."""
