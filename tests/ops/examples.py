"""Example calls of each operator, and how many axes of each call can be cut.

docs/architecture.md gives the notation. A later entry for an operator replaces an earlier one.
"""

from onnx_memopt.ops.families import BUILT_IN
from onnx_memopt.ops.record import Trait, contrib

EXAMPLES = {}
_SCALE = "float32=0.05 uint8=2"
_ELEMENTWISE = " ".join(name for name, r in BUILT_IN.items() if Trait.ELEMENTWISE in r.traits)


def add(names, examples):
    EXAMPLES.update(dict.fromkeys(names.split(), examples))


def _ml(names):
    return "".join(f" ai.onnx.ml.{name}" for name in names.split())


# Attention
_HEADS, _TOKENS = "[B,4,H,8] [B,4,W,8] [B,4,W,8]", "[B,H,8] [B,W,8] [B,W,8]"
_FILL = "{|, mask_filter_value=-3.4028234e38|, mask_filter_value=-2.0|, scale=0.5}"
add(
    "Attention",
    {
        _HEADS + "{| [H,W]| bool[B,1,H,W]| [4,H,W]}": 3,
        f"<is_causal=1{{|, softcap=2.0|, scale=0.5}}> {_HEADS}{{|| [H,W]}}": 2,
        f"<q_num_heads=4, kv_num_heads=4> {_HEADS}": 2,
        f"<q_num_heads=2, kv_num_heads=2> {_TOKENS}{{| [B,2,H,W]}}": 2,
        f"<q_num_heads=2, kv_num_heads=2, is_causal=1> {_TOKENS}": 1,
        f"<is_causal={{0|1}}> {_HEADS} _ [B,4,D,8] [B,4,D,8] ->xxx": 0,
    },
)
add(
    contrib("Attention"),
    {
        f"<num_heads=2, unidirectional={{0|1}}{_FILL}> [B,H,8] [8,24] [24]"
        "{| int32[B,H]| int32[B]| int32[B,H,H]| int32[B,H] _ [B,2,H,H]}": 1,
        "<num_heads=2, qkv_hidden_sizes=[4,4,8]> [B,H,8] [8,16] [16] int32[B,{1|H}]": 1,
    },
)
add(
    contrib("MultiHeadAttention"),
    {
        f"<num_heads=2{_FILL}> {_TOKENS}"
        "{| [24] int32[B,W] [B,2,H,W]| _ int32[B]| _ int32[B,H,W]}": 2,
        f"<num_heads=2, unidirectional=1{_FILL}> [B,H,8] [B,H,8] [B,H,8]"
        "{| [24] int32[B,H] [B,2,H,H]| _ int32[B]| _ int32[B,H,H]}": 1,
        f"<num_heads=2, unidirectional=1> {_TOKENS}": 1,
    },
)
add(
    contrib("GroupQueryAttention"),
    {"<num_heads=2, kv_num_heads=1> [B,H,16] [B,H,8] [B,H,8] _ _ int32[B]=H-1 int32[]=H ->xxx": 1},
)
add(contrib("EmbedLayerNormalization"), {"int32[B,H] _ [4,8] [512,8] _ [8] [8] int32[B,H] ->xx": 1})
add("RotaryEmbedding", {"[B,2,H,8] {[512,4] [512,4] int64[B,H]|[B,H,4] [B,H,4]}": 2})
add(
    contrib("RotaryEmbedding"),
    {"[B,2,H,8] int64[B,H] [512,4] [512,4]": 2, "[B,2,H,8] =[3] [512,4] [512,4]": 1},
)

