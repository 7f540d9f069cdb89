"""Predicted time of each form of a 3x3 convolution.

A model, and not a stopwatch, so that an export is the same on every machine and every run. The
rates are those of two AVX2 cores, and only their ratios matter. `benchmarks/cost_model.py` checks
them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from export_model.providers.processors import AVX2, Processor
from export_model.targets.cpu.conv.algorithms import Algorithm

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


@dataclass(frozen=True)
class Layer:
    batch: int
    inputs: int
    outputs: int
    height: int
    width: int
    """Of the output."""
    blocked: bool = False
    """Whether its neighbours keep onnxruntime's blocked layout, which any other form must leave."""

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width


@dataclass(frozen=True)
class Form:
    algorithm: Algorithm | None = None
    """None for the plain Conv."""
    weights_first: bool = False
    """Whether the weights are MatMul's left operand, which suits few tiles."""
    banded: bool = False
    """Whether tiles are worked through a band at a time, to stay in cache."""

    @property
    def name(self) -> str:
        if self.algorithm is None:
            return "Conv"
        styles = {"weights first": self.weights_first, "in bands": self.banded}
        return ", ".join([self.algorithm.name, *(style for style, used in styles.items() if used)])


def tiles(layer: Layer, algorithm: Algorithm) -> int:
    return (
        layer.batch
        * math.ceil(layer.height / algorithm.tile)
        * math.ceil(layer.width / algorithm.tile)
    )


def forms(layer: Layer, algorithm: Algorithm) -> list[Form]:
    values = algorithm.products**2 * tiles(layer, algorithm) * max(layer.inputs, layer.outputs)
    if values > _CACHED_VALUES and tiles(layer, algorithm) >= 4 * BAND_TILES:
        return [Form(algorithm, banded=True)]
    return [Form(algorithm), Form(algorithm, weights_first=True)]


def added_bytes(layer: Layer, form: Form) -> int:
    products = form.algorithm.products**2 if form.algorithm else 9
    return 4 * (products - 9) * layer.inputs * layer.outputs


def seconds(layer: Layer, form: Form, processor: Processor = AVX2) -> float:
    """Forms are always chosen by the default's rates. int8 compares itself by its own kind's."""
    pairs, algorithm = layer.inputs * layer.outputs, form.algorithm
    arithmetic, movement = AVX2.fp32_macs / processor.fp32_macs, AVX2.values / processor.values
    if algorithm is None:
        return 9 * pairs * (layer.pixels * _DIRECT_MAC * arithmetic + _STREAMED_WEIGHT)
    count, products = tiles(layer, algorithm), algorithm.products**2
    mac, moved = _MATMUL_MAC * arithmetic, _MOVED_VALUE * movement
    transformed = products * count * (layer.inputs + layer.outputs)
    total = _OVERHEAD + transformed * _TRANSFORMED_VALUE * movement
    if form.weights_first:
        total += products * pairs * (math.ceil(count / _VECTOR) * _VECTOR * mac + _STREAMED_WEIGHT)
        total += layer.pixels * layer.outputs * moved
    else:
        total += products * pairs * (count * mac + _PACKED_WEIGHT)
    return total + layer.blocked * 2 * layer.pixels * (layer.inputs + layer.outputs) * moved
