"""Split a linear layer's weights in place of its output.

    left, right = Split(x @ W + b)  ->  x @ W[:, :n] + b[:n],  x @ W[:, n:] + b[n:]

That saves copying the widest tensor of a gated feed-forward block. It does not fire on any axis but
the last, where something else reads the whole output, or before a kernel that can take it whole.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace_outputs
from export_model.graph.decoder import is_group_query_attention
from export_model.passes.base import NodePass


class SplitProjection(NodePass):
    name = "split-projection"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Split" or q.only_reader(whole := q.operand(node, 0)) is None:
            return False
        unbiased, bias = q.without_bias(whole)
        matmul = q.made_by(unbiased, "MatMul")
        if matmul is None or q.only_reader(unbiased) is None:
            return False
        if any(map(_reaches_cached_attention, node.outputs)):
            return False
        x, weight = q.operands(matmul)
        widths = [dim for dim in map(q.last_dim, node.outputs) if isinstance(dim, int)]
        on_last = q.attr(node, "axis", 0) in (-1, (q.rank(whole) or 0) - 1)
        is_linear = q.is_weight(weight) and q.rank(weight) == 2
        if not on_last or not is_linear or len(widths) != len(node.outputs):
            return False
        b, start, parts = Builder(node), 0, []
        b.metadata = dict(matmul.metadata_props)
        for width in widths:
            columns = [start], [start + width], [-1]
            part = b.MatMul(x, b.Slice(weight, *columns))
            parts.append(part if bias is None else b.Add(part, b.Slice(bias, *columns)))
            start += width
        replace_outputs(node, parts)
        return True


def _reaches_cached_attention(value: ir.Value) -> bool:
    while (reader := q.only_reader(value, *ops.VIEWS, "Transpose")) is not None:
        value = reader.outputs[0]
    return any(map(is_group_query_attention, value.consumers()))
