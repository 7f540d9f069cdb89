"""Levels of 10 or 12 bits, as one byte each and a second tensor that packs their lowest bits.

Axis 1 is cut into as many parts as share a byte, so a row of a table can be unpacked by itself.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder


def can_pack(shape: tuple[int, ...], bits: int) -> bool:
    return bits % 8 == 0 or shape[1] % (8 // (bits % 8)) == 0


def packed(levels: np.ndarray, bits: int) -> list[np.ndarray]:
    """The tensors to store: one, or two if `bits` is no whole number of bytes."""
    if not (low := bits % 8):
        return [levels]
    parts = np.split((levels & (2**low - 1)).astype(np.uint8), 8 // low, axis=1)
    shifted = [part << (low * index) for index, part in enumerate(parts)]
    return [(levels >> low).astype(np.int8), np.bitwise_or.reduce(shifted)]


def unpacked(b: Builder, tensors: list[ir.Value], bits: int, axis: int) -> ir.Value:
    """The levels in fp32. `axis` is where axis 1 of the stored tensors now is."""
    whole = b.cast(tensors[0], q.FLOAT)
    if not (low := bits % 8):
        return whole
    shifted = (b.BitShift(tensors[1], np.uint8(x), direction="RIGHT") for x in range(0, 8, low))
    rest = b.BitwiseAnd(b.Concat(*shifted, axis=axis), np.uint8(2**low - 1))
    return b.Add(b.Mul(whole, 2.0**low), b.cast(rest, q.FLOAT))
