"""Finds and validates the Values that modules and optimisers hold."""
