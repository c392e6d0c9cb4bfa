"""Encodes a sequence of drawings as one PDF or GIF."""

import io
from collections.abc import Iterable
from typing import Any

lazy import pypdf

from tinygrad_ml._extras import require
from tinygrad_ml.viz.drawing import Drawing

GIF_DPI = 110
MAX_GIF_SIDE = 1600  # in pixels


def encode_pdf(drawings: Iterable[Drawing]) -> bytes:
    """Return a PDF with one vector page per drawing."""
    writer, output = pypdf.PdfWriter(), io.BytesIO()
    for drawing in drawings:
        writer.append(io.BytesIO(drawing._render("pdf")))
    writer.write(output)
    return output.getvalue()


def encode_gif(drawings: Iterable[Drawing], frame_seconds: float) -> bytes:
    """Return a looping GIF that shows each drawing for `frame_seconds`, and the last for longer."""
    images = [rasterize(drawing, MAX_GIF_SIDE, MAX_GIF_SIDE) for drawing in drawings]
    return encode_images_as_gif(images, frame_seconds, 2 * frame_seconds)


def rasterize(drawing: Drawing, max_width: int, max_height: int) -> Any:
    """Return `drawing` as a Pillow image, shrunk to fit the given size in pixels."""
    # `size` only shrinks, and is in inches.
    drawing.graph.graph_attr["size"] = f"{max_width / GIF_DPI:.2f},{max_height / GIF_DPI:.2f}"
    return require("PIL.Image", "plot").open(io.BytesIO(drawing._render("png", GIF_DPI)))


def encode_images_as_gif(images: list[Any], frame_seconds: float, last_seconds: float) -> bytes:
    """Return a looping GIF of the Pillow `images`. The list is emptied."""
    image_module = require("PIL.Image", "plot")
    width, height = (max(image.size[axis] for image in images) for axis in (0, 1))
    frames = []
    while images:  # popping frees each decoded image
        image, frame = images.pop(0), image_module.new("RGB", (width, height), "white")
        frame.paste(image.convert("RGB"), ((width - image.width) // 2, 0))
        frames.append(frame.quantize(method=image_module.Quantize.MAXCOVERAGE))
    durations = [1000 * frame_seconds] * (len(frames) - 1) + [1000 * last_seconds]
    output = io.BytesIO()
    frames[0].save(
        output, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0
    )
    return output.getvalue()
