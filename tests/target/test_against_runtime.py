"""Each fact about the runtime that the estimate leans on, held against the installed runtime."""

import json
import platform
import re
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.target.program import lower
from onnx_memopt.target.replay import Replay
from onnx_memopt.units import MIB
from onnx_memopt.validate.bench import open_bench
from onnx_memopt.validate.job import Settings
from tests.helpers import parse, session
from tests.profiling import profile

on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="only x86 has the blocked layout"
)

WIDENING = """
    a = Exp({0})  b = Concat<axis=1>(a, a)  c = Exp(b)  d = Concat<axis=1>(c, c, c)
    e = Exp(d)  {1} = ReduceMax<keepdims=0>(e)"""
SCAN = """g(float[n,m] x) => (float[2] y) {{
    steps = Constant<value=int64[2]{{0, 1}}>()  {outer}
    y = Scan<num_scan_inputs=1, body=body(int64 i) => (float z) {{
        {inner}  f = Cast<to=1>({counter})  s = Add(x, f)  {chain} }}>(steps) }}"""
SOFTMAX = """g(float[n,m] x) => (float y) {{
    {target}  a = Exp(x)  b = Reshape(a, t)  c = Softmax(b)  y = ReduceMax<keepdims=0>(c) }}"""
ARENA_CASES = {
    "run two adds a pattern": f"g(float[n,m] x) => (float y) {{ {WIDENING.format('x', 'y')} }}",
    "an input without a rank leaves it on": (
        f"g(float[] x) => (float y) {{ {WIDENING.format('x', 'y')} }}"
    ),
    "a body has a pattern from its second trip": SCAN.format(
        outer="", inner="", counter="i", chain=WIDENING.format("s", "z")
    ),
    "a captured sequence turns a body's pattern off": SCAN.format(
        outer="none = SequenceEmpty()",
        inner="zero = SequenceLength(none)  j = Add(i, zero)",
        counter="j",
        chain=WIDENING.format("s", "z"),
    ),
    "a captured value without a rank does too": SCAN.format(
        outer="top = ReduceMax(x)  some = NonZero(top)  none = Squeeze(some)",
        inner="zero = Size(none)  j = Add(i, zero)",
        counter="j",
        chain=WIDENING.format("s", "z"),
    ),
    "so does a loop's state without a rank": f"""g(float[n,m] x) => (float[] y) {{
        trips = Constant<value=int64{{2}}>()  top = ReduceMax<keepdims=0>(x)
        y = Loop(trips, "", top) <body=b(int64 i, bool go, float[] old) => (bool on, float[] z) {{
            on = Identity(go)  s = Add(x, old)  {WIDENING.format("s", "z")} }}> }}""",
    "softmax runs in place on a known shape": SOFTMAX.format(
        target="t = Constant<value=int64[2]{0, 0}>()"
    ),
    "softmax does not on a computed one": SOFTMAX.format(target="s = Shape(x)  t = Abs(s)"),
    "a dead buffer waits for an identical shape": """g(float[n,m] x) => (float y) {
        a = Exp(x)  b = Sin(a)  c = Concat<axis=1>(b, b)  s = ReduceMax<keepdims=0>(c)
        d = Add(x, s)  e = Sin(d)  f = Add(d, e)  y = ReduceMax<keepdims=0>(f) }""",
    "an output is never a view": "g(float[n,m] x) => (float[] y) { a = Exp(x)  y = Flatten(a) }",
    "where has two temporaries": """g(float[n,m] x) => (float[n,m] y) {
        a = Exp(x)  m = IsNaN(a)  zero = Constant<value=float{0}>()  y = Where(m, zero, a) }""",
}


@pytest.mark.parametrize("case", ARENA_CASES)
def test_the_arena_grows_as_the_runtimes_does(case, tmp_path):
    model, x = parse(ARENA_CASES[case]), np.zeros((768, 1024), np.float32)
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    running = session(model, options)
    for _ in range(2):
        running.run(None, {"x": x})
    running.end_profiling()
    events = json.loads(next(tmp_path.iterdir()).read_text())
    held = [
        int(e["args"]["mem_arena_held"]) for e in events if "mem_arena_held" in e.get("args", {})
    ]
    if not held:
        pytest.skip("this runtime's profiler does not report its arena")

    shapes = infer_shapes(model, Sizes({"x": x.shape}))
    program, replay = lower(model.graph, shapes, "cpu")[0], Replay(shapes)
    for _ in range(2):
        replay.run(program)
    assert replay.arena.reserved_bytes // MIB == max(held) // MIB


