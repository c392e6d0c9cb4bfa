"""Validates a state dict against a module or an optimiser, before any entry is loaded."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_ml.engine.core.operands import as_operand, get_data
from tinygrad_ml.engine.tape.detachment import check_not_differentiated

_MAX_LISTED = 8  # mismatches in one error message


def validate_state(
    state: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], owner_name: str
) -> dict[str, np.ndarray[Any, Any]]:
    """Return copies of the arrays in `state`, whose names and shapes must be those in `shapes`."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be a dict of arrays from state_dict(), but is a {type(state).__name__}"
        )
    mismatches = [f"'{name}' is missing" for name in shapes if name not in state]
    arrays = {}
    for name, content in state.items():
        if name not in shapes:
            mismatches.append(f"'{name}' is unexpected")
            continue
        check_not_differentiated(content, f"loading '{name}' with load_state_dict")
        try:
            arrays[name] = np.array(as_operand(get_data(content)))
        except TypeError, ValueError:
            mismatches.append(f"'{name}' is not a numeric array")
            continue
        if arrays[name].shape != shapes[name]:
            mismatches.append(f"'{name}' has shape {arrays[name].shape}, expected {shapes[name]}")
    if mismatches:
        omitted_count = len(mismatches) - _MAX_LISTED
        suffix = f"; and {omitted_count} more" if omitted_count > 0 else ""
        raise ValueError(
            f"the state does not match this {owner_name}, so nothing was loaded: "
            f"{'; '.join(mismatches[:_MAX_LISTED])}{suffix}. "
            "Build it as it was built when the state was saved."
        )
    return arrays
