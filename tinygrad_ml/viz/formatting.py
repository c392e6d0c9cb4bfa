"""Compact text for scalars and arrays."""

from typing import Any

import numpy as np

MAX_LISTED_ELEMENTS = 4  # an array with more elements than this is summarised


def format_number(x: Any, digits: int = 4) -> str:
    """Format a scalar, as in `0.5`, `-1.235e-7` or `NaN`."""
    text = f"{float(x) + 0.0:.{digits}g}"  # adding 0.0 turns -0.0 into 0.0
    mantissa, _, exponent = text.partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else text.replace("nan", "NaN")


def format_subscript(index: int) -> str:
    return "".join(chr(ord("₀") + int(digit)) for digit in str(index))


def format_count(n: int, noun: str) -> str:
    return f"{n:,} {noun}" + ("" if n == 1 else "s")


def format_compact_number(x: Any) -> str:
    """Format a scalar in at most 8 characters, as in `0.523`, `-0.0042` or `1.2e-5`."""
    if 0 < abs(x) < 1e-3:
        mantissa, _, exponent = f"{x:.1e}".partition("e")
        return f"{mantissa.removesuffix('.0')}e{int(exponent)}"
    return format_number(x, 3 if 0.1 <= abs(x) < 999.5 else 2)


def compute_rms(array: Any) -> float:
    """Return the root mean square, which unlike a norm is independent of the element count."""
    magnitudes = np.abs(array, dtype=float).ravel()
    largest = float(magnitudes.max(initial=0.0))
    if not 0 < largest < np.inf:
        return largest
    magnitudes /= largest  # the squares could overflow
    return largest * float(np.sqrt(np.square(magnitudes, out=magnitudes).mean()))


def summarize_value(data: Any, max_elements: int = MAX_LISTED_ELEMENTS) -> str:
    """Format the elements of a small array, or the range of a large one."""
    array = np.asarray(data)
    if array.size <= max_elements:
        return _format_elements(array)
    low, high = array.min(), array.max()
    extent = f"{format_number(low, 3)} to {format_number(high, 3)}"
    return _summarize_non_finite(array) or (
        f"all {format_number(low, 3)}" if low == high else extent
    )


def summarize_gradient(grad: Any, max_elements: int = MAX_LISTED_ELEMENTS) -> str:
    """Format the elements of a small gradient, or the rms and sparsity of a large one."""
    array = np.asarray(grad)
    return _format_elements(array) if array.size <= max_elements else summarize_magnitude(array)


def summarize_magnitude(array: Any) -> str:
    zero_count = array.size - np.count_nonzero(array)
    if zero_count == array.size:
        return "all 0"
    percent = 100 * zero_count // array.size
    size = f"rms {format_number(compute_rms(array), 2)}" + (f", {percent}% zero" if percent else "")
    return _summarize_non_finite(array) or size


def format_factor(x: Any, digits: int = 4) -> str:
    """Format a scalar that follows an operator, parenthesized if negative."""
    return f"({format_number(x, digits)})" if x < 0 else format_number(x, digits)


def format_equals(grad: Any, max_elements: int = MAX_LISTED_ELEMENTS) -> str:
    """Format the text after a gradient's name: `= 0.5`, or `(rms 0.03)` for a large array."""
    summary = summarize_gradient(grad, max_elements)
    return f"= {summary}" if np.size(grad) <= max_elements else f"({summary})"


def _format_elements(array: Any) -> str:
    if not array.ndim:
        return format_number(array)
    if not array.size:
        return "[]"
    return f"[{', '.join(_format_elements(x) if x.ndim else format_number(x, 3) for x in array)}]"


def _summarize_non_finite(array: Any) -> str:
    counts = {"NaN": np.isnan(array).sum(), "inf": np.isinf(array).sum()}
    summary = ", ".join(f"{n:,} {name}" for name, n in counts.items() if n)
    return summary and f"{summary} of {array.size:,}"