# Convolution
_PADS = (
    '{pads=[1,0,2,1]|pads=[1,1,1,1]|auto_pad="SAME_UPPER"|auto_pad="SAME_LOWER"|auto_pad="VALID"}'
)
_STRIDED = {
    f"<strides={{[1,1]|[2,3]|[3,1]|[2,2]}}, {_PADS}> [B,4,H,W] [4,4,3,3]{{| [4]}}": 3,
    "<dilations=[3,2], pads={[5,0,1,2]|[0,2,3,0]}, strides={[1,1]|[2,3]}> [B,4,H,W] [4,4,3,3]": 3,
}
add(
    "Conv",
    _STRIDED
    | {
        "<strides=[2], pads=[3,1], group=2> [B,4,H] [4,2,5]": 3,
        "<group=7> [B,{7,H] [7,1,3]|14,H] [21,2,3] [21]}": 3,
        "[B,7,H] {[5,7,3]|[5,7,3] [5]|[9,7,3] [9]}": 3,
        "[B,D,H,W] [B,D,3,2]": 4,
        "<pads=[1,0,1,1,2,0]> [B,2,D,H,W] [2,2,3,3,2]": 5,
        "[B,2,4,4,H,W] [2,2,3,3,2,2]": 6,
        "[B,64,4,6,6] [64,64,3,3,3]": 5,
    },
)
add(contrib("FusedConv"), {'<activation="Relu"> [B,4,H,W] [4,4,3,3]': 3})
add(
    "ConvTranspose",
    _STRIDED
    | {
        "<strides=[4], output_padding=[3], group={1|2}> [B,4,H] [4,2,2]": 2,
        '<strides=[4], auto_pad="SAME_UPPER"> [B,4,H] [4,2,2]': 0,
    },
)
add("ConvInteger", {"<pads=[1,1,1,1]> uint8[B,4,H,W] uint8[4,4,3,3]": 3})
add("QLinearConv", {f"uint8[B,4,H,W] {_SCALE} uint8[4,4,3,3] {_SCALE} {_SCALE}": 3})
add("com.microsoft.nchwc.Conv", {'<activation="Relu"> [B,16,H,W] [16,16,1,1] [16] [B,16,H,W]': 0})
_CEIL = "<kernel_shape={[3,2]|[2,3]}, strides={[2,3]|[2,2]}, pads={[1,1,1,1]|[0,1,1,0]|[0,0,0,0]}"
_POOLED = {
    f"<kernel_shape=[3,2], strides={{[1,1]|[2,1]|[2,2]|[3,1]}}, {_PADS}> [B,4,H,W]": 3,
    _CEIL + ", ceil_mode={1|0}{|, dilations=[2,1]}> [B,4,H,W]": 3,
}
add("AveragePool LpPool MaxPool", _POOLED)
add("AveragePool", _POOLED | {_CEIL + ", ceil_mode={1|0}, count_include_pad=1> [B,4,H,W]": 3})

# Elementwise
_OTHER = "{[B,1,W]|[B,H,W]|[W]|[H,1]|[B,H,1]|=1.5|=2.|=3.}"
add(_ELEMENTWISE, {"[B,H,W]": 3})
add(
    "Add Sub Mul Div Pow PRelu Equal Greater GreaterOrEqual Less LessOrEqual",
    {f"[B,H,W] {_OTHER}": 3},
)
add(
    "Max Min Mean Sum",
    {"[B,H,W]": 3, f"[B,H,W] {_OTHER}": 3, f"[B,H,W] {_OTHER} {{[W]|[B,H,W]|=1.}}": 3},
)
add("And Or Xor", {"bool[B,H,W] bool[{W|B,H,W}]": 3})
add("BitwiseAnd BitwiseOr BitwiseXor", {"int64[B,H,W] int64[W]": 3})
add("BitShift", {'<direction="LEFT"> uint8[B,H,W] uint8[W]': 3})
add("BitwiseNot", {"int64[B,H,W]": 3})
add("Mod", {"<fmod=1> [B,H,W] [W]": 3})
add("Not", {"bool[B,H,W]": 3})
add("Swish", {"[B,H,W] @24": 3})
add("Cast", {"<to={11|1|10|6|9}> [B,H,W]": 3})
add("CastLike", {"[B,H] int64[W]": 2})
add("Clip", {"[B,H,W] {=-0.5|_} =0.5": 3})
add("BitCast", {"<to=6> int32[B,H] @26": 2})
add(contrib("MurmurHash3"), {"<positive={0|1}> int32[B,H]": 2})
add("Where", {"bool[{H,1|W}] [B,H,W] {[W]|[B,H,W]}": 3})
add(contrib("BiasGelu"), {"[B,H,W] [W]": 3})

