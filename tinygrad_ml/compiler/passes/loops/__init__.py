"""Graph passes that move work into and out of loops. `optimize.py` has their order."""
