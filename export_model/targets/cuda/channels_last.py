"""Make convolutions and group norms channels-last, between Transposes that then cancel.

    Conv(x)  ->  Transpose(NhwcConv(Transpose(x), Transpose(W)))

It does not fire on a group norm that the CUDA kernel would refuse at run time.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.graph.ops import MICROSOFT
from export_model.graph.whole_ops import GROUP_NORM
from export_model.passes.base import NodePass
from export_model.passes.layout.moves import group_norm_last
from export_model.passes.lowering.group_norm import channel_count

GROUP_NORMS = "group norms"
KERNEL_TYPES = (q.FLOAT, q.FLOAT16)


def group_norm_obstacle(node: ir.Node) -> str:
    per_group = channel_count(node) // q.attr(node, "groups")
    if node.outputs[0].dtype not in KERNEL_TYPES or q.rank(q.operand(node, 0)) not in (3, 4):
        return "the kernel takes only fp32 and fp16 images"
    if not per_group or per_group % 2 or per_group > 512:
        return (
            "the kernel needs an even number of channels in a group, at most 512, and this has "
            f"{per_group}"
        )
    return ""


class ChannelsLast(NodePass):
    name = "channels-last"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) not in ("Conv", GROUP_NORM) or q.attr(node, "channels_last"):
            return False
        x, shape, b = q.operand(node, 0), q.dims(node.outputs[0]) or [], Builder(node)
        perm = (0, *range(2, len(shape)), 1)
        if node.op_type == "GroupNorm":
            if group_norm_obstacle(node):
                return False
            result = group_norm_last(b, node, b.Transpose(x, perm=perm))
        elif len(shape) != 4 or x.dtype not in KERNEL_TYPES:
            return self.declined("convolutions", node, "NhwcConv takes only 2-D fp32 and fp16")
        else:
            self.chose("convolutions", node, "NhwcConv")
            data = [b.Transpose(value, perm=perm) for value in node.inputs[:2]]
            result = b.NhwcConv(*data, q.optional(node, 2), domain=MICROSOFT, **q.attrs(node))
        typed_like(result, x, [shape[axis] for axis in perm])
        replace(node.outputs[0], b.Transpose(result, perm=q.inverse(perm)))
        return True