# Fused
_SWIGLU = 'k=2, activation_type="swiglu", swiglu_fusion=1'
add(contrib("MoE"), {f"<{_SWIGLU}> [{{|1,}}H,8] [H,2] [2,32,8] _ [2,8,16]": 1})
add(
    contrib("QMoE"),
    {
        f"<{_SWIGLU}, expert_weight_bits=8> [H,8] [H,2] "
        "uint8[2,32,8] [2,32] _ uint8[2,8,16] [2,8]": 1
    },
)
add(
    contrib("GatherBlockQuantized"),
    {"<block_size=16, bits={4> uint8[4,8]|8> uint8[4,16]} int64[B,H] [4,1]": 2},
)
add(contrib("GatedAdd"), {"[B,H,8] [B,H,8] [B,H,1]": 2})
add(contrib("ScaledSiLU"), {"[B,H,W]{| =0.5}": 3})
add(contrib("GatedRMSNorm"), {"[B,H,8] [4] [B,H,8]": 2})
add(contrib("BranchwiseRMSNorm"), {"{<num_branches=2> [B,H,8]|[B,H,2,4]} [4]": 2})
add(contrib("LinearAttentionGate"), {"[B,H,4] [4] [4]{| [B,H,4] ->xx}": 2})

# Indexing
add("Gather", {"<axis=1> [B,4,W] int64[H,D]": 4, "<axis=1> [B,H,3] int64[B]{|=-1|=H-1}": 3})
add("GatherElements", {"<axis=1> [B,4,W] int64[B,H,W]": 3, "[H,W] int64[B,W]{|=-2|=H-1}": 2})
add(
    "GatherND",
    {
        "<batch_dims=1> [B,4,3] int64[B,H,1]": 3,
        "[4,H,W] int64[D,1]": 3,
        "[H,W,3] int64[B,2]{|=-1}": 3,
    },
)
add("Trilu", {"<upper={0|1}> [B,H,W]{| =1| =-2| =2**63-1| =-2**63| int64[]=H//2}": 3})

# Layout
add("Flatten", {"<axis={2|1}> [B,H,W]": 3})
add("Reshape", {"[B,H,8] {=[0,0,2,-1]|shape[B,H,2,4]}": 4, "[B,H,8] {=[-1,8]|shape[B,-1]}": 3})
add("Squeeze", {"[B,1,H] =[1]": 2})
add("Unsqueeze", {"<axes=[0,-1]> [B,H] @11": 2, "[B,H,W] =[1]": 3})
add(
    "Concat",
    {
        "<axis=1> [B,H,W] [B,D,W]{| [B,H,W]}": 2,
        "<axis=1> {[B,2,W] |}[B,H,W] [B,{2|1},W]": 3,
    },
)
add("Split", {"<axis=2, num_outputs=2> [B,H,8] ->xx": 2})
add("Transpose", {"<perm={[2,0,1]|[0,2,1]}> [B,H,W]": 3, "<perm=[0,1,3,2]> [B,4,H,W]": 4})

# Normalisation
add("Hardmax LogSoftmax Softmax", {"<axis={1|-1|0}> [B,H,W]": 2, "<axis=1> [B,H,W] @11": 1})
add("LogSoftmax Softmax", {"<axis={1|-1|0}> [B,H,W]": 3, "<axis=1> [B,H,W] @11": 1, "[B,H] @11": 2})
add("LayerNormalization", {"[B,H,8] [8]{| [8]} ->{xxx|x}": 2, "<axis=1> [B,H,W] [H,W]": 1})
add("RMSNormalization SimplifiedLayerNormalization", {"[B,H,8] [8]": 2})
add(
    contrib("SkipLayerNormalization"), {"[B,H,8] {[H,8]|[B,H,8]} [8]{ [8]|| [8] [8]} ->{x__x|x}": 2}
)
add(contrib("SkipSimplifiedLayerNormalization"), {"[B,H,8] [B,H,8] [8]": 2})
add("GroupNormalization", {"<num_groups=2> [B,4,H,W] [4] [4]": 3})
add("InstanceNormalization", {"[B,4,H,W] [4] [4]": 3})
add("BatchNormalization", {"[B,4,H,W] [4] [4] [4] =[1.,2,3,4]": 3})
add("LRN", {"<size=3> [B,4,H,W]": 3})
add("LpNormalization", {"[B,H,8]": 2})
add("MeanVarianceNormalization", {"<axes=[2,3]> [B,4,H,W]": 2})

