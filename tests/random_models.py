"""Seeded models with branches, long skips, views, subgraphs, shared weights and several outputs."""

import random

import numpy as np

from tests.helpers import parse, signal, weight

WIDTHS = (8, 8, 64, 256)
SIZES = ((4, 96), (3, 67), (1, 1), (2, 5))
"""Batch and length: the size to optimise for, then others."""


def random_model(seed, steps=14):
    """A model from `x`, of shape [batch, length, 8], to two or three outputs."""
    return _Writer(seed).model(steps)


def feeds():
    return [{"x": signal(*size, 8)} for size in SIZES]


class _Writer:
    """Writes a graph in which every tensor of `pool` has the shape [batch, length, width]."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.lines, self.weights = [], {}
        self.pool = {"x": 8}
        self.names = (f"v{index}" for index in range(1_000_000))

    def model(self, steps):
        pieces = [getattr(self, name) for name in dir(self) if name.startswith("piece_")]
        pieces += [self.piece_dense, self.piece_join, self.piece_activation] * 3
        for _ in range(steps):
            source = self.rng.choice(list(self.pool)[self.rng.choice([-1, -1, -3, 0]) :])
            result, width = self.rng.choice(pieces)(source, self.pool[source])
            self.pool[result] = width

        # Reading early tensors last, as a backward pass does, makes them long-lived.
        total = self.dense(list(self.pool)[-1], 8)
        for name in [name for name in reversed(self.pool) if self.rng.random() < 0.6] or ["x"]:
            gated = self.op("Mul", name, self.op("Tanh", self.dense(total, self.pool[name], 8)))
            total = self.op("Add", total, self.dense(gated, 8, self.pool[name]))
            self.pool[total] = 8
        outputs = [total, *self.rng.sample(list(self.pool)[1:steps], self.rng.randint(1, 2))]
        listed = ", ".join(f"float[?, ?, {self.pool[name]}] {name}" for name in outputs)
        body = "\n".join(self.lines)
        return parse(f"g (float[B, T, 8] x) => ({listed}) {{\n{body}\n}}", self.weights)

    def op(self, operator, *inputs, outputs=1):
        results = [next(self.names) for _ in range(outputs)]
        self.lines.append(f"{', '.join(results)} = {operator}({', '.join(inputs)})")
        return results[0] if outputs == 1 else results

    def constant(self, spec):
        """An initializer: an array, a shape to fill, or a list of integers."""
        name = next(self.names)
        self.weights[name] = np.array(spec, np.int64) if isinstance(spec, list | int) else spec
        return name

    def dense(self, x, width, given_width=None):
        return self.op("MatMul", x, self.constant((given_width or self.pool[x], width)))

    def piece_dense(self, x, width):
        wider = self.rng.choice(WIDTHS)
        return self.op("Add", self.dense(x, wider), self.constant((wider,))), wider

    def piece_activation(self, x, width):
        return self.op(self.rng.choice(["Relu", "Tanh", "Sigmoid", "Neg", "Sin", "Erf"]), x), width

    def piece_join(self, x, width):
        other = self.rng.choice([name for name, each in self.pool.items() if each == width])
        return self.op(self.rng.choice(["Add", "Sub", "Max"]), x, other), width

    def piece_view_beside_overwrite(self, x, width):
        flat = self.op("Reshape", x, self.constant([-1, width]))
        back = self.op("Reshape", self.op("Tanh", flat), self.op("Shape", x))
        return self.op("Add", back, self.op("Relu", x)), width

    def piece_view(self, x, width):
        axis = self.constant([self.rng.randrange(4)])
        return self.op("Squeeze", self.op("Unsqueeze", x, axis), axis), width

    def piece_split(self, x, width):
        left, right = self.op("Split<axis = 2, num_outputs = 2>", x, outputs=2)
        return self.op("Concat<axis = 2>", self.op("Sigmoid", right), left), width

    def piece_softmax(self, x, width):
        return self.op(f"Softmax<axis = {self.rng.randrange(3)}>", x), width

    def piece_centre(self, x, width):
        mean = self.op("ReduceMean", x, self.constant([self.rng.randrange(3)]))
        return self.op("Add", x, mean), width

    def piece_attention(self, x, width):
        keys = self.op("Transpose<perm = [0, 2, 1]>", self.op("Tanh", self.dense(x, 8)))
        scores = self.op("MatMul", self.op("Tanh", self.dense(x, 8)), keys)
        return self.op("MatMul", self.op("Softmax", scores), x), width

    def piece_convolution(self, x, width):
        channels = self.op("Transpose<perm = [0, 2, 1]>", x)
        mixed = self.op("Conv<pads = [2, 0]>", channels, self.constant((64, width, 3)))
        return self.op("Transpose<perm = [0, 2, 1]>", self.op("Relu", mixed)), 64

    def piece_tied_weight(self, x, width):
        matrix = weight(next(self.names), (width, 2**15 // width))
        first = self.constant(matrix)
        if self.rng.random() < 0.5:
            second = self.constant(np.ascontiguousarray(matrix.T))
        else:
            second = self.op("Transpose", self.constant(matrix))
        hidden = self.op("Tanh", self.op("MatMul", x, first))
        return self.op("Tanh", self.op("MatMul", hidden, second)), width

    def piece_half_weight(self, x, width):
        half = self.constant(weight(next(self.names), (width, 256)).astype(np.float16))
        return self.op("MatMul", x, self.op("Cast<to = 1>", half)), 256

    def piece_branch(self, x, width):
        other = self.rng.choice([name for name, each in self.pool.items() if each == width])
        is_long = self.op("Greater", self.op("Size", "x"), self.constant(2000))
        a, b = next(self.names), next(self.names)
        yes = f"then_branch = {a}_graph () => (float[?, ?, ?] {a}) {{ {a} = Relu({x}) }}"
        no = f"else_branch = {b}_graph () => (float[?, ?, ?] {b}) {{ {b} = Sub({other}, {x}) }}"
        return self.op(f"If<{yes}, {no}>", is_long), width

    def piece_loop(self, x, width):
        n, matrix = next(self.names), self.constant((width, width))
        body = f"""{n}_graph (int64 {n}_i, bool {n}_go, float[?, ?, {width}] {n}_h)
            => (bool {n}_on, float[?, ?, {width}] {n}_next) {{
            {n}_on = Identity({n}_go)
            {n}_mixed = MatMul({n}_h, {matrix})
            {n}_sum = Add({n}_mixed, {x})
            {n}_next = Tanh({n}_sum)
        }}"""
        return self.op(f"Loop<body = {body}>", self.constant(2), '""', x), width
