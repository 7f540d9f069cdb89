"""The inputs and outputs of a graph."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.protos import map_type
from export_model.report import Port
from export_model.shapes.arrays import Arrays
from export_model.shapes.containers import MAP, OPTIONAL, SEQUENCE


def describe_ports(values: Sequence[ir.Value]) -> list[Port]:
    """Describe a graph's inputs or outputs. An input that has a default is left out."""
    return [
        _describe(value)
        for value in values
        if not (value.is_graph_input() and value.is_initializer())
    ]


def _describe(value: ir.Value) -> Port:
    name, proto = q.name_of(value), map_type(value)
    if isinstance(value.type, ir.SequenceType | ir.OptionalType):
        proto = ir.serde.serialize_type(value.type)
    if proto is not None:
        return Port(name, _type_name(proto), None)
    return Port(name, value.dtype.numpy().name if value.dtype else "object", q.dims(value))


def _type_name(proto: onnx.TypeProto) -> str:
    """Name a type as in "seq(map(int64, float32))"."""
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"{SEQUENCE}{_type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"{OPTIONAL}{_type_name(proto.optional_type.elem_type)})"
        case "map_type":
            keys = ir.DataType(proto.map_type.key_type).numpy().name
            return f"{MAP}{keys}, {_type_name(proto.map_type.value_type)})"
    return ir.DataType(proto.tensor_type.elem_type).numpy().name


def as_input_types(inputs: Arrays, model: ir.Model) -> Arrays:
    """Cast the inputs to the graph's types, which --fp16-io makes unlike the source model's."""
    tensors = (x for x in model.graph.inputs if isinstance(x.type, ir.TensorType))
    types = {value.name: value.dtype.numpy() for value in tensors if value.dtype}
    return {name: x.astype(types.get(name, x.dtype), copy=False) for name, x in inputs.items()}
