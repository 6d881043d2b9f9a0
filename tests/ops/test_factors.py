"""One oracle for every tiling rule: cut the operator in each way it allows, and run both."""

import re
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt.ops import families
from onnx_memopt.ops.factors import RULES
from onnx_memopt.ops.nodes import operator_name
from tests.helpers import assert_same_outputs, parse, run, signal, weight
from tests.tiling import forced_tilings

# Capitals are dynamic lengths. The first sizes are the target; the others are ragged and tiny.
SIZES = (
    {"B": 5, "H": 32, "W": 24, "D": 12},
    {"B": 7, "H": 61, "W": 37, "D": 17},
    {"B": 1, "H": 8, "W": 7, "D": 7},
)
TYPES = {"": "float", "b": "bool", "i": "int64", "n": "int32", "u": "uint8"}


@dataclass
class Case:
    """`inputs` reads like `x:B,H k:i:B`. The last node is the one under test."""

    nodes: str
    inputs: str
    cuts: int
    weights: dict = field(default_factory=dict)
    opset: int = 21
    outputs: str = "y"

    def specs(self):
        for spec in self.inputs.split():
            name, *kind, dims = spec.split(":")
            yield name, "".join(kind), dims.split(",")

    def model(self):
        inputs = ", ".join(f"{TYPES[k]}[{','.join(d)}] {name}" for name, k, d in self.specs())
        model = parse(
            f"g ({inputs}) => ({self.outputs}) {{ {self.nodes} }}", self.weights, self.opset
        )
        for value, array in zip(model.graph.outputs, run(model, self.feed(SIZES[0])), strict=True):
            value.dtype = ir.DataType.from_numpy(array.dtype)
        return model

    def feed(self, sizes):
        feed = {}
        for seed, (name, kind, dims) in enumerate(self.specs()):
            values = signal(*(sizes.get(size) or int(size) for size in dims), seed=seed)
            small = (np.abs(values) * 7).astype(TYPES[kind] if kind else int) % 4
            feed[name] = (
                values > -1 if kind == "b" else small.astype(TYPES[kind]) if kind else values
            )
        return feed


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


ONE, SCALE = np.array(1), np.array(0.05, np.float32)
QUANTISED = {"s": SCALE, "z": np.array(2, np.uint8)}
BYTES = np.random.default_rng(0).integers(0, 9, (4, 4, 3, 3), dtype=np.uint8)
IMAGE, TOKENS = "x:B,4,H,W", "x:B,H,8"
FILTERS, NORM, CHANNELS = {"w": (4, 4, 3, 3)}, {"g": (8,), "c": (8,)}, {"g": (4,), "c": (4,)}
QKV = "q:B,H,8 k:B,W,8 v:B,W,8"
HEADS = "q:B,4,H,8 k:B,4,W,8 v:B,4,W,8"

