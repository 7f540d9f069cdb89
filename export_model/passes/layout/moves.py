"""How an op works on permuted tensors: it ignores layout, needs its axes remapped, or blocks.

Throughout, a tensor that the graph now holds as `Transpose(x, perm)` is to be used as `x`. Its axis
`a` is then axis `perm[a]` of `x`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.graph.composite_ops import GROUP_NORM
from export_model.graph.ops import BROADCASTING, REDUCTIONS, UNARY

Perm = tuple[int, ...]
TO_CHANNELS_FIRST = ((0, 3, 1, 2), (0, 2, 1))
_AXES_INPUT = {"Slice": 3, "Pad": 3} | dict.fromkeys(REDUCTIONS, 1)


@dataclasses.dataclass(frozen=True)
class Movable:
    """A node that can work in any layout."""

    node: ir.Node
    data: range
    """The inputs that have the layout."""
    axes: list[int]
    """The axes that it names."""

    def output_perm(self, perm: Perm) -> Perm:
        """What `perm` becomes once a reduction has dropped its axes."""
        if self.node.op_type not in REDUCTIONS or q.attr(self.node, "keepdims", 1):
            return perm
        kept = [source for axis, source in enumerate(perm) if axis not in self.axes]
        return tuple(sorted(kept).index(source) for source in kept)


def movable(node: ir.Node, perm: Perm, also: Collection[str]) -> Movable | None:
    """Describe a node that can move across `perm`.

    `also` names the ops that count although a target may run them more slowly once moved: a nearest
    Resize, and a group norm or a 1x1 Conv that would become channels-last.
    """
    kind = q.kind(node)
    data = range(len(node.inputs)) if kind in BROADCASTING or kind == "Concat" else range(1)
    ranks = [q.rank(value) for value in q.operands(node)[: len(data)]]
    if not ranks or None in ranks:
        return None
    rank = max(r for r in ranks if r is not None)
    axes: list[int] | None = None
    if kind == "Cast" and ir.DataType.BFLOAT16 in (q.operand(node, 0).dtype, node.outputs[0].dtype):
        return None  # it must stay next to the layer that it gives a bf16 kernel
    if kind in UNARY or kind in BROADCASTING:
        axes = []
    elif kind in ("DequantizeLinear", "QuantizeLinear"):
        by_item = q.attr(node, "axis", 1) == 0 and perm[0] == 0
        axes = [] if q.rank(q.operand(node, 1)) == 0 or by_item else None
    elif kind in ("Concat", "Split"):
        axes = [q.attr(node, "axis", 0)]
    elif kind in _AXES_INPUT:
        axes = _named_axes(node, rank)
    elif kind in also and _can_change_layout(node, perm):
        axes = []
    if axes is None or rank != len(perm):
        return None
    return Movable(node, data, [axis % rank for axis in axes])


def _named_axes(node: ir.Node, rank: int) -> list[int] | None:
    given = q.optional(node, _AXES_INPUT[node.op_type])
    if given is not None:
        return q.integers(given) or None
    if node.op_type == "Slice":
        count = q.static_shape(q.operand(node, 1))
        return list(range(count[0])) if count else None
    return None if q.attr(node, "noop_with_empty_axes", 0) else list(range(rank))


def _can_change_layout(node: ir.Node, perm: Perm) -> bool:
    if q.kind(node) == GROUP_NORM:
        return perm in TO_CHANNELS_FIRST and not q.attr(node, "channels_last")
    if q.kind(node) == "Conv":
        return (
            perm in TO_CHANNELS_FIRST
            and set((q.static_shape(q.operand(node, 1)) or ())[2:]) == {1}
            and q.attr(node, "group", 1) == 1
            and set(q.attr(node, "strides", [1])) == {1}
            and not any(q.attr(node, "pads", []))
        )
    return (
        q.attr(node, "mode", "nearest") == "nearest"
        and q.attr(node, "axes") is None
        and q.attr(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
    )


def moves_only_unit_axes(dims: Sequence[q.Dim] | None, perm: Sequence[int]) -> bool:
    """Whether `Transpose(x, perm)` leaves the bytes of an `x` of this shape in order."""
    order = [axis for axis in perm if dims is None or dims[axis] != 1]
    return order == sorted(order)


def move(item: Movable, perm: Perm) -> None:
    """Replace the node by its equivalent in the other layout, between Transposes that undo that."""
    node, b, back = item.node, Builder(item.node), q.inverse(perm)
    inputs: list[Any] = list(node.inputs)
    for index in item.data:
        value = q.operand(node, index)
        dims = q.dims(value) or []
        if all(dim == 1 for dim in dims) and len(dims) < len(perm):
            continue
        if len(dims) < len(perm):
            value = b.Unsqueeze(value, list(range(len(perm) - len(dims))))
        inputs[index] = b.Transpose(value, perm=back)
    attributes, axes = q.attrs(node), [perm[axis] for axis in item.axes]
    if node.op_type in ("Concat", "Split"):
        attributes["axis"] = axes[0]
    elif node.op_type == "Pad" and q.optional(node, 3) is None:
        inputs[1] = b.Gather(inputs[1], [*back, *(axis + len(perm) for axis in back)])
    elif node.op_type in _AXES_INPUT:
        position = _AXES_INPUT[node.op_type]
        inputs += [None] * (position + 1 - len(inputs))
        inputs[position] = b.const(axes, inputs[1].dtype if node.op_type == "Slice" else q.INT64)
    elif node.op_type == "Resize":
        inputs[1:] = [None] + [
            None if x is None or q.static_shape(x) == (0,) else b.Gather(x, list(back))
            for x in inputs[2:]
        ]
    if q.kind(node) == GROUP_NORM:
        results: Sequence[ir.Value] = [group_norm_last(b, node, inputs[0])]
    elif node.op_type == "Conv":
        b.metadata[q.ROLE] = "conv"
        matmul = b.MatMul(inputs[0], b.Transpose(b.Flatten(inputs[1]), perm=(1, 0)))
        results = [matmul if q.optional(node, 2) is None else b.Add(matmul, inputs[2])]
    else:
        results = b.node(node.op_type, *inputs, outputs=len(node.outputs), **attributes).outputs
    restore = item.output_perm(perm)
    for old, new in zip(list(node.outputs), results, strict=True):
        shape = q.dims(old)
        if shape is not None:
            new.shape = ir.Shape([shape[axis] for axis in q.inverse(restore)])
        if node.graph is not None:
            replace(old, b.Transpose(new, perm=restore) if len(restore) > 1 else new)


def group_norm_last(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """The node's norm on a channels-last `x`. That variant of the op always has rank 4."""
    attributes: dict[str, Any] = q.attrs(node) | {"channels_last": 1, "domain": node.domain}
    rows = x if q.rank(x) == 4 else b.Unsqueeze(x, [1])
    twin = b.node("GroupNorm", rows, *node.inputs[1:], **attributes)
    twin.name = node.name  # it is the same layer, and plans go by name
    return twin.outputs[0] if rows is x else b.Squeeze(twin.outputs[0], [1])