# Products
_BYTES = "uint8[B,H,4]"
add("MatMul", {"[B,H,4] {[4,W]|[B,4,W]}": 3, "[B,H,8] [8,8]": 2, "[B,4,H] {[H,3]|[B,H,3]}": 3})
add(contrib("FusedMatMul TransposeMatMul"), {"<transA=1, transB=1> [B,4,H] [B,W,4]": 3})
add(
    "Gemm",
    {
        "<transA=1, transB=1> [4,H] [W,4] {[H,1]|[H,W]|[W]}": 2,
        "[H,8] [8,8] [8]": 1,
        "<transA=1, beta=0.5> [H,4] [H,3]{| [3]| [4,1]}": 2,
    },
)
add(contrib("FusedGemm"), {'<activation="Relu"> [H,8] [8,4]': 1})
add(
    "Einsum",
    {
        '<equation="{...qd,...kd->...qk|bqd,bkd->kbq}"> [B,H,4] [B,W,4]': 3,
        '<equation="bnd,bne->bde"> [B,H,4] [B,H,3]': 3,
    },
)
add(contrib("MatMulNBits"), {"<K=16, N=4, bits=4, block_size=16> [B,H,16] uint8[4,1,8] [4]": 2})
add(contrib("MatMulBnb4"), {"<K=16, N=4, block_size=16, quant_type=1> [B,H,16] uint8[32] [4]": 2})
add(contrib("CDist"), {'<metric="{sqeuclidean|euclidean}"> [H,8] [W,8]': 2})
add("Det", {"[B,H,2,2]": 2})
add(contrib("Inverse"), {"[B,H,1,1]": 2})
add("MatMulInteger", {f"{_BYTES} uint8[4,4] uint8=2": 2})
add("QLinearMatMul", {f"{_BYTES} {_SCALE} uint8[4,4] {_SCALE} {_SCALE}": 2})
add(contrib("MatMulIntegerToFloat"), {f"{_BYTES} uint8[4,4] =0.05 =0.05": 2})
add(contrib("DynamicQuantizeMatMul"), {"[B,H,4] uint8[4,4] =0.05": 0})
add(contrib("MatMulInteger16"), {"int16[B,H,4] int16[4,4]": 2})
add(
    contrib("QGemm"),
    {
        f"uint8[H,4] {_SCALE} uint8[4,2] {_SCALE}{{| int32[2] {_SCALE}| int32[H,2]}}": 1,
        f"<transA=1, transB=1> uint8[4,H] {_SCALE} uint8[2,4] {_SCALE}": 1,
    },
)

# Quantisation
add("DequantizeLinear", {"uint8[B,H] =0.05 uint8=2": 2, "uint8[B,{H,W|4,H}] =0.05{ uint8=2|}": 3})
add("QuantizeLinear", {"<axis=1> [B,4,H,W] =[0.1,0.2,0.3,0.4]": 3})
add("DynamicQuantizeLinear", {"[B,H] ->xxx": 2})
add(contrib("DequantizeLinear"), {"uint8[B,H] =0.05 uint8=2": 2})
add(contrib("QuantizeLinear"), {f"[B,H] {_SCALE}": 2})
_MAP = "uint8[B,4,H,W]"
add(
    contrib("QLinearAdd QLinearMul"),
    {f"{_MAP} {_SCALE} {{{_MAP}|uint8[B,4,1,1]}} {_SCALE} float32=0.003 uint8=9": 4},
)
add(contrib("QLinearLeakyRelu QLinearSigmoid"), {f"{_MAP} {_SCALE} float32=0.003 uint8=9": 4})
add(contrib("QLinearWhere"), {f"bool[B,H] uint8[B,H] {_SCALE} uint8[H] {_SCALE} {_SCALE}": 2})
add(
    contrib("QLinearSoftmax"),
    {
        f"<opset=13, axis=-1> {_MAP} {_SCALE} float32=0.004 uint8=0": 3,
        f"<opset=11, axis=2> {_MAP} {_SCALE} float32=0.004 uint8=0": 2,
    },
)
add(
    contrib("QLinearConcat"),
    {f"<axis=1> {_SCALE} {_MAP} {_SCALE} uint8[B,2,H,W] float32=0.1 uint8=0": 3},
)
add(contrib("QLinearGlobalAveragePool"), {f"<channels_last={{0|1}}> {_MAP} {_SCALE} {_SCALE}": 2})
add(
    contrib("QLinearAveragePool"),
    {
        "<kernel_shape=[3,2], strides={[1,1]|[2,2]}, pads={[1,1,1,1]|[0,0,0,0]}, "
        f"count_include_pad={{0|1|1}}> {_MAP} {_SCALE} {_SCALE}": 3
    },
)


