"""Models whose tiled forms meet a fault of some runtime or of the checker, each with a feed."""

import functools

import numpy as np

from onnx_memopt.goal import Sizes
from onnx_memopt.passes import TilePass
from tests.helpers import parse, signal, weight
from tests.tiling import count_scans

_PADS = "<pads = [1, 1, 1, 1]>"
_NONE = np.zeros(0, np.float32)


def _enlarging(stem, opset=18):
    """The stem's result is read only by the loop over the rows of the Resize."""
    text = f"""g (float[1, 3, H, W] x) => (float[1, 2, 300, 280] y) {{ {stem}
        big = Resize<mode = "linear">(c, {"none, none" if opset < 13 else ", "}, size)
        h = Tanh(big) y = Conv(h, head) }}"""
    weights = {"stem": (48, 3, 1, 1), "head": (2, 48, 1, 1), "size": np.array([1, 48, 300, 280])}
    weights |= {"none": _NONE, "gain": (48, 1, 1), "ones": np.ones(48, np.float32)}
    used = {name: spec for name, spec in weights.items() if name in text}
    return parse(text, used, opset), {"x": signal(1, 3, 37, 41)}


def _gated():
    text = f"""g (float[1, 3, H, W] x) => (float[1, 2, H, W] y) {{
        c0 = Conv{_PADS}(x, stem) top = Relu(c0)
        mean = GlobalAveragePool(top) gate = Conv(mean, k1) gated = Mul(top, gate)
        y = Conv{_PADS}(gated, head) }}"""
    weights = {"stem": (64, 3, 3, 3), "k1": (64, 64, 1, 1), "head": (2, 64, 3, 3)}
    return parse(text, weights), {"x": signal(1, 3, 256, 256)}


def _quantised():
    def layer(name, source):
        return f"""{name}_w = DequantizeLinear({name}, step) {name}_c = Conv({source}, {name}_w)
            {name}_q = QuantizeLinear({name}_c, step, zero)
            {name}_y = DequantizeLinear({name}_q, step, zero)"""

    text = f"""g (float[1, 3, H, W] x) => (float[1, 2, H, W] head_y) {{
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) {layer("stem", "d")}
        flipped = Einsum<equation = "nchw->ncwh">(stem_y) sums = CumSum(flipped, three)
        again = QuantizeLinear(sums, step, zero) e = DequantizeLinear(again, step, zero)
        {layer("wide", "e")} {layer("head", "wide_y")} }}"""
    shapes = {"stem": (4, 3, 1, 1), "wide": (512, 4, 1, 1), "head": (2, 512, 1, 1)}
    weights = {name: (9 * signal(*shape)).astype(np.int8) for name, shape in shapes.items()}
    weights |= {"step": np.float32(0.05), "zero": np.uint8(128), "three": np.int64(3)}
    return parse(text, {k: np.asarray(v) for k, v in weights.items()}), {
        "x": signal(1, 3, 256, 256)
    }


def _halves():
    text = """g (float16[T, 8] x) => (float16[T, 8] y) { wide = MatMul(x, up) h = Tanh(wide)
        mean = ReduceMean<axes = [1]>(h) top = ReduceMax(mean) y = Div(x, top) }"""
    model = parse(text, {"up": weight("up", (8, 256)).astype(np.float16)}, 17)
    return model, {"x": signal(16_384, 8).astype(np.float16)}


def _counted_halves():
    text = """g (float16[N, 8] x) => (float16[N, 8] y, int64 n) {
        n = Size(x) h = MatMul(x, up) t = Tanh(h) y = MatMul(t, down) }"""
    weights = {"up": signal(8, 512) / 8, "down": signal(512, 8) / 32}
    model = parse(text, {name: array.astype(np.float16) for name, array in weights.items()})
    return model, {"x": signal(16_384, 8).astype(np.float16)}


def _same_padded(mode):
    """The runtime infers one more row and column for `big` than it makes."""
    text = f"""g (float[1, 3, 256, 256] x) => (float[1, 2, H, W] y) {{
        big = ConvTranspose<auto_pad = "{mode}", strides = [2, 2], output_padding = [1, 1]>(x, up)
        h = Tanh(big) y = Conv(h, head) }}"""
    return parse(text, {"up": (3, 48, 4, 3), "head": (2, 48, 1, 1)}), {"x": signal(1, 3, 256, 256)}


def _attention(call, **weights):
    text = f"""g (float[B, T, 8] x, int32[B, T] m) => (float[B, T, 8] y) {{
        y = com.microsoft.{call.format("<num_heads = 2, unidirectional = 1>")} }}"""
    mask = (np.arange(1024) < [[1024], [700]]).astype(np.int32)
    return parse(text, weights), {"x": signal(2, 1024, 8), "m": mask}


LONE = {
    "lone": _enlarging("c = Conv(x, stem)"),
    "lone and folded": _enlarging(
        """a = Conv(x, stem) b = BatchNormalization(a, ones, ones, ones, ones)
        d = Identity(b) c = Mul(d, gain)"""
    ),
}
MODELS = LONE | {
    "empty scales": _enlarging("c = Conv(x, stem)", opset=11),
    "gated": _gated(),
    "quantised": _quantised(),
    "float16": _halves(),
    "counted float16": _counted_halves(),
    "same upper": _same_padded("SAME_UPPER"),
    "same lower": _same_padded("SAME_LOWER"),
    "causal": _attention("MultiHeadAttention{}(x, x, x)"),
    "causal with padding": _attention("Attention{}(x, w, b, m)", w=(8, 24), b=(24,)),
}


def sizes_of(feed):
    return Sizes({name: array.shape for name, array in feed.items()})


@functools.cache
def rewritten(name):
    model, feed = MODELS[name]
    result = model.clone()
    TilePass(shapes=sizes_of(feed).shapes, budget="1MiB", max_slowdown=3)(result)
    assert count_scans(result)
    return result