def sink_below_reshape(node: ir.Node) -> bool:
    """Reshape(Transpose(x)) -> Transpose(Reshape(x)), if the axes it regroups are adjacent in x."""
    transpose = q.made_by(node.inputs[0], "Transpose") if q.kind(node) == "Reshape" else None
    if transpose is None or (perm := q.permutation(transpose)) is None:
        return False
    before, after = q.dims(transpose.outputs[0]), q.dims(node.outputs[0])
    if before is None or after is None:
        return False
    left, right, most = 0, 0, min(len(before), len(after)) - 1
    while left < most and q.same_dims([before[left]], [after[left]]):
        left += 1
    while left + right < most and q.same_dims([before[-1 - right]], [after[-1 - right]]):
        right += 1
    group = perm[left : len(perm) - right]
    if group != tuple(range(group[0], group[0] + len(group))):
        return False
    growth = len(after) - len(before)
    shifted = [axis + growth if axis > group[0] else axis for axis in perm]
    regrouped = range(group[0], group[0] + len(group) + growth)
    new_perm = [*shifted[:left], *regrouped, *shifted[len(perm) - right :]]
    b, x, order = Builder(node), q.operand(transpose, 0), q.inverse(new_perm)
    shape, target = [after[axis] for axis in order], q.integers(node.inputs[1])
    if target is not None and not q.attr(node, "allowzero"):
        # A 0 copies the size at its own position, which the permutation may change.
        sizes = [b.size(x, perm[axis]) if size == 0 else size for axis, size in enumerate(target)]
        reshaped = b.Reshape(x, b.vector(*(sizes[axis] for axis in order)))
    else:
        permuted = b.Gather(node.inputs[1], list(order))
        reshaped = b.Reshape(x, permuted, allowzero=q.attr(node, "allowzero"))
    reshaped.shape = ir.Shape(shape)
    replace(node.outputs[0], b.Transpose(reshaped, perm=new_perm))
    return True


def lift_above_flattening(node: ir.Node) -> bool:
    """Turn an image into tokens by Transpose then Reshape, and not the other way round."""
    reshape = q.made_by(node.inputs[0], "Reshape") if q.kind(node) == "Transpose" else None
    if reshape is None or q.permutation(node) != (0, 2, 1) or not q.only_reader(reshape.outputs[0]):
        return False
    image = q.operand(reshape, 0)
    before, after = q.dims(image) or [], q.dims(reshape.outputs[0]) or []
    if len(before) != 4 or not isinstance(before[1], int) or not q.same_dims(before[:2], after[:2]):
        return False
    b = Builder(node)
    replace(node.outputs[0], b.Reshape(b.Transpose(image, perm=(0, 2, 3, 1)), [0, -1, before[1]]))
    return True
