"""Writing an export's report, and finding and reading it again."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

from export_model.errors import InputError
from export_model.folder.layout import MODEL, PAGE, REPORT, list_files
from export_model.logs import ExportWarning
from export_model.report import FORMAT_VERSION, Report
from export_model.report.page import render

_ALWAYS_THERE = ("model", "kind", "fp16", "optimize_for", "floor_db", "samples", "files")


def write_report(folder: Path, report: Report) -> None:
    """The last step: a folder without report.json is not an export."""
    report.files = sorted(list_files(folder) | {REPORT, PAGE})
    (folder / PAGE).write_text(render(report, folder), encoding="utf-8")
    (folder / REPORT).write_text(report.to_json(), encoding="utf-8")


def read_report(folder: Path) -> dict[str, Any]:
    path = folder / REPORT
    if not path.is_file():
        cause = (
            f"{folder} is not an export: it has no {REPORT}."
            if folder.exists()
            else f"There is no folder {folder}."
        )
        raise InputError(cause, "Give a folder that export-model wrote.")
    try:
        report = json.loads(path.read_bytes())
        newer = report["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        report, newer = {}, False
    if newer:
        raise InputError(
            f"{folder} has format_version {report['format_version']}, and this export-model reads "
            f"up to {FORMAT_VERSION}.",
            "Upgrade export-model.",
        )
    if not all(key in report for key in _ALWAYS_THERE):
        raise InputError(f"{path} is damaged, or was not written by export-model.", "Export again.")
    return dict(report)


def locate(path: Path) -> tuple[Path, dict[str, Any]]:
    """The graph at `path`, an export or any ONNX file, and its report if it has one."""
    if path.is_file() or path.suffix == ".onnx":
        beside = (
            path.name == MODEL
            and (path.parent / PAGE).is_file()
            and (path.parent / REPORT).is_file()
        )
        return path, read_report(path.parent) if beside else {}
    report = read_report(path)
    if report.get("components"):
        raise InputError(
            f"{path} is a pipeline, not one model.",
            f"Give one of its components, such as {path / next(iter(report['components']))}.",
        )
    return path / MODEL, report


def warn_if_failed(path: Path, report: dict[str, Any]) -> None:
    if (report.get("validation") or {}).get("passed") is False:
        warnings.warn(f"{path} failed its validation.", ExportWarning, stacklevel=4)