# Recurrent
def _recurrent(rows):
    return {
        f"<hidden_size=4> [H,B,8] [1,{rows},8] [1,{rows},4]"
        "{| _ int32[B]| _ int32[B]=H//2| _ _ [1,B,4]} ->{xx|xx|xx|x}": 2,
        f"<hidden_size=4> [H,B,8] [1,{rows},8] [1,{rows},4]{{| _ int32[B]}} ->_x": 2,
        f'<hidden_size=4, direction="bidirectional"> [H,B,8] [2,{rows},8] [2,{rows},4]': 1,
    }


add("RNN", _recurrent(4))
add("GRU", _recurrent(12))
add("LSTM", _recurrent(16))

# Reductions
_AXES = "<keepdims={0|1}> [B,H,3] ={[1]|[-2]|[0]}"
add(
    "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare",
    {_AXES: 3, "[B,H,3] =[0,1]": 3},
)
add("ReduceLogSum ReduceProd", {_AXES: 2})
add("ArgMax ArgMin", {"<axis={1|-1}, keepdims={1|0}, select_last_index={0|1}> [B,H,W]": 3})
add("GlobalAveragePool GlobalMaxPool", {"[B,4,H,W]": 4})
add("GlobalLpPool", {"[B,4,H,W] @18": 2})
add("CumSum", {"<reverse=1> [B,H,W] =1": 2, "<exclusive={0|1}> [B,H,W] ={1|-1}": 3})
add("CumProd", {"[B,4,W] =1 @26": 2})
add(
    "TopK",
    {
        "<largest={1|0}, axis={-1|1}> [B,H,W] =[3] ->xx": 3,
        "<sorted=0> [B,H,W] =[3] ->xx": 2,
    },
)

# Resampling
_GRID = 'coordinate_transformation_mode="{asymmetric|half_pixel|pytorch_half_pixel}"'
_ROUNDING = 'nearest_mode="{floor|ceil|round_prefer_floor|round_prefer_ceil}"'
_SCALED = "[B,4,H,W] _ float32=[1,1,"
add(
    "Pad",
    {
        '<mode="{constant|reflect|edge}"> [B,H,W] ={[0,2,-1,0,3,2]|[0,-2,1,0,1,-3]}': 3,
        '<mode="wrap"> [B,H,W] =[0,2,-1,0,3,2]': 1,
    },
)
add(
    "Resize",
    {
        f"<{_GRID}, {_ROUNDING}> " + _SCALED + "{2,3|0.5,0.25|5,1}]": 4,
        f'<mode="{{linear|cubic}}", {_GRID}> ' + _SCALED + "{2,4|0.5,0.25|1,2}]": 4,
        '<mode="{linear|cubic}"> ' + _SCALED + "2,3]": 3,
        '<mode="{nearest|linear|cubic}", coordinate_transformation_mode="align_corners"> '
        + _SCALED
        + "{2,3|0.5,0.25}]": 2,
        '<mode="{nearest|linear}"> [B,4,H,W] _ _ shape[B,4,2*H,4*W]': 4,
    },
)
add("DepthToSpace", {'<blocksize=2, mode="{DCR|CRD}"> [B,4,H,W]': 3})
add("SpaceToDepth", {"<blocksize=2> [B,4,2*H,2*W]": 3})

