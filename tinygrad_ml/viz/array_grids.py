"""Arrays entry by entry: number grids for small ones, and heat maps for larger ones."""

import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ml.viz import colors
from tinygrad_ml.viz.colors import ColorStyle
from tinygrad_ml.viz.formatting import format_compact_number
from tinygrad_ml.viz.html_labels import make_cell, make_table, make_text

MAX_NUMBER_GRID_SIDE, MAX_NUMBER_GRID_SIZE = 8, 48
NUMBER_CELL_WIDTH, NUMBER_CELL_HEIGHT, HEAT_MAP_CELL_SIZE = 46, 18, 10  # in points
HEAT_MAP_SIDES = (16, 12, 8, 6, 4)  # the largest that fits `MAX_CELL_COUNT` is used
MAX_EXACT_ROW_COUNT, MAX_EXACT_COLUMN_COUNT = 16, 32  # a larger heat map shows blocks
MAX_BLOCK_ROW_COUNT = 8
MAX_CELL_COUNT = 1500  # over the value grids of one drawing
_HIDDEN_STYLE = ColorStyle(colors.PANEL_COLOR, colors.MUTED_COLOR)


class GridLayout(NamedTuple):
    """How an array is displayed. The first half of its axes is flattened into rows."""

    matrix_shape: tuple[int, int]
    block_shape: tuple[int, int]  # entries per cell
    shows_numbers: bool

    @property
    def cell_counts(self) -> tuple[int, int]:
        (rows, columns), (block_rows, block_columns) = self.matrix_shape, self.block_shape
        return math.ceil(rows / block_rows), math.ceil(columns / block_columns)

    @property
    def width(self) -> int:
        cell_width = NUMBER_CELL_WIDTH if self.shows_numbers else HEAT_MAP_CELL_SIZE
        return cell_width * self.cell_counts[1]

    @property
    def height(self) -> int:
        cell_height = NUMBER_CELL_HEIGHT if self.shows_numbers else HEAT_MAP_CELL_SIZE
        return cell_height * self.cell_counts[0]


def choose_layouts(shapes: list[tuple[int, ...]]) -> dict[tuple[int, ...], GridLayout]:
    """Return a layout for each of `shapes`, or none if there are too many."""
    for side in HEAT_MAP_SIDES:
        layouts = {shape: _choose_layout(shape, side) for shape in shapes}
        if sum(math.prod(layouts[shape].cell_counts) for shape in shapes) <= MAX_CELL_COUNT:
            return layouts
    return {}


def make_grid(array: Any, layout: GridLayout, marked_entries: Any, is_hidden: bool) -> str:
    """Return the table of `array`. A hidden one is blank and has the same size."""
    matrix = np.reshape(array, layout.matrix_shape)
    is_exact = layout.block_shape == (1, 1)
    entries = matrix if is_exact else _compute_block_rms(matrix, layout)
    scale = np.abs(entries[np.isfinite(entries)]).max(initial=0.0) or 1.0
    marks = np.zeros(layout.cell_counts, bool)
    if marked_entries is not None:
        marks = _sum_blocks(marked_entries.reshape(layout.matrix_shape) * 1.0, layout) > 0

    def make_entry_cell(entry: float, is_marked: bool) -> str:
        style = colors.get_heat_style(
            entry / scale, is_signed=is_exact, is_pale=layout.shows_numbers
        )
        if is_hidden:
            return _make_grid_cell("", _HIDDEN_STYLE, layout, is_marked)
        if layout.shows_numbers:
            return _make_grid_cell(format_compact_number(entry), style, layout, is_marked)
        # The sign and non-finite entries stay visible in greyscale.
        glyph = "!" if not math.isfinite(entry) else "–" if entry < 0 else ""
        return _make_grid_cell(glyph, style, layout, is_marked)

    rows = [
        "".join(map(make_entry_cell, row, row_marks, strict=True))
        for row, row_marks in zip(entries.tolist(), marks.tolist(), strict=True)
    ]
    # A fixed size stops the enclosing cell from stretching the table.
    size = {"fixedsize": "true", "width": layout.width + 2, "height": layout.height + 2}
    return make_table(rows, cellpadding=0, border=1, color=colors.INACTIVE_COLOR, **size)


def _choose_layout(shape: tuple[int, ...], max_side: int) -> GridLayout:
    lengths = shape if len(shape) <= 2 else [length for length in shape if length > 1]
    split = len(lengths) - max(1, len(lengths) // 2)
    rows, columns = math.prod(lengths[:split]), math.prod(lengths[split:])
    if max(rows, columns) <= MAX_NUMBER_GRID_SIDE and rows * columns <= MAX_NUMBER_GRID_SIZE:
        return GridLayout((rows, columns), (1, 1), True)
    if (
        rows * columns <= max_side**2
        and rows <= MAX_EXACT_ROW_COUNT
        and columns <= MAX_EXACT_COLUMN_COUNT
    ):
        return GridLayout((rows, columns), (1, 1), False)
    block_shape = (
        math.ceil(rows / min(max_side, MAX_BLOCK_ROW_COUNT)),
        math.ceil(columns / max_side),
    )
    return GridLayout((rows, columns), block_shape, False)


def _make_grid_cell(text: str, style: ColorStyle, layout: GridLayout, is_marked: bool) -> str:
    attributes: dict[str, Any] = {"bgcolor": style.fill}
    if is_marked:
        attributes |= {"border": 2, "color": colors.ACCENT_COLOR}
    if layout.shows_numbers:
        content = make_text(text, color=style.text_color, size=10, bold=is_marked) if text else ""
        return make_cell(content, width=NUMBER_CELL_WIDTH, height=NUMBER_CELL_HEIGHT, **attributes)
    content = make_text(text, color=style.text_color, size=6, bold=True)
    content = content if text and not is_marked else ""
    return make_cell(content, width=HEAT_MAP_CELL_SIZE, height=HEAT_MAP_CELL_SIZE, **attributes)


def _sum_blocks(matrix: Any, layout: GridLayout) -> Any:
    for axis, step in enumerate(layout.block_shape):
        matrix = np.add.reduceat(matrix, range(0, matrix.shape[axis], step), axis)
    return matrix


@np.errstate(all="ignore")
def _compute_block_rms(matrix: Any, layout: GridLayout) -> Any:
    """Return each block's rms, up to a common factor that prevents overflow."""
    magnitudes = np.abs(matrix, dtype=float)
    magnitudes /= magnitudes.max(initial=0.0, where=np.isfinite(magnitudes)) or 1.0
    counts = _sum_blocks(np.broadcast_to(1.0, matrix.shape), layout)
    return np.sqrt(_sum_blocks(np.square(magnitudes, out=magnitudes), layout) / counts)
