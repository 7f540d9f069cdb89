"""What the backends emit alike: weight-only layers, embeddings, and an input's transforms."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.precision.quantization.backends.base import replaced_values
from export_model.precision.quantization.backends.input_ranges import InputRange, known_range
from export_model.precision.quantization.backends.packing import unpack
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.layers import (
    Layer,
    LayerKind,
    LayerNode,
    Weight,
    is_normalized,
)
from export_model.precision.quantization.rounding import hadamard_matrix
from export_model.precision.quantization.weights import QuantizedWeight, WeightStore

_T = TypeVar("_T")


class LayerLowering(abc.ABC):
    """Emits one config of one layer. Its members share nodes, so emit them in graph order."""

    def __init__(self, layer: Layer, config: QuantizationConfig, store: WeightStore) -> None:
        self._layer, self._config, self._store = layer, config, store
        self._emitted: dict[Hashable, object] = {}

    def emit(self, b: Builder, member: LayerNode) -> Sequence[ir.Value]:
        if member.kind == LayerKind.EMBEDDING:
            outputs: Sequence[ir.Value] = [self._embedding(b, member)]
        elif self._config.replaces_op:
            outputs = [self._layer_output(b, member)]
        else:
            node, inputs = member.node, list(member.node.inputs)
            for weight in member.weights:
                value, shape = self._dequantized(b, weight), q.dims(q.operand(node, weight.index))
                inputs[weight.index] = b.Reshape(value, shape) if member.is_recurrent else value
            copy = b.node(
                node.op_type,
                *inputs,
                domain=node.domain,
                outputs=len(node.outputs),
                **q.attrs(node),
            )
            outputs = copy.outputs
        pairs = zip(outputs, replaced_values(member, self._config), strict=True)
        return [typed_like(new, old) if old.name else new for new, old in pairs]

    @abc.abstractmethod
    def _layer_output(self, b: Builder, member: LayerNode) -> ir.Value:
        """Compute a linear layer or a convolution, in a config that replaces its op."""

    @abc.abstractmethod
    def _integer_rows(self, b: Builder, table: ir.Value, lookup: LayerNode) -> ir.Value:
        """Look up an embedding in the integer weights of the linear layer that it is tied to."""

    @abc.abstractmethod
    def _quantized_matmul(self, b: Builder, rows: ir.Value, weights: QuantizedWeight) -> ir.Value:
        """Multiply a row for each item of the batch by weights of shape [inputs, outputs]."""

    def _once(self, key: Hashable, emit: Callable[[], _T]) -> _T:
        if key not in self._emitted:
            self._emitted[key] = emit()
        return cast(_T, self._emitted[key])

    def _stored(self, b: Builder, weight: Weight) -> list[ir.Value]:
        return self._tensors_of(b, self._store.quantized(self._layer, weight, self._config))

    def _tensors_of(self, b: Builder, weight: QuantizedWeight) -> list[ir.Value]:
        return self._once(id(weight.tensors), lambda: list(map(b.weight, weight.tensors)))

    def _dequantized(self, b: Builder, weight: Weight) -> ir.Value:
        """Emit ops that onnxruntime folds at load, as it would not fold DequantizeLinear."""
        layer, config, table = self._layer, self._config, self._layer.tied_embedding
        if weight.outputs_last and table and table.key == weight.key:
            return b.Transpose(self._dequantized(b, table), perm=(1, 0))
        rank, scales = len(weight.shape), self._store.quantized(layer, weight, config).scales
        outputs, inputs = (1, 0) if weight.outputs_last else (0, 1)

        def emit() -> ir.Value:
            values = unpack(b, self._stored(b, weight), config.bits, 1)
            values = b.Mul(values, along(scales, outputs, rank))
            factors = self._store.smoothing(layer, config, weight)
            return values if factors is None else b.Mul(values, along(1 / factors, inputs, rank))

        return self._once((weight.key, weight.outputs_last), emit)

    def _embedding(self, b: Builder, member: LayerNode) -> ir.Value:
        """Look up the quantized rows, and dequantize only those."""
        rows = self._dequantized_rows(b, member)
        if self._config.hadamard:
            inverse = hadamard_matrix(self._layer.hadamard_size).T
            rows = self._rotated(b, typed_like(rows, member.output), inverse)
        factors, rank = self._store.smoothing(self._layer, self._config), len(member.weight.shape)
        return rows if factors is None else b.Mul(rows, along(1 / factors, 0, rank - 1))

    def _dequantized_rows(self, b: Builder, member: LayerNode) -> ir.Value:
        weight, ids, rank = member.weight, member.node.inputs[1], len(member.weight.shape)
        config, stored = self._config, self._stored(b, weight)
        if config.integer:
            gathered = [self._integer_rows(b, stored[0], member)]
        else:
            gathered = [b.Gather(tensor, ids) for tensor in stored]
        scales = along(self._store.quantized(self._layer, weight, config).scales, 0, rank)
        rows = unpack(b, gathered, config.bits, 1 - rank)
        return b.Mul(rows, b.Gather(self._once(weight.key, lambda: b.const(scales)), ids))

    def _transformed(
        self, b: Builder, x: ir.Value, member: LayerNode
    ) -> tuple[ir.Value, ir.Value | None]:
        """Smooth and rotate a channels-last input. Also return its outlier channels, with a 1."""
        layer, config, outliers = self._layer, self._config, None
        if config.outliers:
            outliers = b.Gather(x, self._store.outlier_channels(layer, config), axis=-1)
            outliers = b.Pad(outliers, [0] * (2 * (q.rank(member.input) or 0) - 1) + [1], 1.0)
        if member.has_experts and layer.has_channels_per_expert and config.smooth:
            factors = [self._store.input_factors(layer, config, each) for each in member.weights]
            x = typed_like(b.Mul(x, b.Gather(np.stack(factors), member.node.inputs[1])), x)
        elif config.smooth:
            x = b.Mul(x, self._store.input_factors(layer, config, member.weight))
        if config.hadamard:
            x = self._rotated(b, x, hadamard_matrix(layer.hadamard_size))
        return x, outliers

    def _rotated(self, b: Builder, x: ir.Value, matrix: np.ndarray) -> ir.Value:
        leading, width = [0] * ((q.rank(x) or 0) - 1), self._layer.inputs
        blocks = b.Reshape(x, [*leading, width // len(matrix), len(matrix)])
        return typed_like(b.Reshape(b.MatMul(blocks, matrix.copy()), [*leading, width]), x)

    def _with_bias(
        self, b: Builder, member: LayerNode, y: ir.Value, outliers: ir.Value | None
    ) -> ir.Value:
        """Add the corrected bias to a channels-last result, and the outlier channels' share."""
        layer, config, weight = self._layer, self._config, member.weight
        bias = member.bias() + self._store.quantized(layer, weight, config).bias_correction
        if outliers is None:
            return b.Add(y, bias)
        exact = weight.stored_matrix()[:, self._store.outlier_channels(layer, config)]
        return b.Add(y, b.MatMul(outliers, np.vstack([exact.T.astype(np.float32), bias])))

    def _dynamic_bias(self, b: Builder, member: LayerNode) -> ir.Value:
        """Emit a convolution's bias as [batch, outputs], plus what rounding took from its means."""
        layer, config, x = self._layer, self._config, member.input
        residual = self._store.quantized(layer, member.weight, config).residual
        assert residual is not None

        def channel_means() -> ir.Value:
            means = b.ReduceMean(x, list(range(2, len(member.weight.shape))), keepdims=0)
            if config.smooth:
                means = b.Mul(means, self._store.input_factors(layer, config))
            return typed_like(means, x, [(q.dims(x) or [None])[0], layer.inputs])

        means = self._once((x, "means"), channel_means)
        return b.Add(self._quantized_matmul(b, means, residual), member.bias())

    def _range_of(self, x: ir.Value) -> InputRange:
        layer, config, known = self._layer, self._config, InputRange()
        if not config.hadamard:
            factors = self._store.input_factors(layer, config)
            known = known_range(x, factors, self._store.statistics[layer])
        # After a norm, a NaN fills its row, and so reaches that row's scale anyway.
        nan_fills_row = config.per_token and not layer.members[0].is_conv and is_normalized(x)
        return known._replace(keeps_nan=layer.keeps_nan and not nan_fills_row)


def along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return np.expand_dims(vector, [other for other in range(rank) if other != axis])


def fold_smoothing(model: ir.Model) -> None:
    """Fold SmoothQuant's factors into each layer norm that nothing else reads.

    LayerNormalization(x, gamma, beta) * s  ->  LayerNormalization(x, gamma * s, beta * s)
    """
    for node in list(q.all_nodes(model.graph)):
        if node.graph is not None:
            _fold_into_norm(node)


def _fold_into_norm(norm: ir.Node) -> None:
    mul = q.only_reader(norm.outputs[0], "Mul")
    if q.kind(norm) != "LayerNormalization" or mul is None or len(norm.outputs) > 1:
        return
    factors = q.small_weight(q.other_operand(mul, norm.outputs[0]))
    affine = [q.small_weight(q.behind(value, "Cast")) for value in q.operands(norm)[1:]]
    if factors is None or any(array is None or array.shape != factors.shape for array in affine):
        return
    folded, b = (array * factors for array in affine), Builder(norm)
    replace(mul.outputs[0], b.LayerNormalization(norm.inputs[0], *folded, **q.attrs(norm)))
