"""Injects an error into one registered VJP rule, and builds a small network that uses it."""

from contextlib import contextmanager

import numpy as np

from tinygrad_ml.engine.core.primitives import REGISTRY

RULES = [
    (name, operand_index)
    for name, op in REGISTRY.items()
    for operand_index, rule in enumerate(op.vjp_rules)
    if rule is not None
]

_MASK = np.arange(12).reshape(3, 4) % 3 == 0
_ROW_INDICES = np.array([2, 0, 2])


def _make_positive_definite(a):
    return a @ a.T + np.eye(3)


# How to call each primitive that takes more than its operands, which have shape (3, 4).
_CALLS = {
    "where": lambda op, a, b: op(_MASK, a, b),
    "sum": lambda op, a, b: op(a, (0,), False),
    "max": lambda op, a, b: op(a, (1,), True),
    "log_softmax": lambda op, a, b: op(a, (1,)),
    "cumsum": lambda op, a, b: op(a, 1),
    "matmul": lambda op, a, b: op(a, b.T),
    "contract": lambda op, a, b: op(a, b, "ij", "kj", "ik"),
    "reshape": lambda op, a, b: op(a, (2, 6)),
    "transpose": lambda op, a, b: op(a, (1, 0)),
    "broadcast": lambda op, a, b: op(a, (2, 3, 4)),
    "cast": lambda op, a, b: op(a, np.dtype(np.float32)),
    "slice": lambda op, a, b: op(a, (slice(1, None), slice(None, None, 2))),
    "unslice": lambda op, a, b: op(a, (slice(1, 4), slice(None)), (5, 4)),
    "join": lambda op, a, b: op(a, b, 0),
    "gather": lambda op, a, b: op(a, _ROW_INDICES),
    "scatter": lambda op, a, b: op(a, _ROW_INDICES, 4),
    "windows": lambda op, a, b: op(a, (2, 2), (1, 1)),
    "unwindows": lambda op, a, b: op(a, (4,), (2,), (8,)),
    "sort": lambda op, a, b: op(a, 1),
    "solve": lambda op, a, b: op(_make_positive_definite(a), b),
    "inv": lambda op, a, b: op(_make_positive_definite(a)),
    "cholesky": lambda op, a, b: op(_make_positive_definite(a)),
    "cholesky_adjoint": lambda op, a, b: op(np.tril(_make_positive_definite(a)), b[:, :3]),
    "slogdet": lambda op, a, b: op(_make_positive_definite(a)),
    "det": lambda op, a, b: op(a[:, :3]),
    "cofactors": lambda op, a, b: op(a[:, :3]),
    "cofactor_derivative": lambda op, a, b: op(a[:, :3], b[:, :3]),
    "solve_triangular": lambda op, a, b: op(_make_positive_definite(a), b, True),
    "expm": lambda op, a, b: op(a[:, :3]),
    "eigh": lambda op, a, b: op(a[:, :3], True),
    "svd": lambda op, a, b: op(a, False),
    "qr": lambda op, a, b: op(a.T + np.eye(4, 3), False),
    "pinv": lambda op, a, b: op(a.T + np.eye(4, 3), 1e-15),
    **dict.fromkeys(("polygamma", "bessel_i"), lambda op, a, b: op(1.0, a + 1.0)),
    **dict.fromkeys(("ive", "jv", "yv", "kv", "kve"), lambda op, a, b: op(1.0, a + 1.0)),
    **dict.fromkeys(("gammainc", "gammaincc", "stdtr"), lambda op, a, b: op(1.5, a)),
    **dict.fromkeys(("betainc", "hyp1f1"), lambda op, a, b: op(1.5, 2.0, a)),
    "hyp2f1": lambda op, a, b: op(0.5, 1.5, 3.0, a),
    **dict.fromkeys(("fill_nan", "mark_undefined"), lambda op, a, b: op(np.zeros(4, bool), a)),
    "check": lambda op, a, b: op(a, np.ones((3, 4), bool), ValueError, "{}"),
}


@contextmanager
def inject_rule_error(name, operand_index, factor=1.0005):
    op = REGISTRY[name]
    rules = op.vjp_rules

    def apply_wrong_rule(*args):
        return rules[operand_index](*args) * factor

    op.vjp_rules = (*rules[:operand_index], apply_wrong_rule, *rules[operand_index + 1 :])
    try:
        yield
    finally:
        op.vjp_rules = rules


def make_network_with_primitive(name, seed=0):
    """Return a function of a dozen operations that include the primitive, and its inputs."""
    op = REGISTRY[name]
    call = _CALLS.get(name, lambda op, a, b: op(*(a, b)[: len(op.vjp_rules)]))
    rng = np.random.default_rng(seed)
    rows, w = rng.normal(size=(3, 4)), rng.normal(size=(4, 4))

    def f(scales):
        x = rows * scales
        a, b = (x @ w).sigmoid(), (x * x + 0.5).log().sigmoid()
        return (call(op, a, b) * 0.7).sin().sum() + (a - b).tanh().mean()

    return f, (rng.normal(size=(3, 1)),)
