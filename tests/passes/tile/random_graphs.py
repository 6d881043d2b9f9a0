"""Seeded random graphs of operators that have tiling rules."""

import random

import numpy as np

from tests.helpers import parse, signal

CHANNELS = 4


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.weights = [], {}

    def op(self, call, *inputs):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {call}({', '.join(inputs)})")
        return name

    def weight(self, spec):
        name = f"w{len(self.weights)}"
        self.weights[name] = spec
        return name

    def ints(self, *numbers):
        return self.weight(np.array(numbers, np.int64))

    def model(self, inputs, outputs):
        results = ", ".join(f"float[] {name}" for name in dict.fromkeys(outputs))
        body = "\n".join(self.lines)
        return parse(f"g ({inputs}) => ({results}) {{ {body} }}", self.weights, opset=21)


class ImageWriter(Writer):
    def conv(self, x, keeps_size):
        pick = self.random.randint
        taps, dilation = [pick(1, 4), pick(1, 3)], [pick(1, 2), 1]
        reach = [(t - 1) * d for t, d in zip(taps, dilation, strict=True)]
        before = [pick(0, r) for r in reach]
        after = [
            r - b + (0 if keeps_size else pick(0, 1)) for r, b in zip(reach, before, strict=True)
        ]
        strides = [1, 1] if keeps_size else [pick(1, 3), pick(1, 2)]
        call = f"Conv<dilations = {dilation}, pads = {before + after}, strides = {strides}>"
        return self.op(call, x, self.weight((CHANNELS, CHANNELS, *taps)))

    def strided(self, x):
        return self.conv(x, keeps_size=False)

    def residual(self, x):
        return self.op(
            "Add", self.conv(self.op("Tanh", self.conv(x, True)), True), self.conv(x, True)
        )

    def pool(self, x):
        kind, ceil = self.random.choice(["MaxPool", "AveragePool"]), self.random.randint(0, 1)
        options = (
            f"kernel_shape = [3, 3], strides = [2, 1], pads = [1, 1, 1, 1], ceil_mode = {ceil}"
        )
        return self.op(f"{kind}<{options}>", x)

    def spread(self, x):
        call = "ConvTranspose<strides = [2, 1], pads = [1, 0, 0, 1], output_padding = [1, 0]>"
        return self.op(call, x, self.weight((CHANNELS, CHANNELS, self.random.randint(2, 5), 2)))

    def resize(self, x):
        mode = self.random.choice(["nearest", "linear", "cubic"])
        return self.op(f'Resize<mode = "{mode}">', x, '""', self.weight(np.float32([1, 1, 2, 1])))

    def pad_and_crop(self, x):
        mode = self.random.choice(["constant", "edge"])
        padded = self.op(f'Pad<mode = "{mode}">', x, self.ints(0, 0, 3, 1, 0, 0, 1, 2))
        return self.op("Slice", padded, self.ints(1, 0), self.ints(-2, -1), self.ints(2, 3))

    def excite(self, x):
        pooled = self.op(self.random.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
        return self.op("Mul", x, self.op("Sigmoid", pooled))

    def group_norm(self, x):
        grouped = self.op("Reshape", x, self.ints(0, 2, -1))
        normed = self.op("InstanceNormalization", grouped, self.weight((2,)), self.weight((2,)))
        return self.op("Reshape", normed, self.op("Shape", x))

    def channels_last(self, x):
        moved = self.op("Transpose<perm = [0, 2, 3, 1]>", x)
        flat = self.op("Reshape", moved, self.ints(0, -1, CHANNELS))
        mixed = self.op("Softmax", self.op("MatMul", flat, self.weight((CHANNELS, CHANNELS))))
        back = self.op("Reshape", mixed, self.op("Shape", moved))
        return self.op("Transpose<perm = [0, 3, 1, 2]>", back)

    BLOCKS = (
        strided,
        residual,
        pool,
        spread,
        resize,
        pad_and_crop,
        excite,
        group_norm,
        channels_last,
    )


class TokenWriter(Writer):
    def linear(self, x):
        return self.op("MatMul", x, self.weight((8, 8)))

    def feed_forward(self, x):
        flat = self.op("Reshape", x, self.ints(-1, 8))
        wide = self.op("Gelu", self.op("Gemm", flat, self.weight((8, 16))))
        narrow = self.op("Gemm", wide, self.weight((16, 8)))
        return self.op("Add", x, self.op("Reshape", narrow, self.op("Shape", x)))

    def attention(self, x):
        def heads(order):
            split = self.op("Reshape", self.linear(x), self.ints(0, 0, 2, 4))
            return self.op(f"Transpose<perm = {order}>", split)

        scores = self.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
        if self.random.random() < 0.5:
            square = self.op("Shape<start = 2>", scores)
            floor = self.op("ConstantOfShape<value = float[1] {-1000}>", square)
            scores = self.op("Add", scores, self.op("Trilu", floor, self.weight(np.array(1))))
        mixed = self.op("MatMul", self.op("Softmax", scores), heads([0, 2, 1, 3]))
        merged = self.op("Transpose<perm = [0, 2, 1, 3]>", mixed)
        return self.op("Add", x, self.op("Reshape", merged, self.op("Shape", x)))

    def positions(self, x):
        length = self.op("Gather", self.op("Shape", x), self.weight(np.array(1)))
        ids = self.op("Range", self.weight(np.array(0)), length, self.weight(np.array(1)))
        wave = self.op("Sin", self.op("Cast<to = 1>", self.op("Unsqueeze", ids, self.ints(1))))
        return self.op("Add", x, wave)

    def gated(self, x):
        return self.op("Mul", x, "gate")

    def centred(self, x):
        return self.op("Sub", x, self.op("ReduceMean", x, self.ints(self.random.randint(0, 2))))

    def norm(self, x):
        return self.op("LayerNormalization", x, self.weight((8,)))

    def marked(self, x):
        first = self.op("Slice", x, self.ints(0), self.ints(1), self.ints(1))
        return self.op("Concat<axis = 1>", self.op("ReduceMax", first, self.ints(1)), x)

    BLOCKS = (linear, feed_forward, attention, positions, gated, centred, norm, marked)


def _chain(writer):
    values = [writer.op("Tanh", "x")]
    for _ in range(writer.random.randint(2, 4)):
        values.append(writer.random.choice(writer.BLOCKS)(writer, values[-1]))
    return [values[-1], writer.random.choice(values)]


def image_case(seed, scale=1):
    """A model and feeds. The first feed has the target size."""
    writer = ImageWriter(seed)
    model = writer.model(f"float[B, {CHANNELS}, H, W] x", _chain(writer))
    pick = writer.random.randint
    sizes = [
        (3, 72 * scale, 24 * scale),
        (pick(1, 5), pick(40, 130) * scale, pick(9, 40)),
        (1, 5, 4),
    ]
    return model, [{"x": signal(batch, CHANNELS, *size)} for batch, *size in sizes]


def token_case(seed, scale=1):
    writer = TokenWriter(seed)
    model = writer.model("float[B, T, 8] x, float[C, 1, 8] gate", _chain(writer))
    rows, length = writer.random.randint(2, 9), writer.random.randint(2, 50) * scale
    sizes = [(4, 16 * scale, 4), (rows, length, rows), (rows, length, 1), (1, 1, 1)]
    return model, [{"x": signal(b, t, 8), "gate": signal(c, 1, 8)} for b, t, c in sizes]
