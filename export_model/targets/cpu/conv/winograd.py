"""Winograd's transforms, which compute a 3-tap filter with fewer multiplications.

Along one axis, a tile of outputs is `A @ ((G @ taps) * (B @ inputs))`, for the output, weight and
input matrices. Nesting that over both axes gives the 3x3 convolution (Lavin and Gray, "Fast
Algorithms for Convolutional Neural Networks"). Only the `*` is repeated for every pair of channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial


@dataclass(frozen=True, eq=False)
class Transform:
    name: str
    input_matrix: np.ndarray
    """[points, inputs of a tile]"""
    weight_matrix: np.ndarray
    """[points, 3]"""
    output_matrix: np.ndarray
    """[results, points]. A result past `tile` is the last output of an axis of odd length."""
    tile: int
    """Outputs to a tile."""
    step: int
    """Inputs from one tile to the next."""

    @property
    def upsamples(self) -> bool:
        return self.step < self.tile

    @property
    def points(self) -> int:
        return len(self.input_matrix)


def _winograd(points: Sequence[float]) -> Transform:
    """Evaluate at these points and at infinity, multiply, and interpolate."""
    tile = len(points) - 1
    others = [[p for p in points if p != point] for point in points]
    input_matrix = np.array(
        [[*polynomial.polyfromroots(rest), 0] for rest in others]
        + [polynomial.polyfromroots(points)]
    )
    weights = np.array(
        [np.prod(np.subtract(point, rest)) for point, rest in zip(points, others, strict=True)]
    )
    weight_matrix = np.vstack([polynomial.polyvander(points, 2) / weights[:, None], np.eye(3)[-1]])
    output_matrix = np.vstack([polynomial.polyvander(points, tile - 1), np.eye(tile)[-1]]).T
    name = f"Winograd F({tile}x{tile})"
    return Transform(name, input_matrix, weight_matrix, output_matrix, tile, tile)


def _after_upsampling(plain: Transform) -> Transform:
    """On doubled pixels, a tile has fewer distinct inputs, and the term at -1 is always zero."""
    source = (np.arange(plain.tile + 2) + 1) // 2
    input_matrix = plain.input_matrix @ np.eye(source[-1] + 1)[source]
    used = input_matrix.any(axis=1)
    name = f"upsampling folded into {plain.name}"
    matrices = input_matrix[used], plain.weight_matrix[used], plain.output_matrix[:, used]
    return Transform(name, *matrices, plain.tile, plain.tile // 2)


F2 = _winograd([0, 1, -1])
F4 = _winograd([0, 1, -1, 0.5, -2])  # these points lose less to rounding than 2 and -2
UP2 = _after_upsampling(F2)
UP4 = _after_upsampling(F4)
UP2_ANY_LENGTH = Transform(
    "upsampling folded into Winograd F(2x2), odd sizes too",
    input_matrix=np.array([[1, -1, 0], [0, 1, 0], [0, -1, 1]]),
    weight_matrix=np.array([[1, 0, 0], [1, 1, 1], [0, 0, 1]]),
    # Where the doubled row is cut short, its last tap reads padding. The third term undoes it.
    output_matrix=np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1]]),
    tile=2,
    step=1,
)
TRANSFORMS = (F2, F4, UP2, UP4, UP2_ANY_LENGTH)
