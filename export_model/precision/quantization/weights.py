"""Quantizing weights. Each result is written to a file once, and every later graph refers to it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.precision.quantization import rounding
from export_model.precision.quantization.config import OUTLIER_CHANNELS, QuantizationConfig
from export_model.precision.quantization.layers import Layer, LayerKind, Weight, is_normalized
from export_model.precision.quantization.observers import ChannelStatistics
from export_model.precision.quantization.smoothquant import smoothing_factors

_CHUNK, _PER_GROUP_CHUNK = 1 << 18, 1 << 22
"""Weights are quantized this many at a time, to stay in cache."""


class QuantizedWeight(NamedTuple):
    tensors: list[ir.TensorProtocol]
    """What `WeightFormat.pack` gave. For a per-group config, the groups' scales follow."""
    scales: np.ndarray = np.zeros(0, np.float32)
    """One for each output channel, unless the config is per-group."""
    bias_correction: np.ndarray = np.zeros(0, np.float32)
    """What quantization took from each output's mean. It is 0 unless a norm fixes the input's
    magnitude, since it would swamp an input that is much smaller than the samples."""


class WeightFormat:
    """How a backend's kernels need quantized weights to be scaled and laid out."""

    def channel_scales(self, rows: np.ndarray, config: QuantizationConfig) -> np.ndarray:
        """Return each output's scale, for weights of shape [outputs, inputs, kernel positions]."""
        return np.asarray(rounding.max_abs(rows) / (2 ** (config.bits - 1) - 1))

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
        self._quantized: dict[object, QuantizedWeight] = {}
        self._smoothing: dict[Layer, np.ndarray] = {}
        self._file_numbers = itertools.count()

    def smoothing(self, layer: Layer, config: QuantizationConfig) -> np.ndarray | None:
        """Return what each input channel is divided by, and its weights are multiplied by."""
        if not config.smooth or layer.kind == LayerKind.OTHER:
            return None
        if layer not in self._smoothing:
            self._smoothing[layer] = smoothing_factors(layer, self.statistics.get(layer))
        return self._smoothing[layer]

    def outlier_channels(self, layer: Layer, config: QuantizationConfig) -> np.ndarray:
        """Return the input channels that stay in fp32: those with the widest smoothed ranges."""
        factors = self.smoothing(layer, dataclasses.replace(config, smooth=True))
        widest_first = np.argsort(-(self.statistics[layer].max_abs / factors), kind="stable")
        return np.sort(widest_first[: OUTLIER_CHANNELS * config.outliers])

    def input_factors(self, layer: Layer, config: QuantizationConfig) -> np.ndarray:
        """Return what the input is multiplied by before it is quantized. Outlier channels get 0."""
        smoothing = self.smoothing(layer, config)
        factors = np.ones(layer.inputs, np.float32) if smoothing is None else 1 / smoothing
        factors[self.outlier_channels(layer, config)] = 0
        return factors

    def transformed_hessian(
        self, layer: Layer, config: QuantizationConfig, hessian: np.ndarray
    ) -> np.ndarray:
        """Return the Hessian of the layer's input after smoothing and rotation."""
        factors = self.input_factors(layer, config)
        one_side = _rotated(layer, config, hessian * factors * factors[:, None])
        return _rotated(layer, config, np.ascontiguousarray(one_side.T))

    def quantized(
        self, layer: Layer, weight: Weight, config: QuantizationConfig
    ) -> QuantizedWeight:
        if config.per_group:
            if (layer, weight.key, config) not in self._quantized:
                self.quantize_per_group(layer, config, rounding.round_to_nearest)
            return self._quantized[layer, weight.key, config]
        is_transposed = weight.outputs_last or config.integer
        key = layer, weight.key, is_transposed, dataclasses.replace(config, per_token=False)
        if key not in self._quantized:
            parts = self._quantize_per_channel(layer, weight, config)
            values, scales, correction = map(np.concatenate, zip(*parts, strict=True))
            tensors = list(map(self._write, self._format.pack(values, weight, config)))
            self._quantized[key] = QuantizedWeight(tensors, scales, correction)
        return self._quantized[key]

    def quantize_per_group(
        self, layer: Layer, config: QuantizationConfig, quantizer: rounding.GroupQuantizer
    ) -> None:
        """Quantize a layer's weights now, for `quantized` to return later."""
        factors = self.smoothing(layer, config)
        for weight in layer.weights:
            chunks = _chunks(weight.matrix(), _PER_GROUP_CHUNK)
            if factors is not None:
                chunks = (rows * factors for rows in chunks)
            parts = [quantizer(_rotated(layer, config, rows), config.bits) for rows in chunks]
            values, scales = map(np.concatenate, zip(*parts, strict=True))
            tensors = list(map(self._write, [*self._format.pack(values, weight, config), scales]))
            self._quantized[layer, weight.key, config] = QuantizedWeight(tensors)

    def _quantize_per_channel(
        self, layer: Layer, weight: Weight, config: QuantizationConfig
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the quantized values, scales and bias correction of each chunk of outputs."""
        matrix, factors = weight.matrix(), self.smoothing(layer, config)
        positions = matrix.shape[1] // weight.inputs
        factors = np.ones(weight.inputs, np.float32) if factors is None else factors.copy()
        mean = np.zeros(matrix.shape[1], np.float32)
        if config.integer:
            factors[self.outlier_channels(layer, config)] = 0
            mean = self.statistics[layer].mean.mean(0) * self.input_factors(layer, config)
            mean = _rotated(layer, config, np.repeat(mean, positions))
        factors = np.repeat(factors, positions)
        stable_mean = mean * all(is_normalized(member.input) for member in layer.computing)
        dtype = np.min_scalar_type(1 - 2 ** (config.bits - 1))
        for chunk in _chunks(matrix, _CHUNK):
            rows = _rotated(layer, config, np.ascontiguousarray(chunk) * factors)
            scales = self._format.channel_scales(rows.reshape(len(rows), -1, positions), config)
            scales = np.maximum(scales, np.float32(1e-30))
            rows /= scales[:, None]
            values = rounding.round_keeping_mean(rows, mean)
            yield values.astype(dtype), scales, (rows - values) @ stable_mean * scales

    def _write(self, data: np.ndarray) -> ir.TensorProtocol:
        name = f"quantized-{next(self._file_numbers)}"
        np.ascontiguousarray(data).tofile(self._folder / name)
        dtype, shape = ir.DataType.from_numpy(data.dtype), ir.Shape(data.shape)
        return ir.ExternalTensor(
            name, 0, data.nbytes, dtype, shape=shape, name=name, base_dir=self._folder
        )


def _chunks(matrix: np.ndarray, size: int) -> Iterator[np.ndarray]:
    rows = max(16, size // matrix.shape[1])
    return (matrix[start : start + rows] for start in range(0, len(matrix), rows))


def _rotated(layer: Layer, config: QuantizationConfig, data: np.ndarray) -> np.ndarray:
    if not config.hadamard:
        return data
    matrix = rounding.hadamard_matrix(layer.hadamard_size)
    return np.asarray(data.reshape(-1, len(matrix)) @ matrix).reshape(data.shape)
