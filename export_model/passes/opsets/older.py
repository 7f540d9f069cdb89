"""Rewrite one node for an older opset.

Each rule edits the node in place, or replaces it. What it cannot rewrite it leaves, for the check
of the result to refuse.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.workarounds import pad_every_axis

Rule = Callable[[Builder, ir.Node], object]


def set_attributes(node: ir.Node, **attributes: object) -> None:
    node.attributes.update({x.name: x for x in ir.convenience.convert_attributes(attributes)})  # type: ignore[arg-type]


def _dft_axis_as_attribute(b: Builder, node: ir.Node) -> None:
    axis = -2 if q.optional(node, 2) is None else q.scalar(node.inputs[2])
    if axis is not None and (rank := q.rank(q.operand(node, 0))):
        set_attributes(node, axis=int(axis) % rank)
        node.resize_inputs(1 if q.optional(node, 1) is None else 2)


def _rename_grid_sample_mode(b: Builder, node: ir.Node) -> None:
    mode = q.attr(node, "mode", "linear")
    set_attributes(node, mode=mode if mode == "nearest" else f"bi{mode}")


def _reduce_bools_as_numbers(b: Builder, node: ir.Node) -> None:
    if q.operand(node, 0).dtype == q.BOOL:
        numbers = b.cast(q.operand(node, 0), ir.DataType.INT32)
        reduced = b.op(node.op_type, numbers, *node.inputs[1:], **q.attrs(node))
        replace(node.outputs[0], b.Greater(reduced, 0))  # of no elements, too


def _is_inf_in_fp32(b: Builder, node: ir.Node) -> None:
    if q.operand(node, 0).dtype == q.FLOAT16:
        node.replace_input_with(0, b.cast(q.operand(node, 0), q.FLOAT))


def _no_dilations(b: Builder, node: ir.Node) -> None:
    if set(q.attr(node, "dilations", ())) == {1}:
        del node.attributes["dilations"]


def _wrap_by_gather(b: Builder, node: ir.Node) -> None:
    x, pads = q.operand(node, 0), q.integers(node.inputs[1])
    if q.attr(node, "mode") != "wrap" or pads is None or q.optional(node, 3) is not None:
        return
    half = len(pads) // 2
    for axis, (before, after) in enumerate(zip(pads[:half], pads[half:], strict=True)):
        if min(before, after) < 0:  # it cuts first, and wraps what is left
            x = b.Slice(x, [max(-before, 0)], [after if after < 0 else 2**62], [axis])
        if max(before, after) > 0:
            size = b.Squeeze(b.Shape(x, start=axis, end=axis + 1))
            indices = b.Range(-max(before, 0), b.Add(size, max(after, 0)), 1)
            x = b.Gather(x, b.Mod(indices, size), axis=axis)
    replace(node.outputs[0], x)


def _axes_as_attribute(b: Builder, node: ir.Node) -> None:
    axes = [] if q.optional(node, 1) is None else q.integers(node.inputs[1])
    if axes is not None:
        node.resize_inputs(1)
        if axes:
            node.attributes.pop("noop_with_empty_axes", None)
            set_attributes(node, axes=axes)


def _split_sizes_as_input(b: Builder, node: ir.Node) -> None:
    """Replace `num_outputs` by sizes. All but the last are ceil(size / num_outputs)."""
    x, count = q.operand(node, 0), q.attr(node, "num_outputs")
    if count is not None and q.dims(x) is not None:
        size = b.vector(b.size(x, q.attr(node, "axis", 0)))
        share = b.Div(b.Add(size, count - 1), count)
        node.resize_inputs(2)
        last = b.Sub(size, b.Mul(share, count - 1))
        node.replace_input_with(1, b.Concat(*[share] * (count - 1), last, axis=0))
        del node.attributes["num_outputs"]


def _bitwise_and_as_mod(b: Builder, node: ir.Node) -> None:
    """x & (2**n - 1) -> x % 2**n, as unpacking weights of 10 or 12 bits needs."""
    x, mask = q.operand(node, 0), int(q.scalar(node.inputs[1]) or 0)
    if x.dtype == ir.DataType.UINT8 and 0 < mask < 255 and not mask & (mask + 1):
        replace(node.outputs[0], b.Mod(x, mask + 1))


def _resize_every_axis(b: Builder, node: ir.Node) -> None:
    x, axes = q.operand(node, 0), q.attr(node, "axes")
    if axes is None or q.optional(node, 1) is not None or (rank := q.rank(x)) is None:
        return
    index = 2 if q.optional(node, 3) is None else 3
    unchanged = b.const(np.ones(rank, np.float32)) if index == 2 else b.Shape(x)
    node.replace_input_with(index, b.ScatterElements(unchanged, list(axes), node.inputs[index]))
    del node.attributes["axes"]


RULES: dict[int, dict[str, Rule]] = {
    20: {
        "DFT": _dft_axis_as_attribute,
        "GridSample": _rename_grid_sample_mode,
        "IsInf": _is_inf_in_fp32,
        "ReduceMax": _reduce_bools_as_numbers,
        "ReduceMin": _reduce_bools_as_numbers,
    },
    19: {"AveragePool": _no_dilations, "Pad": _wrap_by_gather},
    18: {
        "BitwiseAnd": _bitwise_and_as_mod,
        "LpPool": _no_dilations,
        "Pad": lambda b, node: pad_every_axis(node),
        "Resize": _resize_every_axis,
        "Split": _split_sizes_as_input,
        **dict.fromkeys(ops.REDUCTIONS - {"ReduceSum"}, _axes_as_attribute),
    },
}
"""For each opset and op type, the rule that rewrites a node for the opset before."""
