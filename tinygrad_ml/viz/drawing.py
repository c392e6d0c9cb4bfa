"""`Drawing`, and the escaping of user text for Graphviz labels."""

import html
import os
import re
import sys
import tempfile
from functools import cache
from os import PathLike
from pathlib import Path

import graphviz
import pygraphviz

from tinygrad_ml.pickling import StablePickle

FORMATS = ("svg", "png", "pdf", "dot")
MAX_TEXT_LENGTH = 60
PNG_DPI = 192  # Graphviz's default of 96 is too low for small fonts

# Invalid in XML: control characters, lone surrogates and two non-characters.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def truncate_text(text: object, limit: int = MAX_TEXT_LENGTH) -> str:
    """Return `text` as one printable line of at most `limit` characters."""
    line = _UNPRINTABLE.sub(" ", str(text)[: limit + 1])
    return line if len(line) <= limit else line[: limit - 1] + "…"


def escape_label(text: object, limit: int = MAX_TEXT_LENGTH) -> str:
    """Truncate and escape `text` for a Graphviz HTML-like label."""
    # Even there Graphviz reads \N and \G as the names of the node and the graph.
    return html.escape(truncate_text(text, limit)).replace("\\", "\\\\") or " "


def make_text_label(*lines: object, limit: int = MAX_TEXT_LENGTH) -> str:
    """Return a complete Graphviz label that displays `lines` verbatim.

    >>> from tinygrad_ml.viz.drawing import make_text_label
    >>> make_text_label("x < 3", "12 rows")
    '<x &lt; 3<br/>12 rows>'
    """
    return "<" + "<br/>".join(escape_label(line, limit) for line in lines) + ">"


@cache
def _initialize_fonts() -> None:
    """Load the font configuration, without Fontconfig's warnings about it.

    The Fontconfig bundled with pygraphviz is older than that of current Linux distributions, and
    writes a warning to file descriptor 2 for each configuration element that it does not know.
    """
    if sys.platform != "linux":
        return
    with tempfile.TemporaryFile() as log, open(os.dup(2), "wb") as original_stderr:
        os.dup2(log.fileno(), 2)
        try:
            pygraphviz.AGraph(string="graph { a }").draw(format="svg", prog="dot")
        finally:
            os.dup2(original_stderr.fileno(), 2)
        log.seek(0)
        original_stderr.writelines(x for x in log if not x.startswith(b"Fontconfig warning"))


class Drawing(StablePickle):
    """An image that a notebook displays inline.

    Args:
        graph: The graph to render. It stays available, and editable, as `.graph`.

    >>> import graphviz
    >>> from tinygrad_ml.viz import Drawing
    >>> graph = graphviz.Digraph()
    >>> graph.edge("a", "b")
    >>> Drawing(graph).svg().startswith("<svg")
    True
    """

    def __init__(self, graph: graphviz.Digraph) -> None:
        self.graph = graph

    def svg(self) -> str:
        """Render the drawing.

        Returns:
            One `<svg>` element, in which labels are text.
        """
        document = self._render("svg").decode()
        return document[document.index("<svg") :]

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the drawing to a file.

        Args:
            path: The destination. Its suffix selects the format: .svg, .png, .pdf or .dot.

        Returns:
            `path` as a `Path`.

        Raises:
            ValueError: If the suffix is not supported. No file is written.
        """
        path = Path(path)
        suffix = path.suffix.lower().removeprefix(".")
        if suffix not in FORMATS:
            raise ValueError(f"unsupported suffix in {path.name!r}: use .svg, .png, .pdf or .dot")
        path.write_bytes(self.graph.source.encode() if suffix == "dot" else self._render(suffix))
        return path

    def _render(self, suffix: str, dpi: int = PNG_DPI) -> bytes:
        _initialize_fonts()
        graph = pygraphviz.AGraph(string=self.graph.source)
        if suffix == "png" and not graph.graph_attr.get("dpi"):
            graph.graph_attr["dpi"] = dpi
        return graph.draw(format=suffix, prog=self.graph.engine)

    def __repr__(self) -> str:
        return '<Drawing: a notebook shows it, and .save("drawing.svg") writes it>'

    def _repr_svg_(self) -> str:
        return self.svg()
