"""Example calls of each operator, with the number of axes that can be cut. See `calls`."""
# ruff: noqa: E501

from onnx_memopt.ops import families

X, IMAGE, TOKENS = "[B,H,W]", "[B,4,H,W]", "[B,H,8]"
OTHER = "{[B,1,W]|[B,H,W]|[W]|[H,1]|=1.5}"
PADS = '{pads=[1,0,2,1]|pads=[0,0,0,0]|pads=[1,1,1,1]|auto_pad="SAME_UPPER"|auto_pad="SAME_LOWER"|auto_pad="VALID"}'
WINDOWS = {
    f"<strides={{[1,1]|[2,3]|[2,2]|[3,1]}}, {PADS}>": 3,
    "<dilations=[3,2], pads={[5,0,1,2]|[0,2,3,0]}, strides={[1,1]|[2,3]}>": 3,
}
GRIDS = '"{asymmetric|half_pixel|pytorch_half_pixel}"'
ROUNDING = '"{floor|ceil|round_prefer_floor|round_prefer_ceil}"'
HEADS, QKV = "[B,4,H,8] [B,4,W,8] [B,4,W,8]", "[B,H,8] [B,W,8] [B,W,8]"
Q = "float32=0.05 uint8=2"
FILL = "{|, mask_filter_value=-3.4028234e38|, mask_filter_value=-2.0|, scale=0.5}"


def each(names, calls):
    names = names.split() if isinstance(names, str) else names
    return dict.fromkeys(names, calls)


