"""Recognises text that denotes a missing value, a number or a date."""

import re
from collections.abc import Sequence
from typing import Any

NA_VALUES = frozenset(["", "?", "-", "--", ".", "na", "n/a", "#n/a", "nan", "null", "<na>"])

_CURRENCY = r"(?:[a-z]{0,3}[$¢-¥₠-⃀฿]|euros?|eur|usd|gbp|chf|jpy|cny|inr|cad|aud|rs\.?|kr\.?|zł)"
_DIGITS = r"(?:\d+(?:[.,'’_\s]\d{3}|,\d\d(?=,))*(?:[.,]\d+)?|[.,]\d+)"
_SIGN = r"[-+−(]?"
_UNIT = r"(?:[^\W\d]|[%°])(?:[^\W\d]|[\s/.°]){0,24}(?:(?<=m)[23])?"
# A number with optional quotes, sign, currency and unit.
AMOUNT = re.compile(
    rf"""(?:=?["'])?{_SIGN}(?P<prefix>{_CURRENCY}|(?-i:[A-Z]{{3}})\s|[~≈]|about|approx\.?|ca\.)?
    \s*{_SIGN}(?P<digits>{_DIGITS})(?P<exponent>e[-+]?\d+)?
    \s*(?P<suffix>{_CURRENCY}|{_UNIT})?[-)]?["']?""",
    re.IGNORECASE | re.VERBOSE,
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_CLOCK = r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?\s*(?:[ap]\.?m\.?)?"
DATE = re.compile(
    rf"""["']?(?:[^\W\d]{{2,10}}\.?,?\s+)??
    (?:\d{{4}}[-/.]\d\d?[-/.]\d\d? | \d\d?[-/]\d\d?[-/]\d\d | \d\d\.\d\d\.\d\d
      | \d\d?[-/.]\s?\d\d?[-/.]\s?\d{{4}} | \d{{4}}[年년]\s?\d\d?[月월]\s?\d\d?[日일]
      | (?:{_DAY}|\d{{4}})[-/\s]?{_MONTH}[-/,\s]*\d{{2,4}} | {_MONTH}[-/\s]+{_DAY}[-/,\s]+\d{{2,4}}
      | {_DAY}\s(?:de\s|of\s)?[^\W\d]{{3,10}}\.?,?\s(?:de\s)?\d{{4}} | \d{{8}}(?=t\d))
    (?:(?:t|,?\s+(?:at\s)?)\d.*|z)?["']?""",
    re.IGNORECASE | re.VERBOSE,
)
# Months, weeks, quarters, times of day and durations, a few of which can be categories.
PARTIAL_DATE = re.compile(
    rf"""(?:19|20)\d\d[-/\s]?(?:q\d|w\d\d) | q\d[-/\s]\d{{4}} | (?:19|20)\d\d[-/]\d\d?
    | \d\d?[-/](?:19|20)\d\d | {_MONTH}[-/,\s]+\d{{1,4}}(?:\s{_CLOCK}.*)? | {_DAY}[-/\s]{_MONTH}
    | [a-z]{{3}}\s{_MONTH}\s+{_DAY}\s{_CLOCK}.* | -?(?:\d+\sdays?,?\s\+?)?{_CLOCK}""",
    re.IGNORECASE | re.VERBOSE,
)
# Other amounts: 1h 30min, 5'11", 1 3/4, 5 ± 2, pH 7.2, $9/month.
_COMPOUND_AMOUNT = re.compile(
    r"""p?t?(?:\d++\s?(?:[dhms]|hrs?|hours?|days?|mins?|minutes?|secs?|seconds?|ft|in|lb|oz)t?,?\s?)+
    | \d+'\s?\d+"? | (?:\d+\s)?\d+/\d+ | [\d.]+\s?±\s?[\d.]+
    | (?:[^\W\d]{2,12})?\W{0,3}\d+(?:,\d{3})*[.,]\d+\D{0,20}
    | \D{0,12}[$¢-¥₠-⃀]\s?\d[\d.,]*\D{0,20}""",
    re.IGNORECASE | re.VERBOSE,
)
_ZERO_PADDED = re.compile(r"0\d+")
_MAX_QUANTITY_LENGTH = 60

# The largest number of distinct values that are read as categories, by their format.
_MAX_FORMATTED_COUNT = 2  # dates, prices, percentages and decimal commas
_MAX_AMOUNT_COUNT = 10  # "2 rooms"; decimals among words
_MAX_INTEGER_COUNT = 20
_MAX_POSTCODE_COUNT = 100
# From this many distinct values, a column whose values rarely repeat is not categorical.
_MIN_UNREPEATED_COUNT = 5


def to_text(cell: Any) -> str:
    """Return `cell` as text without outer whitespace."""
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def is_na_text(cell: Any) -> bool:
    return isinstance(cell, str | bytes) and to_text(cell).casefold() in NA_VALUES


def is_number(cell: Any) -> bool:
    try:
        float(cell)
    except TypeError, ValueError:
        return False
    return True


def has_zero_padding(texts: Sequence[str]) -> bool:
    """Return whether `texts` are codes such as "01" or "02134", which are not quantities."""
    return any(map(_ZERO_PADDED.fullmatch, texts)) and not any("." in text for text in texts)


def find_quantities(texts: Sequence[str], row_count: float) -> list[str]:
    """Return the numbers and dates among `texts`, or an empty list if the column is categorical.

    Args:
        texts: The distinct values of a column, without its missing values.
        row_count: The number of rows that hold them.
    """
    max_other_count = max(8, len(texts) // 5)
    quantities, other_count = [], 0
    for text in texts:
        if _is_quantity(text):
            quantities.append(text)
        elif (other_count := other_count + 1) > max_other_count:
            return []
    if len(quantities) <= other_count or _are_identifiers(quantities):
        return []
    is_unrepeated = len(quantities) >= _MIN_UNREPEATED_COUNT and 2 * len(texts) > row_count
    max_category_count = _get_max_category_count(quantities, has_other_text=other_count > 0)
    return quantities if is_unrepeated or len(quantities) > max_category_count else []


def _is_quantity(text: str) -> bool:
    patterns = (AMOUNT, DATE, PARTIAL_DATE, _COMPOUND_AMOUNT)
    return len(text) <= _MAX_QUANTITY_LENGTH and any(each.fullmatch(text) for each in patterns)


def _are_identifiers(texts: Sequence[str]) -> bool:
    """Return whether `texts` are zero-padded codes, or have too many suffixes to be units."""
    if all(map(str.isdecimal, texts)):
        return has_zero_padding(texts)
    suffixes = {match["suffix"] for match in map(AMOUNT.fullmatch, texts) if match}
    return len(suffixes) > max(4, min(len(texts) // 4, 12))


def _get_max_category_count(texts: Sequence[str], has_other_text: bool) -> int:
    if all(text.lstrip("+-").isdecimal() for text in texts):
        are_round = all(text.endswith("0") for text in texts)
        are_postcodes = set(map(len, texts)) in ({5}, {6}) and not are_round
        return _MAX_POSTCODE_COUNT if are_postcodes else _MAX_INTEGER_COUNT
    is_formatted = not has_other_text and any(map(_is_formatted, texts))
    return _MAX_FORMATTED_COUNT if is_formatted else _MAX_AMOUNT_COUNT


def _is_formatted(text: str) -> bool:
    if match := AMOUNT.fullmatch(text):
        affixes = f"{match['prefix'] or ''}{match['suffix'] or ''}"
        return "," in match["digits"] or bool(re.fullmatch(f"%|{_CURRENCY}", affixes.lower()))
    return bool(DATE.fullmatch(text))
