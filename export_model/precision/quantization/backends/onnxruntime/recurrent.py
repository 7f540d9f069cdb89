"""LSTM, GRU and RNN layers on integers, in two ways.

- `DYNAMIC_QUANTIZE_LSTM` is onnxruntime's op of that name. It has one scale for its whole input,
  and one for each step's hidden states, so a Scan gives it one item of the batch at a time.
- `MATMUL_INTEGER_SCAN` is in standard ops, with a scale for each token: one MatMulInteger for the
  inputs of all time steps, and one in a Scan over them. Each step runs about 20 ops, so only a wide
  layer gains.

Both use the kernels of MatMulInteger, so their weights are scaled to avoid the same saturation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.ops import MICROSOFT
from export_model.precision.quantization.backends.input_ranges import InputRange, range_top
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.layers import Layer, LayerNode, Weight, is_normalized
from export_model.precision.quantization.weights import WeightStore
from export_model.providers.processors import Processor
from export_model.shapes.axes import Shapes

DYNAMIC_QUANTIZE_LSTM = QuantizationConfig(integer=True, smooth=False)
MATMUL_INTEGER_SCAN = QuantizationConfig(integer=True, smooth=False, per_token=True)

_BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = range(3, 8)
"""Positions among the inputs of the standard ops, and of DynamicQuantizeLSTM."""
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_UNKNOWN_STEPS = 64
_KERNEL_STEP_SECONDS, _ITEM_SECONDS, _SCAN_STEP_SECONDS = 1e-6, 12e-6, 18e-6
"""Overheads, measured on Zen 3: of a step in a kernel, and of a Scan's item or step."""


def integer_configs(layer: Layer) -> list[QuantizationConfig]:
    """List the integer configs that can compute all of a recurrent layer's nodes."""
    nodes = [member.node for member in layer.members]
    has_both_weights = all(len(member.weights) == 2 for member in layer.members)
    if not has_both_weights or any(q.attr(node, "layout") for node in nodes):
        return []
    configs = []
    if all(node.op_type == "LSTM" and _steps_can_share_a_scale(node) for node in nodes):
        configs.append(DYNAMIC_QUANTIZE_LSTM)
    if all(map(_has_usual_cell, nodes)):
        configs.append(MATMUL_INTEGER_SCAN)
    return configs


def _steps_can_share_a_scale(node: ir.Node) -> bool:
    """Tell whether no step's input can be far larger than the others', as a click in audio is."""
    x = q.operand(node, 0)
    source = q.behind(x, "Cast", "Identity", "Transpose", *ops.VIEWS)
    lookup = q.made_by(source, "Gather")
    return (
        (q.dims(x) or [])[:1] == [1]
        or is_normalized(source)
        or q.made_by(source, "GRU", "LSTM", "Sigmoid", "Tanh") is not None
        or (lookup is not None and q.is_weight(lookup.inputs[0]))
    )


def _has_usual_cell(node: ir.Node) -> bool:
    """Tell whether the node computes what PyTorch's layer of that name does."""
    usual = _ACTIVATIONS[node.op_type] * _directions(node)
    activations, bias = list(q.attr(node, "activations", usual)), q.optional(node, _BIAS)
    return (
        (activations == usual or (node.op_type == "RNN" and set(activations) == {"Relu"}))
        and (node.op_type != "GRU" or bool(q.attr(node, "linear_before_reset")))
        and (bias is None or q.small_weight(q.behind(bias, "Cast")) is not None)
        and q.attr(node, "clip") is None
        and not q.attr(node, "input_forget")
        and q.optional(node, _PEEPHOLES) is None
    )


def _directions(node: ir.Node) -> int:
    return 2 if q.attr(node, "direction") == "bidirectional" else 1


def _has_one_item(node: ir.Node) -> bool:
    batched = filter(None, (node.inputs[0], q.optional(node, _HIDDEN)))
    return any((q.dims(value) or [])[1:2] == [1] for value in batched)


def seconds(layer: Layer, config: QuantizationConfig, shapes: Shapes, rates: Processor) -> float:
    """Predict a layer's time."""
    return sum(_node_seconds(member, config, shapes, rates) for member in layer.members)


def _node_seconds(
    member: LayerNode, config: QuantizationConfig, shapes: Shapes, rates: Processor
) -> float:
    """Each step reads all the recurrent weights, however few its items."""
    steps, items = shapes.get(q.name_of(member.input), (_UNKNOWN_STEPS, 1))[:2]
    directions, gates = _directions(member.node), member.weight.outputs
    once, each_step = member.weights[0].tensor.size, member.weights[-1].tensor.size
    weights = once + steps * each_step
    # These count elementwise passes over the gates.
    passes, rate, seconds = 2, rates.int8_mac_rate, directions * steps * _KERNEL_STEP_SECONDS
    if not config.integer:
        rate, seconds = rates.fp32_mac_rate, seconds + 4 * weights / rates.weight_bandwidth
    elif config == DYNAMIC_QUANTIZE_LSTM:
        in_scan = not _has_one_item(member.node)
        seconds = items * (seconds + weights / rates.weight_bandwidth + in_scan * _ITEM_SECONDS)
    else:
        passes, seconds = 8, directions * (steps + 1) * _SCAN_STEP_SECONDS
        seconds += weights / rates.weight_bandwidth
    each_token = (once + each_step) / rate + passes * gates / rates.elementwise_rate
    return seconds + steps * items * each_token


