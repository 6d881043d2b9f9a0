"""Fits the CPU's table of prices to kernels that it times on this machine.

    python -m benchmarks.fit_prices [--threads 2]

Each sample is a small graph, timed warm at sizes from far inside the cache to far beyond it. The
rates are those with the least relative error. Paste the printed table into
onnx_memopt/target/prices.py.
"""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Iterator
from itertools import starmap

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from scipy.optimize import least_squares

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.target.prices import PICOSECOND, Prices, Rate
from onnx_memopt.target.program import lower
from onnx_memopt.target.work import Work
from onnx_memopt.units import MIB

Shape = tuple[int, ...]
Sample = tuple[str, Shape, dict[str, Shape | np.ndarray]]
"""A step from `{x}` to `{y}` of the same shape, that shape, and the weights."""

ELEMENTS = (96, 30_000, 130_000, 500_000, 2_000_000, 7_000_000, 24_000_000)
MOST_FLOPS = 2e10
REPEATS = 3
PULL = 0.03
CACHE_BYTES = 8 * MIB
"""Not fitted: a sample would fill a server's shared last level, which a network never has alone."""


def ints(*numbers: int) -> np.ndarray:
    return np.array(numbers, np.int64)


def row_samples(elements: int) -> Iterator[Sample]:
    width = min(400, elements // 4)
    shape = (2, elements // width // 2, width)
    vectors: dict[str, Shape | np.ndarray] = {"v": (width,), "last": ints(2), "first": ints(0)}
    for step in (
        "{y} = Add({x}, v)",
        "{y} = Sub(x0, {x})",
        "{y} = Softmax({x})",
        "{y} = Erf({x})",
        "{t} = Add({x}, v) {y} = com.microsoft.Gelu({t})",
        "{t} = Sigmoid({x}) {y} = Mul({x}, {t})",
        "{t} = IsNaN({x}) {y} = Where({t}, v, {x})",
        "{t} = Abs({x}) {y} = PRelu({t}, v)",
        "{y} = LayerNormalization({x}, v, v)",
        "{t} = ReduceMean({x}, last) {y} = Sub({x}, {t})",
        "{t} = Concat<axis = 2>({x}, {x}) {y} = Slice({t}, first, half, last)",
        "{t} = Transpose<perm = [0, 2, 1]>({x}) {u} = Shape({x}) {y} = Reshape({t}, {u})",
        "{t} = Transpose<perm = [1, 0, 2]>({x}) {u} = Shape({x}) {y} = Reshape({t}, {u})",
        "{y} = Gather<axis = 2>({x}, order)",
        "{t} = Shape({x}) {u} = Abs({t}) {y} = Reshape({x}, {u})",
        # A loop's arithmetic on lengths, long enough to stand out from what a run itself costs.
        "{t}0 = Shape({x}) "
        + " ".join(f"{{t}}{i + 1} = Max({{t}}{i}, last)" for i in range(40))
        + " {y} = Reshape({x}, {t}40)",
    ):
        yield step, shape, vectors | {"half": ints(width), "order": np.arange(width)[::-1]}


def product_samples(elements: int) -> Iterator[Sample]:
    for width, hidden in ((256, 1024), (768, 3072), (64, 64)):
        rows = max(elements // hidden, 8)
        if 4 * rows * width * hidden > MOST_FLOPS:
            continue
        matrices = {"up": (width, hidden), "down": (hidden, width)}
        yield "{t} = MatMul({x}, up) {y} = MatMul({t}, down)", (1, rows, width), dict(matrices)
        fed = {"keys": (width, hidden), "values": (hidden, width)}
        yield "{t} = MatMul({x}, keys) {y} = MatMul({t}, values)", (1, rows, width), dict(fed)
        step = (
            "{t}, {t}s, {t}z = DynamicQuantizeLinear({x}) {u} = MatMulInteger({t}, w, {t}z)"
            " {y} = Cast<to = 1>({u})"
        )
        yield step, (1, 4 * rows, width), {"w": np.ones((width, width), np.int8)}
    for heads, keys, depth in ((12, 500, 32), (4, 4100, 64), (1, 1500, 64), (8, 4100, 64)):
        step = (
            "{t} = com.microsoft.FusedMatMul<transB = 1>({x}, keys) {u} = Softmax({t})"
            " {y} = MatMul({u}, values)"
        )
        caches = {"keys": (1, heads, keys, depth), "values": (1, heads, keys, depth)}
        yield step, (1, heads, max(elements // heads // keys, 8), depth), dict(caches)


def image_samples(elements: int) -> Iterator[Sample]:
    same = "pads = [1, 1, 1, 1]"
    for channels in (32, 128):
        pixels = max(elements // channels, 16)
        width = math.isqrt(pixels) // 2 * 2
        shape = (1, channels, width, width)
        weights: dict[str, Shape | np.ndarray] = {
            "full": (channels, channels, 3, 3),
            "point": (channels, channels, 1, 1),
            "each": (channels, 1, 3, 3),
            "broad": (channels, 1, 7, 7),
            "line": (channels, channels, 3),
            "lines": (channels, 1, 7),
            "v": (channels,),
            "twice": np.float32([1, 1, 2, 2]),
            "halve": np.float32([1, 1, 0.5, 0.5]),
        }
        pool = "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>"
        floor = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
        steps = [
            "{y} = Conv({x}, point)",
            "{t} = Conv({x}, point) {y} = Neg({t})",
            f"{{y}} = Conv<{same}, group = {channels}>({{x}}, each)",
            f"{{y}} = Conv<pads = [3, 3, 3, 3], group = {channels}>({{x}}, broad)",
            "{y} = InstanceNormalization({x}, v, v)",
            f'{{t}} = {pool}({{x}}) {{y}} = Resize<mode = "linear">({{t}}, "", twice)',
            f"{{y}} = AveragePool<kernel_shape = [3, 3], {same}>({{x}})",
            f'{{t}} = {pool}({{x}}) {{y}} = Resize<{floor}>({{t}}, "", twice)',
            '{t} = Resize({x}, "", halve) {y} = Resize({t}, "", twice)',
        ]
        if 18 * pixels * channels**2 <= MOST_FLOPS:
            steps += [f"{{y}} = Conv<{same}>({{x}}, full)"]
            steps += [f"{{y}} = ConvTranspose<{same}>({{x}}, full)"]
        yield from ((step, shape, weights) for step in steps)
        for step in (
            "{y} = Conv<pads = [1, 1]>({x}, line)",
            f"{{y}} = Conv<pads = [3, 3], group = {channels}>({{x}}, lines)",
            "{y} = AveragePool<kernel_shape = [3], pads = [1, 1]>({x})",
        ):
            yield step, (1, channels, pixels), weights


def build(sample: Sample) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The step several times in a row. Keys and values are fed, and the rest are weights."""
    step, shape, weights = sample
    rng = np.random.default_rng(0)
    arrays = {
        name: spec
        if isinstance(spec, np.ndarray)
        else rng.standard_normal(spec, np.float32) / np.float32(math.prod(spec[1:]) ** 0.5)
        for name, spec in weights.items()
    }
    feed = {name: arrays.pop(name) for name in ("keys", "values") if name in arrays}
    feed["x0"] = np.resize(rng.standard_normal(2**16, np.float32), shape)
    nodes = [step.format(x=f"x{i}", y=f"x{i + 1}", t=f"t{i}", u=f"u{i}") for i in range(REPEATS)]
    dims = {name: ",".join(map(str, (f"{name}0", *a.shape[1:]))) for name, a in feed.items()}
    inputs = ", ".join(f"float[{dims[name]}] {name}" for name in feed)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>'
        f"g ({inputs}) => (float[] x{REPEATS}) {{ {' '.join(nodes)} }}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in arrays.items())
    return model, feed


def measure(model: onnx.ModelProto, feed: dict[str, np.ndarray], threads: int) -> float:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    seconds: list[float] = []
    while len(seconds) < 4 or sum(seconds[2:]) < 0.02:
        start = time.perf_counter()
        session.run(None, feed)
        seconds.append(time.perf_counter() - start)
    return float(np.quantile(seconds[2:], 0.25))


def works_of(proto: onnx.ModelProto, feed: dict[str, np.ndarray]) -> list[Work]:
    model = ir.from_proto(proto)
    shapes = infer_shapes(model, Sizes({name: array.shape for name, array in feed.items()}))
    return [work for kernel in lower(model.graph, shapes, "cpu")[0].kernels for work in kernel.work]


def fit(timed: list[tuple[list[Work], float]]) -> tuple[Prices, np.ndarray]:
    """The prices, and each sample's estimated time as a share of its measured one."""
    kinds = sorted({work.kind for works, _ in timed for work in works})
    rows = [(i, kinds.index(w.kind), *w[1:]) for i, (works, _) in enumerate(timed) for w in works]
    sample, kind, *amounts = np.array(rows).T
    measured = np.array([seconds for _, seconds in timed])
    # Rates that no sample tells stay near this start. The last is what `run` itself costs.
    start = np.log([*(5e5, 10, 10, 20) * len(kinds), 50, 5e-6])

    def prices_at(logs: np.ndarray) -> Prices:
        *rates, uncached_byte, _ = np.exp(logs)
        table = dict(zip(kinds, starmap(Rate, np.reshape(rates, (-1, 4))), strict=True))
        # One kernel does the arithmetic, whether or not its matrix was packed ahead.
        table["product"] = table["product"]._replace(flop=table["packed product"].flop)
        return Prices(table, uncached_byte, CACHE_BYTES, 0, 0, 0)

    def errors(logs: np.ndarray) -> np.ndarray:
        prices = prices_at(logs)
        rate = Rate(*np.array(list(prices.rates.values()))[kind.astype(int)].T)
        seconds = np.bincount(sample.astype(int), prices.picoseconds(rate, *amounts) * PICOSECOND)
        return np.r_[np.log((seconds + np.exp(logs[-1])) / measured), PULL * (logs - start)]

    logs = least_squares(errors, start, loss="soft_l1", f_scale=0.2).x
    return prices_at(logs), np.exp(errors(logs)[: len(timed)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    makers = (row_samples, product_samples, image_samples)
    samples = (each for size in ELEMENTS for make in makers for each in make(size))
    timed = [(works_of(*built), measure(*built, threads)) for built in map(build, samples)]
    prices, shares = fit(timed)
    for kind, rate in prices.rates.items():
        rounded = (float(f"{number:.2g}") for number in rate[:-1])
        # The samples run hot, which a copy in a network never does.
        flag = ", is_cached=False" * (kind == "copy")
        print(f'    "{kind}": Rate({", ".join(map("{:g}".format, rounded))}{flag}),')
    print(f"uncached byte {prices.uncached_byte:.0f}, cache {prices.cache_bytes / MIB:.0f} MiB")
    median, most = np.quantile(np.abs(shares - 1), [0.5, 0.9])
    print(f"error on {len(timed)} samples: median {median:.0%}, nine tenths within {most:.0%}")


if __name__ == "__main__":
    main()
