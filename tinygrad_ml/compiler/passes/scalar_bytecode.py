"""Graph pass: encodes long sequences of scalar operations as bytecode for a fixed interpreter.

LLVM takes minutes to compile a few hundred thousand straight-line instructions. Bytecode is data,
so it adds no compile time.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tinygrad_ml.compiler.ir.kernels import ScalarOpcode
from tinygrad_ml.engine.core.operands import FLOAT64
from tinygrad_ml.engine.core.primitives import REGISTRY
from tinygrad_ml.engine.tracing.graph import FALLIBLE_OPS, Graph, Node, make_constant

MIN_BYTECODE_OP_COUNT = 128  # fewer scalar operations are cheap to compile directly
_ELEMENTWISE_OPS = {
    "cast",
    "chain_step",
    *(name for name, op in REGISTRY.items() if op.elementwise),
}
_EXACT_IN_FLOAT64 = "df?"  # the dtype codes of float64, float32 and bool


class _ScalarProgram(NamedTuple):
    constants: list[Node]
    inputs: list[Node]
    register_indices: dict[Node, int]
    bytecode: NDArray[np.int32]
    opcodes: tuple[ScalarOpcode, ...]


def encode_scalar_bytecode(graph: Graph) -> Graph:
    """Replace each large group of scalar operations with one `scalar_program` node.

    The node's value is the register file: a float64 vector of the constants, the inputs and the
    results. Its arguments are the bytecode, the constants and the inputs, and its static parameter
    is the tuple of opcodes. The bytecode is a sequence of runs, terminated by -1. A run is an
    opcode index, an operation count, and the register index of each operand.
    """
    phases = _split_into_phases(graph)
    if all(len(scalar_nodes) < MIN_BYTECODE_OP_COUNT for _, scalar_nodes in phases):
        return graph
    nodes: list[Node] = []
    replacements: dict[Node, Node] = {}
    registers: dict[Node, tuple[Node, int]] = {}  # a node's register file, and its index there

    def append_node(node: Node) -> Node:
        nodes.append(node)
        return node

    def get_replacement(node: Node) -> Node:
        if node not in replacements:
            register_file, index = registers[node]
            slices = (slice(index, index + 1),)
            element = append_node(Node("slice", (register_file,), (slices,), (1,), FLOAT64))
            scalar = append_node(Node("reshape", (element,), ((),), (), FLOAT64))
            if node.dtype != FLOAT64:
                scalar = append_node(Node("cast", (scalar,), (), (), node.dtype))
            replacements[node] = scalar
        return replacements[node]

    for other_nodes, scalar_nodes in phases:
        use_bytecode = len(scalar_nodes) >= MIN_BYTECODE_OP_COUNT
        for node in other_nodes if use_bytecode else other_nodes + scalar_nodes:
            args = tuple(map(get_replacement, node.args))
            replacements[node] = append_node(node.replace_args(args))
        if use_bytecode:
            constants, inputs, indices, bytecode, opcodes = _encode_program(scalar_nodes)
            constant_data = np.array([node.static_params[0] for node in constants], FLOAT64)
            args = (
                append_node(make_constant(bytecode)),
                append_node(make_constant(constant_data)),
                *map(get_replacement, inputs),
            )
            program = append_node(
                Node("scalar_program", args, (opcodes,), (len(indices),), FLOAT64)
            )
            registers.update((node, (program, indices[node])) for node in scalar_nodes)
    for port in graph.ports:
        if port.output is not None:
            get_replacement(port.output)
    return graph.replace_nodes(nodes, replacements)


def _is_scalar_op(node: Node) -> bool:
    return (
        not node.shape
        and node.op in _ELEMENTWISE_OPS
        and node.dtype.char in _EXACT_IN_FLOAT64
        and node.args[-1].dtype.char in _EXACT_IN_FLOAT64
    )


def _split_into_phases(graph: Graph) -> list[tuple[list[Node], list[Node]]]:
    """Order the nodes in the fewest phases, each of other operations and then scalar ones."""
    phases: dict[int, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    levels: dict[Node, int] = {}  # odd for scalar operations
    fallible_level = callback_level = 0  # a callback is not reordered with other fallible nodes
    for node in graph.nodes:
        is_scalar = _is_scalar_op(node)
        min_level = max(map(levels.__getitem__, node.args)) if node.args else 0
        if node.op in FALLIBLE_OPS:
            min_level = max(min_level, fallible_level if node.op == "callback" else callback_level)
            fallible_level = max(fallible_level, min_level)
            callback_level = min_level if node.op == "callback" else callback_level
        levels[node] = min_level + (min_level + is_scalar) % 2
        phases[levels[node] // 2][is_scalar].append(node)
    return [phases[index] for index in sorted(phases)]


def _encode_program(scalar_nodes: list[Node]) -> _ScalarProgram:
    """Group operations of equal depth and opcode into runs, so that dispatch is rare."""
    depths: dict[Node, int] = {}
    external_nodes: dict[Node, None] = {}
    runs: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
    for node in scalar_nodes:
        depth = 0
        for arg in node.args:
            if arg not in depths:
                external_nodes[arg] = None
            elif depths[arg] > depth:
                depth = depths[arg]
        depths[node] = depth + 1
        runs[depth, node.op, node.args[-1].dtype, node.dtype].append(node)

    constants = [node for node in external_nodes if node.op == "constant"]
    inputs = [node for node in external_nodes if node.op != "constant"]
    indices = {node: index for index, node in enumerate(constants + inputs)}
    words: list[int] = []
    opcodes: dict[ScalarOpcode, int] = {}
    for key in sorted(runs, key=lambda key: key[0]):
        run = runs[key]
        opcode = ScalarOpcode(run[0].op, tuple([arg.dtype for arg in run[0].args]), run[0].dtype)
        words += [opcodes.setdefault(opcode, len(opcodes)), len(run)]
        words += [indices[arg] for node in run for arg in node.args]
        indices.update(zip(run, range(len(indices), len(indices) + len(run)), strict=True))
    bytecode = np.array([*words, -1], np.int32)
    return _ScalarProgram(constants, inputs, indices, bytecode, tuple(opcodes))
