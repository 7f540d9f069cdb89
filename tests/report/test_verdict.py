"""A failed verdict names what failed, even if its lowest PSNR and SNR pass."""

import pytest

from export_model.report import Check, Comparison, Diagnosis, Report, Validation
from export_model.report.validation_wording import verdict

GOOD = Comparison("a", "y", 120.0, 1e-6, True, snr=110.0)
WEAK_ROW = Comparison("b", "y", 90.0, 0.1, False, shortfall="has a row of 20 dB", snr=70.0)


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        (Check("cpu", "failed", comparisons=[GOOD, WEAK_ROW]), "'y' has a row of 20 dB"),
        (Check("cpu", "failed", reason="It crashed.", comparisons=[GOOD]), "on cpu, It crashed"),
        (Check("cpu", "passed", comparisons=[GOOD]), "A file is missing"),
    ],
)
def test_the_cause_comes_first(check, cause):
    validation = Validation(False, 80, [check], Diagnosis("graph", "A file is missing."), 60)
    report = Report("model", "module", False, "portable", 80, {}, validation=validation)
    assert verdict(report).startswith(f"Failed: {cause}; lowest PSNR")
