"""The array interface that Values and tracers share."""
