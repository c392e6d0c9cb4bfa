"""The primitives, their operands and static types, and the per-thread modes."""