def scalars(**values):
    return {name: np.array(value, np.float32) for name, value in values.items()}


GELU = "a = Div(x, root)  b = Erf(a)  c = Add(b, one)"
FUSION_CASES = {
    "layer normalisation": (
        (4, 8, 16),
        """m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  p = Pow(d, two)
        v = ReduceMean<axes=[-1]>(p)  e = Add(v, eps)  s = Sqrt(e)  n = Div(d, s)
        g = Mul(n, w)  r = Add(g, b)""",
        {"w": (16,), "b": (16,), **scalars(two=2, eps=1e-5)},
    ),
    "gelu": (
        (4, 16),
        f"{GELU}  d = Mul(x, c)  r = Mul(d, half)",
        scalars(root=2**0.5, one=1, half=0.5),
    ),
    "gelu of a half": (
        (4, 16),
        f"{GELU}  d = Mul(x, half)  r = Mul(d, c)",
        scalars(root=2**0.5, one=1, half=0.5),
    ),
    "bias and gelu": (
        (4, 8, 16),
        f"s = Add(x, w)  {GELU.replace('(x', '(s')}  d = Mul(s, c)  r = Mul(d, half)",
        {"w": (16,), **scalars(root=2**0.5, one=1, half=0.5)},
    ),
    "swish": ((4, 16), "s = Sigmoid(x)  r = Mul(x, s)", {}),
    "scaled product with a transpose": (
        (4, 8, 16),
        "t = Transpose<perm=[0,2,1]>(x)  p = MatMul(x, t)  r = Div(p, root)",
        scalars(root=4),
    ),
    "matrix, bias and relu": (
        (4, 16),
        "p = MatMul(x, w)  s = Add(p, b)  r = Relu(s)",
        {"w": (16, 8), "b": (8,)},
    ),
    "repeats and constants": (
        (4, 16),
        "k = Exp(w)  a = Sub(x, k)  b = Sub(x, k)  i = Identity(b)  r = Max(a, i)",
        {"w": (16,)},
    ),
    "a stated shape is known again": (
        (4, 16),
        "a = Reshape(x, t)  s = Shape(a)  k = ConstantOfShape(s)  r = Max(a, k)",
        {"t": np.array([8, 8])},
    ),
    "convolution, batch normalisation and relu": (
        (1, 4, 9),
        "c = Conv(x, w)  n = BatchNormalization(c, b, b, b, b)  r = Relu(n)",
        {"w": (4, 4, 3), "b": np.ones(4, np.float32)},
    ),
    "blocked residual": pytest.param(
        (1, 16, 8, 8),
        "a = Conv(x, w)  b = Conv(a, v)  c = Add(a, b)  r = Relu(c)",
        {"w": (16, 16, 1, 1), "v": (16, 16, 1, 1)},
        marks=on_x86,
    ),
    "blocked swish": pytest.param(
        (1, 16, 8, 8),
        "a = Conv(x, w)  s = Sigmoid(a)  b = Mul(a, s)  r = Conv(b, w)",
        {"w": (16, 16, 1, 1)},
        marks=on_x86,
    ),
    "slices that cover an axis": (
        (4, 16),
        "e = Exp(x)  a = Slice(e, i0, i8, i1)  b = Slice(e, i8, i16, i1)  r = Max(a, b)",
        {f"i{n}": np.array([n]) for n in (0, 1, 8, 16)},
    ),
    "slices of rows whose number only a run can tell": (
        (4, 16),
        "m = ReduceMax<axes=[1], keepdims=0>(x)  k = Cast<to=9>(m)  e = Compress<axis=0>(x, k)"
        "  a = Slice(e, i0, i8, i1)  b = Slice(e, i8, i16, i1)  r = Max(a, b)",
        {f"i{n}": np.array([n]) for n in (0, 1, 8, 16)},
    ),
    "slices that leave a gap": (
        (4, 17),
        "e = Exp(x)  a = Slice(e, i0, i8, i1)  b = Slice(e, i8, i16, i1)  r = Max(a, b)",
        {f"i{n}": np.array([n]) for n in (0, 1, 8, 16)},
    ),
    "edge of a blocked region": pytest.param(
        (1, 16, 8, 8),
        "a = Conv(x, w)  b = Sin(a)  r = Conv(b, w)",
        {"w": (16, 16, 1, 1)},
        marks=on_x86,
    ),
}


