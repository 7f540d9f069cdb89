"""How long each config of a layer takes on the CPU at the typical shape: predicted, or timed."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import end_edit, new_model, typed_like
from export_model.precision.quantization.backends.onnxruntime import recurrent
from export_model.precision.quantization.backends.onnxruntime.lowering import OrtLowering
from export_model.precision.quantization.config import FP32, OUTLIER_CHANNELS, QuantizationConfig
from export_model.precision.quantization.layers import Layer, LayerKind, LayerNode, is_normalized
from export_model.precision.quantization.weights import WeightStore
from export_model.precision.search import SearchContext
from export_model.providers.processors import Processor
from export_model.shapes.axes import Shapes

_GENERATED_TOKENS = 64
"""A decoder's time is that of a prompt of the typical shape, and of this many further tokens."""
_OP_SECONDS = 2.5e-6
"""What an op takes even on a few values."""
_GATHER_COST, _GATHER_BYTE_COST = 20, 1 / 6
"""What im2col takes for one position's channels, and for each byte, in elementwise values."""


@dataclass(frozen=True)
class CpuCostModel:
    context: SearchContext
    shapes: Shapes
    store: WeightStore
    rates: Processor

    def seconds(
        self, layer: Layer, configs: Sequence[QuantizationConfig]
    ) -> dict[QuantizationConfig, float]:
        if not layer.computing:
            return dict.fromkeys(configs, 0)
        if layer.is_recurrent:
            return {x: recurrent.seconds(layer, x, self.shapes, self.rates) for x in configs}
        tensors = (x for member in layer.computing for x in (member.input, member.output))
        has_shapes = all(q.name_of(x) in self.shapes for x in tensors)
        can_be_timed = has_shapes and not layer.has_experts
        if self.context.timer is not None and can_be_timed and len(configs) > 1:
            times = self._timed(layer, configs)
        else:
            times = {config: self._predicted(layer, config) for config in configs}
        tokens = 0 if self.context.decoder is None else _GENERATED_TOKENS
        return {x: times[x] + tokens * self._one_token(layer, x) for x in configs}

    def _one_token(self, layer: Layer, config: QuantizationConfig) -> float:
        """Predict a decoding step, which is bound by reading the weights and by the op count."""
        bits = config.bits_with_scales if config.replaces_op else 32
        sizes = {w.key: w.tensor.size for x in layer.computing for w in x.active_weights}
        size = sum(sizes.values())
        slowdown = 1.2 if config.per_group else 1
        return slowdown * size * bits / 8 / self.rates.memory_bandwidth + _overhead(layer, config)

    def _with_algorithm(self, member: LayerNode) -> float | None:
        """Return the fp32 time under the algorithm that the target chose, such as Winograd."""
        context = self.context
        return context.target.algorithm_seconds(context.algorithms, member.name, self.rates)

    def _predicted(self, layer: Layer, config: QuantizationConfig) -> float:
        rates, shapes = self.rates, self.shapes
        if not config.replaces_op:
            return sum(self._with_algorithm(x) or self._in_fp32(x) for x in layer.computing)
        # These count elementwise passes over the input, and over the output.
        has_row_scales = not config.per_group and (config.per_token or not layer.single_item)
        before = 1.5 + config.smooth + config.per_token + 2 * config.hadamard
        before += 0.5 * config.outliers + 0.5 * layer.keeps_nan
        after: float = 2 * has_row_scales + config.outliers + (config.per_group and layer.keeps_nan)
        before += 0.5 * config.dynamic_bias
        after += 0.5 * (config.dynamic_bias and not has_row_scales)
        total = before * layer.input_size(shapes) / rates.elementwise_rate + _overhead(
            layer, config
        )
        total += config.dynamic_bias * layer.channel_pairs / rates.memory_bandwidth
        rate = rates.nbits_mac_rates[config.bits == 8] if config.per_group else rates.int8_mac_rate
        per_output = after / rates.elementwise_rate
        per_output += config.outliers * OUTLIER_CHANNELS / rates.fp32_mac_rate
        for member in layer.computing:
            rows, weight = member.rows(shapes), member.weight
            if layer.kind == LayerKind.CONVOLUTION:
                gathers = rows * math.prod(weight.shape[2:])
                gather_cost = _GATHER_COST + _GATHER_BYTE_COST * weight.inputs
                total += gathers * gather_cost / rates.elementwise_rate
            total += (
                member.macs(shapes) / rate + member.weights_read(shapes) / rates.weight_bandwidth
            )
            total += rows * weight.outputs * per_output
        return total

    def _in_fp32(self, member: LayerNode) -> float:
        rates, outputs = self.rates, member.rows(self.shapes) * member.weight.outputs
        streaming = 4 * member.weights_read(self.shapes) / rates.weight_bandwidth
        arithmetic = member.macs(self.shapes) / rates.fp32_mac_rate
        return arithmetic + streaming + outputs / rates.elementwise_rate

    def _timed(
        self, layer: Layer, configs: Sequence[QuantizationConfig]
    ) -> dict[QuantizationConfig, float]:
        assert self.context.timer is not None
        inputs = list(dict.fromkeys(member.input for member in layer.computing))
        key: list[object] = [self.context.target.name, layer.single_item, layer.keeps_nan]
        for member in layer.computing:
            key += [inputs.index(member.input), self.shapes[q.name_of(member.input)]]
            key += [member.node.op_type, member.weight.shape, sorted(q.attrs(member.node).items())]
        graphs = {x.name: functools.partial(self._graph_of, layer, x) for x in configs}
        by_name = self.context.timer(f"int8: {key}", graphs)
        times = {config: by_name[config.name] for config in configs}
        with_algorithms = [self._with_algorithm(member) for member in layer.computing]
        if all(with_algorithms):
            times[FP32] = sum(filter(None, with_algorithms))
        return times

    def _graph_of(self, layer: Layer, config: QuantizationConfig) -> ir.Model:
        """Build a graph of this layer alone. An integer convolution gets channels-last tensors."""
        model, b = new_model("layer")
        graph, lowering = model.graph, OrtLowering(layer, config, self.store)
        inputs: dict[ir.Value, ir.Value] = {}
        for member in layer.computing:
            shape, op = self.shapes[q.name_of(member.input)], member.node.op_type
            perm = tuple(range(len(shape)))
            if config.replaces_op and member.is_conv:
                perm = (0, *perm[2:], 1)
            if member.input not in inputs:
                graph.inputs.append(ir.val(b.name(), q.FLOAT, [shape[axis] for axis in perm]))
                inputs[member.input] = b.Transpose(graph.inputs[-1], perm=q.inverse(perm))
            weight = b.const(np.broadcast_to(np.float32(1), member.weight.shape))
            bias = [] if op == "MatMul" else [member.bias()]
            node = b.node(op, inputs[member.input], weight, *bias, **q.attrs(member.node))
            output = node.outputs[0] if bias else b.Add(node.outputs[0], member.bias())
            if config.replaces_op:
                (quantized,) = lowering.emit(b, LayerNode(node, member.kind, member.weights))
                output = typed_like(quantized, output)
            graph.outputs.append(b.Transpose(output, perm=perm))
        end_edit(model)
        for step in self.context.target.passes({}):
            step(model)
        return model


def _overhead(layer: Layer, config: QuantizationConfig) -> float:
    """Return the fixed cost of the ops that a config adds to the layer's own."""
    if not config.replaces_op:
        return 0
    ops = 3 * config.hadamard + 2 * config.outliers * (1 + len(layer.computing))
    ops += 4 * config.dynamic_bias * (1 if layer.single_item else 3)
    ops += config.smooth and not is_normalized(layer.members[0].input)
    if config.integer and (config.per_token or not layer.single_item):
        biases = sum(bool(x.bias().any()) for x in layer.computing)
        ops += 4 + 2 * layer.keeps_nan + 4 * biases
    return ops * _OP_SECONDS
