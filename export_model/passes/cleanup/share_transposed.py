"""Read a weight from another graph's file, where that holds it the other way round.

    MatMul(x, Wt)  ->  MatMul(x, Transpose(W)),  if the other graph has W

That is a decoder's output layer, which is tied to the table in its embedding graph. onnxruntime
folds the Transpose when it loads the model. It does not fire once quantization has made the
two differ.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.files import external_tensors, load_graph
from export_model.passes.base import NodePass
from export_model.passes.cleanup.fold_weights import lazy


class ShareTransposed(NodePass):
    name = "share-transposed"

    def __init__(self, other_graph: Path) -> None:
        super().__init__()
        self._other_graph = other_graph

    def run(self, model: ir.Model) -> bool:
        self._tables = [
            x for x in external_tensors(load_graph(self._other_graph)) if len(x.shape) == 2
        ]
        return super().run(model)

    def rewrite(self, node: ir.Node) -> bool:
        tensor = q.stored(q.operand(node, 1)) if q.kind(node) == "MatMul" else None
        if tensor is None or len(q.readers(weight := q.operand(node, 1))) != 1:
            return False
        shape = tuple(tensor.shape.numpy())[::-1]
        alike = (x for x in self._tables if (x.dtype, x.shape.numpy()) == (tensor.dtype, shape))
        if not any(np.array_equal(q.read(x), q.read(tensor).T) for x in alike):
            return False
        b = Builder(node)
        table = b.weight(lazy(np.transpose, [tensor], tensor.dtype, shape))
        node.replace_input_with(1, typed_like(b.Transpose(table, perm=[1, 0]), weight))
        return True
