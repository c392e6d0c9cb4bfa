"""Graph pass: builds an array from many parts in one node, instead of one node for each part.

A loop that reads `x[t]` produces one mostly zero gradient with respect to `x` for each `t`.
Adding them pairwise would take time quadratic in the length of the loop.
"""

from collections import Counter

from tinygrad_ml.engine.tracing.graph import Graph, Node

_SPARSE_OPS = ("unslice", "scatter")  # write their operand into an array of zeros
_MERGEABLE_OPS = (*_SPARSE_OPS, "join")


def merge_partial_writes(graph: Graph) -> Graph:
    """Turn a sum of sparse updates into one `fused_scatter_add`, and nested joins into one join."""
    if {node.op for node in graph.nodes}.isdisjoint(_MERGEABLE_OPS):
        return graph
    use_counts = Counter(arg for node in graph.nodes for arg in node.args)
    use_counts.update(port.output for port in graph.ports if port.output)
    replacements: dict[Node, Node] = {}
    for node in graph.nodes:
        args = tuple([replacements[arg] for arg in node.args])
        if node.op in ("add", "join"):
            single_use_args = [replacements[arg] for arg in node.args if use_counts[arg] == 1]
            merged = (
                _merge_sparse_terms(node, single_use_args)
                if node.op == "add"
                else _flatten_joins(node, args, single_use_args)
            )
            if merged is not None:
                replacements[node] = merged
                for arg in node.args:
                    if replacements[arg] not in merged.args:
                        del replacements[arg]
                continue
        replacements[node] = node.replace_args(args)
    return graph.replace_nodes(list(replacements.values()), replacements)


def _merge_sparse_terms(add: Node, terms: list[Node]) -> Node | None:
    """Return a `fused_scatter_add` of two sparse `terms`, or None if they are not both sparse.

    Its `static_params` hold one `(op, static_params)` pair for each update.
    """
    sparse_ops = (*_SPARSE_OPS, "fused_scatter_add")
    if sum(term.op in sparse_ops and term.shape == add.shape for term in terms) < 2:
        return None
    first, second = (
        term.static_params if term.op == "fused_scatter_add" else ((term.op, term.static_params),)
        for term in terms
    )
    args = terms[0].args + terms[1].args
    return Node("fused_scatter_add", args, first + second, add.shape, add.dtype)


def _flatten_joins(join: Node, args: tuple[Node, ...], single_use_args: list[Node]) -> Node:
    parts: list[Node] = []
    for arg in args:
        is_nested_join = arg.op == "join" and arg.static_params == join.static_params
        parts += arg.args if is_nested_join and arg in single_use_args else [arg]
    return join.replace_args(tuple(parts))
