"""Emitting each config in standard ops. Per-group configs need onnxruntime's contrib ops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.ops import MICROSOFT
from export_model.precision.quantization.backends.base import replaced_values
from export_model.precision.quantization.backends.onnxruntime import activations
from export_model.precision.quantization.backends.onnxruntime.im2col import im2col
from export_model.precision.quantization.backends.onnxruntime.packing import unpack
from export_model.precision.quantization.config import GROUP_SIZE, QuantizationConfig
from export_model.precision.quantization.layers import (
    Layer,
    LayerKind,
    LayerNode,
    Weight,
    is_normalized,
)
from export_model.precision.quantization.rounding import hadamard_matrix
from export_model.precision.quantization.weights import WeightStore

_T = TypeVar("_T")


class _MatMulInput(NamedTuple):
    rows: activations.QuantizedInput | ir.Value
    """A per-group kernel takes them in fp32."""
    outliers: ir.Value | None = None
    """The outlier channels, and a 1 for the bias."""


class LayerLowering:
    """Emits one config of one layer. Its members share nodes, so emit them in graph order."""

    def __init__(self, layer: Layer, config: QuantizationConfig, store: WeightStore) -> None:
        self._layer, self._config, self._store = layer, config, store
        self._emitted: dict[Hashable, object] = {}

    def emit(self, b: Builder, member: LayerNode) -> Sequence[ir.Value]:
        if member.kind == LayerKind.EMBEDDING:
            outputs: Sequence[ir.Value] = [self._embedding(b, member)]
        elif self._config.replaces_op:
            outputs = [self._matmul(b, member)]
        else:
            node, inputs = member.node, list(member.node.inputs)
            for weight in member.weights:
                inputs[weight.index] = self._dequantized(b, weight)
            copy = b.node(node.op_type, *inputs, outputs=len(node.outputs), **q.attrs(node))
            outputs = copy.outputs
        pairs = zip(outputs, replaced_values(member, self._config), strict=True)
        return [typed_like(new, old) if old.name else new for new, old in pairs]

    def _once(self, key: Hashable, emit: Callable[[], _T]) -> _T:
        if key not in self._emitted:
            self._emitted[key] = emit()
        return cast(_T, self._emitted[key])

    def _stored(self, b: Builder, weight: Weight) -> list[ir.Value]:
        tensors = self._store.quantized(self._layer, weight, self._config).tensors
        return self._once(id(tensors), lambda: list(map(b.weight, tensors)))

    def _dequantized(self, b: Builder, weight: Weight) -> ir.Value:
        """Emit ops that onnxruntime folds at load, as it would not fold DequantizeLinear."""
        layer, config, table = self._layer, self._config, self._layer.tied_embedding
        if weight.outputs_last and table and table.key == weight.key:
            return b.Transpose(self._dequantized(b, table), perm=(1, 0))
        rank, scales = len(weight.shape), self._store.quantized(layer, weight, config).scales
        outputs, inputs = (1, 0) if weight.outputs_last else (0, 1)

        def emit() -> ir.Value:
            values = unpack(b, self._stored(b, weight), config.bits, 1)
            values = b.Mul(values, _along(scales, outputs, rank))
            factors = self._store.smoothing(layer, config)
            return values if factors is None else b.Mul(values, _along(1 / factors, inputs, rank))

        return self._once((weight.key, weight.outputs_last), emit)

    def _embedding(self, b: Builder, member: LayerNode) -> ir.Value:
        """Look up the quantized rows, and dequantize only those."""
        weight, ids, rank = member.weight, member.node.inputs[1], len(member.weight.shape)
        config, stored, output = self._config, self._stored(b, weight), member.output
        if config.per_group:
            table = b.Reshape(stored[0], [weight.outputs, -1])
            layout = {"bits": config.bits, "block_size": GROUP_SIZE, "quantize_axis": 1}
            rows = b.contrib("GatherBlockQuantized", table, ids, stored[1], like=output, **layout)
        else:
            if config.integer:  # the tied MatMul stores them as [inputs, outputs]
                perm = (*range(1, q.rank(output) or 0), 0)
                gathered = [b.Transpose(b.Gather(stored[0], ids, axis=1), perm=perm)]
            else:
                gathered = [b.Gather(tensor, ids) for tensor in stored]
            scales = _along(self._store.quantized(self._layer, weight, config).scales, 0, rank)
            rows = unpack(b, gathered, config.bits, 1 - rank)
            rows = b.Mul(rows, b.Gather(self._once(weight.key, lambda: b.const(scales)), ids))
        if config.hadamard:
            inverse = hadamard_matrix(self._layer.hadamard_size).T
            rows = self._rotated(b, typed_like(rows, output), inverse)
        factors = self._store.smoothing(self._layer, config)
        return rows if factors is None else b.Mul(rows, _along(1 / factors, 0, rank - 1))

    def _rotated(self, b: Builder, x: ir.Value, matrix: np.ndarray) -> ir.Value:
        leading, width = [0] * ((q.rank(x) or 0) - 1), self._layer.inputs
        blocks = b.Reshape(x, [*leading, width // len(matrix), len(matrix)])
        return typed_like(b.Reshape(b.MatMul(blocks, matrix.copy()), [*leading, width]), x)

    def _matmul(self, b: Builder, member: LayerNode) -> ir.Value:
        rank, is_conv = q.rank(member.input) or 0, member.is_conv
        if is_conv:
            b.metadata[q.ROLE] = "conv"
        if member.kind == LayerKind.CONVOLUTION:
            x = self._conv_input(b, member)
        else:
            x = self._once((member.input, is_conv), lambda: self._linear_input(b, member))
        if isinstance(x.rows, activations.QuantizedInput):
            y = self._matmul_integer(b, member, x.rows, x.outliers)
        else:
            y = self._matmul_n_bits(b, member, x.rows)
        return b.Transpose(y, perm=(0, rank - 1, *range(1, rank - 1))) if is_conv else y

    def _matmul_n_bits(self, b: Builder, member: LayerNode, x: ir.Value) -> ir.Value:
        """Emit MatMulNBits, which quantizes its input to 8 bits itself.

        It has a scale for each 32 input values on x86, each 128 on WebGPU, and each row with ARM's
        KleidiAI. The weights' scales must be plain constants: behind a Cast, it gives zeros.
        """
        weight, bias = member.weight, member.bias()
        y = b.MatMulNBits(
            *(x, *self._stored(b, weight), None, None, bias if bias.any() else None),
            domain=MICROSOFT,
            K=weight.inputs,
            N=weight.outputs,
            bits=self._config.bits,
            block_size=GROUP_SIZE,
            accuracy_level=4,
        )
        typed_like(y, x, [*(q.dims(x) or [])[:-1], weight.outputs])
        if not self._layer.keeps_nan:
            return y
        mean = b.ReduceMean(x, [(q.rank(x) or 0) - 1])  # the op rounds a NaN to a number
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
        _, scales, bias_correction = self._store.quantized(self._layer, weight, config)
        sums = b.MatMulInteger(x.values, *self._stored(b, weight), x.zero_point)
        y = b.Mul(b.cast(sums, q.FLOAT), b.Mul(x.scale, scales * np.float32(x.gain)))
        if x.row_scales is not None:
            y = b.Mul(y, x.row_scales)
        bias = member.bias() + bias_correction
        if outliers is None:
            # After row scales the Add is not fused, and bias correction alone is not worth an op.
            return b.Add(y, bias) if x.row_scales is None or member.bias().any() else y
        channels = self._store.outlier_channels(self._layer, config)
        exact = weight.stored_matrix()[:, channels].T.astype(np.float32)
        return b.Add(y, b.MatMul(outliers, np.vstack([exact, bias])))

    def _linear_input(self, b: Builder, member: LayerNode) -> _MatMulInput:
        layer, config, rank = self._layer, self._config, q.rank(member.input) or 0
        x, outliers = _channels_last(b, member.input) if member.is_conv else member.input, None
        if config.outliers:
            outliers = b.Gather(x, self._store.outlier_channels(layer, config), axis=-1)
            outliers = b.Pad(outliers, [0] * (2 * rank - 1) + [1], 1.0)
        if config.smooth:
            x = b.Mul(x, self._store.input_factors(layer, config))
        if config.hadamard:
            x = self._rotated(b, x, hadamard_matrix(layer.hadamard_size))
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
            x = b.Mul(x, _along(self._store.input_factors(layer, self._config), 0, len(shape) - 1))
        image = activations.per_item(b, x, known, layer.single_item, channels_last=False)
        values = image.values
        if upsampling is not None:
            values = b.Resize(values, *upsampling.inputs[1:], **q.attrs(upsampling))
        values.shape = member.input.shape
        rows = im2col(b, _channels_last(b, values), image.zero_point, member.node, shape)
        return _MatMulInput(image._replace(values=rows))  # the scales are the same in either layout

    def _range_of(self, x: ir.Value) -> activations.InputRange:
        layer, config, known = self._layer, self._config, activations.InputRange()
        if not config.hadamard:
            factors = self._store.input_factors(layer, config)
            known = activations.known_range(x, factors, self._store.statistics[layer])
        # After a norm, a NaN fills its row, and so reaches that row's scale anyway.
        nan_fills_row = config.per_token and not layer.members[0].is_conv and is_normalized(x)
        return known._replace(keeps_nan=layer.keeps_nan and not nan_fills_row)


def _channels_last(b: Builder, x: ir.Value) -> ir.Value:
    return b.Transpose(x, perm=(0, *range(2, q.rank(x) or 0), 1))


def _along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return np.expand_dims(vector, [other for other in range(rank) if other != axis])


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
