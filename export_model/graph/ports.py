"""The inputs and outputs of a graph."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from export_model.graph import query as q
from export_model.report import Port


def describe_ports(values: Sequence[ir.Value]) -> list[Port]:
    """Describe a graph's inputs or outputs. An input that has a default is left out."""
    return [
        Port(q.name_of(value), value.dtype.numpy().name if value.dtype else "object", q.dims(value))
        for value in values
        if not (value.is_graph_input() and value.is_initializer())
    ]
