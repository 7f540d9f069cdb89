"""How quantized weights are scaled for a CPU's integer kernels, and stored in 8 to 16 bits.

Values of 10 or 12 bits take one byte each, and a second tensor packs their lowest bits. There, axis
1 is cut into as many parts as share a byte, so that one row of an embedding can be unpacked alone.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.layers import Weight
from export_model.precision.quantization.rounding import max_abs
from export_model.precision.quantization.weights import WeightFormat


class PackedFormat(WeightFormat):
    def channel_scales(self, rows: np.ndarray, config: QuantizationConfig) -> np.ndarray:
        """For integer kernels, choose the smallest scales at which no pair adds up past 128.

        Without VNNI, the kernels add the products of inputs 2k and 2k + 1 in 16 bits, which hold
        255 * 128 and no more. Rounding a pair adds less than 2 to its 127.
        """
        if not config.integer:
            return super().channel_scales(rows, config)
        pairs = rows[:, 0 : rows.shape[1] - 1 : 2] + rows[:, 1::2]
        return np.asarray(np.maximum(max_abs(rows), max_abs(pairs)) / 127)

    def bounds(self, rows: np.ndarray, config: QuantizationConfig) -> tuple[np.ndarray, np.ndarray]:
        """Give each weight of a pair half of the room that their sum leaves."""
        lowest, highest = super().bounds(rows, config)
        if config.integer:
            first, second = np.s_[:, 0 : rows.shape[1] - 1 : 2], np.s_[:, 1::2]
            half = np.rint((rows[first] - rows[second]) / 2)
            for own, middle in ((first, half), (second, -half)):
                lowest[own] = np.maximum(lowest[own], middle - 64)
                highest[own] = np.minimum(highest[own], middle + 64)
        return lowest, highest

    def pack(
        self, quantized: np.ndarray, weight: Weight, config: QuantizationConfig
    ) -> list[np.ndarray]:
        (data,), low_bits = super().pack(quantized, weight, config), config.bits % 8
        if not low_bits:
            return [data]
        parts = np.split((data & (2**low_bits - 1)).astype(np.uint8), 8 // low_bits, axis=1)
        shifted = [part << (low_bits * index) for index, part in enumerate(parts)]
        return [(data >> low_bits).astype(np.int8), np.bitwise_or.reduce(shifted)]


def can_pack(shape: tuple[int, ...], bits: int) -> bool:
    return bits % 8 == 0 or shape[1] % (8 // (bits % 8)) == 0


def unpack(b: Builder, tensors: list[ir.Value], bits: int, axis: int) -> ir.Value:
    """Emit the quantized values as fp32. `axis` is where axis 1 of the stored tensors now is."""
    high, low_bits = b.cast(tensors[0], q.FLOAT), bits % 8
    if not low_bits:
        return high
    shifts = range(0, 8, low_bits)
    parts = (b.BitShift(tensors[1], np.uint8(shift), direction="RIGHT") for shift in shifts)
    low = b.BitwiseAnd(b.Concat(*parts, axis=axis), np.uint8(2**low_bits - 1))
    return b.Add(b.Mul(high, 2.0**low_bits), b.cast(low, q.FLOAT))
