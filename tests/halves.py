"""Models whose weights are exact in 16 bits, each with a feed, and forcing the pass on them."""

import numpy as np
import onnx_ir as ir

from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import working_copy
from onnx_memopt.passes import HalfWeightsPass
from onnx_memopt.search.analysed import AnalysedModel
from tests.helpers import parse, signal, weight
from tests.portable import sizes_of

FLOAT16, BFLOAT16 = ir.DataType.FLOAT16, ir.DataType.BFLOAT16


def exact(name, shape, dtype=FLOAT16):
    """Seeded values that are exact in this type, and not in the other."""
    values = weight(name, shape).astype(dtype.numpy()).astype(np.float32)
    values.flat[-1] = 2.0**-30 if dtype == BFLOAT16 else values.flat[-1]
    return values


def parse_exact(text, shapes, dtype=FLOAT16, **more):
    return parse(text, {name: exact(name, shape, dtype) for name, shape in shapes.items()}, **more)


def analysed(model, feed, **goal):
    return AnalysedModel(working_copy(model), Goal(sizes_of(feed), **goal))


def halved(model, feed, option=-1):
    """A copy after one of the pass's options, whatever it costs."""
    each = analysed(model, feed)
    assert HalfWeightsPass().options(each)[option]()
    each.model.graph.sort()
    return each.model


def layers(count=6, width=256, hidden=1024, dtype=FLOAT16):
    lines = " ".join(
        f"a{i} = MatMul(h{i}, up{i}) b{i} = Tanh(a{i}) c{i} = MatMul(b{i}, down{i}) "
        f"h{i + 1} = Add(h{i}, c{i})"
        for i in range(count)
    )
    shapes = {f"up{i}": (width, hidden) for i in range(count)}
    shapes |= {f"down{i}": (hidden, width) for i in range(count)}
    text = f"g (float[T, {width}] h0) => (float[T, {width}] h{count}) {{ {lines} }}"
    return parse_exact(text, shapes, dtype)


def _tied(lines, dtype=FLOAT16, **more):
    text = f"""g (int64[T] ids) => (float[T, 12001] y) {{
        rows = Gather(table, ids) h = Tanh(rows) {lines} }}"""
    shapes = {"table": (12_001, 256), **more}
    return parse_exact(text, shapes, dtype), {"ids": np.array([0, 12_000, -7])}


_SQUARE = {"w": (256, 256)}
_ROWS = {"x": signal(5, 256)}
_BRANCHES = """g (float[T, 256] x) => (float[T, 256] y) {
    zero = Constant<value = float {0}>() top = ReduceMax<keepdims = 0>(x) is = Greater(top, zero)
    y = If(is) <
        then_branch = t () => (float[T, 256] a) { a = MatMul(x, w) },
        else_branch = e () => (float[T, 256] b) { b = Gemm<transB = 1>(x, w) }> }"""
_LOOP = """g (float[T, 256] x) => (float[T, 256] y) {
    trips = Constant<value = int64 {50}>() start = Tanh(x)
    y = Loop(trips, "", start) <body = b (int64 i, bool go, float[T, 256] old)
        => (bool on, float[T, 256] new) { on = Identity(go) p = MatMul(old, w) new = Tanh(p) }> }"""
_FILTERS = """g (float[1, 64, H, W] x) => (float[1, 64, H, W] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, first) b = Relu(a) y = Conv<pads = [1, 1, 1, 1]>(b, last) }"""
_RECURRENT = """g (float[T, 2, 128] x) => (float[T, 1, 2, 128] y) {
    y = LSTM<hidden_size = 128>(x, w, r) }"""
_POSITIONS = """g (float[T, 256] x) => (float[T, 256] y, int64[2] s) {
    zero = Constant<value = int64[1] {0}>() end = Shape<end = 1>(x) s = Shape(w)
    some = Slice(w, zero, end, zero) y = Add(x, some) }"""
_STATIC = "g (float[5, 256] x) => (float[5, 256] y) { h = Tanh(x) y = MatMul(h, w) }"
_UNREAD = """g (float[T, 256] x) => (float[T, 256] y) {
    y = MatMul(x, w) a = MatMul(y, w) at = ArgMax(a) unread = Gather(w, at) }"""

MODELS = {
    "layers": (layers(), {"h0": signal(5, 256)}),
    "bfloat16": (layers(2, dtype=BFLOAT16), {"h0": signal(5, 256)}),
    "tied": _tied("turned = Transpose(table) y = MatMul(h, turned)"),
    "tied in bfloat16": _tied("y = Gemm<transB = 1>(h, table, bias)", BFLOAT16, bias=(12_001,)),
    "own head": _tied("y = MatMul(h, head)", head=(256, 12_001)),
    "branches": (parse_exact(_BRANCHES, _SQUARE), _ROWS),
    "loop": (parse_exact(_LOOP, _SQUARE), _ROWS),
    "positions": (parse_exact(_POSITIONS, _SQUARE), _ROWS),
    "static": (parse_exact(_STATIC, _SQUARE), _ROWS),
    "unread": (parse_exact(_UNREAD, _SQUARE), _ROWS),
    "filters": (
        parse_exact(_FILTERS, dict.fromkeys(("first", "last"), (64, 64, 3, 3))),
        {"x": signal(1, 64, 9, 8)},
    ),
    "recurrent": (
        parse_exact(_RECURRENT, dict.fromkeys("wr", (1, 512, 128))),
        {"x": signal(4, 2, 128)},
    ),
}
