"""Put each quantized layer directly between its pairs, where a runtime finds its integer kernel.

    MatMul(x, Transpose(DQ(W)))          ->  MatMul(x, DQ(Wt))
    Conv(MaxPool(Relu(DQ(x))), DQ(W))    ->  Conv(DQ(Q(MaxPool(Relu(DQ(x))))), DQ(W))
    BatchNorm(Conv(x, DQ(W)) / s + b)    ->  Conv(x, DQ(W), b'), if the scales cancel
    Conv(x, DQ(W), b)                    ->  Conv(x, DQ(W)) + b, if int32 cannot hold b
    MatMul(x, DQ(W)), for a float x      ->  MatMul(x, Cast(W) * scale)
    Conv(DQ(x), W), for a float W        ->  Conv(Clip(DQ(x)), W), with a Clip that cuts nothing

The third is how a Conv with a batch norm is trained for quantization. The last three keep
onnxruntime's optimizer from quantizing that bias, `x` or `W` on its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass
from export_model.passes.cleanup.fold_batch_norm import affine_step
from export_model.passes.quantized.queries import (
    LAYERS,
    TIE_TOLERANCE,
    Grid,
    integer_range,
    quantized_weight,
)

_KEEPING_VALUES = (*ops.VIEWS, "Expand", "MaxPool", "Relu", "Slice", "Transpose")
"""Each result is one of their input's values, or zero. So it has the same quantizer."""
_WITH_INTEGER_KERNELS = ("Add", "AveragePool", "Concat", "Mul")
_FEWEST_STEPS = 63
"""Rounding a bias moves some results by a step, which under 6 bits is too large a change."""
_ONE_UP_TO_ROUNDING = 1e-6


class CompleteQuantizedLayers(NodePass):
    name = "quantized-layers"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) == "Transpose":
            return _transpose_integers(node)
        if q.kind(node) in _WITH_INTEGER_KERNELS:
            sources = map(_source_of, q.operands(node))
            is_integer = all(sources) and _quantizer_after(node.outputs[0]) is not None
            return is_integer and _quantize_inputs_again(node)
        if q.kind(node) not in LAYERS:
            return False
        if q.is_weight(node.inputs[1]):
            return _keep_in_floats(node)
        changed, weight = _quantize_inputs_again(node), quantized_weight(node.inputs[1])
        if weight is None:
            return changed
        is_weight_only = q.made_by(node.inputs[0], "DequantizeLinear") is None
        if is_weight_only and q.kind(node) in ("Gemm", "MatMul"):
            return _dequantize_at_load(node, weight)
        if q.kind(node) == "MatMul":
            return _keep_bias_apart(node) | changed
        return _fold_shift(node) | _separate_bias(node) | changed


def _transpose_integers(node: ir.Node) -> bool:
    weight, perm = quantized_weight(node.inputs[0]), q.permutation(node)
    if weight is None or perm is None:
        return False
    b, axis = Builder(node), perm.index(q.attr(weight, "axis", 1) % len(perm))
    stored = q.stored(weight.inputs[0])
    assert stored is not None
    integers = b.const(np.ascontiguousarray(q.read(stored).transpose(perm)))
    replace(node.outputs[0], b.DequantizeLinear(integers, *weight.inputs[1:], axis=axis))
    return True


def _source_of(x: ir.Value) -> ir.Node | None:
    """Return the DequantizeLinear of an activation, if `x` holds only its values."""
    source = q.made_by(q.behind(x, *_KEEPING_VALUES), "DequantizeLinear")
    is_activation = source is not None and q.stored(source.inputs[0]) is None
    return source if is_activation and Grid.per_tensor(source) is not None else None


def _quantizer_after(result: ir.Value) -> ir.Node | None:
    while (activation := q.only_reader(result, "Clip", "Relu")) is not None:
        result = activation.outputs[0]
    return q.only_reader(result, "QuantizeLinear")


def _quantize_inputs_again(node: ir.Node) -> bool:
    changed = False
    for index, x in enumerate(node.inputs):
        source = None if x is None else _source_of(x)
        if x is None or source is None or source is x.producer():
            continue
        b, grid = Builder(node), source.inputs[1:]
        integers = b.QuantizeLinear(x, *grid)
        # The Clip changes nothing, but shows later passes how large the integers can be.
        limits = integer_range(q.operand(source, 0))
        if q.kind(node) in LAYERS and limits != integer_range(integers):
            integers = b.Clip(integers, *limits)
        node.replace_input_with(index, b.DequantizeLinear(integers, *grid))
        changed = True
    return changed


