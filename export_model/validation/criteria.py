"""What an output must meet, to count as the same as its reference."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from export_model.report import Comparison, Report
from export_model.samples.arrays import Arrays

EXACT_DB = 300.0
"""What an exact match scores, since JSON has no infinity."""


@dataclass(frozen=True)
class Criteria:
    min_psnr: float = 80.0
    """In dB. The default suits a graph whose precision was not lowered."""

    @classmethod
    def from_report(cls, report: Report) -> Criteria:
        """Those that an export was held to."""
        return cls(report.floor_db)

    def overridden(self, min_psnr: float | None) -> Criteria:
        """With the user's floor, if one is given."""
        return self if min_psnr is None else Criteria(min_psnr)

    def compare(
        self, actual: np.ndarray, expected: np.ndarray, sample: str = "", output: str = ""
    ) -> Comparison:
        """PSNR, whose peak is the reference's largest magnitude. Integers and bools must match."""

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
        return Comparison(
            sample, output, round(psnr, 2), float(f"{largest:.4g}"), psnr >= self.min_psnr
        )

    def compare_all(self, actual: Arrays, expected: Arrays, sample: str = "") -> list[Comparison]:
        return [
            self.compare(actual[name], reference, sample, name)
            if name in actual
            else Comparison(sample, name, None, None, False, "is missing")
            for name, reference in expected.items()
        ]

    def shortfall(self, comparison: Comparison) -> str:
        """What is wrong with an output, as a phrase that follows its name."""
        return comparison.problem or (
            f"has {comparison.psnr:.1f} dB, under the floor of {self.min_psnr:g} dB (largest error "
            f"{comparison.max_error:g})"
        )

    def noise(self, actual: Arrays, expected: Arrays) -> float:
        """The power of the worst output's error. Independent errors add up in this measure."""
        found = self.compare_all(actual, expected)
        return max(math.inf if each.psnr is None else _power(each.psnr) for each in found)

    def allowed_noise(self, margin_db: float) -> float:
        """The most `noise` that passes with this margin to spare."""
        return _power(self.min_psnr + margin_db)


def _power(psnr: float) -> float:
    return 10 ** (-psnr / 10)
