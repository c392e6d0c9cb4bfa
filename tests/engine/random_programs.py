"""Seeded random programs that mix operations and irregular shapes.

    function, inputs = generate_program(seed)

`function(*inputs)` returns a scalar. It takes arrays, Values or tracers, can be compiled, stays
finite, and at `inputs` is far from any nondifferentiable point. `function.steps` lists its
operations.
"""

import numpy as np

import tinygrad_ml as tg

SIZES = (1, 2, 3, 5, 7, 9, 17)
MAX_ELEMENT_COUNT = 2000
MARGIN = 1e-3  # the minimum distance from a nondifferentiable point

UNARY = {
    "sin": tg.sin,
    "cos": tg.cos,
    "tanh": tg.tanh,
    "sigmoid": tg.sigmoid,
    "softplus": tg.softplus,
    "gelu": tg.gelu,
    "arctan": tg.arctan,
    "square": tg.square,
    "exp": lambda x: tg.exp(-x * x),
    "log": lambda x: tg.log(1 + x * x),
    "sqrt": lambda x: tg.sqrt(1 + x * x),
    "cube": lambda x: x**3,
    "affine": lambda x: 0.5 - 2 * x,
}
NONDIFFERENTIABLE_AT_ZERO = {
    "relu": tg.relu,
    "abs": tg.abs,
    "where": lambda x: tg.where(x > 0, tg.sin(x), 0.1 * x),
}
BINARY = {
    "add": tg.add,
    "subtract": tg.subtract,
    "multiply": tg.multiply,
    "divide": lambda a, b: a / (1 + b * b),
    "logaddexp": tg.logaddexp,
    "power": lambda a, b: (1 + a * a) ** tg.tanh(b),
}
REDUCTIONS = {"sum": tg.sum, "mean": tg.mean, "var": tg.var, "logsumexp": tg.logsumexp}
ALONG_AXIS = {"softmax": tg.softmax, "log_softmax": tg.log_softmax, "cumsum": tg.cumsum}


