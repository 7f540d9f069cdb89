"""Rounding weights. Each result is written to a file once, and every later graph refers to it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.precision.quantization import blocks, config
from export_model.precision.quantization.backends.onnxruntime.activations import is_normalized
from export_model.precision.quantization.backends.onnxruntime.im2col import in_window_order
from export_model.precision.quantization.backends.onnxruntime.packing import packed
from export_model.precision.quantization.config import Form
from export_model.precision.quantization.layers import Kind, Layer, Weight
from export_model.precision.quantization.observers import Statistics

_QUIETEST_CHANNEL = 0.25
"""Of the median. A channel that was quiet in calibration may be louder later."""
_SILENT = 1 / 16
"""Of the ninth decile, which stays loud where the samples left most channels silent."""
_CORRECTIONS = 3
_CHUNK = 1 << 18
"""Weights are rounded this many at a time, to stay in cache."""
_BLOCKS_CHUNK = 1 << 22
BlockRounding = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]
"""From [outputs, inputs] and a number of bits, to the levels and each block's step."""


class Rounded(NamedTuple):
    levels: list[ir.TensorProtocol]
    """As `packed` gives them."""
    steps: np.ndarray
    """What one level is worth, for each output."""
    drift: np.ndarray
    """What the bias puts back of each output's mean. It is 0 unless a norm fixes the input's size,
    since it would drown an input that is much quieter than the samples."""


@functools.cache
def rotation(size: int) -> np.ndarray:
    """Hadamard's orthogonal matrix, with some rows negated so that a constant is spread too."""
    index = np.arange(size)
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return (signs * (-1.0) ** np.bitwise_count(index[:, None] & index) / size**0.5).astype("f")


def steps_without_saturation(rows: np.ndarray) -> np.ndarray:
    """For [outputs, inputs, positions]: the smallest steps at which no pair adds up past 128.

    Without an 8-bit dot product, the kernels add the products of inputs 2k and 2k + 1 in 16 bits,
    which hold 255 * 128 and no more. Rounding a pair adds less than 2 to its 127.
    """
    pairs = rows[:, 0 : rows.shape[1] - 1 : 2] + rows[:, 1::2]
    return np.asarray(np.maximum(_largest(rows), _largest(pairs)) / 127)


def _largest(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(rows.max((1, 2)), -rows.min((1, 2))))


def _at_least(values: np.ndarray, part_of_median: float) -> np.ndarray:
    """Relative to the median of those that are above 0."""
    usual = np.median(values[values > 0]) if values.any() else 1
    return np.asarray(np.maximum(values / usual, part_of_median))


def are_silent(sizes: np.ndarray) -> np.ndarray:
    """The channels of which calibration saw so little that their statistics mean nothing."""
    heard = sizes[sizes > 0]
    return np.asarray(sizes <= _SILENT * (np.quantile(heard, 0.9) if heard.size else 0))


