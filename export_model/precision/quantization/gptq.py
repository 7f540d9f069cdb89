"""Rounding in which the weights that are still to come make up for each one's error.

This is the method of Frantar et al., "GPTQ" (2022). Inputs that go together can stand in for each
other, so what counts is the error of the layer's result, not that of its weights.
"""

from __future__ import annotations

import numpy as np

from export_model.precision.quantization.blocks import BLOCK, block_steps, nearest
from export_model.precision.quantization.weights import are_silent

_DAMPING = 0.1
_QUIET_DAMPING = 0.01
"""Calibration sees few inputs, so each is taken to be partly independent, and none to be silent."""
_COLUMNS_AT_ONCE = 64


class Compensator:
    def __init__(self, moments: np.ndarray) -> None:
        """`moments` is the mean product of each two inputs."""
        self._power = power = moments.diagonal().astype(np.float32)
        self._order = order = np.argsort(-power, kind="stable")  # the loudest have most helpers
        usual = np.median(power[power > 0]) if power.any() else 1
        # A silent input would need huge weights to make up for another, so it stands alone.
        heard = ~are_silent(power)
        damped = moments.astype(np.float64) * (
            np.outer(heard, heard) | np.eye(len(power), dtype=bool)
        )
        damped += np.diag(_DAMPING * power + _QUIET_DAMPING * usual)
        factor = np.linalg.cholesky(np.linalg.inv(damped[order][:, order]), upper=True)
        self._shares = (factor / factor.diagonal()[:, None]).astype(np.float32)
        """How much of each input's error every later one takes."""

    def rounded(self, rows: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
        """The levels of [outputs, inputs], and each block's step."""
        steps, shares = block_steps(rows, bits, self._power), self._shares
        wide = np.ascontiguousarray(steps.T, np.float32)
        rest, levels = rows.T[self._order], np.empty(rows.shape[::-1], np.int8)
        for start in range(0, len(rest), _COLUMNS_AT_ONCE):
            end = min(start + _COLUMNS_AT_ONCE, len(rest))
            errors = np.zeros_like(rest[start:end])
            for done, place in enumerate(range(start, end)):
                column = self._order[place]
                wanted = rest[place] - shares[start:place, place] @ errors[:done]
                levels[column] = nearest(wanted / wide[column // BLOCK], bits)
                errors[done] = wanted - levels[column] * wide[column // BLOCK]
            rest[end:] -= shares[start:end, end:].T @ errors
        return levels.T, steps
