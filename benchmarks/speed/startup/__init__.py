"""The sections on how soon code runs: many shapes, the disk cache, and eager models."""