class _Matrix(NamedTuple):
    values: ir.Value
    """In int8, as [inputs, gates]."""
    scales: np.ndarray


class RecurrentLowering:
    """Emits `DYNAMIC_QUANTIZE_LSTM` or `MATMUL_INTEGER_SCAN`."""

    def __init__(self, layer: Layer, config: QuantizationConfig, store: WeightStore) -> None:
        self._layer, self._config, self._store = layer, config, store

    def emit(self, b: Builder, member: LayerNode) -> Sequence[ir.Value]:
        node, matrices = member.node, [self._matrix(b, weight) for weight in member.weights]
        if self._config == DYNAMIC_QUANTIZE_LSTM:
            results = _dynamic_quantize_lstm(b, member, matrices)
        else:
            each = (self._scan(b, member, matrices, i) for i in range(_directions(node)))
            outputs, *states = zip(*each, strict=True)
            results = [_stacked(b, outputs, 1), *(_stacked(b, state, 0) for state in states)]
        pairs = zip(results, node.outputs, strict=False)
        return [typed_like(new, old) if old.name else new for new, old in pairs]

    def _matrix(self, b: Builder, weight: Weight) -> _Matrix:
        quantized = self._store.quantized(self._layer, weight, self._config)
        return _Matrix(b.weight(quantized.tensors[0]), quantized.scales)

    def _scan(
        self, b: Builder, member: LayerNode, matrices: Sequence[_Matrix], direction: int
    ) -> list[ir.Value]:
        """Emit one direction. Return its outputs, and then its last states."""
        node, x, hidden = member.node, member.input, member.weights[1].inputs
        input_weights, step_weights = (_part(b, m, direction, _directions(node)) for m in matrices)
        input_bias, step_bias = _biases(member)[direction]
        if node.op_type != "GRU":  # whose reset gate scales the second bias
            input_bias = input_bias + step_bias
        inputs = b.Add(_product(b, x, 2, input_weights, self._layer.keeps_nan), input_bias)
        masks = _unpadded(b, node)

        def step(b: Builder, *values: ir.Value) -> list[ir.Value]:
            before, (from_input, *mask) = values[: len(start)], values[len(start) :]
            # A Relu's state is all that carries a NaN to the next step.
            from_state = _product(b, before[0], 1, step_weights, node.op_type == "RNN")
            after = _cell(b, node, from_input, from_state, step_bias, before)
            if not mask:
                return [*after, b.Identity(after[0])]
            kept = [b.Where(*mask, new, old) for new, old in zip(after, before, strict=True)]
            return [*kept, b.Where(*mask, after[0], 0.0)]

        start = _first_states(b, node, direction, hidden)
        backwards = int(direction == 1 or q.attr(node, "direction") == "reverse")
        *last, outputs = b.scan(
            step,
            inputs,
            *masks,
            start=start,
            scan_input_directions=[backwards] * (1 + len(masks)),
            scan_output_directions=[backwards],
        )
        for mask in masks:  # onnxruntime gives zeros for a sequence of no length
            last = [b.Where(b.Gather(mask, np.int64(0)), state, 0.0) for state in last]
        return [outputs, *last]


def _dynamic_quantize_lstm(
    b: Builder, member: LayerNode, matrices: Sequence[_Matrix]
) -> list[ir.Value]:
    node, directions, hidden = member.node, _directions(member.node), member.weights[1].inputs
    inputs: list[object] = [q.optional(node, index) for index in range(_PEEPHOLES + 1)]
    for weight, (values, scales) in zip(member.weights, matrices, strict=True):
        by_direction = b.Reshape(values, [weight.inputs, directions, 4 * hidden])
        inputs[weight.index] = b.Transpose(by_direction, perm=(1, 0, 2))
        inputs += [scales.reshape(directions, -1), np.zeros((directions, 4 * hidden), np.int8)]
    attributes = q.attrs(node) | {"hidden_size": hidden, "layout": None}
    batch_axes = {0: 1, _LENGTHS: 0, _HIDDEN: 1, _CELL: 1}
    batched = {index: x for index in batch_axes if (x := q.optional(node, index)) is not None}

    def one_item(b: Builder, *items: ir.Value) -> list[ir.Value]:
        given = dict(enumerate(inputs)) | dict(zip(batched, items, strict=True))
        lstm = b.node(
            "DynamicQuantizeLSTM", *given.values(), domain=MICROSOFT, outputs=3, **attributes
        )
        state: list[q.Dim] = [directions, 1, hidden]
        steps = (q.dims(items[0]) or [None])[0]
        pairs = zip(lstm.outputs, ([steps, *state], state, state), strict=True)
        return [typed_like(value, items[0], shape) for value, shape in pairs]

    if _has_one_item(node):
        return one_item(b, *batched.values())
    sequences = []
    for index, value in batched.items():
        moved = b.Transpose(value, perm=(1, 0, 2)) if batch_axes[index] else value
        sequences.append(b.Unsqueeze(moved, [batch_axes[index] + 1]))
    outputs, *states = b.scan(one_item, *sequences)
    states = [b.Transpose(b.Squeeze(state, [2]), perm=(1, 0, 2)) for state in states]
    return [b.Transpose(b.Squeeze(outputs, [3]), perm=(1, 2, 0, 3)), *states]


