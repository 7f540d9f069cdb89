"""The figures that the summary sets side by side."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.flops import Count
from export_model.report import Stats


def describe_graph(model: ir.Model, count: Count) -> Stats:
    found = Counter(q.kind(node) for node in model.graph.all_nodes() if q.kind(node) != "Constant")
    return Stats(
        nodes=found.total(),
        transposes=found["Transpose"],
        weight_bytes=weight_bytes(model),
        ops=dict(found.most_common()),
        macs=count.macs(),
        uncounted=sorted(count.uncounted),
    )


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in map(q.stored, q.all_values(model)) if tensor is not None)