BINARY = "Add Sub Mul Div Pow Max Min Mean Sum PRelu Equal Greater GreaterOrEqual Less LessOrEqual"
SPECIAL = {
    **dict.fromkeys(BINARY.split(), ("(x, k)", "x:B,H,W k:B,1,W")),
    **dict.fromkeys(("And", "Or", "Xor"), ("(x, k)", "x:b:B,H,W k:b:W")),
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor"), ("(x, k)", "x:i:B,H,W k:i:W")),
    "BitShift": ('<direction = "LEFT">(x, k)', "x:u:B,H,W k:u:W"),
    "BitwiseNot": ("(x)", "x:i:B,H,W"),
    "Cast": ("<to = 11>(x)", "x:B,H,W"),
    "Mod": ("<fmod = 1>(x, k)", "x:B,H,W k:W"),
    "Not": ("(x)", "x:b:B,H,W"),
    "Where": ("(m, x, k)", "m:b:H,1 x:B,H,W k:W"),
    "com.microsoft.BiasGelu": ("(x, k)", "x:B,H,W k:W"),
}
CASES = [
    Case(f"y = {name}{call}", inputs, 3, opset=24 if name == "Swish" else 22)
    for name in sorted(families.ELEMENTWISE)
    for call, inputs in [SPECIAL.get(name, ("(x)", "x:B,H,W"))]
]
CASES += [
    Case(
        f"y = {name}<keepdims = {keep}>(x, a)",
        "x:B,H,3",
        3 - ("LogSum" in name[-6:]),
        {"a": ints(1)},
    )
    for name in sorted(name for name in families.REDUCTIONS if name.startswith("Reduce"))
    for keep in (0, 1)
]
CASES += [Case(f"y = {name}<axis = 1>(x)", "x:B,H,W", 2) for name in sorted(families.SOFTMAXES)]
CASES += [
    Case(f"y = {name}<kernel_shape = [3, 2], {more}>(x)", IMAGE, 3)
    for name in sorted(families.POOLS)
    for more in (
        "pads = [1, 0, 2, 1]",
        "strides = [2, 3], pads = [1, 1, 1, 1], ceil_mode = 1",
        'strides = [2, 2], auto_pad = "SAME_UPPER"',
    )
]
CASES += [
    Case(f"y = {name}<{more}>(x, w)", IMAGE, 3, FILTERS)
    for name in ("Conv", "ConvTranspose")
    for more in (
        "pads = [1, 1, 1, 1]",
        "strides = [2, 3], pads = [0, 2, 3, 0]",
        "dilations = [3, 2], pads = [5, 0, 1, 2]",
        'strides = [2, 2], auto_pad = "SAME_LOWER"',
        'strides = [3, 1], auto_pad = "SAME_UPPER"',
        'auto_pad = "VALID"',
    )
]
CASES += [
    Case(f'y = Pad<mode = "{mode}">(x, p)', "x:B,H,W", cuts, {"p": ints(0, 2, -1, 0, 3, 2)})
    for mode, cuts in (("constant", 3), ("reflect", 3), ("edge", 3), ("wrap", 1))
]
CASES += [
    Case(
        f'y = Resize<mode = "{mode}", coordinate_transformation_mode = "{grid}", '
        f'nearest_mode = "{rounding}">(x, "", s)',
        IMAGE,
        2 if grid == "align_corners" else 4 - (mode != "nearest" and 3 in scales),
        {"s": floats(1, 1, *scales)},
    )
    for mode, rounding in (
        ("nearest", "floor"),
        ("nearest", "ceil"),
        ("nearest", "round_prefer_floor"),
        ("linear", "floor"),
        ("cubic", "floor"),
    )
    for grid in ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
    for scales in ((2, 3), (0.5, 0.25))
]
CASES += [
    Case(f"y, h = {name}<hidden_size = 4>(x, w, r)", "x:H,B,8", 1, weights, outputs="y, h")
    for name, gates in (("RNN", 4), ("GRU", 12), ("LSTM", 16))
    for weights in [{"w": (1, gates, 8), "r": (1, gates, 4)}]
]
CASES += [
    Case("y = ArgMax<axis = 1>(x)", "x:B,H,W", 2),
    Case("y = ArgMin<axis = -1, keepdims = 0>(x)", "x:B,H,W", 2),
    Case("y = Attention(q, k, v, m)", f"{HEADS} m:H,W", 3, opset=23),
    Case("y = Attention<is_causal = 1>(q, k, v)", HEADS, 2, opset=23),
    Case("y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v)", QKV, 2, opset=23),
    Case("y = BatchNormalization(x, g, c, c, v)", IMAGE, 3, {**CHANNELS, "v": floats(1, 2, 3, 4)}),
    Case("y = CastLike(x, k)", "x:B,H k:i:W", 2),
    Case("y = Concat<axis = 1>(x, k)", "x:B,H,W k:B,D,W", 2),
    Case("y = Concat<axis = 1>(k, x, k)", "x:B,H,W k:B,2,W", 3),
    Case("s = Shape(x) y = ConstantOfShape<value = float[1] {2}>(s)", "x:B,H", 2),
    Case("y = Conv<strides = [2], pads = [3, 1], group = 2>(x, w)", "x:B,4,H", 2, {"w": (4, 2, 5)}),
    Case("y = Conv<pads = [1, 0, 1, 1, 2, 0]>(x, w)", "x:B,2,D,H,W", 4, {"w": (2, 2, 3, 3, 2)}),
    Case("y = ConvInteger<pads = [1, 1, 1, 1]>(x, w)", "x:u:B,4,H,W", 3, {"w": BYTES}),
    Case(
        "y = ConvTranspose<strides = [4], output_padding = [3]>(x, w)",
        "x:B,4,H",
        2,
        {"w": (4, 2, 2)},
    ),
    Case("y = CumSum(x, a)", "x:B,H,W", 2, {"a": ONE}),
    Case("y = DepthToSpace<blocksize = 2>(x)", IMAGE, 3),
    Case("y = DequantizeLinear(x, s, z)", "x:u:B,H", 2, QUANTISED),
    Case("y = Dropout(x)", "x:B,H", 2),
    Case("y, s, z = DynamicQuantizeLinear(x)", "x:B,H", 2, outputs="y, s, z"),
    Case('y = Einsum<equation = "...qd,...kd->...qk">(q, k)', "q:B,H,4 k:B,W,4", 3),
    Case("s = Shape(k) y = Expand(x, s)", "x:H,1 k:B,H,W", 3),
    Case("y = Flatten<axis = 2>(x)", "x:B,H,W", 3),
    Case("y = Gather<axis = 1>(x, k)", "x:B,4,W k:i:H,D", 4),
    Case("y = GatherElements<axis = 1>(x, k)", "x:B,4,W k:i:B,H,W", 3),
    Case("y = GatherND<batch_dims = 1>(x, k)", "x:B,4,3 k:i:B,H,1", 2),
    Case("y = Gemm<transA = 1, transB = 1>(x, k, c)", "x:4,H k:W,4 c:H,1", 2),
    Case("y = GlobalAveragePool(x)", IMAGE, 4),
    Case("y = GlobalLpPool(x)", IMAGE, 2, opset=18),
    Case("y = GlobalMaxPool(x)", IMAGE, 4),
    Case("y = GroupNormalization<num_groups = 2>(x, g, c)", IMAGE, 3, CHANNELS),
    Case("y = InstanceNormalization(x, g, c)", IMAGE, 3, CHANNELS),
    Case("y = LRN<size = 3>(x)", IMAGE, 3),
    Case("y = LayerNormalization(x, g, c)", TOKENS, 2, NORM),
    Case("y = LpNormalization(x)", TOKENS, 2),
    Case("y = MatMul(x, k)", "x:B,H,4 k:4,W", 3),
    Case(
        "y = MatMulInteger(x, w, z)", "x:u:B,H,4", 2, {"w": BYTES[..., 0, 0], "z": QUANTISED["z"]}
    ),
    Case("y = QLinearConv(x, s, z, w, s, z, s, z)", "x:u:B,4,H,W", 3, {"w": BYTES, **QUANTISED}),
    Case(
        "y = QLinearMatMul(x, s, z, w, s, z, s, z)",
        "x:u:B,H,4",
        2,
        {"w": BYTES[..., 0, 0], **QUANTISED},
    ),
    Case("y = QuantizeLinear<axis = 1>(x, s)", IMAGE, 3, {"s": floats(0.1, 0.2, 0.3, 0.4)}),
    Case("y = RMSNormalization(x, g)", TOKENS, 2, {"g": (8,)}, opset=23),
    Case("y = Reshape(x, s)", TOKENS, 4, {"s": ints(0, 0, 2, -1)}),
    Case("y = Reshape(x, s)", TOKENS, 3, {"s": ints(-1, 8)}),
    Case('a = Shape(x) s = Mul(a, m) y = Resize(x, "", "", s)', IMAGE, 4, {"m": ints(1, 1, 2, 4)}),
    Case(
        "y = RotaryEmbedding(x, c, s, p)", "x:B,2,H,8 p:i:B,H", 2, {"c": (64, 4), "s": (64, 4)}, 23
    ),
    Case("y = SimplifiedLayerNormalization(x, g)", TOKENS, 2, {"g": (8,)}),
    Case(
        "y = Slice(x, a, e, d, s)",
        "x:B,H,W",
        3,
        {"a": ints(1, 2), "e": ints(-2, 2**62), "d": ints(1, 2), "s": ints(2, 1)},
    ),
    Case(
        "y = Slice(x, a, e, d, a)", "x:B,H", 1, {"a": ints(-1), "e": ints(-(2**62)), "d": ints(1)}
    ),
    Case("y = Slice(x, a, e, a)", "x:B,H", 2, {"a": ints(1), "e": ints(30)}),
    Case("y = Softmax<axis = 1>(x)", "x:B,H,W", 1, opset=11),
    Case(
        'a = Resize(x, "", s) y = SpaceToDepth<blocksize = 2>(a)',
        IMAGE,
        3,
        {"s": floats(1, 1, 2, 2)},
    ),
    Case("y, z = Split<axis = 2, num_outputs = 2>(x)", TOKENS, 2, outputs="y, z"),
    Case("y = Squeeze(x, a)", "x:B,1,H", 2, {"a": ints(1)}),
    Case("y = Tile(x, r)", "x:B,H,W", 2, {"r": ints(1, 2, 1)}),
    Case("y, z = TopK(x, k)", "x:B,H,W", 2, {"k": ints(3)}, outputs="y, z"),
    Case("y = Transpose<perm = [2, 0, 1]>(x)", "x:B,H,W", 3),
    Case("y = Trilu(x, k)", "x:B,H,W", 3, {"k": ONE}),
    Case("y = Trilu<upper = 0>(x)", "x:H,W", 2),
    Case("y = Unsqueeze<axes = [0, -1]>(x)", "x:B,H", 2, opset=11),
    Case(
        "y = com.microsoft.Attention<num_heads = 2>(x, w, c, m)",
        f"{TOKENS} m:n:B,H",
        1,
        {"w": (8, 24), "c": (24,)},
    ),
    Case(
        'y, z = com.microsoft.EmbedLayerNormalization(x, "", w, p, "", g, c, m)',
        "x:n:B,H m:n:B,H",
        1,
        {"w": (4, 8), "p": (64, 8), **NORM},
        outputs="y, z",
    ),
    Case('y = com.microsoft.FusedConv<activation = "Relu">(x, w)', IMAGE, 3, FILTERS),
    Case('y = com.microsoft.FusedGemm<activation = "Relu">(x, w)', "x:H,8", 1, {"w": (8, 4)}),
    Case("y = com.microsoft.FusedMatMul<transA = 1, transB = 1>(x, k)", "x:B,4,H k:B,W,4", 3),
    Case(
        "y = com.microsoft.MatMulIntegerToFloat(x, w, s, s)",
        "x:u:B,H,4",
        2,
        {"w": BYTES[..., 0, 0], "s": SCALE},
    ),
    Case(
        "y = com.microsoft.MatMulNBits<K = 16, N = 4, bits = 4, block_size = 16>(x, w, s)",
        "x:B,H,16",
        2,
        {"w": BYTES.reshape(-1)[:32].reshape(4, 1, 8), "s": weight("s", (4,))},
    ),
    Case(
        'y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, "", m, a)',
        f"{QKV} m:n:B,W a:B,2,H,W",
        2,
    ),
    Case(
        "l = Shape<start = 1, end = 2>(q) n = Cast<to = 6>(l) e = Sub(n, u)"
        " b = Shape<end = 1>(q) r = Expand(e, b) y, z, c = com.microsoft.GroupQueryAttention"
        '<num_heads = 2, kv_num_heads = 1>(q, k, v, "", "", r, n)',
        "q:B,H,16 k:B,H,8 v:B,H,8",
        1,
        {"u": np.ones(1, np.int32)},
        outputs="y, z",
    ),
    Case(
        "y = com.microsoft.RotaryEmbedding(x, p, c, s)",
        "x:B,2,H,8 p:i:B,H",
        2,
        {"c": (64, 4), "s": (64, 4)},
    ),
    Case(
        'y, "", "", z = com.microsoft.SkipLayerNormalization(x, k, g, c)',
        f"{TOKENS} k:H,8",
        2,
        NORM,
        outputs="y, z",
    ),
    Case(
        "y = com.microsoft.SkipSimplifiedLayerNormalization(x, k, g)",
        f"{TOKENS} k:B,H,8",
        2,
        {"g": (8,)},
    ),
]


def case_id(case):
    return re.sub(r"[^\w.]+", "-", case.nodes.rpartition("y = ")[2])[:70]


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_every_cut_keeps_the_values(case):
    model, feeds = case.model(), [case.feed(sizes) for sizes in SIZES]
    tiled = [copy for copy, _ in forced_tilings(model, feeds[0])]
    assert len(tiled) == case.cuts
    for copy in tiled:
        assert_same_outputs(model, copy, feeds)


def test_every_rule_has_a_case():
    tested = {operator_name(case.model().graph[-1]) for case in CASES}
    assert set(RULES) <= tested
