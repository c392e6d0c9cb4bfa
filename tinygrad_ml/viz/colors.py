"""The color scales for gradient magnitudes and for signed entries.

Small is blue and large is orange, which common color vision deficiencies preserve. The extremes
are also dark and labelled with text, so no information depends on hue alone.
"""

import math
from typing import Any, NamedTuple

import numpy as np

TEXT_COLOR, MUTED_COLOR, BORDER_COLOR = "#1c2430", "#5a6575", "#8792a2"
BACKGROUND_COLOR, PANEL_COLOR, ACCENT_COLOR = "#ffffff", "#f3f5f8", "#8a2bb8"
INACTIVE_COLOR = "#c5cbd5"
_POSITIVE_RGB, _NEGATIVE_RGB, _UNSIGNED_RGB = (191, 84, 0), (20, 90, 170), (105, 118, 140)

VANISHING_THRESHOLD, EXPLODING_THRESHOLD = 1e-6, 1e3  # for a gradient's rms
MIN_RELATIVE_GRADIENT = 1e-4  # a vanishing gradient has also shrunk by this factor

_EXPONENTS = (-8, -6, -4, -2, -1, 0, 2, 4)
_RGB = (
    (24, 66, 135),
    (48, 110, 184),
    (139, 187, 228),
    (208, 230, 248),
    (233, 246, 247),
    (253, 243, 212),
    (249, 178, 94),
    (176, 62, 8),
)


class ColorStyle(NamedTuple):
    fill: str
    text_color: str


UNKNOWN_STYLE = ColorStyle(BACKGROUND_COLOR, MUTED_COLOR)
NON_FINITE_STYLE = ColorStyle("#000000", "#ffe14d")


def get_gradient_style(magnitude: float) -> ColorStyle:
    """Return the cell style for a gradient of `magnitude`."""
    if not math.isfinite(magnitude):
        return NON_FINITE_STYLE
    if magnitude == 0:
        return ColorStyle("#b4b9c1", TEXT_COLOR)
    channels = zip(*_RGB, strict=True)
    return _make_style(np.interp(math.log10(magnitude), _EXPONENTS, x) for x in channels)


def get_heat_style(fraction: float, *, is_signed: bool = True, is_pale: bool = False) -> ColorStyle:
    """Return the cell style for an entry that is `fraction`, from -1 to 1, of the largest."""
    if not math.isfinite(fraction):
        return NON_FINITE_STYLE
    rgb = _UNSIGNED_RGB if not is_signed else _NEGATIVE_RGB if fraction < 0 else _POSITIVE_RGB
    intensity = min(abs(fraction), 1.0) * (0.4 if is_pale else 1.0)
    return _make_style(255 + (channel - 255) * intensity for channel in rgb)


def _make_style(channels: Any) -> ColorStyle:
    red, green, blue = map(round, channels)
    is_dark = 0.299 * red + 0.587 * green + 0.114 * blue < 135
    fill = f"#{red:02x}{green:02x}{blue:02x}"
    return ColorStyle(fill, BACKGROUND_COLOR if is_dark else TEXT_COLOR)


def get_pen_width(magnitude: float) -> float:
    """Return the stroke width of an edge whose cotangent has `magnitude`."""
    if not magnitude > 0:
        return 1.0
    return round(float(np.interp(math.log10(magnitude), (-6, 0, 3), (0.6, 1.6, 3.0))), 2)
