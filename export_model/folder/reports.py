"""Writing an export's report, and finding and reading it again."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import msgspec

from export_model.catalog import PROCESSORS
from export_model.errors import InputError, ValidationError
from export_model.folder.checksums import checksums
from export_model.folder.layout import MODEL, PACKAGE_MANIFEST, PAGE, REPORT, list_files
from export_model.report import FORMAT_VERSION, Report
from export_model.report.upgrade import upgrade_json
from export_model.shapes.expressions import Expression


def write_report(folder: Path, report: Report) -> None:
    """Write report.html and then report.json. Do it last, since that file marks an export."""
    from export_model.report.page import render  # not needed by `load`, which only reads

    report.files = sorted(list_files(folder) | {REPORT, PAGE})
    report.checksums = checksums(folder, report)
    page = render(report, folder, PROCESSORS)
    (folder / PAGE).write_text(page, "utf-8", errors="backslashreplace")
    (folder / REPORT).write_text(report.to_json(), encoding="utf-8")


def read_report(folder: Path) -> Report:
    """Read an export's report. Unknown fields are ignored, and absent ones get their defaults."""
    path = folder / REPORT
    if not path.is_file() and (folder / PACKAGE_MANIFEST).is_file():
        raise InputError(
            f"{folder} is a repository that 'export-model package' wrote for other libraries. "
            f"It has no {REPORT}, and its graphs are laid out for them.",
            "Give one of the exports that were packaged, or use it as its README.md shows.",
        )
    if not path.is_file():
        cause = f"There is no folder {folder}."
        if folder.exists():
            cause = f"{folder} is not an export: it has no {REPORT}."
        raise InputError(cause, "Give a folder that export-model wrote.")
    try:
        saved = json.loads(path.read_bytes())
        version = saved["format_version"]
        report = None if version > FORMAT_VERSION else _parse(saved)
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


def _parse(saved: dict[str, Any]) -> Report:
    if not {"samples", "files"} <= saved.keys():  # an empty default would mislead
        raise ValueError("a field is missing")
    report = msgspec.convert(upgrade_json(saved) | {"folder": None}, Report, strict=False)
    for condition in report.conditions:
        Expression(condition)  # raises ValueError unless it is plain arithmetic
    rules = report.axis_rules.values()
    if any(rule.get("multiple", 1) < 1 for rule in rules) or not abs(report.floor_db) <= 1000:
        raise ValueError("a number is out of range")
    return report


def locate(path: Path) -> tuple[Path, Report | None]:
    """Find the graph at `path`, which is an export or any ONNX file, and its report if any."""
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
    """Tell our report.json, even a damaged one, from that of another tool."""
    if not (folder / REPORT).is_file():
        return False
    with (folder / REPORT).open("rb") as file:
        start = file.read(1 << 16)
    return b'"optimize_for"' in start or (folder / PAGE).is_file()


def require_files(folder: Path, report: Report) -> None:
    """Refuse a folder that lacks a file that its pipeline needs to run."""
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
