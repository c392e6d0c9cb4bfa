"""Selects each kernel's tiling, layouts, thread partition and memory, from a cost model."""
