"""Compiles plain Python loops over arrays, for algorithms that branch on data, like the tree."""
