"""Quantizing weights. Each result is written to a file once, and every later graph refers to it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.execution.threads import parallel_map
from export_model.graph import query as q
from export_model.graph.files import contiguous
from export_model.precision.quantization import rounding
from export_model.precision.quantization.config import (
    GROUP_SIZE,
    OUTLIER_CHANNELS,
    QuantizationConfig,
)
from export_model.precision.quantization.gptq import gptq_per_channel
from export_model.precision.quantization.layers import Layer, LayerKind, Weight, is_normalized
from export_model.precision.quantization.observers import ChannelStatistics
from export_model.precision.quantization.prequantized import BlockLayout, RowsByWeight, in_blocks
from export_model.precision.quantization.smoothquant import equalizing_factors, smoothing_factors
from export_model.shapes.arrays import Arrays

_PER_GROUP_CHUNK = 1 << 23
"""How many weights a group quantizer is given at a time."""
_GPTQ_CHUNK = 1 << 21
"""The same for GPTQ with per-channel scales."""
_SMALLEST_SCALE = np.float32(1e-30)


class QuantizedWeight(NamedTuple):
    tensors: list[ir.TensorProtocol]
    """What `WeightFormat.pack` gave. For a per-group config, the groups' scales follow."""
    scales: np.ndarray = np.zeros(0, np.float32)
    """One for each output channel, unless the config is per-group."""
    bias_correction: np.ndarray = np.zeros(0, np.float32)
    """What quantization took from each output's mean. It is 0 unless a norm fixes the input's
    magnitude, since it would swamp an input that is much smaller than the samples."""
    residual: QuantizedWeight | None = None
    """For dynamic bias correction: what rounding took from the weights, summed over the kernel's
    positions. They are [inputs, outputs] in 7 bits, so that no pair adds up past 128."""
    blocks: BlockLayout = BlockLayout(GROUP_SIZE)
    """For a per-group config. A checkpoint's own weights may have zero points after the scales."""


class _QuantizedRows(NamedTuple):
    values: np.ndarray
    scales: np.ndarray
    bias_correction: np.ndarray
    residual: np.ndarray
    """As [outputs, inputs], or with no inputs if the layer cannot use them."""


class WeightFormat:
    """How a backend's kernels need quantized weights to be scaled and laid out."""

    def channel_scales(self, rows: np.ndarray, config: QuantizationConfig) -> np.ndarray:
        """Return each output's scale, for weights of shape [outputs, inputs, kernel positions]."""
        return np.asarray(rounding.max_abs(rows) / (2 ** (config.bits - 1) - 1))

    def bounds(self, rows: np.ndarray, config: QuantizationConfig) -> tuple[np.ndarray, np.ndarray]:
        """Return the least and most that each weight, divided by its scale, may be rounded to."""
        highest = np.full_like(rows, 2 ** (config.bits - 1) - 1)
        return -highest, highest

    def pack(
        self, quantized: np.ndarray, weight: Weight, config: QuantizationConfig
    ) -> list[np.ndarray]:
        """Turn quantized values of shape [outputs, inputs] into the tensors to store.

        The default is [inputs, outputs] for an integer config, and otherwise the operand's shape.
        """
        is_transposed = weight.outputs_last or config.integer
        return [quantized.T if is_transposed else quantized.reshape(weight.shape)]


