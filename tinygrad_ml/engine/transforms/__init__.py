"""Function transforms, such as `grad`, and user-defined primitives."""