EXAMPLES = {
    **each(families.ELEMENTWISE, {X: 3}),
    **each(
        "Add Sub Mul Div Pow PRelu Equal Greater GreaterOrEqual Less LessOrEqual",
        {f"{X} {OTHER}": 3},
    ),
    **each("Max Min Mean Sum", {f"{X} {OTHER}{{| [W]}}": 3}),
    **each("And Or Xor", {"bool[B,H,W] bool[W]": 3}),
    **each("BitwiseAnd BitwiseOr BitwiseXor", {"int64[B,H,W] int64[W]": 3}),
    "BitShift": {'<direction="LEFT"> uint8[B,H,W] uint8[W]': 3},
    "BitwiseNot": {"int64[B,H,W]": 3},
    "Cast": {f"<to={{11|1|10|6|9}}> {X}": 3},
    "CastLike": {"[B,H] int64[W]": 2},
    "Clip": {f"{X} {{=-0.5|_}} =0.5": 3},
    "Mod": {f"<fmod=1> {X} [W]": 3},
    "Not": {"bool[B,H,W]": 3},
    "Swish": {f"{X} @24": 3},
    "Where": {f"bool[H,1] {X} [W]": 3},
    "com.microsoft.BiasGelu": {f"{X} [W]": 3},
    **{
        n: {
            "<keepdims={0|1}> [B,H,3] ={[1]|[-2]|[0]}": 2 if n == "ReduceLogSum" else 3,
            "[B,H,3] =[0,1]": 1 if n == "ReduceLogSum" else 3,
        }
        for n in families.REDUCTIONS
    },
    **each(
        "ArgMax ArgMin", {f"<axis={{1|-1}}, keepdims={{1|0}}, select_last_index={{0|1}}> {X}": 2}
    ),
    **each("GlobalAveragePool GlobalMaxPool", {IMAGE: 4}),
    "GlobalLpPool": {f"{IMAGE} @18": 2},
    **each(families.SOFTMAXES, {f"<axis={{1|-1}}> {X}": 2, f"<axis=1> {X} @11": 1}),
    **{
        n: {
            f"<kernel_shape=[3,2], strides={{[1,1]|[2,2]|[3,1]|[2,1]}}, {PADS}> {IMAGE}": 3,
            f"<kernel_shape={{[3,2]|[2,3]}}, strides={{[2,3]|[2,2]}}, pads={{[1,1,1,1]|[0,1,1,0]|[0,0,0,0]}}, ceil_mode={{1|0}}{{|, dilations=[2,1]}}{'{|, count_include_pad=1}' * (n == 'AveragePool')}> {IMAGE}": 3,
        }
        for n in families.POOLS
    },
    "Conv": {
        **{f"{w} {IMAGE} [4,4,3,3]{{| [4]}}": 3 for w in WINDOWS},
        "<strides=[2], pads=[3,1], group=2> [B,4,H] [4,2,5]": 2,
        "<pads=[1,0,1,1,2,0]> [B,2,D,H,W] [2,2,3,3,2]": 4,
    },
    "ConvTranspose": {
        **{f"{w} {IMAGE} [4,4,3,3]": 3 for w in WINDOWS},
        "<strides=[4], output_padding=[3]> [B,4,H] [4,2,2]": 2,
    },
    "ConvInteger": {"<pads=[1,1,1,1]> uint8[B,4,H,W] uint8[4,4,3,3]": 3},
    "QLinearConv": {f"uint8[B,4,H,W] {Q} uint8[4,4,3,3] {Q} {Q}": 3},
    "com.microsoft.FusedConv": {f'<activation="Relu"> {IMAGE} [4,4,3,3]': 3},
    "Pad": {
        f'<mode="{{constant|reflect|edge}}"> {X} ={{[0,2,-1,0,3,2]|[0,-2,1,0,1,-3]}}': 3,
        f'<mode="wrap"> {X} =[0,2,-1,0,3,2]': 1,
    },
    "Resize": {
        f"<coordinate_transformation_mode={GRIDS}, nearest_mode={ROUNDING}> {IMAGE} _ float32=[1,1,{{2,3|0.5,0.25|5,1}}]": 4,
        f'<mode="{{linear|cubic}}", coordinate_transformation_mode={GRIDS}> {IMAGE} _ float32=[1,1,{{2,4|0.5,0.25|1,2}}]': 4,
        f'<mode="{{linear|cubic}}"> {IMAGE} _ float32=[1,1,2,3]': 3,
        f'<mode="{{nearest|linear|cubic}}", coordinate_transformation_mode="align_corners"> {IMAGE} _ float32=[1,1,{{2,3|0.5,0.25}}]': 2,
        f'<mode="{{nearest|linear}}"> {IMAGE} _ _ shape[B,4,2*H,4*W]': 4,
    },
    **{
        n: {f"<hidden_size=4> [H,B,8] [1,{g},8] [1,{g},4]{{| _ int32[B]| _ _ [1,B,4]}} ->xx": 1}
        for n, g in (("RNN", 4), ("GRU", 12), ("LSTM", 16))
    },
    "Attention": {
        f"{HEADS}{{| [H,W]| bool[B,1,H,W]| [4,H,W]}}": 3,
        f"<is_causal=1{{|, softcap=2.0|, scale=0.5}}> {HEADS}{{|| [H,W]}}": 2,
        f"<q_num_heads=4, kv_num_heads=4> {HEADS}": 2,
        f"<q_num_heads=2, kv_num_heads=2> {QKV}{{| [B,2,H,W]}}": 2,
        f"<q_num_heads=2, kv_num_heads=2, is_causal=1> {QKV}": 1,
        f"<is_causal={{0|1}}> {HEADS} _ [B,4,D,8] [B,4,D,8] ->xxx": 1,
    },
    "BatchNormalization": {f"{IMAGE} [4] [4] [4] =[1.,2,3,4]": 3},
    "Concat": {
        f"<axis=1> {X} [B,D,W]{{| [B,H,W]}}": 2,
        f"<axis=1> [B,2,W] {X} [B,2,W]": 3,
        f"<axis=1> {X} [B,1,W]": 3,
    },
    "ConstantOfShape": {"<value=float[1] {2}> shape[B,H]": 2},
    "CumSum": {f"<reverse={{0|1}}> {X} =1": 2},
    "DepthToSpace": {f'<blocksize=2, mode="{{DCR|CRD}}"> {IMAGE}': 3},
    "SpaceToDepth": {"<blocksize=2> [B,4,2*H,2*W]": 3},
    "DequantizeLinear": {f"uint8[B,H] {Q}": 2},
    "Dropout": {"[B,H]{| =0.5 bool=0} ->{x|xx}": 2},
    "DynamicQuantizeLinear": {"[B,H] ->xxx": 2},
    "Einsum": {'<equation="{...qd,...kd->...qk|bqd,bkd->kbq}"> [B,H,4] [B,W,4]': 3},
    "Expand": {"{[H,1]|[B,1,W]} shape[B,H,W]": 3},
    "Flatten": {f"<axis={{2|1}}> {X}": 3},
    "Gather": {"<axis=1> [B,4,W] int64[H,D]": 4},
    "GatherElements": {"<axis=1> [B,4,W] int64[B,H,W]": 3},
    "GatherND": {"<batch_dims=1> [B,4,3] int64[B,H,1]": 2},
    "Gemm": {"<transA=1, transB=1> [4,H] [W,4] {[H,1]|[H,W]|[W]}": 2, "[H,8] [8,8] [8]": 1},
    "GroupNormalization": {f"<num_groups=2> {IMAGE} [4] [4]": 3},
    "InstanceNormalization": {f"{IMAGE} [4] [4]": 3},
    "LRN": {f"<size=3> {IMAGE}": 3},
    "LayerNormalization": {f"{TOKENS} [8]{{| [8]}} ->{{x|xxx}}": 2},
    "LpNormalization": {TOKENS: 2},
    "MatMul": {"[B,H,4] {[4,W]|[B,4,W]}": 3, f"{TOKENS} [8,8]": 2},
    "MatMulInteger": {"uint8[B,H,4] uint8[4,4] uint8=2": 2},
    "QLinearMatMul": {f"uint8[B,H,4] {Q} uint8[4,4] {Q} {Q}": 2},
    "QuantizeLinear": {f"<axis=1> {IMAGE} =[0.1,0.2,0.3,0.4]": 3},
    **each("RMSNormalization SimplifiedLayerNormalization", {f"{TOKENS} [8]": 2}),
    "Reshape": {
        f"{TOKENS} {{=[0,0,2,-1]|shape[B,H,2,4]}}": 4,
        f"{TOKENS} {{=[-1,8]|shape[B,-1]}}": 3,
    },
    "RotaryEmbedding": {"[B,2,H,8] {[256,4] [256,4] int64[B,H]|[B,H,4] [B,H,4]}": 2},
    "Slice": {
        f"{X} =[1,2] =[{{-2|2**31-1}},{{2**62|2**63-1}}] =[1,2] =[2,1]": 3,
        "[B,H] =[{-1|2**63-1}] =[{-2**62|-2**63}] =[1] =[-1]": 1,
        "[B,H] =[1] =[{30|10**9}] =[1]": 2,
        "[B,H] =[{0|-3}] =[2**63-1] =[1] =[{2**63-1|1}]": 1,
    },
    "Split": {f"<axis=2, num_outputs=2> {TOKENS} ->xx": 2},
    "Squeeze": {"[B,1,H] =[1]": 2},
    "Tile": {f"{X} =[1,2,1]": 2},
    "TopK": {f"{X} =[3] ->xx": 2},
    "Transpose": {f"<perm={{[2,0,1]|[0,2,1]}}> {X}": 3, f"<perm=[0,1,3,2]> {IMAGE}": 4},
    "Trilu": {f"<upper={{0|1}}> {X}{{| =1| =-2| =2**63-1| =-2**63| int64[]=H//2}}": 3},
    "Unsqueeze": {"<axes=[0,-1]> [B,H] @11": 2, f"{X} =[1]": 3},
    "com.microsoft.Attention": {
        f"<num_heads=2, unidirectional={{0|1}}{FILL}> {TOKENS} [8,24] [24]{{| int32[B,H]| int32[B]| int32[B,H,H]| int32[B,H] _ [B,2,H,H]}}": 1,
        f"<num_heads=2, qkv_hidden_sizes=[4,4,8]> {TOKENS} [8,16] [16] int32[B,{{1|H}}]": 1,
    },
    "com.microsoft.EmbedLayerNormalization": {
        "int32[B,H] _ [4,8] [256,8] _ [8] [8] int32[B,H] ->xx": 1
    },
    "com.microsoft.FusedGemm": {'<activation="Relu"> [H,8] [8,4]': 1},
    "com.microsoft.FusedMatMul": {"<transA=1, transB=1> [B,4,H] [B,W,4]": 3},
    "com.microsoft.MatMulIntegerToFloat": {"uint8[B,H,4] uint8[4,4] =0.05 =0.05": 2},
    "com.microsoft.MatMulNBits": {
        "<K=16, N=4, bits=4, block_size=16> [B,H,16] uint8[4,1,8] [4]": 2
    },
    "com.microsoft.MultiHeadAttention": {
        f"<num_heads=2{FILL}> {QKV}{{| [24] int32[B,W] [B,2,H,W]| _ int32[B]| _ int32[B,H,W]}}": 2,
        f"<num_heads=2, unidirectional=1{FILL}> {TOKENS} [B,H,8] [B,H,8]{{| [24] int32[B,H] [1,2,H,H]| _ int32[B]| _ int32[B,H,H]}}": 1,
        f"<num_heads=2, unidirectional=1> {QKV}": 1,
    },
    "com.microsoft.GroupQueryAttention": {
        "<num_heads=2, kv_num_heads=1> [B,H,16] [B,H,8] [B,H,8] _ _ int32[B]=H-1 int32[]=H ->xxx": 1
    },
    "com.microsoft.RotaryEmbedding": {
        "[B,2,H,8] int64[B,H] [256,4] [256,4]": 2,
        "[B,2,H,8] =[3] [256,4] [256,4]": 1,
    },
    "com.microsoft.SkipLayerNormalization": {f"{TOKENS} {{[H,8]|[B,H,8]}} [8] [8] ->x__x": 2},
    "com.microsoft.SkipSimplifiedLayerNormalization": {f"{TOKENS} {TOKENS} [8]": 2},
}
