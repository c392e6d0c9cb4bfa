"""`jit` and the batch loop: arguments, guards, specialisations and results."""
