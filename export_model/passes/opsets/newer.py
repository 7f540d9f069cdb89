"""Rewrite one node for the opset after its own, up to 20, so that onnxruntime computes the same.

An op that has no rule means the same there, or is one that we do not know. onnx's converter refuses
a whole graph for one such op, and for some that onnxruntime still runs.
"""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from export_model.errors import InputError
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, replace_outputs
from export_model.passes.opsets.older import Rule, set_attributes

_END = 2**63 - 1


def _take(node: ir.Node, name: str, default: object = None) -> object:
    """Remove an attribute, and return its value."""
    found = node.attributes.pop(name, None)
    return default if found is None else found.value


def _set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    if value is not None or index < len(node.inputs):
        node.resize_inputs(max(index + 1, len(node.inputs)))
        node.replace_input_with(index, value)


def _like_input(b: Builder, node: ir.Node, data: object) -> ir.Value:
    """Return a constant of the first input's type, which may not be known yet."""
    return b.CastLike(b.const(data, q.FLOAT), q.operand(node, 0))


def _as_inputs(*names: str) -> Rule:
    """Return the rule for integer attributes that became the inputs after the first."""

    def rule(b: Builder, node: ir.Node) -> None:
        for index, name in enumerate(names, 1):
            if (given := _take(node, name)) is not None and np.size(given):  # type: ignore[arg-type]
                _set_input(node, index, b.const(np.ravel(given), q.INT64))  # type: ignore[call-overload]

    return rule


def _renamed(op_type: str) -> Rule:
    return lambda b, node: setattr(node, "op_type", op_type)


def _norm_of_each_position(b: Builder, node: ir.Node) -> None:
    """With `spatial=0`, a BatchNormalization has statistics for each position too."""
    if not _take(node, "spatial", 1):
        x, gamma, beta, mean, variance = q.operands(node)
        deviation = b.Sqrt(b.Add(variance, _like_input(b, node, q.attr(node, "epsilon", 1e-5))))
        replace(node.outputs[0], b.Add(b.Mul(b.Sub(x, mean), b.Div(gamma, deviation)), beta))


def _training_as_attribute(b: Builder, node: ir.Node) -> None:
    """A BatchNormalization with further outputs used the statistics of its batch."""
    if any(value.uses() or value.is_graph_output() for value in node.outputs[3:]):
        raise InputError(
            f"The graph reads the saved mean or variance of '{node.name}', which no "
            "BatchNormalization since opset 14 gives.",
            "Export the model for inference.",
        )
    if len(node.outputs) > 1:
        node.resize_outputs(3)
        set_attributes(node, training_mode=1)


def _norm_by_axes(b: Builder, node: ir.Node) -> None:
    x, axes = q.operand(node, 0), [0, 1, 2, 3] if _take(node, "across_channels") else [0, 2, 3]
    if _take(node, "normalize_variance", 1):
        set_attributes(node, axes=axes)
    else:
        replace(node.outputs[0], b.Sub(x, b.ReduceMean(x, axes)))


def _scan_each_item(b: Builder, node: ir.Node) -> None:
    """The first Scan had a batch axis, and could stop early. It padded its results with zeros."""
    lengths, *given = node.inputs
    count, directions = q.attr(node, "num_scan_inputs"), q.attr(node, "directions")
    body, states = _take(node, "body"), len(given) - count

    def step(inner: Builder, *items: ir.Value) -> list[ir.Value]:
        start, whole = items[:states], items[states : len(given)]
        length = None if lengths is None else inner.Reshape(items[-1], [1])
        parts = whole if length is None else [inner.Slice(x, [0], length, [0]) for x in whole]
        attributes = {"body": body, "num_scan_inputs": count, "scan_input_directions": directions}
        scan = inner.node("Scan", *start, *parts, outputs=len(node.outputs), **attributes)
        ends, stacked = scan.outputs[:states], scan.outputs[states:]
        if length is not None:
            pads = inner.Concat([0], inner.Sub(inner.Shape(whole[0], end=1), length), axis=0)
            stacked = [inner.Pad(x, pads, None, [0]) for x in stacked]
        return [*ends, *stacked]

    replace_outputs(node, b.scan(step, *filter(None, [*given, lengths])))


def _scales_as_input(b: Builder, node: ir.Node) -> None:
    _set_input(node, 1, b.const(_take(node, "scales"), q.FLOAT))


def _asymmetric_resize(b: Builder, node: ir.Node) -> None:
    """To the nearest pixel, Upsample and the first Resize round down to enlarge, up to shrink."""
    (x, scales), mode = q.operands(node), q.attr(node, "mode", "nearest").lower()
    resize = functools.partial(b.Resize, mode=mode, coordinate_transformation_mode="asymmetric")
    known = q.constant(scales)
    if mode != "nearest":
        result = resize(x, None, scales)
    elif node.op_type == "Upsample" or (known is not None and known.min() >= 1):
        result = resize(x, None, scales, nearest_mode="floor")
    else:
        smaller = resize(x, None, b.Min(scales, np.float32(1)), nearest_mode="ceil")
        result = resize(smaller, None, b.Max(scales, np.float32(1)), nearest_mode="floor")
    replace(node.outputs[0], result)


