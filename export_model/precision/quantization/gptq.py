"""GPTQ (Frantar et al., 2022): the inputs not yet quantized make up for each input's error.

Correlated inputs can replace each other, so it minimizes the error of the layer's output, and not
that of its weights. This is its LDLQ form (Chee et al., 2023), which gives the same result from
one Cholesky factorization and no inverse.

The inputs go a group at a time. With per-group scales, each group is rounded at several scales,
and keeps the best.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from export_model.precision.quantization import rounding
from export_model.precision.quantization.config import GROUP_SIZE
from export_model.precision.quantization.observers import are_inactive

_DAMPING, _MEDIAN_DAMPING = 0.1, 0.01
"""Fractions of each diagonal entry, and of their median, that are added to it.

Calibration sees few samples, so each input is taken to be partly independent, and never zero.
"""
_PER_CHANNEL_DAMPING = 0.02
"""With 8 bits or more there is room for larger corrections."""
_PANEL = 128
"""How many columns of the Hessian are factorized at a time."""
_OUTPUTS_AT_ONCE = 768
"""Few enough that a group's values at every candidate scale stay in the processor's cache."""


def gptq_per_group(hessian: np.ndarray) -> rounding.GroupQuantizer:
    """Factorize a layer's Hessian, and return a function that quantizes the layer's weights.

    The Hessian is X.T @ X, over all the rows X of the layer's input. Its memory is reused.
    """
    diagonal = _damp(hessian, _DAMPING)
    # Act-order, among the groups and within each. It goes from the end, where the largest are.
    groups = np.arange(len(diagonal)).reshape(-1, GROUP_SIZE)
    groups = groups[np.argsort(diagonal[groups].sum(1), kind="stable")]
    order = np.take_along_axis(groups, np.argsort(diagonal[groups], kind="stable"), 1).ravel()
    importance = _factorize(hessian, order)
    feedback = hessian  # how much of each input's error every earlier one takes on

    def quantize(weights: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
        errors = weights[order]  # each row turns into its error once it is quantized
        targets, quantized = errors.copy(), np.empty(weights.shape, np.int8)
        scales = np.empty((len(groups), weights.shape[1]), np.float32)
        for done, start in enumerate(reversed(range(0, len(weights), GROUP_SIZE)), 1):
            rows = slice(start, start + GROUP_SIZE)
            within = np.tril(feedback[rows, rows], -1).T.copy()
            for first in range(0, weights.shape[1], _OUTPUTS_AT_ONCE):
                outputs = slice(first, first + _OUTPUTS_AT_ONCE)
                group = errors[rows, outputs], targets[rows, outputs]
                values, scale = _round_group(*group, within, importance[rows], bits)
                quantized[order[rows], outputs] = values
                scales[order[start] // GROUP_SIZE, outputs] = scale
                errors[rows, outputs] -= values * scale
            # Errors are handed on in runs of 1, 2, 1, 4, ... groups, so most products are large.
            run = GROUP_SIZE * (done & -done)  # the largest power of two that divides `done`
            source, later = slice(start, start + run), slice(max(start - run, 0), start)
            targets[later] += feedback[source, later].T @ errors[source]
        return quantized, scales

    return quantize


def gptq_per_channel(
    hessian: np.ndarray,
) -> Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    """Return a function that rounds [outputs, inputs, kernel positions] between two bounds.

    Its weights are already divided by their scales. Each kernel position makes up for its own
    errors, so a convolution needs only the Hessian of its channels. That one's memory is reused.
    """
    order = np.argsort(_damp(hessian, _PER_CHANNEL_DAMPING), kind="stable")
    _factorize(hessian, order)
    feedback = hessian

    def round_rows(rows: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
        weights, lowest, highest = (
            x.swapaxes(0, 1)[order].reshape(len(order), -1) for x in (rows, lowest, highest)
        )
        values, errors = np.empty_like(weights), np.empty_like(weights)
        for start in reversed(range(0, len(order), GROUP_SIZE)):
            end = min(start + GROUP_SIZE, len(order))
            values[start:end] = weights[start:end] + feedback[end:, start:end].T @ errors[end:]
            for row in reversed(range(start, end)):
                wanted = values[row] + feedback[row + 1 : end, row] @ errors[row + 1 : end]
                values[row] = np.minimum(np.maximum(np.rint(wanted), lowest[row]), highest[row])
                errors[row] = weights[row] - values[row]
        return values[np.argsort(order)].reshape(len(order), len(rows), -1).swapaxes(0, 1)

    return round_rows


def _damp(hessian: np.ndarray, damping: float) -> np.ndarray:
    """Enlarge the diagonal in place, and return it as it was."""
    diagonal = hessian.diagonal().copy()
    median = np.median(diagonal[diagonal > 0]) if diagonal.any() else 1
    # An inactive input would need huge weights to make up for another, so it is decoupled.
    inactive = are_inactive(diagonal)
    hessian[inactive], hessian[:, inactive] = 0, 0
    np.fill_diagonal(hessian, (1 + damping) * diagonal + _MEDIAN_DAMPING * median)
    return diagonal


def _round_group(
    weights: np.ndarray, targets: np.ndarray, within: np.ndarray, importance: np.ndarray, bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Round one group at each candidate scale, and return each output's best values and scale.

    `targets` are its [inputs, outputs] weights, after making up for the groups that are done.
    `within` says how much each input takes on of the errors of the group's later ones.
    """
    scales = rounding.candidate_scales(targets, bits)
    # An error is a weight less its rounded value. The weights' share is known from the start.
    wanted = ((targets + within @ weights)[:, None] / scales).reshape(GROUP_SIZE, -1)
    values = np.empty_like(wanted)
    for row in reversed(range(GROUP_SIZE)):
        wanted[row] -= within[row, row + 1 :] @ values[row + 1 :]
        rounding.round_and_clip(wanted[row], bits, out=values[row])
    wanted -= values
    losses = (importance @ np.square(wanted, out=wanted)).reshape(scales.shape)
    best = (losses * np.square(scales / scales[0])).argmin(0) * scales.shape[1]
    best += np.arange(scales.shape[1])
    return values.take(best, 1), scales.take(best)


def _factorize(matrix: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Reorder a symmetric matrix, and put L of its L @ D @ L.T below its diagonal, in place.

    Returns D's diagonal. numpy's own factorization needs five times the memory, in float64.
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
    roots = matrix.diagonal().copy()
    matrix /= roots
    return roots**2
