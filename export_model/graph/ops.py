"""Families of ops, by how they treat their inputs."""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph.composite_ops import ATTENTION, EXPERT_MATMUL, GROUP_NORM

OPSET = 20
MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
OUT_OF_RANGE = -(2**31)
"""What a negative index is replaced by, so that its lookup fails as in PyTorch."""
KERNEL_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
"""What the fused GPU kernels take."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def contrib(text: str) -> frozenset[str]:
    """The kinds of onnxruntime's own ops with these names."""
    return frozenset(f"{MICROSOFT}.{name}" for name in text.split())


UNARY = names(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Elu Erf Exp "
    "Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal "
    "Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu"
)
"""Elementwise in their first input."""
PERIODIC = names("Cos Sin Tan")
"""Their input is an angle."""
ARITHMETIC = names("Add Div Mul Sub")
COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
BROADCASTING = COMPARISONS | names(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum "
    "Where Xor"
)
"""Elementwise in all their inputs."""
REDUCTIONS = names(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSum ReduceSumSquare"
)
VIEWS = names("Flatten Reshape Squeeze Unsqueeze")
MOVEMENT = VIEWS | names(
    "Concat DepthToSpace Expand Gather GatherElements GatherND Identity Pad Slice SpaceToDepth "
    "Split Tile Transpose Trilu"
)
"""Their outputs hold only values that their inputs held."""
BESIDE_SOFTMAX = VIEWS | names("Add Cast Div Dropout Identity Max Mul Sub Tanh Where")
"""What may stand between the Softmax and the two MatMuls of written-out attention."""
LINEAR_OPS = names("Conv ConvTranspose Einsum Gemm MatMul")
INTEGER_LINEAR_OPS = names("ConvInteger MatMulInteger QLinearConv QLinearMatMul") | contrib(
    "DynamicQuantizeLSTM DynamicQuantizeMatMul MatMulIntegerToFloat QGemm QLinearConv"
)
MATMUL_NBITS = f"{MICROSOFT}.MatMulNBits"
GROUP_QUERY_ATTENTION = f"{MICROSOFT}.GroupQueryAttention"
RECURRENT = names("GRU LSTM RNN")
HEAVY = LINEAR_OPS | RECURRENT | {ATTENTION, EXPERT_MATMUL}
"""The layers that do most of a model's arithmetic."""
NORMS = names("InstanceNormalization LayerNormalization") | {GROUP_NORM}
RANDOM = names(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)
