"""The order of the passes, from a traced graph to scheduled kernels."""

from tinygrad_ml.compiler.ir.kernels import Program
from tinygrad_ml.compiler.ir.target import Target
from tinygrad_ml.compiler.passes.algebra.optimize import optimize_algebra
from tinygrad_ml.compiler.passes.fuse import fuse_statements
from tinygrad_ml.compiler.passes.loops.optimize import optimize_loops
from tinygrad_ml.compiler.passes.lower import lower_graph
from tinygrad_ml.compiler.passes.merge import merge_partial_writes
from tinygrad_ml.compiler.passes.overlap_add import rewrite_overlap_adds
from tinygrad_ml.compiler.passes.rematerialize import rematerialize_buffers
from tinygrad_ml.compiler.passes.scalar_bytecode import encode_scalar_bytecode
from tinygrad_ml.compiler.passes.simplify import simplify_graph
from tinygrad_ml.compiler.scheduling.aliasing import alias_outputs
from tinygrad_ml.compiler.scheduling.blocking import assign_blocking
from tinygrad_ml.compiler.scheduling.coalescing import coalesce_loops
from tinygrad_ml.compiler.scheduling.layouts import assign_layouts
from tinygrad_ml.compiler.scheduling.loop_bodies import schedule_loop_bodies
from tinygrad_ml.compiler.scheduling.loop_shards import assign_shards
from tinygrad_ml.compiler.scheduling.memory_planning import plan_memory
from tinygrad_ml.compiler.scheduling.search import select_schedules
from tinygrad_ml.compiler.scheduling.stages import assign_stages
from tinygrad_ml.engine.tracing.graph import Graph


def optimize_graph(graph: Graph) -> Graph:
    """Run the target-independent passes from graph to graph."""
    return _prepare_lowering(optimize_loops(simplify_graph(graph)))


def _prepare_lowering(graph: Graph) -> Graph:
    graph = rewrite_overlap_adds(optimize_algebra(graph))
    return encode_scalar_bytecode(merge_partial_writes(graph))


def schedule_graph(graph: Graph, target: Target, iteration_count: int = 1) -> Program:
    """Lower `graph` to kernels that are ready for code generation for `target`.

    If `graph` is the body of a loop, `iteration_count` is the loop's length.
    """

    def schedule_body(body: Graph, length: int) -> Program:
        return schedule_graph(_prepare_lowering(simplify_graph(body)), target, length)

    graph = schedule_loop_bodies(graph, schedule_body, target)
    program = rematerialize_buffers(fuse_statements(*lower_graph(graph)), target)
    program = assign_layouts(program, select_schedules(program, target), target)
    program = alias_outputs(coalesce_loops(program, target), target)
    program = assign_shards(program, iteration_count, target) or assign_stages(program, target)
    return plan_memory(assign_blocking(program, target))
