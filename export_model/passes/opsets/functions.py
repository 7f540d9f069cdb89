"""Inline the function body that the ONNX standard gives for an op."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import onnx
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import Pass


def _function_body(node: ir.Node, schema: Any) -> onnx.FunctionProto:
    """Return the op's function, which is empty if the standard gives none."""
    if not schema.has_context_dependent_function:
        return schema.function_body
    types = [
        ir.serde.serialize_type(x.type).SerializeToString() if x and x.type else b""
        for x in node.inputs
    ]
    call = ir.serde.serialize_node(node).SerializeToString()
    return onnx.FunctionProto.FromString(schema.get_context_dependent_function(call, types))


def default_attributes(schema: onnx.defs.OpSchema) -> dict[str, Any]:
    given = (each.default_value for each in schema.attributes.values())
    return {x.name: ir.serde.deserialize_attribute(x).value for x in given if x.name}


def inline_function(node: ir.Node, opset: int) -> bool:
    """Replace the node by its function body. Returns False if it has none, or control flow."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    function = _function_body(node, schema)
    if not function.node or any(step.op_type in ("If", "Loop") for step in function.node):
        return False
    b, given = Builder(node), default_attributes(schema) | q.attrs(node)
    values: dict[str, Any] = dict(zip(function.input, node.inputs, strict=False))
    for step in function.node:
        inputs: list[Any] = [values.get(name) for name in step.input]
        attributes: dict[str, Any] = {
            x.name: given.get(x.ref_attr_name)
            if x.ref_attr_name
            else ir.serde.deserialize_attribute(x).value
            for x in step.attribute
        }
        if step.op_type == "CastLike":  # as a Cast, one of a constant can be folded
            values[step.output[0]] = b.cast(inputs[0], inputs[1].dtype)
        else:
            made = b.node(step.op_type, *inputs, outputs=len(step.output), **attributes)
            values |= dict(zip(step.output, made.outputs, strict=True))
    for old, name in zip(list(node.outputs), function.output, strict=False):
        if old.name and node.graph is not None and name in values:
            replace(old, values[name])
    return True


class InlineFunctions(Pass):
    name = "inline-functions"
    required = True

    def __init__(self, kinds: Collection[str]) -> None:
        super().__init__()
        self._kinds = kinds

    def run(self, model: ir.Model) -> bool:
        nodes = [node for node in model.graph.all_nodes() if q.kind(node) in self._kinds]
        return sum(inline_function(node, model.opset_imports[""]) for node in nodes) > 0