def _part(b: Builder, matrix: _Matrix, direction: int, directions: int) -> _Matrix:
    if directions == 1:
        return matrix
    scales = np.split(matrix.scales, directions)[direction]
    start, stop = direction * len(scales), (direction + 1) * len(scales)
    return _Matrix(b.Slice(matrix.values, [start], [stop], [1]), scales)


def _biases(member: LayerNode) -> np.ndarray:
    """Return [directions, 2, gates]: the input's bias, and then the state's."""
    value = q.optional(member.node, _BIAS)
    data = None if value is None else q.small_weight(q.behind(value, "Cast"))
    data = np.zeros(2 * member.weight.outputs) if data is None else data
    return data.astype(np.float32).reshape(_directions(member.node), 2, -1)


def _first_states(b: Builder, node: ir.Node, direction: int, hidden: int) -> list[ir.Value]:
    states, x = [], q.operand(node, 0)
    for index in (_HIDDEN, _CELL) if node.op_type == "LSTM" else (_HIDDEN,):
        given = q.optional(node, index)
        if given is None:
            state = b.ConstantOfShape(b.vector(b.Shape(x, start=1, end=2), hidden))
        else:
            state = b.Gather(given, np.int64(direction))
        states.append(typed_like(state, x, [(q.dims(x) or [None] * 3)[1], hidden]))
    return states


def _unpadded(b: Builder, node: ir.Node) -> list[ir.Value]:
    """Emit a mask of [steps, batch, 1], if the sequences have lengths."""
    lengths = q.optional(node, _LENGTHS)
    if lengths is None:
        return []
    steps = b.Unsqueeze(b.arange(b.Shape(node.inputs[0], end=1)), [1, 2])
    return [b.Less(steps, b.Unsqueeze(b.cast(lengths, q.INT64), [1]))]


def _product(b: Builder, x: ir.Value, axis: int, matrix: _Matrix, keeps_nan: bool) -> ir.Value:
    """Multiply on integers, with a scale for each vector along the last `axis`."""
    known = InputRange(keeps_nan=keeps_nan)
    tops, unit = range_top(b, lambda op: b.op(op, x, [axis]), known), 1 / (255 - known.zero_point)
    zero_point = b.const(np.uint8(known.zero_point))
    values = b.QuantizeLinear(b.Div(x, tops), unit, zero_point)
    sums = b.cast(b.MatMulInteger(values, matrix.values, zero_point), q.FLOAT)
    return b.Mul(b.Mul(sums, matrix.scales * np.float32(unit)), tops)


def _cell(
    b: Builder,
    node: ir.Node,
    from_input: ir.Value,
    from_state: ir.Value,
    step_bias: np.ndarray,
    states: Sequence[ir.Value],
) -> list[ir.Value]:
    """Emit the next states, from the two products. The gates are in ONNX's order."""

    def split(gates: ir.Value, count: int) -> Sequence[ir.Value]:
        return b.node("Split", gates, outputs=count, axis=1, num_outputs=count).outputs

    if node.op_type == "RNN":
        return [b.op(q.attr(node, "activations", ["Tanh"])[0], b.Add(from_input, from_state))]
    if node.op_type == "GRU":  # ONNX's z, r and h
        x_update, x_reset, x_candidate = split(from_input, 3)
        h_update, h_reset, h_candidate = split(b.Add(from_state, step_bias), 3)
        update_gate = b.Sigmoid(b.Add(x_update, h_update))
        reset_gate = b.Sigmoid(b.Add(x_reset, h_reset))
        candidate = b.Tanh(b.Add(x_candidate, b.Mul(reset_gate, h_candidate)))
        return [b.Add(candidate, b.Mul(update_gate, b.Sub(states[0], candidate)))]
    *gates, candidate = split(b.Add(from_input, from_state), 4)  # ONNX's i, o, f and c
    input_gate, output_gate, forget_gate = map(b.Sigmoid, gates)
    cell = b.Add(b.Mul(forget_gate, states[1]), b.Mul(input_gate, b.Tanh(candidate)))
    return [b.Mul(output_gate, b.Tanh(cell)), cell]


def _stacked(b: Builder, values: Sequence[ir.Value], axis: int) -> ir.Value:
    parts = [b.Unsqueeze(value, [axis]) for value in values]
    return parts[0] if len(parts) == 1 else b.Concat(*parts, axis=axis)