class WeightStore:
    """Quantizes each weight on first use, with the `statistics` that calibration has added."""

    def __init__(self, folder: Path, weight_format: WeightFormat) -> None:
        self._folder, self._format = folder, weight_format
        self.statistics: dict[Layer, ChannelStatistics] = {}
        self.typical_rms: dict[Layer, np.ndarray] = {}
        """Each input channel's RMS, with no token counting much more than the others."""
        self.prequantized: RowsByWeight = {}
        self._hessians: dict[Layer, ir.TensorProtocol] = {}
        self._quantized: dict[object, QuantizedWeight] = {}
        self._smoothing: dict[tuple[Layer, bool], np.ndarray] = {}
        self._equalizing: dict[tuple[str, bool], np.ndarray] = {}
        self._file_numbers = itertools.count()

    def smoothing(
        self, layer: Layer, config: QuantizationConfig, weight: Weight | None = None
    ) -> np.ndarray | None:
        """Return what each input channel is divided by, and its weights are multiplied by.

        A layer that `has_channels_per_expert` has factors only for each `weight`.
        """
        if not config.smooth or layer.kind == LayerKind.OTHER:
            return None
        if layer.has_channels_per_expert:
            if weight is not None and weight.key not in self._equalizing:
                self._equalizing[weight.key] = equalizing_factors(weight)
            return None if weight is None else self._equalizing[weight.key]
        # A per-group kernel scales each small block of its input, so peaks cost it little.
        by_rms = config.per_group and layer in self.typical_rms
        if (layer, by_rms) not in self._smoothing:
            observed = self.statistics.get(layer)
            if observed is None or not observed.varies:
                magnitudes = None
            elif by_rms:
                magnitudes = self.typical_rms[layer]
            else:
                magnitudes = np.sqrt(observed.max_abs * np.sqrt(observed.mean_square.mean(0)))
            self._smoothing[layer, by_rms] = smoothing_factors(layer, magnitudes)
        return self._smoothing[layer, by_rms]

    def outlier_channels(self, layer: Layer, config: QuantizationConfig) -> np.ndarray:
        """Return the input channels that stay in fp32: those with the widest smoothed ranges."""
        if not config.outliers:
            return np.zeros(0, np.int64)
        factors = self.smoothing(layer, dataclasses.replace(config, smooth=True))
        widest_first = np.argsort(-(self.statistics[layer].max_abs / factors), kind="stable")
        return np.sort(widest_first[:OUTLIER_CHANNELS])

    def input_factors(
        self, layer: Layer, config: QuantizationConfig, weight: Weight | None = None
    ) -> np.ndarray:
        """Return what the input is multiplied by before it is quantized. Outlier channels get 0."""
        smoothing = self.smoothing(layer, config, weight)
        factors = np.ones(layer.inputs, np.float32) if smoothing is None else 1 / smoothing
        factors[self.outlier_channels(layer, config)] = 0
        return factors

    def add_hessian(self, layer: Layer, hessian: np.ndarray) -> None:
        """Have GPTQ round the layer's weights in every config with per-channel scales."""
        self._hessians[layer] = self._write(hessian)

    def transform_hessian(
        self, layer: Layer, config: QuantizationConfig, hessian: np.ndarray
    ) -> None:
        """Make it the Hessian of the layer's input after smoothing and rotation, in place."""
        factors = self.input_factors(layer, config)

        def transform(inputs: slice) -> None:
            rows = _rotated(layer, config, hessian[inputs] * factors) * factors[inputs, None]
            hessian[inputs] = _rotated_inputs(layer, config, rows)

        parallel_map(transform, rounding.group_ranges(hessian))

    def quantized(
        self, layer: Layer, weight: Weight, config: QuantizationConfig
    ) -> QuantizedWeight:
        if config.prequantized:
            if weight.key not in self._quantized:
                arrays, blocks = in_blocks(self.prequantized[weight.key])
                tensors = list(map(self._write, arrays))
                self._quantized[weight.key] = QuantizedWeight(tensors, blocks=blocks)
            return self._quantized[weight.key]
        if config.per_group:
            if (layer, weight.key, config) not in self._quantized:
                arrays = self._quantize_groups(layer, weight, config, rounding.round_to_nearest)[0]
                self._add_groups(layer, weight, config, arrays)
            return self._quantized[layer, weight.key, config]
        is_transposed = weight.outputs_last or config.integer
        of_weights = dataclasses.replace(config, per_token=False, dynamic_bias=False)
        key = layer, weight.key, is_transposed, of_weights
        if key not in self._quantized:
            parts = self._quantize_per_channel(layer, weight, config)
            values, scales, correction, residual = map(np.concatenate, zip(*parts, strict=True))
            tensors = list(map(self._write, self._format.pack(values, weight, config)))
            rounded = self._in_7_bits(residual) if residual.size else None
            self._quantized[key] = QuantizedWeight(tensors, scales, correction, rounded)
        return self._quantized[key]

    def _in_7_bits(self, rows: np.ndarray) -> QuantizedWeight:
        scales = np.maximum(np.abs(rows).max(1) / 63, _SMALLEST_SCALE)
        return QuantizedWeight([self._write(np.rint(rows.T / scales).astype(np.int8))], scales)

    def quantize_per_group(
        self, layer: Layer, config: QuantizationConfig, quantizer: rounding.GroupQuantizer
    ) -> Arrays:
        """Quantize a layer's weights, as by GPTQ, into a cache entry for `add_per_group`."""
        return {
            f"{config.name}/{index}/{part}/{position}": array
            for index, weight in enumerate(layer.weights)
            for part, arrays in enumerate(self._quantize_groups(layer, weight, config, quantizer))
            for position, array in enumerate(arrays)
        }

    def add_per_group(self, layer: Layer, config: QuantizationConfig, quantized: Arrays) -> None:
        """Take over what `quantize_per_group` gave, here or in an earlier export."""
        for index, weight in enumerate(layer.weights):
            matrices = [weight] if weight.subset_step == 1 else [weight, weight.subset()]
            for part, matrix in enumerate(matrices):
                prefix = f"{config.name}/{index}/{part}/"
                if arrays := [x for name, x in quantized.items() if name.startswith(prefix)]:
                    self._add_groups(layer, matrix, config, arrays)

    def _add_groups(
        self, layer: Layer, weight: Weight, config: QuantizationConfig, arrays: list[np.ndarray]
    ) -> None:
        self._quantized[layer, weight.key, config] = QuantizedWeight(list(map(self._write, arrays)))

    def _quantize_groups(
        self,
        layer: Layer,
        weight: Weight,
        config: QuantizationConfig,
        quantizer: rounding.GroupQuantizer,
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the tensors to store for a weight, and those for its `subset`."""
        matrix, factors = weight.stored_matrix(), self.smoothing(layer, config, weight)

        def quantize(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            stored, transformed = contiguous(rows.T), np.empty(rows.shape[::-1], np.float32)

            def transform(inputs: slice) -> None:
                part = stored[inputs].astype(np.float32)
                part *= 1 if factors is None else factors[inputs, None]
                transformed[inputs] = _rotated_inputs(layer, config, part)

            parallel_map(transform, rounding.group_ranges(transformed))
            return quantizer(transformed, config.bits)

        chunks = np.array_split(matrix, math.ceil(matrix.size / _PER_GROUP_CHUNK))
        values, scales = (np.hstack(parts).T for parts in zip(*map(quantize, chunks), strict=True))

        def packed(step: int) -> list[np.ndarray]:
            return [*self._format.pack(values[::step], weight, config), contiguous(scales[::step])]

        return packed(1), packed(weight.subset_step)

    def _quantize_per_channel(
        self, layer: Layer, weight: Weight, config: QuantizationConfig
    ) -> list[_QuantizedRows]:
        """Quantize a chunk of the outputs at a time."""
        factors, width = self.smoothing(layer, config, weight), weight.tensor.size // weight.outputs
        positions = width // weight.inputs
        factors = np.ones(weight.inputs, np.float32) if factors is None else factors.copy()
        mean = np.zeros(width, np.float32)
        if config.integer and layer.can_be_integer and not layer.has_channels_per_expert:
            factors[self.outlier_channels(layer, config)] = 0
            mean = self.statistics[layer].mean.mean(0) * self.input_factors(layer, config)
            mean = _rotated(layer, config, np.repeat(mean, positions))
        repeated = np.repeat(factors, positions)
        stable_mean = mean * all(is_normalized(member.input) for member in layer.computing)
        dtype = np.min_scalar_type(1 - 2 ** (config.bits - 1))
        has_residual = layer.precedes_global_pool and config.integer and not config.hadamard
        gptq = None
        if layer in self._hessians:
            hessian = np.array(q.read(self._hessians[layer]))
            self.transform_hessian(layer, config, hessian)
            gptq = gptq_per_channel(hessian)

        def quantize(chunk: np.ndarray) -> _QuantizedRows:
            rows = _rotated(layer, config, np.ascontiguousarray(chunk) * repeated)
            scales = self._format.channel_scales(rows.reshape(len(rows), -1, positions), config)
            scales = np.maximum(scales, _SMALLEST_SCALE)
            rows /= scales[:, None]
            if gptq is None:
                values = rounding.round_keeping_mean(rows, mean)
            else:
                kernels = rows.reshape(len(rows), -1, positions)
                values = gptq(kernels, *self._format.bounds(kernels, config)).reshape(rows.shape)
            errors = rows - values
            correction = errors @ stable_mean * scales
            by_input = errors.reshape(len(rows), -1, positions)[:, : weight.inputs * has_residual]
            summed = by_input.sum(2) * scales[:, None]
            return _QuantizedRows(values.astype(dtype), scales, correction, summed)

        return weight.map_rows(quantize, rounding.CHUNK if gptq is None else _GPTQ_CHUNK)

    def _write(self, data: np.ndarray) -> ir.TensorProtocol:
        name = f"quantized-{next(self._file_numbers)}"
        contiguous(data).tofile(self._folder / name)
        dtype, shape = ir.DataType.from_numpy(data.dtype), ir.Shape(data.shape)
        return ir.ExternalTensor(
            name, 0, data.nbytes, dtype, shape=shape, name=name, base_dir=self._folder
        )


def _rotated(layer: Layer, config: QuantizationConfig, data: np.ndarray) -> np.ndarray:
    if not config.hadamard:
        return data
    matrix = rounding.hadamard_matrix(layer.hadamard_size)
    return np.asarray(data.reshape(-1, len(matrix)) @ matrix).reshape(data.shape)


def _rotated_inputs(layer: Layer, config: QuantizationConfig, data: np.ndarray) -> np.ndarray:
    """Rotate along the first axis, where `_rotated` does so along the last."""
    if not config.hadamard:
        return data
    matrix = rounding.hadamard_matrix(layer.hadamard_size)
    return np.asarray(matrix.T @ data.reshape(-1, len(matrix), data.shape[1])).reshape(data.shape)
