"""Target-independent passes, each a function from IR to IR. `pipeline.py` gives their order."""