# Sampling
add(
    "GridSample" + contrib("GridSample"),
    {'<mode="nearest", align_corners={0|1}> [B,4,D,8] [B,H,W,2]': 4},
)
add(
    "GridSample",
    {
        '<mode="{linear|nearest|cubic}", padding_mode="{zeros|border|reflection}"> '
        "[B,4,D,8] [B,H,W,2]": 4,
        "[B,4,2,D,8] [B,2,H,W,3]": 5,
    },
)
add(
    "RoiAlign",
    {'<output_height=3, sampling_ratio=1, mode="{avg|max}"> [2,W,4,4] [H,4] int64[H]=1 @21': 2},
)
add("MaxRoiPool", {"<pooled_shape=[2,3]> [2,W,8,8] [H,5]=1 @21": 2})
add(contrib("CropAndResize"), {"[2,W,8,8] [H,4] int32[H]=1 int32=[2,3]": 2})
add("AffineGrid", {"{[H,2,3] shape[H,1,5,4]|[H,3,4] shape[H,1,2,5,4]}": 1})
add("DeformConv", {"<pads=[1,1,1,1]> [B,4,H,W] [4,4,3,3] [B,18,H,W]{| [4] [B,9,H,W]}": 1})
add("Col2Im", {"[H,8,6] =[3,4] =[2,2]": 1})

# Scatters
add(
    "ScatterElements",
    {
        "[B,H,W] int64[1,2,3]=0 [1,2,3]": 0,
        '<axis=1, reduction="{none|add|max}"> [B,4,W] int64[B,D,W] [B,D,W]': 3,
        '<reduction="{none|add|mul|min|max}"> [4,3] int64[H,3]{|=-1} [H,3]': 2,
    },
)
add(
    "ScatterND",
    {
        '<reduction="{none|add}"> [4,H,W] =[[2],[0]] [2,H,W]': 2,
        '<reduction="{add|max}"> [4,4,3] int64[B,H,2] [B,H,3]': 2,
        "[4,4,3] int64[B,H,2] [B,H,3]": 1,
    },
)
add("TensorScatter", {"[B,4,H,8] [B,4,2,8] int64[B] @24": 3})
add("OneHot", {"<axis={-1|1|0}> int64[B,H] =3 float32=[-1,2]": 2})
add("ReverseSequence", {"{<batch_axis=0, time_axis=1> [B,4,W]|[4,B,W]} int64[B]": 2})

# Slicing
add(
    "Slice",
    {
        "[B,H,W] =[1,2] =[{-2|2**31-1},{2**62|2**63-1}] =[1,2] =[2,1]": 3,
        "[B,H] =[{-1|2**63-1}] =[{-2**62|-2**63}] =[1] =[-1]": 1,
        "[B,H] =[{1|0}] =[{30|10**9|2**63-1}] =[1]": 2,
        "[B,H] =[{0|-3}] =[2**63-1] =[1] =[{2**63-1|2}]": 1,
        "[B,H] int32=[0,{0|1|2}] int32=[10**9,{10**9|40|32}] int32=[0,1] int32=[1,{1|2|1}]": 2,
        "[B,H] =[0,{0|1}] shape[B,{H|2*H}] =[0,1] =[1,{1|2}]": 2,
    },
)

# Sources
add("ConstantOfShape", {"<value=float[1] {2}> shape[B,H]": 2})
add("Expand", {"{[H,1]|[B,1,W]} shape[B,H,W]": 3})
add("Tile", {"[B,H,W] =[1,2,1]": 2, "[B,1,W] {shape[1,H,1]|=[1,9,1]}": 3})
add("Bernoulli RandomNormalLike RandomUniformLike", {"[B,H]=0.5 @18": 0})
add("Dropout", {"[B,H]{| =0.5 bool=0} ->{x|xx}": 2, "[B,H] =0.5 bool=1 ->xx": 0})

# Spectral
add(
    "DFT",
    {
        "<onesided={0|1}> [B,D,8,1]{| =12| _ =-2}": 2,
        "<inverse={0|1}> [B,4,D,2] @17": 2,
    },
)
add("STFT", {"<onesided={1|0}> [B,H,{1|2}] ={2|3} {[4]|_ =4}": 2})
add(contrib("UnfoldTensor"), {"<dim={1|-1}, size=3, step={2|1}> [B,H,W]": 3})

