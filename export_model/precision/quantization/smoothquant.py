"""SmoothQuant (Xiao et al., 2022): moving part of an input's outliers into the weights.

x @ W   =>   (x / factors) @ (factors * W)
"""

from __future__ import annotations

import numpy as np

from export_model.precision.quantization.layers import Layer, Weight
from export_model.precision.quantization.observers import are_inactive

_SMALLEST_INPUT = 0.25
"""Relative to the median channel. One that was small in calibration may be larger in use."""
_SMALLEST_WEIGHTS = 0.05
_SMALLEST_EQUALIZED = 1e-4


def smoothing_factors(layer: Layer, magnitudes: np.ndarray | None) -> np.ndarray:
    """Return a factor for each input channel, with a migration strength (alpha) of 0.5.

    Without the `magnitudes` of the input's channels, the factors only even out the weights.
    """
    norms = _norms_by_input(layer.weights)
    weights = _relative_to_median(norms, _SMALLEST_WEIGHTS)
    if magnitudes is None:
        return np.asarray(weights**-0.5, np.float32)
    # An inactive channel counts as a median one. A small one with large weights is not inactive:
    # it is in other units.
    inputs = magnitudes * ~(are_inactive(magnitudes) & are_inactive(magnitudes * norms))
    inputs = np.where(inputs > 0, _relative_to_median(inputs, _SMALLEST_INPUT), 1)
    return np.asarray(np.sqrt(inputs / weights), np.float32)


def equalizing_factors(weight: Weight) -> np.ndarray:
    """Return factors that give each input channel's weights the same norm, which is alpha = 0.

    Each input is then as large as its share of the output, so no input that is still to come can
    magnify the rounding of small weights, or crowd out inputs that matter more.
    """
    norms = _norms_by_input([weight])
    return np.asarray(1 / _relative_to_median(norms, _SMALLEST_EQUALIZED), np.float32)


def _norms_by_input(weights: list[Weight]) -> np.ndarray:
    powers = [
        power.reshape(weight.inputs, -1).sum(1)
        for weight in weights
        for power in weight.map_rows(lambda rows: np.einsum("oi,oi->i", rows, rows))
    ]
    return np.asarray(np.sum(powers, 0) ** 0.5)


def _relative_to_median(values: np.ndarray, minimum: float) -> np.ndarray:
    median = np.median(values[values > 0]) if values.any() else 1
    return np.asarray(np.maximum(values / median, minimum))
