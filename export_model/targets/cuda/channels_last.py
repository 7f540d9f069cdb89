"""Make convolutions and group norms channels-last, between Transposes that then cancel.

    Conv(x)  ->  Transpose(NhwcConv(Transpose(x), Transpose(W)))

It does not fire on a group norm that the CUDA kernel would refuse at run time, or get wrong.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.graph.composite_ops import GROUP_NORM
from export_model.graph.ops import KERNEL_TYPES, MICROSOFT
from export_model.passes.base import AlgorithmPass
from export_model.passes.layout.moves import group_norm_last
from export_model.passes.lowering.group_norm import channel_count
from export_model.targets.target import Algorithms

GROUP_NORMS = "group norms"
LARGEST_OFFSET = 16
"""The kernel loses 12 dB each time that the mean doubles. Here, about 95 dB are left."""


def offset(b: Builder, node: ir.Node) -> ir.Value | None:
    """For a group norm, how many standard deviations each group's mean is from zero."""
    if q.kind(node) != GROUP_NORM or group_norm_obstacle(node, {}):
        return None
    grouped = b.Reshape(b.cast(q.operand(node, 0), q.FLOAT), [0, q.attr(node, "groups"), -1])
    mean = b.ReduceMean(grouped, [-1])
    centred = b.Sub(grouped, mean)
    variance = b.ReduceMean(b.Mul(centred, centred), [-1])
    return b.Div(mean, b.Sqrt(b.Add(variance, float(q.attr(node, "epsilon")))))


def group_norm_obstacle(node: ir.Node, off_centre: Algorithms) -> str:
    if node.name in off_centre:
        return (
            "the kernel would lose the variance, since a group's mean is over "
            f"{LARGEST_OFFSET} standard deviations"
        )
    per_group = channel_count(node) // q.attr(node, "groups")
    if node.outputs[0].dtype not in KERNEL_TYPES or q.rank(q.operand(node, 0)) not in (3, 4):
        return "the kernel takes only fp32 and fp16 images"
    if not per_group or per_group % 2 or per_group > 512:
        return (
            "the kernel needs an even number of channels in a group, at most 512, and this has "
            f"{per_group}"
        )
    return ""


class ChannelsLast(AlgorithmPass):
    name = "channels-last"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) not in ("Conv", GROUP_NORM) or q.attr(node, "channels_last"):
            return False
        x, shape, b = q.operand(node, 0), q.dims(node.outputs[0]) or [], Builder(node)
        perm = (0, *range(2, len(shape)), 1)
        if node.op_type == "GroupNorm":
            if group_norm_obstacle(node, self._algorithms):
                return False
            result = group_norm_last(b, node, b.Transpose(x, perm=perm))
        elif len(shape) != 4 or x.dtype not in KERNEL_TYPES:
            return self.declined("convolutions", node, "NhwcConv takes only 2-D fp32 and fp16")
        elif not q.is_weight(node.inputs[1]):
            reason = "NhwcConv reads only a constant weight as channels-last"
            return self.declined("convolutions", node, reason)
        else:
            self.chose("convolutions", node, "NhwcConv")
            data = [b.Transpose(value, perm=perm) for value in node.inputs[:2]]
            result = b.NhwcConv(*data, q.optional(node, 2), domain=MICROSOFT, **q.attrs(node))
        typed_like(result, x, [shape[axis] for axis in perm])
        replace(node.outputs[0], b.Transpose(result, perm=q.inverse(perm)))
        return True
