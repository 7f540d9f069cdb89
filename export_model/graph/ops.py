"""Families of ops, and the two composite ops that stay whole until a target lowers them.

`WholeAttention(query, key, value, mask?)` works on [batch, sequence, heads, size]. All three have
the same batch and heads. The mask has rank 4 and broadcasts to [batch, heads, queries, keys]: a
bool one allows a key, and a float one is added to the scores. A row that allows no key gives zeros.
The causal triangle starts top left.

`GroupNorm(x, gamma, beta)` has its channels on axis 1, or last if `channels_last` is set.
"""

from __future__ import annotations

from typing import Any

import onnx

OPSET = 20
DOMAIN = "export_model"
MICROSOFT = "com.microsoft"
ATTENTION = f"{DOMAIN}.WholeAttention"
GROUP_NORM = f"{DOMAIN}.GroupNorm"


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
"""What may stand between the Softmax and the two products of written-out attention."""
HEAVY = names("Conv ConvTranspose Einsum Gemm GRU LSTM MatMul RNN") | {ATTENTION}
RANDOM = names(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)
CUDA_ONLY = contrib("BiasAdd BiasSplitGelu GroupNorm NhwcConv SkipGroupNorm")


def _like_first_input(context: Any) -> None:
    context.set_output_type(0, context.get_input_type(0))


def _attention_type(context: Any) -> None:
    result = onnx.TypeProto()
    result.CopyFrom(context.get_input_type(0))
    query, value = result.tensor_type.shape.dim, context.get_input_type(2).tensor_type.shape.dim
    if len(query) == len(value) == 4:
        query[3].CopyFrom(value[3])
    else:
        result.tensor_type.ClearField("shape")
    context.set_output_type(0, result)


def define(name: str, inputs: str, floats: str, ints: str, infer: Any = None) -> str:
    """Register an op of our domain with one output, and return its kind.

    An input that ends in "?" is an optional mask. The name must differ from every standard op's, or
    `onnx.reference` fails to import.
    """
    schema = onnx.defs.OpSchema
    types = ["tensor(float16)", "tensor(float)", "tensor(double)", "tensor(bfloat16)"]
    optional = schema.FormalParameterOption.Optional
    formals = [
        schema.FormalParameter(each[:-1], "M", param_option=optional)
        if each.endswith("?")
        else schema.FormalParameter(each, "T")
        for each in inputs.split()
    ]
    attributes = [
        schema.Attribute(each, kind, required=False)
        for text, kind in ((floats, schema.AttrType.FLOAT), (ints, schema.AttrType.INT))
        for each in text.split()
    ]
    defined = schema(
        name,
        DOMAIN,
        1,
        inputs=formals,
        outputs=[schema.FormalParameter("y", "T")],
        type_constraints=[("T", types, ""), ("M", [*types, "tensor(bool)"], "")],
        attributes=attributes,
    )
    if infer is not None:
        defined.set_type_and_shape_inference_function(infer)
    if not onnx.defs.has(name, DOMAIN):
        onnx.defs.register_schema(defined)
    return f"{DOMAIN}.{name}"


define("WholeAttention", "query key value mask?", "scale", "causal", _attention_type)
define("GroupNorm", "x gamma beta", "epsilon", "groups channels_last", _like_first_input)
