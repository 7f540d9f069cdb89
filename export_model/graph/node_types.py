"""Inferring the types and shapes of one node's outputs, with onnx's own rules.

onnx takes and returns protos, which are slow to make. A model's layers repeat the same few nodes,
so results are cached by all that the rules can read.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx
import onnx_ir as ir

from export_model.graph import query as q

_SCALARS = (ir.AttributeType.INT, ir.AttributeType.FLOAT, ir.AttributeType.STRING)
_LISTS = (ir.AttributeType.INTS, ir.AttributeType.FLOATS)
_MOST_CACHED = 10_000
_cache: dict[Hashable, list[tuple[ir.DataType, list[q.Dim] | None]]] = {}


def infer_outputs(node: ir.Node, opset: int) -> None:
    """Set the types and shapes of a new node's outputs, unless an input's type is unknown."""
    if any(value.type is None for value in q.operands(node)):
        return
    key = _signature(node, opset)
    cached = _cache.get(key)
    if cached is not None:
        for value, (dtype, dims) in zip(node.outputs, cached, strict=True):
            value.type = ir.TensorType(dtype)
            value.shape = None if dims is None else ir.Shape(dims, frozen=True)
        return
    _infer_with_onnx(node, opset)
    tensors = [(x.type.dtype, q.dims(x)) for x in node.outputs if isinstance(x.type, ir.TensorType)]
    if key is not None and len(tensors) == len(node.outputs):
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        _cache[key] = tensors


def _readable(value: ir.Value) -> np.ndarray | None:
    """The data of an input that a rule may read, such as a Reshape's target."""
    return q.constant(value, limit=16)


def _signature(node: ir.Node, opset: int) -> Hashable:
    """Describe the node without its names. That is None unless it has only tensors and numbers."""
    parts: list[Hashable] = [q.kind(node), opset, len(node.outputs)]
    for name, attribute in node.attributes.items():
        if attribute.type not in _SCALARS + _LISTS:
            return None
        setting = tuple(attribute.value) if attribute.type in _LISTS else attribute.value
        parts.append((name, attribute.type, setting))
    for value in node.inputs:
        if value is None:
            parts.append(None)
            continue
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            return None
        dims, data = q.dims(value), _readable(value)
        content = None if data is None else (data.shape, data.tobytes())
        parts.append((value.dtype, None if dims is None else tuple(dims), content))
    return tuple(parts)


def _infer_with_onnx(node: ir.Node, opset: int) -> None:
    types, data = {}, {}
    for value in q.operands(node):
        assert value.type is not None
        types[q.name_of(value)] = proto = ir.serde.serialize_type(value.type)
        if value.shape is not None:  # without its denotations, which are not cached
            ir.serde.serialize_shape_into(proto, ir.Shape(value.shape.dims))
        small = _readable(value)
        if small is not None:
            data[q.name_of(value)] = onnx.numpy_helper.from_array(small)
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    found = onnx.shape_inference.infer_node_outputs(
        schema, ir.serde.serialize_node(node), types, data
    )
    for value in node.outputs:
        if value.name in found:
            value.type = ir.serde.deserialize_type_proto_for_type(found[value.name])
            value.shape = ir.serde.deserialize_type_proto_for_shape(found[value.name])
