"""Matches cells with categories, whichever type a file reader inferred for them."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from tinygrad_ml.estimators._text import to_text
from tinygrad_ml.estimators._times import to_naive_utc
from tinygrad_ml.stats._checks import is_missing

_MAX_EXACT_FLOAT = 2**53


def get_cells(series: Any) -> list[Any]:
    """Return the cells of a series or 1-D array as hashable Python objects."""
    array = np.asarray(series)
    if array.dtype.kind == "O":
        cells = array.tolist()
        try:
            hash(tuple(cells))
        except TypeError:
            return [cell if cell.__hash__ else str(cell) for cell in cells]
        return cells
    if array.dtype.kind == "U":  # NumPy converts a NaN among strings to "nan"
        return [None if cell == "nan" else cell for cell in array.tolist()]
    if array.dtype.kind in "mM":  # finer units convert to integers
        return array.astype(f"{array.dtype.kind}8[us]").tolist()
    if array.dtype.kind == "f" and hasattr(series, "to_list"):
        return series.to_list()  # NumPy rounds an integer series that has a missing cell
    return array.tolist()


def find_distinct_values(cells: Iterable[Any]) -> list[Any]:
    """Return the distinct values that are not missing, in order of first occurrence."""
    values = np.fromiter(dict.fromkeys(cells), dtype=object)
    return values[~is_missing(values)].tolist()


def count_values(cells: list[Any]) -> dict[Any, int]:
    """Return the row count of each distinct value that is not missing."""
    counts = Counter(cells)
    return {value: counts[value] for value in find_distinct_values(counts)}


def make_categories(values: Iterable[Any]) -> list[Any]:
    """Return the sorted `values`. Where both 2 and "2" occur, only the text is a category."""
    categories = list(values)
    texts = [value for value in categories if isinstance(value, str)]
    if 0 < len(texts) < len(categories):
        text_keys = set(map(_make_key, texts))
        others = (value for value in categories if not isinstance(value, str))
        categories = texts + [value for value in others if _make_key(value) not in text_keys]
    return sorted(categories, key=_make_sort_key)


def merge_spellings(counts: dict[Any, int]) -> dict[Any, int]:
    """Return `counts` with all spellings of a text counted under the most frequent one.

    Case is significant in one or two letters, and where it varies within a word, as in "AaBb".
    """
    spellings = defaultdict(list)
    for value in counts:
        spellings[_normalize_text(value).casefold() if isinstance(value, str) else value].append(
            value
        )
    if len(spellings) == len(counts):
        return counts
    merged: Counter[Any] = Counter()
    for values in spellings.values():
        if len(values) == 1:
            merged[values[0]] = counts[values[0]]
            continue
        values.sort(key=lambda value: (-counts[value], value))
        texts = [_normalize_text(value) for value in values]
        keeps_case = any(
            len(text) <= 2
            or text not in (text.lower(), text.upper(), text.title(), text.capitalize())
            for text in texts
        )
        for value, text in zip(values, texts, strict=True):
            merged[values[texts.index(text) if keeps_case else 0]] += counts[value]
    return merged


def match_categories(values: Iterable[Any], categories: Sequence[Any], name: str) -> dict[Any, int]:
    """Return the index in `categories` of each of `values` that has a match.

    Raises:
        ValueError: A value of the column `name` matches several categories, as 1.1 does "1.1"
            and "1.10".
    """
    exact_codes = {category: code for code, category in enumerate(categories)}
    codes = {value: exact_codes.get(value, -1) for value in values}
    if unmatched := [value for value, code in codes.items() if code < 0]:
        codes_by_key = defaultdict(list)
        for code, category in enumerate(categories):
            codes_by_key[_make_key(category)].append(code)
        for value in unmatched:
            key = _make_key(value)
            matches = codes_by_key.get(key, [])
            if len(matches) > 1 and isinstance(value, str):
                text = _normalize_text(value)
                matches = [
                    each for each in matches if _normalize_text(categories[each]) == text
                ] or matches
            if isinstance(value, float) and abs(value) >= _MAX_EXACT_FLOAT:
                integers = (each for each in codes_by_key if isinstance(each, int))
                rounded = (each for each in integers if f"{each:.14e}" == f"{value:.14e}")
                matches = [code for each in rounded for code in codes_by_key[each]]
            if len(matches) > 1 and not isinstance(key, str):
                raise ValueError(
                    f"Column {name!r} holds {value!r}, which matches each of the categories "
                    f"{[categories[code] for code in matches]}. Read the column as text, with "
                    f"read_csv's dtype={{{name!r}: str}} in pandas or "
                    f"schema_overrides={{{name!r}: pl.String}} in Polars."
                )
            codes[value] = matches[-1] if matches else -1
    return {value: code for value, code in codes.items() if code >= 0}


def _normalize_text(value: Any) -> str:
    """Return `value` in Unicode form NFKC, with single spaces and no period after its last word."""
    text = " ".join(unicodedata.normalize("NFKC", to_text(value)).split())
    return text[:-1] if text.endswith(".") and text[-2:-1].isalpha() else text


def _make_key(value: Any) -> Hashable:
    """Return a key that is equal for a text and for what a file reader may parse it as."""
    text = _normalize_text(value).casefold()
    if text in ("true", "false"):
        return int(text == "true")
    if not text.lstrip("+-.")[:1].isdecimal():
        return text
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        number = float(text)
        return int(number) if number.is_integer() else float(np.float32(number))
    with suppress(ValueError):
        return to_naive_utc(datetime.fromisoformat(text.upper()))
    return text


def _make_sort_key(value: Any) -> tuple[float, str]:
    return (value if isinstance(value, int | float) else np.inf, str(value))
