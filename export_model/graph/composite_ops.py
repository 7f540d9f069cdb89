"""Our two composite ops, which keep a layer as one node until a target fuses or lowers it.

They never reach a saved file. "Whole" in a name means that the layer is not yet decomposed.

`WholeAttention(query, key, value, mask?)` works on [batch, sequence, heads, size]. All three have
the same batch and heads. The mask has rank 4 and broadcasts to [batch, heads, queries, keys]: a
bool one allows a key, and a float one is added to the scores. A row that allows no key gives zeros.
The causal triangle starts top left.

`GroupNorm(x, gamma, beta)` has its channels on axis 1, or last if `channels_last` is set.
"""

from __future__ import annotations

from typing import Any

import onnx

DOMAIN = "export_model"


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


ATTENTION = define("WholeAttention", "query key value mask?", "scale", "causal", _attention_type)
GROUP_NORM = define(
    "GroupNorm", "x gamma beta", "epsilon", "groups channels_last", _like_first_input
)