@pytest.mark.parametrize(("shape", "nodes", "weights"), FUSION_CASES.values(), ids=FUSION_CASES)
def test_as_many_kernels_are_left_as_in_the_runtime(shape, nodes, weights, tmp_path):
    dims = ",".join(map(str, ("n", *shape[1:])))
    model = parse(f"g(float[{dims}] x) => (float[] y) {{ {nodes}  y = Sin(r) }}", weights, opset=17)
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session(model, options)
    theirs = [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node]
    ours = lower(model.graph, infer_shapes(model, Sizes({"x": shape})), "cpu")[0].kernels
    assert len(ours) == len(theirs), theirs


def test_a_bias_joins_a_product_whose_shape_follows_from_a_root():
    text = """g(float[2, 36, 8] x) => (float[] y) {
        root = Pow(area, half)  side = Cast<to=7>(root)  to = Concat<axis=0>(rest, side, side, w8)
        grid = Reshape(x, to)  p = MatMul(grid, w)  r = Add(p, b)  y = Sin(r) }"""
    numbers = {"area": np.float32([36]), "half": np.float32([0.5])}
    numbers |= {"rest": np.array([2]), "w8": np.array([8])}
    model = parse(text, numbers | {"w": (8, 8), "b": (8,)})
    real = [kernel.op_type for kernel in profile(model, {"x": np.zeros((2, 36, 8), np.float32)})]
    ours = lower(model.graph, infer_shapes(model, Sizes({"x": (2, 36, 8)})), "cpu")[0].kernels
    assert "Add" not in real
    assert [kernel.node.op_type for kernel in ours] == ["Reshape", "MatMul", "Sin"]


TABLE = np.ones((9216, 1024), np.float32)  # 36 MiB
LOOKUP = "i = Cast<to=7>(x)  j = ReduceMax(i)  {} = Gather(w, j)"


def in_branches(depth):
    nodes = "e = Gemm<transB=1>(x, w)  y0 = MatMul(e, v)"
    for level in range(depth):
        nodes = f"""y{level + 1} = If(c) <then_branch=t() => (float[] y{level}) {{ {nodes} }},
            else_branch=o() => (float[] n{level}) {{ n{level} = Neg(x) }}>"""
    return f"s = Size(x)  c = Cast<to=9>(s)  {nodes}  y = Neg(y{depth})"


LOAD_CASES = {
    "an embedded weight is copied once while it loads": (LOOKUP.format("y"), False),
    "a mapped table costs only its rows": (LOOKUP.format("y"), True),
    "a matrix is packed from its mapping": ("y = Gemm<transB=1>(x, w)", True),
    "a body packs the matrices of its parent all at once": (in_branches(1), True),
    "a body further down packs none": (in_branches(2), True),
    "a tied table is folded, then packed": (
        LOOKUP.format("e") + "  t = Transpose(w)  y = MatMul(e, t)",
        False,
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the heap of glibc is modelled")
@pytest.mark.parametrize("case", LOAD_CASES)
def test_the_peak_of_a_process_that_loads_weights(case):
    nodes, external = LOAD_CASES[case]
    weights = dict.fromkeys(re.findall(r"\b[wv]\b", nodes), TABLE)
    model = parse(f"g(float[n,1024] x) => (float[] y) {{ {nodes} }}", weights)
    estimate = estimate_peak(model, Goal(Sizes({"x": (1, 1024)}), external_data=external))
    with open_bench(Settings()) as bench:
        trial = bench.stage_feed({"x": np.zeros((1, 1024), np.float32)})
        measured = bench.measure(bench.stage_model(model, external), trial)
    assert estimate.peak_bytes == pytest.approx(measured.peak_bytes, abs=12 * MIB)
