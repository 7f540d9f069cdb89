"""Weights in blocks that each have a step of their own, as onnxruntime's MatMulNBits reads them."""

from __future__ import annotations

import numpy as np

BLOCK = 32
_TINY = 1e-30
_CLIPPING = (1.0, 0.94, 0.88)
"""In 4 bits, finer steps may be worth cutting off a block's largest weight."""


def block_steps(rows: np.ndarray, bits: int, importance: np.ndarray | float = 1) -> np.ndarray:
    """[outputs, blocks]. `importance` weighs each input's error.

    There is one more level below 0 than above, so the sign puts each block's largest weight there.
    """
    blocks, half = rows.reshape(len(rows), -1, BLOCK), 2 ** (bits - 1)
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2)
    parts = _CLIPPING if bits == 4 else _CLIPPING[:1]
    largest = np.where(np.abs(largest) < _TINY, np.float32(_TINY), largest)
    choices = [largest * (-part / half) for part in parts]
    errors = []
    for steps in choices:
        error = nearest(blocks / steps, bits) * steps - blocks
        weighed = np.square(error).reshape(rows.shape) * importance
        errors.append(weighed.reshape(blocks.shape).sum(2))
    return np.asarray(np.choose(np.argmin(errors, 0), [each[..., 0] for each in choices]))


def nearest(levels: np.ndarray, bits: int) -> np.ndarray:
    return np.asarray(np.rint(levels).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def in_bytes(levels: np.ndarray, bits: int) -> np.ndarray:
    """[outputs, blocks, bytes], counted from the lowest level. The first of a pair is low."""
    data = (levels.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8)
    data = data if bits == 8 else data[:, ::2] | data[:, 1::2] << 4
    return data.reshape(len(data), -1, BLOCK * bits // 8)
