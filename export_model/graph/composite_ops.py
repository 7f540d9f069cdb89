"""Our composite ops, which keep a layer as one node until a target fuses or lowers it.

They never reach a saved file. "Whole" in a name means that the layer is not yet decomposed.

`WholeAttention(query, key, value, mask?)` works on [batch, sequence, heads, size]. All three have
the same batch and heads. The mask has rank 4 and broadcasts to [batch, heads, queries, keys]: a
bool one allows a key, and a float one is added to the scores. A row that allows no key gives zeros.
The causal triangle starts top left.

`ExpertMatMul(rows, experts, *weights)` multiplies each row by the matrix of its expert. `experts`
has an index for each row, in ascending order. Each token has `k` rows.

`GroupNorm(x, gamma, beta)` has its channels on axis 1, or last if `channels_last` is set.

The other three mix tokens through a state of fixed size. They take only fp32, since a state's
rounding would add up. Each gives its result and the state after the last token.

`CausalConv(x, state, weight, bias?)` is a depthwise convolution of [batch, channels, sequence], by
[channels, 1, taps]. The state holds the inputs before `x`: at least `taps - 1` of them.

`LinearRecurrence(value, state, query, key, decay, beta?)` is gated linear attention on
[batch, sequence, heads, size]. Adjacent heads may share a query and key. The state is
[batch, heads, key size, value size]. `decay` is a logarithm, and its size is 1 or the key's.
With `beta`, of size 1, it is the gated delta rule. For each token and head:

    state = exp(decay) * state
    state = state + outer(key, value)     or, with beta, outer(key, beta * (value - key @ state))
    y = scale * query @ state

`SelectiveScan(x, state, step, A, B, C)` is Mamba 1's. `x` and `step` are
[batch, sequence, channels], `A` is [channels, size], and `B` and `C` are [batch, sequence, size].
The state is [batch, channels, size]. For each token and channel:

    state = exp(step * A) * state + x * B
    y = state @ C
"""

from __future__ import annotations

import functools
from typing import Any

import onnx

DOMAIN = "export_model"


def _formal_input(text: str) -> onnx.defs.OpSchema.FormalParameter:
    formal, options = onnx.defs.OpSchema.FormalParameter, onnx.defs.OpSchema.FormalParameterOption
    if text.endswith("?"):
        return formal(text[:-1], "M", param_option=options.Optional)
    if text.endswith("*"):
        return formal(text[:-1], "T", param_option=options.Variadic)
    return formal(text[:-1], "tensor(int64)") if text.endswith("#") else formal(text, "T")


def _with_width_of_third_input(context: Any, rank: int) -> None:
    """Give the first input's type, with the last axis of the values or of the weight."""
    result = onnx.TypeProto()
    result.CopyFrom(context.get_input_type(0))
    first, third = result.tensor_type.shape.dim, context.get_input_type(2).tensor_type.shape.dim
    if len(first) == len(third) == rank:
        first[rank - 1].CopyFrom(third[rank - 1])
    else:
        result.tensor_type.ClearField("shape")
    context.set_output_type(0, result)


def _like_first_input(context: Any) -> None:
    context.set_output_type(0, context.get_input_type(0))


def _like_first_two_inputs(context: Any) -> None:
    for index in (0, 1):
        context.set_output_type(index, context.get_input_type(index))


def define(
    name: str,
    inputs: str,
    floats: str = "",
    ints: str = "",
    infer: Any = None,
    outputs: str = "y",
    dtypes: str = "float16 float double bfloat16",
) -> str:
    """Register an op of our domain, and return its kind.

    An input that ends in "#" is an index, and one in "*" is variadic. One that ends in "?" is
    optional, and may be a bool mask. `floats` and `ints` name the attributes. The op's name must
    differ from every standard op's, or `onnx.reference` fails to import.
    """
    schema = onnx.defs.OpSchema
    types = [f"tensor({dtype})" for dtype in dtypes.split()]
    formals = list(map(_formal_input, inputs.split()))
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
        outputs=[schema.FormalParameter(each, "T") for each in outputs.split()],
        type_constraints=[("T", types, ""), ("M", [*types, "tensor(bool)"], "")],
        attributes=attributes,
    )
    if infer is not None:
        defined.set_type_and_shape_inference_function(infer)
    if not onnx.defs.has(name, DOMAIN):
        onnx.defs.register_schema(defined)
    return f"{DOMAIN}.{name}"


EXPERT_MATMUL = define(
    "ExpertMatMul",
    "rows experts# weights*",
    ints="k",
    infer=functools.partial(_with_width_of_third_input, rank=2),
)
ATTENTION = define(
    "WholeAttention",
    "query key value mask?",
    floats="scale",
    ints="causal",
    infer=functools.partial(_with_width_of_third_input, rank=4),
)
GROUP_NORM = define(
    "GroupNorm",
    "x gamma beta",
    floats="epsilon",
    ints="groups channels_last",
    infer=_like_first_input,
)


def _define_mixer(name: str, inputs: str, floats: str = "") -> str:
    return define(
        name, inputs, floats, infer=_like_first_two_inputs, outputs="y next_state", dtypes="float"
    )


CAUSAL_CONV = _define_mixer("CausalConv", "x state weight bias?")
LINEAR_RECURRENCE = _define_mixer("LinearRecurrence", "value state query key decay beta?", "scale")
SELECTIVE_SCAN = _define_mixer("SelectiveScan", "x state step A B C")
MIXERS = frozenset({CAUSAL_CONV, LINEAR_RECURRENCE, SELECTIVE_SCAN})
