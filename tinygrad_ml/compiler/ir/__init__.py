"""The kernel IR, and the description of the target CPU."""
