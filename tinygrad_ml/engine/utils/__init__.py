"""Utilities that do not depend on `Value`."""
