"""GPTQ (Frantar et al., 2022): the inputs not yet quantized make up for each input's error.

Correlated inputs can replace each other, so it minimizes the error of the layer's output, and not
that of its weights. This is its LDLQ form (Chee et al., 2023), which gives the same result from
one Cholesky factorization and no inverse.
"""

from __future__ import annotations

import numpy as np

from export_model.precision.quantization import rounding
from export_model.precision.quantization.config import GROUP_SIZE
from export_model.precision.quantization.observers import are_inactive

_DAMPING, _MEDIAN_DAMPING = 0.1, 0.01
"""Fractions of each diagonal entry, and of their median, that are added to it.

Calibration sees few samples, so each input is taken to be partly independent, and never zero.
"""
_PANEL = 128
"""How many columns of the Hessian are factorized at a time."""
_INPUTS_ONE_BY_ONE = 16


def gptq_quantizer(hessian: np.ndarray) -> rounding.GroupQuantizer:
    """Factorize a layer's Hessian, and return a function that quantizes the layer's weights.

    The Hessian is X.T @ X, over all the rows X of the layer's input. Its memory is reused.
    """
    diagonal = hessian.diagonal().copy()
    median = np.median(diagonal[diagonal > 0]) if diagonal.any() else 1
    # An inactive input would need huge weights to make up for another, so it is decoupled.
    inactive = are_inactive(diagonal)
    hessian[inactive], hessian[:, inactive] = 0, 0
    np.fill_diagonal(hessian, (1 + _DAMPING) * diagonal + _MEDIAN_DAMPING * median)
    order = np.argsort(diagonal, kind="stable")  # act-order: from the end, so the largest go first
    feedback = _unit_cholesky(hessian, order)

    def quantize(weights: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
        scales = rounding.group_scales(weights, bits, diagonal)
        errors = weights[order]  # each row turns into its error once it is quantized
        targets, quantized = errors.copy(), np.empty(weights.shape, np.int8)

        def quantize_range(start: int, end: int) -> None:
            if end - start > _INPUTS_ONE_BY_ONE:
                middle = (start + end) // 2
                quantize_range(middle, end)
                targets[start:middle] += feedback[middle:end, start:middle].T @ errors[middle:end]
                quantize_range(start, middle)
                return
            for row in reversed(range(start, end)):
                scale = scales[order[row] // GROUP_SIZE]
                target = targets[row] + feedback[row + 1 : end, row] @ errors[row + 1 : end]
                quantized[order[row]] = values = rounding.round_and_clip(target / scale, bits)
                errors[row] -= values * scale

        quantize_range(0, len(weights))
        return quantized, scales

    return quantize


def _unit_cholesky(matrix: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Reorder a symmetric matrix, and put L of its L @ D @ L.T below its diagonal, in place.

    numpy's own factorization would need five times the memory, since it works in float64.
    """
    panels = [slice(start, start + _PANEL) for start in range(0, len(matrix), _PANEL)]
    for panel in panels:
        matrix[panel] = matrix[panel].take(order, 1)
    for panel in panels:
        matrix[:, panel] = matrix[order, panel]
    for panel in panels:
        done, below = slice(panel.start), matrix[panel.start :, panel]
        below -= matrix[panel.start :, done] @ matrix[panel, done].T
        factor = np.linalg.cholesky(below[:_PANEL].astype(np.float64))
        below[_PANEL:] = below[_PANEL:] @ np.linalg.inv(factor).T.astype(np.float32)
        below[:_PANEL] = factor
    matrix /= matrix.diagonal().copy()
    return matrix