class _ProgramBuilder:
    """Runs each candidate step on the inputs, and keeps it only if its result is bounded."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.values = []  # inputs and results alike, in order of creation
        self.instructions = []  # None for an input, else (name, function, operand indices)

    def choose(self, options):
        options = list(options)
        return options[self.rng.integers(len(options))]

    def add_input(self, shape):
        self.values.append(np.asarray(self.rng.normal(size=shape)))
        self.instructions.append(None)
        return len(self.values) - 1

    def add_step(self, name, function, *operands):
        result = np.asarray(function(*[self.values[i] for i in operands]))
        if 0 < result.size <= MAX_ELEMENT_COUNT and np.abs(result).max() < 30:
            self.values.append(result)
            self.instructions.append((name, function, operands))

    def choose_operand(self, shape):
        """Return the index of an earlier value, or of a new input, that broadcasts to `shape`."""
        shape = tuple(self.choose([n, n, 1]) for n in shape[self.rng.integers(len(shape) + 1) :])
        candidates = [i for i, value in enumerate(self.values) if value.shape == shape]
        return (
            self.choose(candidates)
            if candidates and self.rng.random() < 0.7
            else self.add_input(shape)
        )

    def add_random_step(self):
        count = len(self.values)
        i = self.choose(range(max(count - 3, 0), count))
        x = self.values[i]
        generators = [self.add_unary, self.add_piecewise, self.add_binary, self.add_binary]
        if x.ndim:
            generators += [
                self.add_reduction,
                self.add_maximum,
                self.add_axis_operation,
                self.add_matmul,
                self.add_matmul,
            ]
            generators += [self.add_rearrangement, self.add_rearrangement, self.add_indexing]
        else:
            generators.append(self.add_broadcast)
        self.choose(generators)(i, x, int(self.rng.integers(max(x.ndim, 1))))

    def add_unary(self, i, x, axis):
        self.add_step(*self.choose(UNARY.items()), i)

    def add_piecewise(self, i, x, axis):
        if np.abs(x).min() > MARGIN:
            self.add_step(*self.choose(NONDIFFERENTIABLE_AT_ZERO.items()), i)

    def add_binary(self, i, x, axis):
        self.add_step(
            *self.choose(BINARY.items()), *self.rng.permutation([i, self.choose_operand(x.shape)])
        )

    def add_broadcast(self, i, x, axis):
        self.add_step(
            "multiply", tg.multiply, i, self.add_input((self.choose(SIZES), self.choose(SIZES)))
        )

    def add_reduction(self, i, x, axis):
        name, function = self.choose(REDUCTIONS.items())
        axes, keepdims = self.choose([axis, axis, tuple({0, axis})]), self.choose([False, True])
        self.add_step(f"{name} over {axes}", lambda x: function(x, axes, keepdims=keepdims), i)

    def add_maximum(self, i, x, axis):
        two_largest = np.sort(np.moveaxis(x, axis, 0), axis=0)[-2:]
        if (np.diff(two_largest, axis=0) > MARGIN).all():
            self.add_step(f"max over {axis}", lambda x: tg.max(x, axis), i)

    def add_axis_operation(self, i, x, axis):
        name, function = self.choose(ALONG_AXIS.items())
        self.add_step(f"{name} along {axis}", lambda x: function(x, axis), i)

    def add_matmul(self, i, x, axis):
        size, scale = x.shape[axis], x.shape[axis] ** -0.5
        other = self.add_input(self.choose([(size, self.choose(SIZES))] * 3 + [(size,)]))
        if axis == x.ndim - 1:
            self.add_step("matmul", lambda a, b: a @ b * scale, i, other)
        else:
            self.add_step("tensordot", lambda a, b: tg.tensordot(a, b, (axis, 0)) * scale, i, other)

    def add_rearrangement(self, i, x, axis):
        order = self.rng.permutation(x.ndim).tolist()
        widths = self.rng.integers(3, size=(x.ndim, 2)).tolist()
        options = {
            f"transpose {order}": lambda x: tg.transpose(x, order),
            "reshape": lambda x: tg.reshape(x, (-1, x.shape[axis])),
            f"flip {axis}": lambda x: tg.flip(x, axis),
            f"roll {axis}": lambda x: tg.roll(x, 2, axis),
            f"pad {widths}": lambda x: tg.pad(x, widths),
            f"concatenate {axis}": lambda x: tg.concatenate([x, x * x], axis),
            f"stack {axis}": lambda x: tg.stack([x, -x, x], axis) if x.ndim < 4 else x,
        }
        self.add_step(*self.choose(options.items()), i)

    def add_indexing(self, i, x, axis):
        size = x.shape[axis]
        rows = self.rng.integers(-size, size, self.choose(SIZES))
        part = self.choose([rows, int(rows[0]), slice(1, None), slice(None, None, -2)])
        key = (*[slice(None)] * axis, part)
        self.add_step(f"index {key}", lambda x: x[key], i)


def generate_program(seed, steps=8, dtype=np.float64):
    """Return a function of about `steps` operations, and a list of input arrays."""
    builder = _ProgramBuilder(seed)
    builder.add_input(tuple(builder.choose(SIZES) for _ in range(builder.rng.integers(1, 4))))
    while sum(instruction is not None for instruction in builder.instructions) < steps:
        builder.add_random_step()
    instructions = builder.instructions
    used = {i for instruction in instructions if instruction for i in instruction[2]}
    weights = {
        i: (builder.rng.normal(size=value.shape) / value.size**0.5).astype(dtype)
        for i, value in enumerate(builder.values)
        if i not in used
    }

    def function(*inputs):
        remaining, values = iter(inputs), []
        for instruction in instructions:
            values.append(
                instruction[1](*[values[i] for i in instruction[2]])
                if instruction
                else next(remaining)
            )
        return sum(tg.sum(values[i] * weight) for i, weight in weights.items())

    descriptions = [
        f"{instruction[0]} of {list(map(int, instruction[2]))}" if instruction else "input"
        for instruction in instructions
    ]
    function.steps = [f"v{i} = {descriptions[i]} {x.shape}" for i, x in enumerate(builder.values)]
    pairs = zip(builder.values, instructions, strict=True)
    return function, [x.astype(dtype) for x, instruction in pairs if instruction is None]
