"""Operators that behave alike, by the names that `nodes.operator_name` gives."""

from __future__ import annotations


def _standard(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _microsoft(names: str) -> frozenset[str]:
    return frozenset(f"com.microsoft.{name}" for name in names.split())


PREDICATES = _standard("And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor")
TRANSCENDENTAL = _standard(
    "Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Gelu Log Mish Pow Selu Sigmoid "
    "Sin Sinh Softplus Swish Tan Tanh"
) | _microsoft("BiasGelu FastGelu Gelu QuickGelu")
ELEMENTWISE = (
    PREDICATES
    | TRANSCENDENTAL
    | _standard(
        "Abs Add BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Clip Div Floor "
        "HardSigmoid HardSwish Identity LeakyRelu Max Mean Min Mod Mul Neg PRelu Reciprocal Relu "
        "Round Shrink Sign Softsign Sqrt Sub Sum ThresholdedRelu Where"
    )
)
"""Each output element is a function of the input elements that broadcast to it."""

REDUCTIONS = _standard(
    "ArgMax ArgMin GlobalAveragePool GlobalLpPool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSum "
    "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
SOFTMAXES = _standard("Hardmax LogSoftmax Softmax")
LAYER_NORMS = _standard("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
SKIP_NORMS = _microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization")
POOLS = _standard("AveragePool LpPool MaxPool")
RECURRENT = _standard("GRU LSTM RNN")
VIEWS = _standard("Flatten Identity Reshape Squeeze Unsqueeze")
RANDOM = _standard(
    "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)

CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "com.microsoft.FusedConv": 1}
"""The input that holds the filters."""
MATMULS = {
    "MatMul": 1,
    "MatMulInteger": 1,
    "QLinearMatMul": 3,
    "com.microsoft.DynamicQuantizeMatMul": 1,
    "com.microsoft.FusedMatMul": 1,
    "com.microsoft.MatMulIntegerToFloat": 1,
}
"""The input that holds the right-hand matrix."""
ATTENTIONS = _standard("Attention") | _microsoft("Attention GroupQueryAttention MultiHeadAttention")
