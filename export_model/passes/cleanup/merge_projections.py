"""Make a decoder's queries, keys and values with one MatMul.

    x @ Wq + bq,  x @ Wk + bk,  x @ Wv + bv  ->  Split(x @ Concat(Wq, Wk, Wv) + Concat(bq, bk, bv))

For one token, each op's fixed cost counts, and an attention kernel can read the three in place.
It does not fire in other graphs, or on weights that something else reads, which would be copied.
Nor does it merge a router of experts, which must stay in fp32, with other layers.
Weights that are to keep a checkpoint's integers are merged only with others in the same groups.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.experts import router_nodes
from export_model.graph.analysis.prequantized import PrequantizedWeights
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass
from export_model.shapes.decoder import DecoderSpec


class MergeProjections(NodePass):
    name = "merge-projections"

    def __init__(self, prequantized: PrequantizedWeights | None = None) -> None:
        super().__init__()
        self._prequantized = prequantized

    def run(self, model: ir.Model) -> bool:
        self._routers = set(router_nodes(model.graph))
        return DecoderSpec.of(model.graph) is not None and super().run(model)

    def rewrite(self, node: ir.Node) -> bool:
        if not _is_projection(node):
            return False
        x = q.operand(node, 0)
        siblings = {each for each in x.consumers() if _is_projection(each) and each.inputs[0] is x}
        matmuls = [each for each in node.graph or () if each in siblings]
        if len(matmuls) != 3 or matmuls[0] is not node or self._routers & siblings:
            return False
        weights = [q.operand(each, 1) for each in matmuls]
        if len(set(map(self._groups_in_checkpoint, weights))) > 1:
            return False
        widths = [(q.static_shape(weight) or ())[1] for weight in weights]
        results, biases = zip(*map(_with_bias, matmuls, widths), strict=True)
        b = Builder(node)
        paths = [q.module_of(each) for each in matmuls]
        b.metadata[q.MODULE] = paths[0].rpartition(".")[0]
        packed = b.MatMul(x, b.Concat(*weights, axis=1))
        merged = packed.producer()
        assert merged is not None
        merged.name = f"{'+'.join(filter(None, paths))}#{merged.name}"  # for --keep-fp32 to match
        if any(bias.any() for bias in biases):
            packed = b.Add(packed, b.const(np.concatenate(biases), x.dtype))
        parts = b.node("Split", packed, widths, outputs=3, axis=-1).outputs
        for old, new in zip(results, parts, strict=True):
            replace(old, new)
        return True

    def _groups_in_checkpoint(self, weight: ir.Value) -> tuple[int, ...] | None:
        tensor = q.stored(weight)
        if tensor is None or self._prequantized is None or not self._prequantized.matrices:
            return None
        found = self._prequantized.find(q.read(tensor).T)
        return None if found is None else tuple(found.groups.tolist())


def _is_projection(node: ir.Node) -> bool:
    weight = node.inputs[1] if q.kind(node) == "MatMul" else None
    if weight is None or q.stored(weight) is None or q.rank(weight) != 2:
        return False
    return len(weight.uses()) == 1


def _with_bias(matmul: ir.Node, width: int) -> tuple[ir.Value, np.ndarray]:
    result = matmul.outputs[0]
    add = q.only_reader(result, "Add")
    bias = None if add is None else q.small_weight(q.other_operand(add, result))
    if add is None or bias is None or bias.shape != (width,):
        return result, np.zeros(width)
    return add.outputs[0], bias
