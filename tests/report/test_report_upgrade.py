"""Reports from earlier releases."""

import subprocess
import sys

import pytest

from export_model.precision.lookup import scheme_named
from export_model.report import Report
from export_model.report.notes import collecting_notes
from export_model.report.upgrade import upgrade_json, upgrade_thresholds
from export_model.validation.criteria import Criteria


def test_the_scheme_follows_from_the_fp16_keyword_in_components_too():
    upgraded = upgrade_json({"fp16": 1, "components": {"unet": {"fp16": 1}, "vae": {"fp16": None}}})
    reports = upgraded, *upgraded["components"].values()
    assert [report.get("scheme") for report in reports] == ["fp16", "fp16", None]
    assert [report["fp16"] for report in reports] == [True, True, False]


@pytest.mark.parametrize("defaults", [Criteria(), scheme_named("fp16").criteria])
def test_a_default_psnr_from_before_snr_was_judged_gets_todays_defaults(defaults):
    with collecting_notes() as notes:
        report = upgrade_thresholds(Report("net", "module", False, "cpu", defaults.min_psnr, {}))
    assert (report.min_snr, report.min_channel_snr) == (defaults.min_snr, defaults.min_channel_snr)
    assert notes[0].startswith("An earlier release")


@pytest.mark.parametrize(("min_psnr", "checksums"), [(50, {}), (80, {"model.onnx": "00"})])
def test_a_psnr_that_the_user_chose_stays_the_only_threshold(min_psnr, checksums):
    saved = Report("net", "module", False, "cpu", min_psnr, {}, checksums=checksums)
    assert upgrade_thresholds(saved).min_snr is None


def test_reading_a_report_does_not_import_the_page():
    script = "import sys, export_model.folder.reports; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "export_model.report.upgrade" in modules
    assert "export_model.report.page" not in modules
