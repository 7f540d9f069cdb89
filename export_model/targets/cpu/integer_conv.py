"""Run integer convolutions channels last, which is the only layout that their kernels have.

    QLinearConv(x)  ->  Transpose(QLinearConv<channels_last>(Transpose(x)))

The Transposes then cancel against those of the layers around it.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.graph.ops import MICROSOFT
from export_model.passes.base import NodePass


class IntegerConvLast(NodePass):
    name = "channels-last"

    def rewrite(self, node: ir.Node) -> bool:
        shape = q.dims(node.outputs[0])
        if q.kind(node) != "QLinearConv" or shape is None:
            return False
        b, last = Builder(node), (0, *range(2, len(shape)), 1)
        inputs = b.Transpose(node.inputs[0], perm=last), *node.inputs[1:]
        result = b.QLinearConv(*inputs, domain=MICROSOFT, channels_last=1, **q.attrs(node))
        typed_like(result, node.outputs[0], [shape[axis] for axis in last])
        replace(node.outputs[0], b.Transpose(result, perm=q.inverse(last)))
        return True
