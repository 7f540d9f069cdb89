"""Between protobuf and onnx-ir, which has no sparse tensors and no maps.

A sparse weight becomes the nodes that scatter its values into zeros. So the file stays as small,
and onnxruntime makes the weight dense when it loads, as it did before.
A map has no type in onnx-ir. That of an input or output waits in the value's metadata.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

_MAP_TYPE = "export_model.map_type"
_FIRST_WITH_SCATTER_ELEMENTS = 11


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Read a model, which is edited on the way."""
    for opset in proto.opset_import:
        if opset.domain == "ai.onnx":  # another name for the standard ops
            opset.domain = ""
    version = max((x.version for x in proto.opset_import if not x.domain), default=0)
    for graph in _graphs(proto.graph):
        _scatter_sparse_weights(graph, version)
        for value in (*graph.input, *graph.output, *graph.value_info):
            if _has_map(value.type):
                value.metadata_props.add(key=_MAP_TYPE, value=value.type.SerializeToString().hex())
                value.ClearField("type")
    return ir.from_proto(proto)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    for graph in _graphs(proto.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            for entry in [x for x in value.metadata_props if x.key == _MAP_TYPE]:
                value.type.ParseFromString(bytes.fromhex(entry.value))
                value.metadata_props.remove(entry)
    return proto


def map_type(value: ir.Value) -> onnx.TypeProto | None:
    """Return the type of a value that is a map, or holds maps."""
    text = value.metadata_props.get(_MAP_TYPE)
    return None if text is None else onnx.TypeProto.FromString(bytes.fromhex(text))


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _graphs(attribute.g)


def _has_map(proto: onnx.TypeProto) -> bool:
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _has_map(getattr(proto, kind).elem_type)
    return kind == "map_type"


def _scatter_sparse_weights(graph: onnx.GraphProto, opset: int) -> None:
    weights = {sparse.values.name: sparse for sparse in graph.sparse_initializer}
    for node in [x for x in graph.node if x.op_type == "Constant" and x.attribute]:
        if node.attribute[0].name == "sparse_value":
            weights[node.output[0]] = node.attribute[0].sparse_tensor
            graph.node.remove(node)
    for name, sparse in weights.items():
        for node in reversed(_scatter(graph, name, sparse, opset)):
            graph.node.insert(0, node)
    for default in [value for value in graph.input if value.name in weights]:
        graph.input.remove(default)
    graph.ClearField("sparse_initializer")


def _scatter(
    graph: onnx.GraphProto, name: str, sparse: onnx.SparseTensorProto, opset: int
) -> list[onnx.NodeProto]:
    """Add the parts of a sparse weight to the graph, and return the nodes that compute it."""
    values, indices, size, shape, zeros, flat = (
        f"{name}/{part}" for part in ("values", "indices", "size", "shape", "zeros", "flat")
    )
    positions = numpy_helper.to_array(sparse.indices).astype(np.int64)
    if positions.ndim == 2:
        positions = np.ravel_multi_index(tuple(positions.T), tuple(sparse.dims))
    graph.initializer.append(sparse.values)
    graph.initializer[-1].name = values
    for part, data in (
        (indices, positions),
        (size, [math.prod(sparse.dims)]),
        (shape, sparse.dims),
    ):
        graph.initializer.append(numpy_helper.from_array(np.array(data, np.int64), part))
    zero = helper.make_tensor("zero", sparse.values.data_type, [1], [0])
    scatter = "Scatter" if opset < _FIRST_WITH_SCATTER_ELEMENTS else "ScatterElements"
    return [
        helper.make_node("ConstantOfShape", [size], [zeros], value=zero),
        helper.make_node(scatter, [zeros, indices, values], [flat]),
        helper.make_node("Reshape", [flat, shape], [name]),
    ]
