"""Emitting an integer config as a convolution between DequantizeLinear nodes.

    s = max|x|,   y = Conv(Dequantize(Quantize(x / s)), Dequantize(w)) * s + bias

A runtime gives such a Conv an integer kernel only if the pair's scale is a constant. Dividing by
`s` first makes that possible with no calibrated range, so no input is ever clipped.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.precision.quantization.backends.input_ranges import range_top
from export_model.precision.quantization.backends.lowering import LayerLowering, along
from export_model.precision.quantization.backends.packing import PackedFormat
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.layers import LayerNode, Weight
from export_model.precision.quantization.weights import QuantizedWeight


class ConvFormat(PackedFormat):
    def pack(
        self, quantized: np.ndarray, weight: Weight, config: QuantizationConfig
    ) -> list[np.ndarray]:
        if not config.integer:
            return super().pack(quantized, weight, config)
        return [quantized.reshape(len(quantized), weight.inputs, *(weight.shape[2:] or (1, 1)))]


class _ConvInput(NamedTuple):
    values: ir.Value
    """A DequantizeLinear's result, channels-first, within -1 and 1 or nearly so."""
    scales: ir.Value
    """What it was divided by, in the layout of the layer's own input."""
    outliers: ir.Value | None = None


class QdqLowering(LayerLowering):
    def _layer_output(self, b: Builder, member: LayerNode) -> ir.Value:
        return self._convolution(b, member) if member.is_conv else self._linear(b, member)

    def _integer_rows(self, b: Builder, table: ir.Value, lookup: LayerNode) -> ir.Value:
        return b.Squeeze(b.Gather(table, lookup.node.inputs[1]), [-2, -1])

    def _quantized_matmul(self, b: Builder, rows: ir.Value, weights: QuantizedWeight) -> ir.Value:
        (values,) = self._tensors_of(b, weights)
        return b.MatMul(rows, b.Mul(b.cast(values, q.FLOAT), weights.scales[None]))

    def _convolution(self, b: Builder, member: LayerNode) -> ir.Value:
        layer, config, rank = self._layer, self._config, len(member.weight.shape)

        def quantize() -> _ConvInput:
            x = member.input
            if config.smooth:
                x = b.Mul(x, along(self._store.input_factors(layer, config), 0, rank - 1))
            scales = self._scales(b, member, x, [1] if config.per_token else list(range(1, rank)))
            return _ConvInput(self._rounded(b, member, b.Div(x, scales)), scales)

        x = self._once((member.input, "conv"), quantize)
        y = b.Conv(x.values, self._integer_weights(b, member.weight), **q.attrs(member.node))
        if config.dynamic_bias:
            biases = b.Unsqueeze(self._dynamic_bias(b, member), list(range(2, rank)))
            return b.Add(b.Mul(y, x.scales), biases)
        bias = member.bias() + self._store.quantized(layer, member.weight, config).bias_correction
        return b.Add(b.Mul(y, x.scales), along(bias, 0, rank - 1))

    def _linear(self, b: Builder, member: LayerNode) -> ir.Value:
        """Emit a 1x1 convolution. Without VNNI, OpenVINO's integer MatMul is as slow as fp32."""
        rank, weight = q.rank(member.input) or 0, member.weight
        b.metadata[q.ROLE] = "matmul"

        def quantize() -> _ConvInput:
            x, outliers = self._transformed(b, member.input, member)
            scales = self._scales(b, member, x, [rank - 1])
            # With no rows it is the batch that is empty, since an image must not be.
            width = b.Max(b.ReduceProd(b.Shape(x, end=-1)), 1)
            rows = b.Reshape(b.Div(x, scales), b.vector(-1, 1, width, weight.inputs))
            image = b.Transpose(rows, perm=(0, 3, 1, 2))
            return _ConvInput(self._rounded(b, member, image), scales, outliers)

        x = self._once((member.input, "linear"), quantize)
        rows = b.Transpose(b.Conv(x.values, self._integer_weights(b, weight)), perm=(0, 2, 3, 1))
        y = b.Reshape(rows, b.vector(b.Shape(member.input, end=-1), weight.outputs), allowzero=1)
        return self._with_bias(b, member, b.Mul(y, x.scales), x.outliers)

    def _scales(self, b: Builder, member: LayerNode, x: ir.Value, axes: list[int]) -> ir.Value:
        return range_top(b, lambda op: b.op(op, x, axes), self._range_of(member.input))

    def _rounded(self, b: Builder, member: LayerNode, x: ir.Value) -> ir.Value:
        """Round to uint8. On signed inputs, kernels without VNNI drop a bit of each weight."""
        zero_point = self._range_of(member.input).zero_point
        grid = b.const(np.float32(1 / (255 - zero_point))), b.const(np.uint8(zero_point))
        return b.DequantizeLinear(b.QuantizeLinear(x, *grid), *grid)

    def _integer_weights(self, b: Builder, weight: Weight) -> ir.Value:
        scales = self._store.quantized(self._layer, weight, self._config).scales
        return b.DequantizeLinear(*self._stored(b, weight), scales, axis=0)
