"""Ways to compute a 3-tap filter with fewer multiplications, by exact algebra.

Along one axis, a tile of outputs is `collect @ ((spread @ taps) * (mix @ inputs))`. Nesting that
over both axes gives the 3x3 convolution (Lavin and Gray, "Fast Algorithms for Convolutional Neural
Networks"). Only the middle product is repeated for every pair of channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial


@dataclass(frozen=True, eq=False)
class Algorithm:
    name: str
    mix: np.ndarray
    """[products, inputs of a tile]"""
    spread: np.ndarray
    """[products, 3]"""
    collect: np.ndarray
    """[results, products]. A result past `tile` is the last output of an axis of odd length."""
    tile: int
    """Outputs to a tile."""
    step: int
    """Inputs from one tile to the next."""

    @property
    def products(self) -> int:
        return len(self.mix)


def _winograd(points: Sequence[float]) -> Algorithm:
    """Evaluate at these points and at infinity, multiply, and interpolate."""
    count = len(points) + 1
    tile = count - 2
    others = [[p for p in points if p != point] for point in points]
    mix = np.array(
        [[*polynomial.polyfromroots(rest), 0] for rest in others]
        + [polynomial.polyfromroots(points)]
    )
    weights = np.array(
        [np.prod(np.subtract(point, rest)) for point, rest in zip(points, others, strict=True)]
    )
    spread = np.vstack([polynomial.polyvander(points, 2) / weights[:, None], np.eye(3)[-1]])
    collect = np.vstack([polynomial.polyvander(points, tile - 1), np.eye(tile)[-1]]).T
    return Algorithm(f"Winograd F({tile}x{tile})", mix, spread, collect, tile, tile)


def _after_upsampling(plain: Algorithm) -> Algorithm:
    """On doubled pixels, a tile has fewer distinct inputs, and the product at -1 is always zero."""
    source = (np.arange(plain.tile + 2) + 1) // 2
    mix = plain.mix @ np.eye(source[-1] + 1)[source]
    used = mix.any(axis=1)
    name = f"upsampling folded into {plain.name}"
    return Algorithm(
        name, mix[used], plain.spread[used], plain.collect[:, used], plain.tile, plain.tile // 2
    )


F2 = _winograd([0, 1, -1])
F4 = _winograd([0, 1, -1, 0.5, -2])  # these points lose less to rounding than 2 and -2
UP2 = _after_upsampling(F2)
UP4 = _after_upsampling(F4)
UP2_ANY_LENGTH = Algorithm(
    "upsampling folded into Winograd F(2x2), odd sizes too",
    mix=np.array([[1, -1, 0], [0, 1, 0], [0, -1, 1]]),
    spread=np.array([[1, 0, 0], [1, 1, 1], [0, 0, 1]]),
    # Where the doubled row is cut short, its last tap reads padding. The third product undoes it.
    collect=np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1]]),
    tile=2,
    step=1,
)
