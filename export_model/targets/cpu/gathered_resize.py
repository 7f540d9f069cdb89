"""Resize a channels-last image by copying whole pixels and rows.

    Resize(x, nearest)  ->  Gather(Gather(x, columns), rows)

In that layout onnxruntime's Resize copies one value at a time. The indices come from the same
Resize on 0, 1, 2 and so on, so they are rounded alike. It does not fire if another axis changes.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass

_USUAL = {"mode": "nearest", "axes": None, "keep_aspect_ratio_policy": "stretch"}


class GatherResizes(NodePass):
    name = "resize-by-gather"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Resize" or not _only_repeats_pixels(node):
            return False
        b, x = Builder(node), q.operand(node, 0)
        position = 2 if q.optional(node, 3) is None else 3
        for axis in (2, 1):
            places = b.cast(
                b.Range(b.const(0), b.size(q.operand(node, 0), axis), b.const(1)), q.FLOAT
            )
            wanted = b.Gather(node.inputs[position], [axis])
            places = b.Resize(places, *[None] * (position - 1), wanted, **q.attrs(node))
            x = b.Gather(x, b.cast(places, q.INT64), axis=axis)
        replace(node.outputs[0], x)
        return True


def _only_repeats_pixels(node: ir.Node) -> bool:
    before, after = q.dims(q.operand(node, 0)), q.dims(node.outputs[0])
    crops = q.attr(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or any(q.attr(node, name, usual) != usual for name, usual in _USUAL.items()):
        return False
    if before is None or after is None or len(before) != 4:
        return False
    if q.optional(node, 3) is not None:
        return q.same_dims(before[::3], after[::3])
    scales = q.constant(node.inputs[2])
    return scales is not None and list(scales[::3]) == [1, 1]
