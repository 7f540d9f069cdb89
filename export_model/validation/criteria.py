"""How close an output is to its reference."""

from __future__ import annotations

import math

import numpy as np

from export_model.report import Comparison
from export_model.samples.arrays import Arrays

EXACT_DB = 300.0
"""What an exact match scores, since JSON has no infinity."""


def compare(
    actual: np.ndarray, expected: np.ndarray, floor: float, sample: str = "", output: str = ""
) -> Comparison:
    """PSNR, with the reference's largest magnitude as the peak. Integers and bools must match."""

    def failed(problem: str) -> Comparison:
        return Comparison(sample, output, None, None, False, problem)

    actual = np.asarray(actual)
    if actual.shape != expected.shape:
        return failed(f"has shape {list(actual.shape)} in place of {list(expected.shape)}")
    if expected.dtype.kind != "f":
        wrong = np.count_nonzero(actual != expected)
        if wrong:
            return failed(f"differs in {wrong} of {expected.size} values")
        return Comparison(sample, output, EXACT_DB, 0.0, True)
    if np.isnan(actual).any() or np.isnan(expected).any():
        return failed("has NaN" if np.isnan(actual).any() else "has NaN in the reference")
    finite = np.isfinite(actual) & np.isfinite(expected)
    if (actual[~finite] != expected[~finite]).any():
        return failed("has infinities that differ from the reference's")
    reference = expected[finite].astype(np.float64)
    error = np.abs(actual[finite] - reference)
    largest = float(error.max(initial=0))
    psnr = EXACT_DB
    if largest:
        peak = float(np.abs(reference).max()) or 1.0
        rms = largest * math.sqrt(np.mean((error / largest) ** 2))
        psnr = min(psnr, 20 * math.log10(peak / rms))
    return Comparison(sample, output, round(psnr, 2), float(f"{largest:.4g}"), psnr >= floor)


def compare_all(
    actual: Arrays, expected: Arrays, floor: float, sample: str = ""
) -> list[Comparison]:
    return [
        compare(actual[name], reference, floor, sample, name)
        if name in actual
        else Comparison(sample, name, None, None, False, "is missing")
        for name, reference in expected.items()
    ]


def shortfall(comparison: Comparison, floor: float) -> str:
    """What is wrong with an output, as a phrase that follows its name."""
    return comparison.problem or (
        f"has {comparison.psnr:.1f} dB, under the floor of {floor:g} dB (largest error "
        f"{comparison.max_error:g})"
    )
