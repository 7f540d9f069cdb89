"""How the inputs of each product go together on the calibration samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import as_input_types, in_standard_ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.precision.quantization.layers import Layer
from export_model.shapes.arrays import Arrays

_MOST_BYTES = 1 << 29
"""Of the matrices that are held at one time. The graph runs again for each further group."""


def input_moments(
    model: ir.Model, layers: Sequence[Layer], samples: Sequence[Arrays]
) -> Iterator[tuple[Layer, np.ndarray]]:
    """For each layer, [inputs, inputs]: the sum over all rows of each two inputs' product."""
    groups: list[list[Layer]] = []
    room = 0
    for layer in layers:
        if (size := 4 * layer.sites[0].weight.inputs ** 2) > room:
            groups, room = [*groups, []], _MOST_BYTES
        groups[-1].append(layer)
        room -= size
    for group in groups:
        probed, totals = _with_moments(model, group), [np.zeros((), np.float32)] * len(group)
        with IsolatedSession(probed, as_written=True) as session:
            for inputs in samples:
                outputs = session.run(as_input_types(inputs, model)).values()
                totals = [total + each for total, each in zip(totals, outputs, strict=True)]
        yield from zip(group, totals, strict=True)


def _with_moments(model: ir.Model, layers: Sequence[Layer]) -> ir.Model:
    copy = model.clone()
    begin_edit(copy)
    nodes = {node.name: node for node in copy.graph}
    copy.graph.outputs.clear()
    for layer in layers:
        parts = {}
        for site in layer.products:
            b, x = Builder(nodes[site.name]), q.operand(nodes[site.name], 0)
            if x not in parts:
                last = (0, *range(2, q.rank(x) or 0), 1)
                rows = b.Transpose(x, perm=last) if site.node.op_type == "Conv" else x
                rows = b.Reshape(rows, [-1, site.weight.inputs])
                parts[x] = b.Gemm(rows, rows, transA=1)
        copy.graph.outputs.append(Builder.at_end(copy.graph, "moments").Sum(*parts.values()))
    end_edit(copy)
    return in_standard_ops(copy)
