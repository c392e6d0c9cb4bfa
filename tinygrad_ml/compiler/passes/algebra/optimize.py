"""The order of the algebraic passes."""

from tinygrad_ml.compiler.passes.algebra.one_hot import eliminate_one_hot_products
from tinygrad_ml.compiler.passes.algebra.reassociate import reassociate_products
from tinygrad_ml.compiler.passes.algebra.share_factors import share_lu_factors
from tinygrad_ml.compiler.passes.algebra.split_joins import split_joins
from tinygrad_ml.engine.tracing.graph import Graph


def optimize_algebra(graph: Graph) -> Graph:
    """Optimise the products and the linear solves of a simplified `graph`."""
    return share_lu_factors(reassociate_products(split_joins(eliminate_one_hot_products(graph))))
