"""The inputs and outputs of a graph."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from export_model.graph import query as q
from export_model.report import Port
from export_model.shapes.arrays import Arrays


def describe_ports(values: Sequence[ir.Value]) -> list[Port]:
    """Describe a graph's inputs or outputs. An input that has a default is left out."""
    return [
        Port(q.name_of(value), value.dtype.numpy().name if value.dtype else "object", q.dims(value))
        for value in values
        if not (value.is_graph_input() and value.is_initializer())
    ]


def as_input_types(inputs: Arrays, model: ir.Model) -> Arrays:
    """Cast the inputs to the graph's types, which --fp16-io makes unlike the source model's."""
    types = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype}
    return {name: x.astype(types.get(name, x.dtype), copy=False) for name, x in inputs.items()}
