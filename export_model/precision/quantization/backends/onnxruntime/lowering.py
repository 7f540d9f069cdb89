"""Emitting integer configs in standard ops, and per-group ones in onnxruntime's contrib ops."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.files import contiguous
from export_model.graph.ops import MICROSOFT
from export_model.passes.lowering.experts import for_each_expert
from export_model.precision.quantization.backends.input_ranges import InputRange
from export_model.precision.quantization.backends.lowering import LayerLowering, along
from export_model.precision.quantization.backends.onnxruntime import activations
from export_model.precision.quantization.backends.onnxruntime.im2col import im2col
from export_model.precision.quantization.backends.packing import PackedFormat
from export_model.precision.quantization.config import GROUP_SIZE, QuantizationConfig
from export_model.precision.quantization.layers import LayerKind, LayerNode, Weight
from export_model.precision.quantization.weights import QuantizedWeight


class OrtFormat(PackedFormat):
    def pack(
        self, quantized: np.ndarray, weight: Weight, config: QuantizationConfig
    ) -> list[np.ndarray]:
        bits, outputs = config.bits, len(quantized)
        if config.per_group:  # MatMulNBits reads unsigned [outputs, groups, bytes], low half first
            zero_point = np.uint8(2 ** (bits - 1))
            data: np.ndarray = quantized.view(np.uint8) + zero_point  # negative values wrap around
            data = data if bits == 8 else data[:, ::2] | data[:, 1::2] << 4
            return [contiguous(data).reshape(outputs, -1, GROUP_SIZE * bits // 8)]
        if config.integer:  # im2col has the kernel positions before the channels
            by_position = quantized.reshape(outputs, weight.inputs, -1).swapaxes(1, 2)
            quantized = by_position.reshape(quantized.shape)
        return super().pack(quantized, weight, config)


class _MatMulInput(NamedTuple):
    rows: activations.QuantizedInput | ir.Value
    """A per-group kernel takes them in fp32."""
    outliers: ir.Value | None = None
    """The outlier channels, and a 1 for the bias."""


class OrtLowering(LayerLowering):
    def _dequantized_rows(self, b: Builder, member: LayerNode) -> ir.Value:
        if not self._config.per_group:
            return super()._dequantized_rows(b, member)
        weight, ids = member.weight, member.node.inputs[1]
        values, *scales = self._stored(b, weight)
        table = b.Reshape(values, [weight.outputs, -1])
        size = self._store.quantized(self._layer, weight, self._config).blocks.size
        layout = {"bits": self._config.bits, "block_size": size, "quantize_axis": 1}
        return b.contrib("GatherBlockQuantized", table, ids, *scales, like=member.output, **layout)

    def _integer_rows(self, b: Builder, table: ir.Value, lookup: LayerNode) -> ir.Value:
        perm = (*range(1, q.rank(lookup.output) or 0), 0)
        return b.Transpose(b.Gather(table, lookup.node.inputs[1], axis=1), perm=perm)

    def _quantized_matmul(self, b: Builder, rows: ir.Value, weights: QuantizedWeight) -> ir.Value:
        if self._layer.single_item:
            x = activations.per_tensor(b, rows)
        else:
            x = activations.per_token(b, rows, InputRange())
        sums = b.MatMulInteger(x.values, *self._tensors_of(b, weights), x.zero_point)
        return x.rescaled(b, b.cast(sums, q.FLOAT), weights.scales)

    def _layer_output(self, b: Builder, member: LayerNode) -> ir.Value:
        rank, is_conv = q.rank(member.input) or 0, member.is_conv
        if is_conv:
            b.metadata[q.ROLE] = "conv"
        if member.kind == LayerKind.CONVOLUTION:
            x = self._conv_input(b, member)
        else:
            x = self._once((member.input, is_conv), lambda: self._linear_input(b, member))
        if member.has_experts:
            return self._experts_output(b, member, x.rows)
        if isinstance(x.rows, activations.QuantizedInput):
            y = self._matmul_integer(b, member, x.rows, x.outliers)
        else:
            y = self._matmul_n_bits(b, x.rows, member.weight, member.bias())
            y = self._keeping_nan(b, x.rows, y)
        return b.Transpose(y, perm=(0, rank - 1, *range(1, rank - 1))) if is_conv else y

    def _experts_output(
        self, b: Builder, member: LayerNode, x: activations.QuantizedInput | ir.Value
    ) -> ir.Value:
        """Emit one kernel for each expert. All that is done to the input is done once, for all."""
        node, weights = member.node, member.weights
        if isinstance(x, ir.Value):
            multiply = functools.partial(self._matmul_n_bits, b, bias=member.bias())
            return self._keeping_nan(b, x, for_each_expert(b, node, x, weights, multiply))

        def multiply_integers(part: ir.Value, weight: Weight) -> ir.Value:
            return b.MatMulInteger(part, *self._stored(b, weight), x.zero_point)

        sums = b.cast(for_each_expert(b, node, x.values, weights, multiply_integers), q.FLOAT)
        scales = [self._store.quantized(self._layer, each, self._config).scales for each in weights]
        by_row = b.Gather(np.stack(scales) * np.float32(x.gain / 255), node.inputs[1])
        return b.Mul(b.Mul(sums, by_row), x.row_scales)

    def _matmul_n_bits(self, b: Builder, x: ir.Value, weight: Weight, bias: np.ndarray) -> ir.Value:
        """Emit MatMulNBits, which quantizes its input to 8 bits itself, unless it is told not to.

        It has a scale for each 32 input values on x86, each 128 on WebGPU, and each row with ARM's
        KleidiAI. The weights' scales must be plain constants: behind a Cast, it gives zeros.
        """
        size, order = self._store.quantized(self._layer, weight, self._config).blocks
        rows = x
        if order is not None:
            rows = self._once(
                (x, order.tobytes()), lambda: typed_like(b.Gather(x, order, axis=-1), x)
            )
        values, scales, zero_points = [*self._stored(b, weight), None][:3]
        y = b.MatMulNBits(
            *(rows, values, scales, zero_points, None, bias if bias.any() else None),
            domain=MICROSOFT,
            K=weight.inputs,
            N=weight.outputs,
            bits=self._config.bits,
            block_size=size,
            accuracy_level=1 if self._config.fp32_input else 4,
        )
        return typed_like(y, x, [*(q.dims(x) or [])[:-1], weight.outputs])

    def _keeping_nan(self, b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
        if not self._layer.keeps_nan:
            return y
        mean = b.ReduceMean(x, [(q.rank(x) or 0) - 1])  # MatMulNBits rounds a NaN to a number
        return b.Add(y, b.Mul(mean, 0.0))

    def _matmul_integer(
        self,
        b: Builder,
        member: LayerNode,
        x: activations.QuantizedInput,
        outliers: ir.Value | None,
    ) -> ir.Value:
        """Emit MatMulInteger, its scales and its bias, which onnxruntime fuses into one op."""
        config, weight = self._config, member.weight
        scales = self._store.quantized(self._layer, weight, config).scales
        sums = b.cast(b.MatMulInteger(x.values, *self._stored(b, weight), x.zero_point), q.FLOAT)
        if config.per_token and not member.is_conv and not _adds_constant(member):
            # The fused op takes the rows' scales too. Bias correction alone is not worth an op.
            y = b.Mul(sums, b.Mul(x.row_scales, scales * np.float32(x.gain / 255)))
            return y if outliers is None else self._with_bias(b, member, y, outliers)
        y = x.rescaled(b, sums, scales)
        if config.dynamic_bias:
            positions = list(range(1, len(weight.shape) - 1))
            return b.Add(y, b.Unsqueeze(self._dynamic_bias(b, member), positions))
        if outliers is None and x.row_scales is not None and not member.bias().any():
            return y  # here the Add is not fused, and bias correction alone is not worth an op
        return self._with_bias(b, member, y, outliers)

    def _linear_input(self, b: Builder, member: LayerNode) -> _MatMulInput:
        layer, config = self._layer, self._config
        x = _channels_last(b, member.input) if member.is_conv else member.input
        x, outliers = self._transformed(b, x, member)
        if config.per_group:
            return _MatMulInput(x)
        if config.per_token:
            rows = activations.per_token(b, x, self._range_of(member.input))
        elif layer.single_item:
            rows = activations.per_tensor(b, x)
        else:
            assert member.is_conv, "only a convolution is known to have its batch on axis 0"
            known = self._range_of(member.input)
            rows = activations.per_item(b, x, known, single_item=False, channels_last=True)
        return _MatMulInput(rows, outliers)

    def _conv_input(self, b: Builder, member: LayerNode) -> _MatMulInput:
        layer, shape = self._layer, member.weight.shape
        upsampling = _nearest_resize(member.input)
        x = member.input if upsampling is None else q.operand(upsampling, 0)
        known = self._range_of(x)
        if self._config.smooth:
            x = b.Mul(x, along(self._store.input_factors(layer, self._config), 0, len(shape) - 1))
        image = activations.per_item(b, x, known, layer.single_item, channels_last=False)
        values = image.values
        if upsampling is not None:
            values = b.Resize(values, *upsampling.inputs[1:], **q.attrs(upsampling))
        values.shape = member.input.shape
        rows = im2col(b, _channels_last(b, values), image.zero_point, member.node, shape)
        return _MatMulInput(image._replace(values=rows))  # the scales are the same in either layout


def _adds_constant(member: LayerNode) -> bool:
    """Tell whether a bias follows, which the fused op would multiply by the rows' scales."""
    adds = (node for node in member.output.consumers() if q.kind(node) == "Add")
    return bool(member.bias().any()) or any(q.is_weight(x) for add in adds for x in add.inputs)


def _channels_last(b: Builder, x: ir.Value) -> ir.Value:
    return b.Transpose(x, perm=(0, *range(2, q.rank(x) or 0), 1))


def _nearest_resize(value: ir.Value) -> ir.Node | None:
    """Return the producer if it only repeats values within a channel, which it can do in uint8."""
    node = q.made_by(value, "Resize")
    if node is None or q.only_reader(value) is None or q.attr(node, "mode", "nearest") != "nearest":
        return None
    leading = [(q.dims(x) or [])[:2] for x in (value, q.operand(node, 0))]
    scales = q.constant(q.optional(node, 2)) if q.attr(node, "axes") is None else None
    is_spatial = q.same_dims(*leading) or (scales is not None and list(scales[:2]) == [1, 1])
    crops = q.attr(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return node if is_spatial and not crops else None
