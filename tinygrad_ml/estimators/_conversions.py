"""Writes the line of pandas or Polars code that converts a text column, for error messages.

A line is offered only if it converts every value. Where several conventions do, each is offered.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Any

from tinygrad_ml.estimators._text import AMOUNT, is_number
from tinygrad_ml.training.frames import is_frame

_DATE_FORMATS = [
    *(
        separator.join(fields)
        for separator in "/-."
        for year in ("%Y", "%y")
        for fields in (("%d", "%m", year), ("%m", "%d", year), (year, "%m", "%d"))
    ),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y"),
    *("%d-%b-%y", "%d%b%Y", "%a, %d %b %Y", "%A, %B %d, %Y", "%Y-%m", "%m/%Y", "%b %Y", "%B %Y"),
    *("%A, %d %B %Y", "%Y %b %d"),
]
_CLOCK_FORMATS = ["%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p", "%H:%M:%S GMT"]
_DATETIME_FORMATS = [*_DATE_FORMATS, *map(" ".join, product(_DATE_FORMATS, _CLOCK_FORMATS))]
# decimal separator: pattern of the digits
_NUMBER_FORMATS = {
    ".": re.compile(
        r"(?:\d*|[1-9]\d{0,2}(?:,\d\d)*(?:[,'’_ \xa0\u2009\u202f]\d{3})+)(?:\.\d+)?", re.ASCII
    ),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[.'’_ \xa0\u2009\u202f]\d{3})+)(?:,\d+)?", re.ASCII),
}


@dataclass(frozen=True)
class _Conversion:
    """Code in which `COLUMN` stands for the column as a series of text."""

    pandas: str
    polars: str
    comment: str = ""


_CUSTOM_CONVERSION = _Conversion(
    "COLUMN.map(parse, na_action='ignore')",
    "COLUMN.map_elements(parse)",
    "write parse(text), which returns a date or a number in one unit",
)


def format_conversion(table: Any, index: int, texts: Sequence[str]) -> str:
    """Return indented lines, each of which converts column `index` of a table named X.

    Args:
        texts: The column's distinct values, without its missing values.
    """
    # Words such as "unknown" become missing values.
    texts = [text for text in texts if any(map(str.isdecimal, text))]
    conversions = [*_generate_number_conversions(texts)] or [*_generate_date_conversions(texts)]
    label = list(table.columns)[index] if is_frame(table) else index
    lines = []
    for conversion in conversions or [_CUSTOM_CONVERSION]:
        if type(table).__module__.startswith("polars"):
            expression = conversion.polars.replace("COLUMN", f"X[{label!r}].cast(pl.String)")
            line = f"X = X.with_columns({expression})"
        else:
            expression = conversion.pandas.replace("COLUMN", f"X[{label!r}].astype(str)")
            setup = "" if is_frame(table) else "X = pd.DataFrame(X); "
            line = f"{setup}X[{label!r}] = {expression}"
        lines.append(f"    {line}  # {conversion.comment}" if conversion.comment else f"    {line}")
    return "\n".join(lines)


def _generate_number_conversions(texts: Sequence[str]) -> Iterator[_Conversion]:
    others = [
        text for text in texts if not (is_number(text) and text.isascii() and "_" not in text)
    ]
    if not others:
        yield _make_number_conversion([])
    elif conversions := [*_generate_amount_conversions(texts)]:
        yield from conversions
    elif len(others) <= min(3, len(texts) // 5):
        yield _make_number_conversion([], f"makes {others} missing")


def _generate_amount_conversions(texts: Sequence[str]) -> Iterator[_Conversion]:
    matches = [match for match in map(AMOUNT.fullmatch, texts) if match]
    if len(matches) < len(texts):
        return
    units = {_get_unit(match) for match in matches}
    # A unit that only some values have may be a multiplier, as in "950" and "1.2k".
    has_one_unit = len(units) == 1 or units in [{"", symbol} for symbol in "$€£¥"]
    if not has_one_unit or any(match["exponent"] or match[0].endswith("-") for match in matches):
        return
    affixes = {match[group] or "" for match in matches for group in ("prefix", "suffix")}
    removed = [re.escape(affix) for affix in sorted(affixes) if re.search(r"[\d.]", affix)]
    signs = [("[(−]", "-")] if any(re.search("[(−]", text) for text in texts) else []
    has_separator = any(re.search("[.,]", match["digits"]) for match in matches)
    for separator in ".," if has_separator else ".":
        if all(_NUMBER_FORMATS[separator].fullmatch(match["digits"]) for match in matches):
            replacements = [*signs, ("|".join([*removed, f"[^0-9{separator}-]"]), "")]
            replacements += [(",", ".")] if separator == "," else []
            comment = f"if the decimal separator is {separator!r}" if has_separator else ""
            yield _make_number_conversion(replacements, comment)


def _get_unit(match: re.Match[str]) -> str:
    unit = f"{match['prefix'] or ''}{match['suffix'] or ''}".strip()
    return unit.removesuffix("s") if len(unit) > 2 else unit  # "1 day" and "2 days", not "ms"


def _make_number_conversion(replacements: list[tuple[str, str]], comment: str = "") -> _Conversion:
    pandas = "".join(f".str.replace({old!r}, {new!r}, regex=True)" for old, new in replacements)
    polars = "".join(f".str.replace_all({old!r}, {new!r})" for old, new in replacements)
    return _Conversion(
        f"pd.to_numeric(COLUMN{pandas}, errors='coerce')",
        f"COLUMN{polars or '.str.strip_chars()'}.cast(pl.Float64, strict=False)",
        comment,
    )


def _generate_date_conversions(texts: Sequence[str]) -> Iterator[_Conversion]:
    pandas = "pd.to_datetime(COLUMN.str.strip(), format={!r}, utc=True, errors='coerce')"
    polars = "COLUMN.str.strip_chars().str.to_{}({}, strict=False)"

    def select_formats(formats: list[str]) -> list[str]:
        return [each for each in formats if _can_parse(datetime.strptime, texts, each)]

    if date_formats := select_formats(_DATETIME_FORMATS):
        for each in date_formats:
            comment = f"if the format is {each}" if len(date_formats) > 1 else ""
            yield _Conversion(pandas.format(each), polars.format("datetime", repr(each)), comment)
    elif _can_parse(datetime.fromisoformat, texts):
        yield _Conversion(pandas.format("ISO8601"), polars.format("datetime", "time_zone='UTC'"))
    else:
        for each in select_formats(_CLOCK_FORMATS):
            yield _Conversion(pandas.format(each), polars.format("time", repr(each)))


def _can_parse(parse: Callable[..., Any], texts: Sequence[str], *arguments: str) -> bool:
    try:
        for text in texts:
            parse(text, *arguments)
    except ValueError:
        return False
    return True
