"""Predicted time of each algorithm for a 3x3 convolution.

It is modelled, not measured, so that an export is the same on every machine and every run. The
rates are those of two AVX2 cores, and only their ratios matter. `benchmarks/cost_model.py` checks
them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from export_model.providers.processors import AVX2, Processor
from export_model.targets.cpu.conv.winograd import TRANSFORMS, Transform

_DIRECT_MAC = 1 / 68e9
_MATMUL_MAC = 1 / 62e9
_STREAMED_WEIGHT = 4 / 40e9
_PACKED_WEIGHT = 4 / 10e9
"""MatMul copies its right operand into panels on every run, when that has a batch axis."""
_TRANSFORMED_VALUE = 0.75e-9
_MOVED_VALUE = 0.8e-9
_OVERHEAD = 100e-6
_VECTOR = 16
"""MatMul computes this many columns at a time."""
_CACHED_VALUES = 6 << 20
BAND_TILES = 256
_AVX512 = replace(AVX2, fp32_mac_rate=2 * AVX2.fp32_mac_rate)
"""Its vectors are twice as wide, and its memory is no faster."""


@dataclass(frozen=True)
class ConvShape:
    batch: int
    inputs: int
    outputs: int
    height: int
    width: int
    """Of the output."""
    blocked: bool = False
    """Whether its neighbours keep onnxruntime's blocked layout, which Winograd must leave."""

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width


@dataclass(frozen=True)
class ConvAlgorithm:
    transform: Transform | None = None
    """None for the plain Conv."""
    weights_first: bool = False
    """Whether the weights are MatMul's left operand, which suits few tiles."""
    banded: bool = False
    """Whether tiles are worked through a band at a time, to stay in cache."""

    @property
    def name(self) -> str:
        if self.transform is None:
            return "Conv"
        styles = {"weights first": self.weights_first, "in bands": self.banded}
        return ", ".join([self.transform.name, *(style for style, used in styles.items() if used)])

    @classmethod
    def named(cls, name: str) -> ConvAlgorithm:
        settings = itertools.product([None, *TRANSFORMS], (False, True), (False, True))
        return next(each for each in itertools.starmap(cls, settings) if each.name == name)


DIRECT = ConvAlgorithm()
"""The plain Conv."""


def tiles(layer: ConvShape, transform: Transform) -> int:
    rows, columns = (math.ceil(size / transform.tile) for size in (layer.height, layer.width))
    return layer.batch * rows * columns


def candidates(layer: ConvShape, transform: Transform) -> list[ConvAlgorithm]:
    values = transform.points**2 * tiles(layer, transform) * max(layer.inputs, layer.outputs)
    if values > _CACHED_VALUES and tiles(layer, transform) >= 4 * BAND_TILES:
        return [ConvAlgorithm(transform, banded=True)]
    return [ConvAlgorithm(transform), ConvAlgorithm(transform, weights_first=True)]


def added_bytes(layer: ConvShape, algorithm: ConvAlgorithm) -> int:
    points = algorithm.transform.points**2 if algorithm.transform else 9
    return 4 * (points - 9) * layer.inputs * layer.outputs


def predictions(layer: ConvShape, fast: Iterable[ConvAlgorithm]) -> dict[ConvAlgorithm, float]:
    """Return the times with AVX2 of the plain Conv, and of each that is no slower with AVX-512.

    Winograd trades arithmetic for memory traffic, so wider vectors can turn a gain into a loss.
    """
    limit = seconds(layer, DIRECT, _AVX512)
    return {x: seconds(layer, x) for x in (DIRECT, *fast) if seconds(layer, x, _AVX512) <= limit}


def seconds(layer: ConvShape, algorithm: ConvAlgorithm, processor: Processor = AVX2) -> float:
    pairs, transform = layer.inputs * layer.outputs, algorithm.transform
    arithmetic, movement = (
        AVX2.fp32_mac_rate / processor.fp32_mac_rate,
        AVX2.elementwise_rate / processor.elementwise_rate,
    )
    if transform is None:
        return 9 * pairs * (layer.pixels * _DIRECT_MAC * arithmetic + _STREAMED_WEIGHT)
    count, points = tiles(layer, transform), transform.points**2
    mac, moved = _MATMUL_MAC * arithmetic, _MOVED_VALUE * movement
    transformed = points * count * (layer.inputs + layer.outputs)
    total = _OVERHEAD + transformed * _TRANSFORMED_VALUE * movement
    if algorithm.weights_first:
        total += points * pairs * (math.ceil(count / _VECTOR) * _VECTOR * mac + _STREAMED_WEIGHT)
        total += layer.pixels * layer.outputs * moved
    else:
        total += points * pairs * (count * mac + _PACKED_WEIGHT)
    return total + layer.blocked * 2 * layer.pixels * (layer.inputs + layer.outputs) * moved
