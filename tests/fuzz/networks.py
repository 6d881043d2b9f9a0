"""Seeded networks that are deep in windowed operators, over one to three spatial axes."""

import re

import numpy as np

from tests.fuzz.calls import Input, assembled, with_output_types
from tests.fuzz.graphs import Trial
from tests.helpers import run, signal, weight
from tests.passes.tile.random_graphs import Writer

_MOST_ELEMENTS = 2**17
_TARGET_LENGTHS = {1: (60, 200), 2: (24, 56), 3: (12, 24)}
# What these make of a NaN depends on the kernel, and on the place in a vector register.
_UNSURE_OF_NAN = re.compile("Max|Quantize|= Relu")


class Network(Writer):
    """Each block keeps the channels. It offers what a `Chain` does."""

    def __init__(self, seed):
        super().__init__(seed)
        rng = self.random
        self.rank, self.opset = rng.choice([1, 2, 2, 2, 3]), rng.randint(11, 24)
        self.channels = rng.choice([4, 16] if self.rank == 2 else [2, 4])
        self.real = rng.choice([np.float32] * 4 + [np.float16])
        self.is_quantised = self.real is np.float32 and rng.random() < 0.12
        self.drawn, self.operators, self.outputs, self.last = [], [], [], "x"
        target = [rng.randint(*_TARGET_LENGTHS[self.rank]) for _ in range(self.rank)]
        self.trials = [self._trial(rng.choice([1, 1, 2]), target)]
        for _ in range(rng.randint(3, 7)):
            self._append(rng.choice(self.BLOCKS))
        self.trials += self._other_trials(target)
        if self.last == "x":
            self.last = None

    def _trial(self, batch, lengths, special=None):
        x = signal(batch, self.channels, *lengths).astype(self.real)
        for _ in range(2 * (special is not None)):
            x.flat[self.random.choice([0, -1, *self.random.sample(range(x.size), 2)])] = special
        return Trial(lengths, feed={"x": x})

    def _other_trials(self, target):
        rng, text = self.random, "\n".join(self.lines)
        trials = [self._trial(1, self.each(1, most)) for most in (1, 4, 12)]
        trials.append(self._trial(3, [length | 1 for length in self.each(7, target[0])]))
        for axis in range(self.rank):
            for length in (rng.randint(1, 3), rng.randint(4, 16), target[axis] * rng.randint(3, 6)):
                lengths = [max(each // 2, 8) for each in target]
                lengths[axis] = length + rng.randint(0, 1)
                trials.append(self._trial(1, lengths))
        if "InstanceNorm" not in text:  # which dies on an empty input
            trials += [self._trial(0, target), self._trial(1, [0, *target[1:]])]
        if not _UNSURE_OF_NAN.search(text):
            trials.append(self._trial(1, target, rng.choice([np.nan, np.inf, -np.inf])))
        return trials

    def _append(self, block):
        """Keep the block if the runtime runs it, and its result is neither tiny nor huge."""
        before, count, weights = self.last, len(self.lines), dict(self.weights)
        self.last = block(self, before)
        try:
            (result,) = run(self._assembled([self.last], self.weights), self.trials[0].feed)
        except Exception:  # no such kernel or attribute in this opset and type
            result = np.empty((0, 0, 0))
        if min(result.shape[2:]) < 4 or result.size > _MOST_ELEMENTS:
            self.last, self.weights = before, weights
            del self.lines[count:]
            self.drawn = [name for name in self.drawn if name in weights]
            return
        self.trials[0].values[self.last] = result
        self.operators.append(block.__name__)
        if before != "x" and self.random.random() < 0.15:
            self.outputs.append(before)

    def _assembled(self, outputs, weights):
        spec = Input(np.dtype(self.real), ["B", str(self.channels), *"HWD"[: self.rank]])
        return assembled({"x": spec}, outputs, self.lines, weights, self.opset)

    def model(self, change=dict):
        """`change` maps the random weights to others."""
        weights = self.weights | change({name: self.weights[name] for name in self.drawn})
        outputs = [self.last, *self.outputs]
        arrays = [self.trials[0].values[name] for name in outputs]
        return with_output_types(self._assembled(outputs, weights), arrays)

    def each(self, least, most):
        return [self.random.randint(least, most) for _ in range(self.rank)]

    def floats(self, *shape):
        values = weight(f"w{len(self.weights)}", shape)
        if self.is_quantised and len(shape) > 2:
            steps = self.weight(np.clip(values * 64, -63, 63).astype(np.int8))
            return self.op("DequantizeLinear", steps, *self._grid(1 / 64, np.int8(0)))
        self.drawn.append(self.weight(values.astype(self.real)))
        return self.drawn[-1]

    def _grid(self, scale, zero):
        return self.weight(np.array(scale, np.float32)), self.weight(np.array(zero))

    def rounded(self, x):
        """Steps that are powers of two keep sums exact, whether or not the runtime fuses them."""
        if not self.is_quantised:
            return x
        grid = self._grid(1 / 16, np.uint8(120))
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid), *grid)

    def _filtered(self, call, x, taps, widths=1, group=1):
        filters = self.floats(self.channels, widths * self.channels // group, *taps)
        has_bias = not self.is_quantised and self.random.random() < 0.6
        bias = [self.floats(self.channels)] if has_bias else []
        return self.rounded(self.op(call, self.rounded(x), filters, *bias))

    def same(self, x, widths=1):
        """A convolution that keeps the size, and at times an activation."""
        rng = self.random
        taps, dilations = self.each(1, 4), self.each(1, rng.choice([1, 1, 3]))
        reach = [(t - 1) * d for t, d in zip(taps, dilations, strict=True)]
        before = [rng.randint(0, r) for r in reach]
        pads = before + [r - b for r, b in zip(reach, before, strict=True)]
        group = rng.choice([1, 1, 2, self.channels])
        call = f"Conv<dilations = {dilations}, pads = {pads}, group = {group}>"
        x = self._filtered(call, x, taps, widths, group)
        kind = None if self.is_quantised else rng.choice([None, None, "Tanh", "LeakyRelu", "Relu"])
        return self.op(kind, x) if kind else x

    def _padding(self, most):
        explicit = f"pads = {self.each(0, most) + self.each(0, most)}"
        mode = self.random.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        return explicit if self.random.random() < 0.8 else f'auto_pad = "{mode}"'

    def conv(self, x):
        strides, dilations = (self.each(1, self.random.randint(1, 3)) for _ in range(2))
        call = f"Conv<strides = {strides}, dilations = {dilations}, {self._padding(5)}>"
        return self._filtered(call, x, self.each(1, 4))

    def spread(self, x):
        strides = self.each(1, 3)
        extra = [self.random.randrange(stride) for stride in strides]
        options = f"strides = {strides}, output_padding = {extra}, dilations = {self.each(1, 2)}"
        return self._filtered(f"ConvTranspose<{options}, {self._padding(3)}>", x, self.each(1, 4))

    def pool(self, x):
        kind = self.random.choice(
            ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1,"]
        )
        options = f"kernel_shape = {self.each(2, 4)}, strides = {self.each(1, 2)}"
        ceil = self.random.randint(0, 1)
        return self.rounded(self.op(f"{kind}{options}, {self._padding(1)}, ceil_mode = {ceil}>", x))

    def pad(self, x):
        mode = self.random.choice(["constant", "constant", "edge", "reflect", "wrap"])
        least = -2 * (mode == "constant")
        pads = self.ints(0, 0, *self.each(least, 3), 0, 0, *self.each(least, 3))
        has_fill = mode == "constant" and self.random.random() < 0.5
        fill = [self.weight(np.array(0.5, self.real))] if has_fill else []
        x = self.op(f'Pad<mode = "{mode}">', x, pads, *fill)
        return self._filtered("Conv", x, self.each(1, 3)) if self.random.random() < 0.5 else x

    def crop(self, x):
        ends = [end or 2**62 for end in self.each(-3, 0)]
        bounds = self.each(0, 3), ends, range(2, 2 + self.rank), self.each(1, 2)
        return self.op(
            "Slice", x, *(self.ints(*each) for each in bounds[: self.random.randint(3, 4)])
        )

    def lengthen(self, x):
        """Concat along a spatial axis, with a part of the same tensor or all of another."""
        axis = self.random.randrange(self.rank) + 2
        edge = self.op("Slice", x, self.ints(0), self.ints(2), self.ints(axis))
        parts = [x, edge if self.random.random() < 0.7 else self.same(edge)]
        return self.op(f"Concat<axis = {axis}>", *self.random.sample(parts, 2))

    def resize(self, x, scales=None):
        rng = self.random
        scales = scales or [rng.choice([1, 2, 2, 4, 0.5, 3]) for _ in range(self.rank)]
        mode = rng.choice(["nearest", "linear", "cubic"][: 2 + (self.rank == 2)])
        places = rng.choice(["half_pixel", "half_pixel", "asymmetric", "pytorch_half_pixel"])
        call = f'Resize<mode = "{mode}", coordinate_transformation_mode = "{places}">'
        region = '""' if self.opset >= 13 else self.weight(np.float32([]))
        return self.op(call, x, region, self.weight(np.float32([1, 1, *scales])))

    def shuffle(self, x):
        wide = self.op("Concat<axis = 1>", x, self.same(x), x, self.same(x))
        mode = self.random.choice(["DCR", "CRD"])
        return self.op(f'DepthToSpace<blocksize = 2, mode = "{mode}">', wide)

    def stack(self, x):
        for _ in range(self.random.randint(1, 4)):
            x = self.same(x)
        return x

    def residual(self, x):
        x = self.same(x) if self.random.random() < 0.5 else x
        skip = self.same(x) if self.random.random() < 0.3 else x
        return self.rounded(self.op("Add", skip, self.stack(x)))

    def dense(self, x):
        parts = [x, self.same(x)]
        for _ in range(self.random.randint(1, 3)):
            parts.append(self.same(self.op("Concat<axis = 1>", *parts), len(parts)))
        return parts[-1]

    def pyramid(self, x, depth=2):
        """Down and up again. Without the crop, it runs only on even lengths."""
        rng, twos, skip = self.random, [2] * self.rank, self.same(x)
        if rng.random() < 0.5:
            low = self.op(f"MaxPool<kernel_shape = {twos}, strides = {twos}, ceil_mode = 1>", skip)
        else:
            call = f"Conv<strides = {twos}, pads = {[1] * 2 * self.rank}>"
            low = self._filtered(call, skip, [3] * self.rank)
        low = self.pyramid(low, depth - 1) if depth > 1 and rng.random() < 0.4 else self.same(low)
        if rng.random() < 0.6:
            high = self.resize(low, twos)
        else:
            high = self._filtered(f"ConvTranspose<strides = {twos}>", low, twos)
        if rng.random() < 0.3:
            high = self.op("Slice", high, self.ints(*[0] * (2 + self.rank)), self.op("Shape", skip))
        if rng.random() < 0.5:
            return self.op("Add", skip, high)
        return self.same(self.op("Concat<axis = 1>", skip, high), 2)

    def statistic(self, x):
        kind = self.random.choice(["InstanceNormalization", "GlobalAveragePool", "GlobalMaxPool"])
        if kind == "InstanceNormalization":
            # A wide epsilon keeps a map of one or two rows from magnifying rounding.
            scale, bias = self.floats(self.channels), self.floats(self.channels)
            return self.op(f"{kind}<epsilon = 0.1>", x, scale, bias)
        return self.op("Mul", x, self.op("Sigmoid", self.op(kind, x)))

    BLOCKS = (
        *(conv, conv, spread, pool, pad, crop, lengthen, resize, shuffle),
        *(stack, stack, residual, residual, dense, pyramid, pyramid, pyramid, statistic),
    )