def _resize_without_empty_inputs(b: Builder, node: ir.Node) -> None:
    for index in range(1, len(node.inputs)):
        if (data := q.constant(node.inputs[index])) is not None and not data.size:
            node.replace_input_with(index, None)
    if q.optional(node, 3) is not None and q.stored(node.inputs[2]) is None:
        node.replace_input_with(2, None)
    # floor((i + 0.5) / scale) is the integer nearest to (i + 0.5) / scale - 0.5.
    settings = [q.attr(node, x) for x in ("coordinate_transformation_mode", "nearest_mode")]
    is_nearest = q.attr(node, "mode", "nearest") == "nearest"
    if is_nearest and settings == ["tf_half_pixel_for_nn", "floor"]:
        set_attributes(
            node, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil"
        )


def _bounds_as_inputs(b: Builder, node: ir.Node) -> None:
    for index, name in enumerate(("min", "max"), 1):
        if (bound := _take(node, name)) is not None:
            _set_input(node, index, _like_input(b, node, bound))


def _pads_as_inputs(b: Builder, node: ir.Node) -> None:
    _as_inputs("pads")(b, node)
    if value := _take(node, "value"):
        _set_input(node, 2, _like_input(b, node, value))


def _no_dropout(b: Builder, node: ir.Node, mask_type: ir.DataType | None = None) -> None:
    """It had no training mode, and onnxruntime gives zeros for its mask."""
    x = q.operand(node, 0)
    zeros = b.ConstantOfShape(b.Shape(x))
    mask = b.CastLike(zeros, x) if mask_type is None else b.cast(zeros, mask_type)
    replace_outputs(node, [b.Identity(x), mask][: len(node.outputs)])


def _on_flattened_axes(b: Builder, node: ir.Node) -> None:
    """A Softmax took all the axes from `axis` on as one. Needless views are removed later."""
    x, axis = q.operand(node, 0), q.attr(node, "axis", 1)
    if axis != -1:
        flat = b.op(node.op_type, b.Flatten(x, axis=axis), axis=-1)
        replace(node.outputs[0], b.Reshape(flat, b.Shape(x), allowzero=1))


def _count_of_parts(b: Builder, node: ir.Node) -> None:
    if q.optional(node, 1) is None:
        set_attributes(node, num_outputs=len(node.outputs))


def _rename_grid_sample_mode(b: Builder, node: ir.Node) -> None:
    set_attributes(node, mode=q.attr(node, "mode", "bilinear").removeprefix("bi"))


def _scaled(op_type: str) -> Rule:
    """Return the rule for `alpha * op(beta * x)`."""

    def rule(b: Builder, node: ir.Node) -> None:
        alpha, beta = (_like_input(b, node, q.attr(node, name, 1)) for name in ("alpha", "beta"))
        replace(node.outputs[0], b.Mul(b.op(op_type, b.Mul(node.inputs[0], beta)), alpha))

    return rule


def _affine(b: Builder, node: ir.Node) -> None:
    scale, shift = q.attr(node, "alpha", q.attr(node, "scale", 1)), q.attr(node, "beta", 0)
    if (bias := q.attr(node, "bias")) is not None:
        shift = np.reshape(bias, (-1, 1, 1))
    scaled = b.Mul(node.inputs[0], _like_input(b, node, scale))
    replace(node.outputs[0], b.Add(scaled, _like_input(b, node, shift)))


def _crop(b: Builder, node: ir.Node) -> None:
    left, top, right, bottom = q.attr(node, "border")
    size = q.attr(node, "scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or _END, -right or _END]
    replace(node.outputs[0], b.Slice(node.inputs[0], [top, left], ends, [2, 3]))


RULES: dict[int, dict[str, Rule]] = {
    5: {"Reshape": _as_inputs("shape")},
    9: {
        "BatchNormalization": _norm_of_each_position,
        "MeanVarianceNormalization": _norm_by_axes,
        "Scan": _scan_each_item,
        "Upsample": _scales_as_input,
    },
    10: {
        "Dropout": _no_dropout,
        "Slice": _as_inputs("starts", "ends", "axes"),
        "TopK": _as_inputs("k"),
        "Upsample": _asymmetric_resize,
        # The standard has dropped these experimental ops.
        **dict.fromkeys(("Affine", "ImageScaler", "Scale"), _affine),
        "Crop": _crop,
        "DynamicSlice": _renamed("Slice"),
        "ParametricSoftplus": _scaled("Softplus"),
        "ScaledTanh": _scaled("Tanh"),
    },
    11: {
        "Clip": _bounds_as_inputs,
        "Pad": _pads_as_inputs,
        "Resize": _asymmetric_resize,
        "Scatter": _renamed("ScatterElements"),
    },
    12: {"Dropout": functools.partial(_no_dropout, mask_type=q.BOOL)},
    13: {
        "Resize": _resize_without_empty_inputs,
        "Split": _as_inputs("split"),
        **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), _as_inputs("axes")),
        **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _on_flattened_axes),
    },
    14: {"BatchNormalization": _training_as_attribute},
    16: {
        "RoiAlign": lambda b, node: set_attributes(
            node, coordinate_transformation_mode="output_half_pixel"
        )
    },
    18: {
        "Split": _count_of_parts,
        **dict.fromkeys(ops.REDUCTIONS - {"ReduceSum"}, _as_inputs("axes")),
    },
    20: {
        "DFT": lambda b, node: _set_input(node, 2, b.const(_take(node, "axis", 1), q.INT64)),
        "GridSample": _rename_grid_sample_mode,
    },
}
"""For each opset and op type, the rule that rewrites a node of the opset before.

The nodes that a rule adds are of opset 20.
"""
