"""Every operator that the runtime can run on the CPU has factors, or a reason here to have none."""

from onnxruntime.capi._pybind_state import get_all_opkernel_def

from onnx_memopt.ops.families import BUILT_IN
from onnx_memopt.ops.nodes import qualified_name
from onnx_memopt.ops.record import BLOCKED_LAYOUT, Trait, contrib

WITHOUT_FACTORS = {
    "its bodies decide": "If Loop Scan",
    "it makes lengths, or a small tensor from them": "BlackmanWindow HammingWindow HannWindow "
    "MelWeightMatrix Range Shape Size" + contrib("Range"),
    "its result depends on the position in the whole": "EyeLike MaxUnpool",
    "the values decide its shape": "Compress NonMaxSuppression NonZero Unique"
    + contrib("DynamicTimeWarping Unique"),
    "it draws random numbers": "Multinomial RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike",
    "it quantises by the range of its whole input": contrib(
        "DynamicQuantizeLSTM DynamicQuantizeMatMul"
    ),
    "an operand is no dense tensor": "ConcatFromSequence Optional OptionalGetElement "
    "OptionalHasElement SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert "
    "SequenceLength SplitToSequence ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer ai.onnx.ml.ZipMap"
    + contrib("SparseToDenseMatMul"),
    "it works on text, whose bytes are unknown": "RegexFullMatch StringConcat StringNormalizer "
    "StringSplit TfIdfVectorizer ai.onnx.ml.CategoryMapper" + contrib("Tokenizer"),
    "it was dropped before opset 11, which loops need": "Affine Crop DynamicSlice ImageScaler "
    "ParametricSoftplus Scale ScaledTanh Scatter Upsample",
    "it decodes a token at a time": contrib(
        "BeamSearch BifurcationDetector DecoderMaskedMultiHeadAttention GreedySearch "
        "NGramRepeatBlock Sampling WhisperBeamSearch"
    ),
    "only the runtime's own rewrites make it": "MemcpyFromHost MemcpyToHost"
    + contrib("NhwcMaxPool QLinearConv"),
    "exporters write the standard operator": contrib(
        "ConvTransposeWithDynamicPads ExpandDims GatherND MaxpoolWithMask Pad Trilu"
    ),
    "not written: it carries a state along the sequence": contrib(
        "AttnLSTM CausalConvWithState GatedDeltaNet LinearAttention NGramHashMapping "
        "SparseAttention VarlenCausalConvWithState VarlenNGramHashMapping"
    ),
    "not written: few models have it": contrib(
        "EngramGate GatherPacked HyperConnectionPostMix HyperConnectionPreMix MRotaryEmbedding "
        "MatMulFpQ4 MoEGroupRouter QAttention QEmbedLayerNormalization SampleOp WordConvEmbedding"
    ),
}
LISTED = {name for names in WITHOUT_FACTORS.values() for name in names.split()}
WITH_FACTORS = {
    n for n, record in BUILT_IN.items() if record.factors or Trait.REGROUPS in record.traits
}


def test_each_operator_without_factors_is_a_choice():
    runnable = {
        qualified_name(kernel.domain, kernel.op_name)
        for kernel in get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider" and kernel.domain != BLOCKED_LAYOUT
    }
    assert runnable - WITH_FACTORS - LISTED == set()


def test_no_reason_is_outdated():
    assert set() == LISTED & WITH_FACTORS