def _keeping_the_mean(rows: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Round [outputs, inputs] so that the errors nearly cancel on the input `mean`.

    Values that are near a tie go the other way, and none moves by a whole level.
    """
    levels, largest = np.rint(rows), np.abs(mean).max()
    if not largest:
        return np.asarray(levels)
    mean = mean / largest
    shift, rest = np.zeros(len(rows), np.float32), (rows - levels) @ mean
    for _ in range(_CORRECTIONS):
        tried = (shift + rest / (mean @ mean)).clip(-0.45, 0.45)
        moved = np.rint(rows + tried[:, None] * mean)
        left = (rows - moved) @ mean
        better = abs(left) <= abs(rest)
        levels[better], shift[better], rest[better] = moved[better], tried[better], left[better]
    return np.asarray(levels)


def _to_nearest(rows: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    steps = blocks.block_steps(rows, bits)
    return blocks.nearest(rows / steps.repeat(blocks.BLOCK, 1), bits).astype(np.int8), steps


class WeightStore:
    def __init__(self, folder: Path, statistics: Mapping[Layer, Statistics]) -> None:
        self._folder, self.statistics = folder, statistics
        self._rounded: dict[object, Rounded] = {}
        self._numbers = itertools.count()
        self._balances: dict[Layer, np.ndarray] = {}

    def factors(self, layer: Layer, form: Form) -> np.ndarray | None:
        """What each input channel is divided by, and its weights multiplied by."""
        if not form.balanced or layer.kind == Kind.OTHER:
            return None
        if layer not in self._balances:
            self._balances[layer] = self._balance(layer)
        return self._balances[layer]

    def _balance(self, layer: Layer) -> np.ndarray:
        """Halfway between equal channels of the input, and equal ones of the weights."""
        matrices = [(w.inputs, w.matrix()) for w in layer.weights]
        powers = [np.einsum("oi,oi->i", m, m).reshape(inputs, -1).sum(1) for inputs, m in matrices]
        norms, seen = np.sum(powers, 0) ** 0.5, self.statistics.get(layer)
        weights = _at_least(norms, 0.05)
        if seen is None or not seen.varies:
            return np.asarray(weights**-0.5, np.float32)
        level = np.sqrt(seen.extent * np.sqrt(seen.power.mean(0)))
        # A small channel with large weights is in other units. A silent one is taken to be usual.
        level[are_silent(level) & are_silent(level * norms)] = 0
        level = np.where(level > 0, _at_least(level, _QUIETEST_CHANNEL), 1)
        return np.asarray(np.sqrt(level / weights), np.float32)

    def side_channels(self, layer: Layer, form: Form) -> np.ndarray:
        widths = self.statistics[layer].extent / self.factors(layer, config.BALANCED)
        return np.sort(np.argsort(-widths, kind="stable")[: config.SIDE_CHANNELS * form.side])

    def input_scales(self, layer: Layer, form: Form) -> np.ndarray:
        """What an integer form multiplies its input by. It is 0 for a side channel."""
        factors = self.factors(layer, form)
        scales = np.ones_like(self.statistics[layer].extent) if factors is None else 1 / factors
        scales[self.side_channels(layer, form)] = 0
        return scales

    def rounded(self, layer: Layer, weight: Weight, form: Form) -> Rounded:
        """The levels are [inputs, outputs] for an integer form, and else like the operand."""
        if form.blocks:
            if (layer, weight.key, form) not in self._rounded:
                self.round_with(layer, form, _to_nearest)
            return self._rounded[layer, weight.key, form]
        transposed = weight.outputs_last or form.integer
        key = layer, weight.key, transposed, dataclasses.replace(form, by_row=False)
        if key not in self._rounded:
            levels, steps, drift = self._round(layer, weight, form)
            levels = in_window_order(levels, weight.inputs) if form.integer else levels
            data = levels.T if transposed else levels.reshape(weight.shape)
            self._rounded[key] = Rounded(
                list(map(self._written, packed(data, form.bits))), steps, drift
            )
        return self._rounded[key]

    def round_with(self, layer: Layer, form: Form, rounding: BlockRounding) -> None:
        """Settle a form in blocks. Its stored tensors are the levels, and then the steps."""
        factors = self.factors(layer, form)
        for weight in layer.weights:
            matrix, count = weight.matrix(), max(16, _BLOCKS_CHUNK // weight.inputs)
            chunks = (matrix[start : start + count] for start in range(0, len(matrix), count))
            parts = [rounding(self._mixed(layer, form, x * factors), form.bits) for x in chunks]
            levels, steps = (np.concatenate(each) for each in zip(*parts, strict=True))
            stored = [self._written(blocks.in_bytes(levels, form.bits)), self._written(steps)]
            nothing = np.zeros(0, np.float32)
            self._rounded[layer, weight.key, form] = Rounded(stored, nothing, nothing)

    def as_the_product_sees(self, layer: Layer, form: Form, moments: np.ndarray) -> np.ndarray:
        """The products of each two inputs, once those are balanced and rotated."""
        scales = self.input_scales(layer, form)
        one_side = self._mixed(layer, form, moments * scales * scales[:, None])
        return self._mixed(layer, form, np.ascontiguousarray(one_side.T))

    def _round(self, layer: Layer, weight: Weight, form: Form) -> list[np.ndarray]:
        matrix, factors = weight.matrix(), self.factors(layer, form)
        positions = matrix.shape[1] // weight.inputs
        factors = np.ones(weight.inputs, np.float32) if factors is None else factors.copy()
        mean = np.zeros(matrix.shape[1], np.float32)
        if form.integer:
            factors[self.side_channels(layer, form)] = 0
            usual = self.statistics[layer].mean.mean(0) * self.input_scales(layer, form)
            mean = self._mixed(layer, form, np.repeat(usual, positions))
        factors = np.repeat(factors, positions)
        steady = mean * all(is_normalized(site.source) for site in layer.products)

        def part(rows: np.ndarray) -> tuple[np.ndarray, ...]:
            rows = self._mixed(layer, form, np.ascontiguousarray(rows) * factors)
            cube = rows.reshape(len(rows), weight.inputs, positions)
            top = 2 ** (form.bits - 1) - 1
            steps = steps_without_saturation(cube) if form.integer else _largest(cube) / top
            steps = np.maximum(steps, np.float32(1e-30))
            rows /= steps[:, None]
            levels = _keeping_the_mean(rows, mean)
            return levels.astype(np.min_scalar_type(-top)), steps, (rows - levels) @ steady * steps

        count = max(16, _CHUNK // matrix.shape[1])
        parts = [part(matrix[start : start + count]) for start in range(0, len(matrix), count)]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def _mixed(self, layer: Layer, form: Form, data: np.ndarray) -> np.ndarray:
        if not form.rotated:
            return data
        return np.asarray(data.reshape(-1, layer.block) @ rotation(layer.block)).reshape(data.shape)

    def _written(self, data: np.ndarray) -> ir.TensorProtocol:
        name = f"rounded-{next(self._numbers)}"
        np.ascontiguousarray(data).tofile(self._folder / name)
        dtype, shape = ir.DataType.from_numpy(data.dtype), ir.Shape(data.shape)
        return ir.ExternalTensor(
            name, 0, data.nbytes, dtype, shape=shape, name=name, base_dir=self._folder
        )
