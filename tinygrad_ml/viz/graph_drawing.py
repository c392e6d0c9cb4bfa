"""`draw`: the drawing of a graph, of one gradient, or of a module."""

from typing import Any

from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz.arguments import validate_options, validate_selection
from tinygrad_ml.viz.diagram_builder import build_diagram
from tinygrad_ml.viz.drawing import Drawing
from tinygrad_ml.viz.folding import DEFAULT_MAX_NODES
from tinygrad_ml.viz.module_diagram import draw_module, is_module
from tinygrad_ml.viz.neurons.extraction import extract_module_network, extract_network
from tinygrad_ml.viz.neurons.render import draw_network
from tinygrad_ml.viz.neurons.steps import make_selection_panel
from tinygrad_ml.viz.render import render_diagram


def draw(
    root: Any,
    *,
    wrt: Value | None = None,
    index: int | tuple[int, ...] | None = None,
    detail: str = "operations",
    example: int = 0,
    grids: bool = True,
    max_nodes: int = DEFAULT_MAX_NODES,
) -> Drawing:
    """Draw how `root` was computed: values, gradients, and the local derivative on each edge.

    `draw` runs its own backward pass, so there is no need to call `backward` first, and no
    `.grad` changes. Given a module, it draws the layers.

    Args:
        root: A Value of any shape; a tuple, list or dict of Values; or a module. With several
            Values, the gradients are those of the sum of the scalars that no other depends on.
        wrt: Keep only the paths from this Value to `root`, and show how they sum.
        index: One entry of `wrt`, with an integer per axis. The drawing lists the products that
            sum to its gradient, and marks the entries that take part.
        detail: What gets a box: "primitives", "operations" (softmax or a loss is one box),
            "labels" (labelled Values) or "modules" (each layer is one box). "neurons" draws an
            MLP with a circle per unit and a line per weight.
        example: With `detail="neurons"`, the row of the batch whose activations are shown.
        grids: Whether arrays show their entries. If False, each gets one line of summary.
        max_nodes: A graph with more boxes is folded, and the caption says how.

    Returns:
        A drawing that a notebook displays and `.save(path)` writes.

    Raises:
        TypeError: If `root`, `wrt` or `index` has an unsupported type.
        ValueError: If `root` does not depend on `wrt`, an option is invalid, the drawing would
            have over 2,000 boxes, or `detail="neurons"` finds no MLP of at most 12 layers.
        IndexError: If `index` or `example` is out of range.
        RuntimeError: If called inside `tg.jit`.

    >>> import tinygrad_ml as tg
    >>> x = tg.Value(0.5, label="x")
    >>> y = x.tanh()
    >>> y.label = "y"
    >>> "∂y/∂x = 1 − y²" in tg.draw(y).svg()
    True
    """
    validate_options(detail, example, max_nodes)
    index = validate_selection(wrt, index)
    if is_module(root):
        if wrt is not None:
            raise TypeError("wrt needs a result to differentiate: write draw(loss, wrt=weight)")
        if detail == "neurons":
            return draw_network(extract_module_network(root))
        return draw_module(root, max_nodes)
    if detail == "neurons":
        network = extract_network(root, wrt, index, example)
        return draw_network(network, panel=make_selection_panel(network))
    return render_diagram(build_diagram(root, wrt, detail, max_nodes, index, grids))