def _keep_in_floats(node: ir.Node) -> bool:
    x, largest = q.operand(node, 0), float(np.finfo(np.float32).max)
    if _source_of(x) is None:
        return False
    node.replace_input_with(0, Builder(node).Clip(x, -largest, largest))
    return True


def _dequantize_at_load(node: ir.Node, weight: ir.Node) -> bool:
    grid = Grid.of(weight)
    if grid is None:
        return False
    b, trailing = Builder(node), (q.rank(weight.outputs[0]) or 0) - 1 - q.attr(weight, "axis", 1)
    shape = (-1, *[1] * trailing) if grid.scale.ndim else ()
    values = b.cast(q.operand(weight, 0), q.FLOAT)
    if grid.zero_point.any():
        values = b.Sub(values, b.const(grid.zero_point.reshape(shape), q.FLOAT))
    node.replace_input_with(1, b.Mul(values, b.const(grid.scale.reshape(shape))))
    return True


def _column(node: ir.Node) -> tuple[int, ...] | None:
    """Return the shape in which a vector with one value for each output channel is broadcast."""
    dims = q.dims(node.outputs[0])
    if dims is None or not isinstance(dims[1], int) or q.attr(node, "beta", 1) != 1:
        return None
    return (1, dims[1], *[1] * (len(dims) - 2))


def _division_after(value: ir.Value, column: tuple[int, ...]) -> tuple[ir.Value, Any, Any] | None:
    division = q.only_reader(value, "Div")
    divisor = None if division is None else q.small_weight(division.inputs[1])
    if division is None or divisor is None or divisor.shape != column:
        return None
    return division.outputs[0], 1 / divisor.astype(float).ravel(), 0


def _fold_shift(node: ir.Node) -> bool:
    column, given, value = _column(node), q.optional(node, 2), node.outputs[0]
    bias = np.zeros(1) if given is None else q.small_weight(given)
    if column is None or bias is None or bias.ndim != 1:
        return False
    scale, found = np.ones(1), None
    with np.errstate(all="ignore"):
        while step := affine_step(value, column) or _division_after(value, column):
            value, scale, bias = step[0], scale * step[1], bias * step[1] + step[2]
            if np.allclose(scale, 1, rtol=_ONE_UP_TO_ROUNDING, atol=0):
                found = value, np.broadcast_to(bias, column[1])
    if found is None or not _suits_int32(node, *found):
        return False
    node.resize_inputs(3)
    node.replace_input_with(2, Builder(node).const(found[1], q.FLOAT))
    replace(found[0], node.outputs[0])
    return True


def _suits_int32(node: ir.Node, result: ir.Value, bias: np.ndarray) -> bool:
    """Tell whether the layer can have this bias in an integer kernel, or has no such kernel."""
    x, weight = (q.made_by(value, "DequantizeLinear") for value in node.inputs[:2])
    if x is None:
        return True
    quantizer = _quantizer_after(result)
    before, weights, after = Grid.per_tensor(x), Grid.of(weight), Grid.per_tensor(quantizer)
    if quantizer is None or after is None or before is None or weights is None:
        return node.op_type.startswith("Conv")  # the others' kernel can give floats
    low, high = integer_range((q.only_reader(quantizer.outputs[0], "Clip") or quantizer).outputs[0])
    unit = before.scale * weights.scale.astype(float)
    is_fine = high - low >= _FEWEST_STEPS and unit.max() <= TIE_TOLERANCE * after.scale
    largest = 2**30 * (unit if unit.size == bias.size else unit.min())
    return bool(is_fine and (np.abs(bias) < largest).all())


def _keep_bias_apart(node: ir.Node) -> bool:
    """Give a bias the product's rank, or onnxruntime would make a Gemm of the two, and round it."""
    add, rank = q.only_reader(node.outputs[0], "Add"), q.rank(node.outputs[0]) or 0
    given = None if add is None else q.other_operand(add, node.outputs[0])
    bias = q.small_weight(given)
    if add is None or bias is None or bias.ndim != 1 or rank < 3:
        return False
    if _suits_int32(node, add.outputs[0], bias):
        return False
    wider = Builder(add).const(bias.reshape(*[1] * (rank - 1), -1))
    add.replace_input_with(add.inputs.index(given), wider)
    return True


def _separate_bias(node: ir.Node) -> bool:
    column, bias, result = _column(node), q.small_weight(q.optional(node, 2)), node.outputs[0]
    if column is None or bias is None or bias.shape != (column[1],):
        return False
    if _suits_int32(node, result, bias):
        return False
    b = Builder(node)
    product = b.op(node.op_type, *node.inputs[:2], **q.attrs(node))
    replace(result, b.Add(product, b.const(bias.reshape(column))))
    return True
