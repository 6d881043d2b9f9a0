"""The runtime fuses DequantizeLinear into integer kernels, which round differently from floats."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.dependencies import reads
from onnx_memopt.passes import NoPatternPass, RematerializePass, TilePass, WeightsPass
from onnx_memopt.target.timeline import build_timeline
from tests.helpers import assert_same_outputs, parse, signal
from tests.profiling import profile
from tests.tiling import count_scans, forced_tilings

ROWS = [{"x": signal(rows, 64)} for rows in (4096, 1021, 1)]
SQUEEZE = {"budget": "1MiB", "max_slowdown": 100}
UNPACK = "DequantizeLinear<axis = 0, block_size = 32>"


def with_int4(nodes, matrices):
    """Matrices of the same shape get the same bytes."""
    lines = [f"{name} = {UNPACK}({name}_packed, {name}_scales)" for name in matrices]
    scales = {
        f"{name}_scales": np.full((rows // 32, columns), 0.01, np.float32)
        for name, (rows, columns) in matrices.items()
    }
    text = f"g (float[N, 64] x) => (float[N, 64] y) {{ {' '.join(lines)} {nodes} }}"
    proto = ir.to_proto(parse(text, scales, opset=21))
    for name, shape in matrices.items():
        packed = np.random.default_rng(0).bytes(shape[0] * shape[1] // 2)
        proto.graph.initializer.add(
            name=f"{name}_packed", data_type=onnx.TensorProto.INT4, dims=shape, raw_data=packed
        )
    return ir.from_proto(proto)


def kernels(model, feed):
    return Counter(kernel.op_type for kernel in profile(model, feed))


@pytest.mark.parametrize("make", [TilePass, NoPatternPass, WeightsPass, RematerializePass])
def test_int4_matrices_keep_their_kernel(make):
    model = with_int4(
        """skip = MatMul(x, up) narrow = MatMul(skip, down) a = MatMul(narrow, up2) b = Sin(a)
        c = Cos(b) d = Max(a, b, c) e = ReduceMax(d) f = Mul(skip, e) y = MatMul(f, down2)""",
        {"up": (64, 1024), "down": (1024, 64), "up2": (64, 1024), "down2": (1024, 64)},
    )
    assert kernels(model, ROWS[-1])["MatMulNBits"] == 4
    result = model.clone()
    modified = make(shapes={"x": (4096, 64)}, **SQUEEZE)(result).modified
    assert modified or make in (WeightsPass, RematerializePass)
    assert not {"MatMul", "DequantizeLinear"} & kernels(result, ROWS[0]).keys()
    assert_same_outputs(model, result, ROWS, share=0)


def test_a_loop_never_parts_a_convolution_from_its_quantisers():
    lines = ["q0 = QuantizeLinear(x, scale, zero) d0 = DequantizeLinear(q0, scale, zero)"]
    for i in range(4):
        lines += [
            f"f{i} = DequantizeLinear(w{i}, fine, centre)",
            f"c{i} = Conv<pads = [1, 1, 1, 1]>(d{i}, f{i})",
            f"r{i} = QuantizeLinear(c{i}, scale, zero) e{i} = DequantizeLinear(r{i}, scale, zero)",
            f"s{i} = Add(e{i}, d{i}) q{i + 1} = QuantizeLinear(s{i}, scale, zero)",
            f"d{i + 1} = DequantizeLinear(q{i + 1}, scale, zero)",
        ]
    rng = np.random.default_rng(0)
    model = parse(
        f"""g (float[1, 8, H, W] x) => (float[1, 8, H, W] d4)
        <float scale = {{0.05}}, uint8 zero = {{128}}, float fine = {{0.002}}, int8 centre = {{0}}>
        {{ {" ".join(lines)} }}""",
        {f"w{i}": rng.integers(-60, 60, (8, 8, 3, 3), np.int8) for i in range(4)},
    )
    feeds = [{"x": signal(1, 8, *size)} for size in ((512, 256), (131, 67))]
    ran = 0
    for budget in ("1MiB", "24MiB", "28MiB"):
        result = model.clone()
        TilePass(shapes={"x": (1, 8, 512, 256)}, budget=budget, max_slowdown=100)(result)
        ran += count_scans(result)
        assert "Conv" not in kernels(result, feeds[0])
        assert_same_outputs(model, result, feeds, share=0)
    assert ran


def test_a_loop_reads_no_quantiser_that_the_runtime_drops():
    """Loading such a model aborted the process."""
    model = parse(
        """g (float[N, 64] x) => (float[N, 64] y)
        <float scale = {0.05}, uint8 zero = {128}> {
        a = QuantizeLinear(x, scale, zero)
        b = DequantizeLinear(a, scale, zero) c = QuantizeLinear(b, scale, zero)
        d = DequantizeLinear(c, scale, zero) e = Sin(d) y = Cos(e) }"""
    )
    tiled, _ = next(forced_tilings(model, ROWS[0], units=500, span=range(4, 6)))
    assert count_scans(tiled) == 1
    assert_same_outputs(model, tiled, ROWS)


def test_a_subgraph_stays_after_a_captured_value_whose_maker_is_fused_later():
    """Out of that order, a region took in both sides of a loop, and waited for itself."""
    model = parse(
        """g (float[N, 64] x, bool c) => (float[N, 64] y)
        <float scale = {0.05}, uint8 zero = {128}> {
        q = QuantizeLinear(x, scale, zero) d = DequantizeLinear(q, scale, zero) early = Sin(d)
        chosen = If(c) <then_branch = t () => (float[N, 64] a) { a = Cos(early) },
            else_branch = e () => (float[N, 64] b) { b = Neg(early) }>
        r = QuantizeLinear(chosen, scale, zero) f = DequantizeLinear(r, scale, zero)
        s = Add(d, f) u = QuantizeLinear(s, scale, zero) y = DequantizeLinear(u, scale, zero) }"""
    )
    shapes = infer_shapes(model, Sizes({"x": (64, 64)}))
    step_of = build_timeline(model.graph, shapes).step_of
    for node in model.graph:
        makers = filter(None, (value.producer() for value in reads(node)))
        assert all(step_of[maker] < step_of[node] for maker in makers), node.op_type