# Tabular
_NODES = (
    "nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[3,0,0], "
    'nodes_values=[0.1,0.,0.], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], '
    "nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0]"
)
_LEAVES = "#_treeids=[0,0], #_nodeids=[1,2], #_weights=[0.3,0.9], #_ids="
_SUPPORT = 'kernel_type="RBF", kernel_params=[0.1,0.,3.], support_vectors=' + str([0.5, -1.0] * 6)
_EIGHT = "[1.,-2.,3.,0.5,-1.,2.,0.25,4.]"
add(_ml("Binarizer"), {"<threshold=0.2> [B,H,W]": 3})
add(_ml("Scaler"), {"<offset=[0.,1.,2.,3.], scale=[2.,1.,3.,4.]> {|int64}[H,4]": 1})
add(_ml("Imputer"), {"<imputed_value_int64s=[5,6,7,8], replaced_value_int64=1> int64[H,4]": 1})
add(_ml("Normalizer"), {'<norm="{L1|L2|MAX}"> [H,W]': 1})
add(
    _ml("LabelEncoder"),
    {"<keys_int64s=[0,2], {values_floats=[1.,5.]|values_int64s=[7,3]}> int64[H,W]": 2},
)
add(_ml("OneHotEncoder"), {"<cats_int64s=[0,1,3]> int64[H,W]": 2})
add(_ml("ArrayFeatureExtractor"), {"[B,H,8] ={[5,0]|[[1],[7],[2]]}": 2, "[4] int64[H,W]": 0})
add(_ml("FeatureVectorizer"), {"<inputdimensions=[4,2]> [H,4] [H,3]": 1})
add(
    _ml("TreeEnsemble"),
    {
        "<n_targets={2|4}, tree_roots=[0], nodes_featureids=[3], nodes_splits=float[1] {0.1}, "
        "nodes_modes=uint8[1] {0}, nodes_truenodeids=[0], nodes_trueleafs=[1], "
        "nodes_falsenodeids=[1], nodes_falseleafs=[1], leaf_targetids=[0,1], "
        "leaf_weights=float[2] {0.3,0.9}> [H,4]": 1
    },
)
add(
    _ml("TreeEnsembleRegressor"),
    {f"<n_targets={{2|4}}, {_NODES}, {_LEAVES.replace('#', 'target')}[0,1]> [H,4]": 1},
)
add(
    _ml("TreeEnsembleClassifier"),
    {
        f"<{_NODES}, {_LEAVES.replace('#', 'class')}"
        "{[0,0], classlabels_int64s=[0,1]|[2,0], classlabels_int64s=[4,5,6,7]}> [H,4] ->xx": 1
    },
)
add(
    _ml("LinearRegressor"),
    {
        f"<coefficients={_EIGHT}{{, targets=2> [H,4]|> [H,8]}}": 1,
        "<coefficients=[1.,2.,3.,4.], targets=2> [H,2]": 1,
    },
)
add(
    _ml("LinearClassifier"),
    {
        f"<coefficients={_EIGHT}, classlabels_ints=[3,5], intercepts="
        '{[0.,1.], post_transform="SOFTMAX"> [H,4]|[1.]> [H,8]} ->xx': 1
    },
)
add(
    _ml("SVMRegressor"),
    {f"<{_SUPPORT}, n_supports=3, coefficients=[1.,-2.,3.], rho=[0.1]> [H,4]": 1},
)
add(
    _ml("SVMClassifier"),
    {
        f"<{_SUPPORT}, classlabels_ints=[0,1], vectors_per_class=[1,2], coefficients=[1.,-2.,3.], "
        "rho=[0.1]{|, prob_a=[-1.], prob_b=[0.1]}> [H,4] ->xx": 1,
        f"<{_SUPPORT}, classlabels_ints=[0,1,2,3], vectors_per_class=[1,1,1,1], "
        f"coefficients={[1.0, -2.0, 0.5] * 4}, rho={[0.1] * 6}> [H,3] ->xx": 1,
    },
)
