"""Writing an export's report, and finding and reading it again."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import msgspec

from export_model.errors import InputError, ValidationError
from export_model.folder.checksums import checksums
from export_model.folder.layout import MODEL, PAGE, REPORT, list_files
from export_model.report import FORMAT_VERSION, Report
from export_model.report.page import render
from export_model.shapes.expressions import Expression


def write_report(folder: Path, report: Report) -> None:
    """The last step: a folder without report.json is not an export."""
    report.files = sorted(list_files(folder) | {REPORT, PAGE})
    report.checksums = checksums(folder, report)
    (folder / PAGE).write_text(render(report, folder), "utf-8", errors="backslashreplace")
    (folder / REPORT).write_text(report.to_json(), encoding="utf-8")


def read_report(folder: Path) -> Report:
    """A field that this release does not know is ignored. One that is absent gets its default."""
    path = folder / REPORT
    if not path.is_file():
        cause = (
            f"{folder} is not an export: it has no {REPORT}."
            if folder.exists()
            else f"There is no folder {folder}."
        )
        raise InputError(cause, "Give a folder that export-model wrote.")
    try:
        saved = json.loads(path.read_bytes())
        version = saved["format_version"]
        report = None if version > FORMAT_VERSION else _from_saved(saved)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise InputError(
            f"{path} is damaged, or was not written by export-model.", "Export again."
        ) from error
    if report is None:
        raise InputError(
            f"{folder} has format_version {version}, and this export-model reads up to "
            f"{FORMAT_VERSION}.",
            "Upgrade export-model.",
        )
    report.folder = folder
    return report


def _from_saved(saved: dict[str, Any]) -> Report:
    if missing := {"samples", "files"} - saved.keys():  # an empty default would mislead
        raise KeyError(missing)
    # Release 0.1.0 saved the `fp16` keyword as it was given, so it may be 1 or null.
    report = msgspec.convert(
        saved | {"fp16": bool(saved["fp16"]), "folder": None}, Report, strict=False
    )
    for condition in report.conditions:
        Expression(condition)  # raises ValueError unless it is plain arithmetic
    rules = report.axis_rules.values()
    if any(rule.get("multiple", 1) < 1 for rule in rules) or not abs(report.floor_db) <= 1000:
        raise ValueError("a number is out of range")
    return report


def locate(path: Path) -> tuple[Path, Report | None]:
    """The graph at `path`, an export or any ONNX file, and its report if it has one."""
    if path.is_file() or path.suffix == ".onnx":
        is_ours = path.name == MODEL and _has_our_report(path.parent)
        return path, read_report(path.parent) if is_ours else None
    report = read_report(path)
    if report.components and not report.inputs:
        raise InputError(
            f"{path} is a pipeline, not one model.",
            f"Give one of its components, such as {path / next(iter(report.components))}.",
        )
    return path / MODEL, report


def _has_our_report(folder: Path) -> bool:
    """Other tools write a report.json too. Ours counts even if it is damaged."""
    if not (folder / REPORT).is_file():
        return False
    with (folder / REPORT).open("rb") as file:
        start = file.read(1 << 16)
    return b'"optimize_for"' in start or (folder / PAGE).is_file()


def require_files(folder: Path, report: Report) -> None:
    """All that a pipeline runs on."""
    for name in report.files:
        if not (folder / name).is_file() and not name.endswith((".npz", ".html", ".png")):
            raise InputError(f"{folder} lacks {name}.", "Copy the whole folder, or export again.")


def refuse_failed(path: Path, report: Report | None) -> None:
    if report is not None and report.passed is False:
        raise ValidationError(
            f"{path} failed its validation, so its results are known to be wrong.",
            "Export again. To study the failure, use export_model.load(..., allow_failed=True).",
            report,
        )
