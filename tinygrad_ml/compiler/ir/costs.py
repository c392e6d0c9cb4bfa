"""Estimated cycles for one vector. They assume two loads and two multiply-adds a cycle."""

from tinygrad_ml.compiler.ir.target import Target

_OP_CYCLES = {"divide": 3, "sqrt": 4, "chain": 1.5, "exp": 9, "normal_cdf": 30}
_OP_CYCLES |= dict.fromkeys(("expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos"), 14)
_OP_CYCLES |= dict.fromkeys(("power", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh"), 200)
_OP_CYCLES |= dict.fromkeys(("arctan2", "mod", "floor_divide"), 200)
_OP_CYCLES |= {"erf": 35, "erfc": 30, "gammaln": 150, "digamma": 150}
STORE_TO_LOAD_RATIO = 1.7  # a store that misses the cache first loads its line


def get_op_cycles(op: str) -> float:
    return _OP_CYCLES.get(op, 0.5)


def get_load_cycles(nbytes: int, target: Target) -> float:
    """Return the cost of a load from a buffer of `nbytes`, which shares the caches with others."""
    if nbytes <= target.l1_bytes // 4:
        return 0.5
    return target.vector_bytes / (20 if nbytes <= target.l2_bytes // 4 else 10)
