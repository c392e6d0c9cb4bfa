"""A tree as a Graphviz drawing."""

from heapq import heappop, heappush

import graphviz

from tinygrad_ml.estimators.tree.display import TreeFormatter
from tinygrad_ml.estimators.tree.nodes import LEAF, Tree
from tinygrad_ml.stats.results import format_percentage
from tinygrad_ml.viz.drawing import Drawing, escape_label, make_text_label

# Pale versions of colours that colour-blind readers can tell apart.
CLASS_COLOURS = ("#bfe0f5", "#fbd9a5", "#b5e6d3", "#efcfe1", "#faf3b0", "#d9d9d9")


def draw_tree(formatter: TreeFormatter, max_nodes: int, confidence: float) -> Drawing:
    """Draw at most `max_nodes` nodes, preferring those with the most training weight."""
    tree = formatter.tree
    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = graphviz.Digraph(
        graph_attr={**font, "bgcolor": "white", "pad": "0.2", "ordering": "out"},
        node_attr={**font, "shape": "box", "color": "#667085"},
        edge_attr={**font, "color": "#667085", "arrowsize": "0.7"},
    )
    visible_nodes = _select_heaviest_nodes(tree, max_nodes)
    for node in sorted(visible_nodes):
        lines = [formatter.format_errors(node), formatter.format_error_bound(node)]
        if tree.column[node] == LEAF:
            title = formatter.format_prediction(node)
            colour = CLASS_COLOURS[tree.counts[node].argmax() % len(CLASS_COLOURS)]
            style = {"style": "rounded,filled", "fillcolor": colour}
        else:
            title = f"{formatter.feature_names[tree.column[node]]}?"
            lines[0] = f"as a leaf: {lines[0]}"
            folded_count = sum(child not in visible_nodes for child in tree.get_children(node))
            if folded_count:
                lines.append(f"branches folded: {folded_count:,}")
            style = {"style": "dashed" if folded_count else "solid"}
        label = f"<<b>{escape_label(title)}</b><br/>{'<br/>'.join(map(escape_label, lines))}>"
        graph.node(str(node), label, **style)
        if node:
            edge_label = make_text_label(f" {formatter.format_branch(node)} ")
            graph.edge(str(tree.parent[node]), str(node), edge_label)
    caption = [f"Error bounds are one-sided, at {format_percentage(confidence)} confidence"]
    if len(visible_nodes) < len(tree):
        caption.append(f"{len(tree) - len(visible_nodes):,} of {len(tree):,} nodes are folded")
    graph.attr(label=make_text_label("", *caption))
    return Drawing(graph)


def _select_heaviest_nodes(tree: Tree, max_nodes: int) -> set[int]:
    visible_nodes: set[int] = set()
    heap = [(0.0, 0)]
    while heap and len(visible_nodes) < max_nodes:
        _, node = heappop(heap)
        visible_nodes.add(node)
        for child in tree.get_children(node):
            heappush(heap, (-tree.total_weight[child], child))
    return visible_nodes
