"""An export on disk: its files, and reading them back."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from export_model.errors import InputError
from export_model.logs import ExportWarning
from export_model.report import FORMAT_VERSION, Report
from export_model.report_html import render
from export_model.samples import Arrays, Sample, read_npz, write_npz

MODEL = "model.onnx"
WEIGHTS = "model.onnx.data"
REPORT = "report.json"
PAGE = "report.html"
REFERENCES = "reference"
_ALWAYS_THERE = ("model", "kind", "fp16", "optimize_for", "floor_db", "samples", "files")


@dataclass
class Case:
    sample: Sample
    expected: Arrays


def _case_files(folder: Path, index: int) -> tuple[Path, Path]:
    return folder / REFERENCES / f"inputs_{index}.npz", folder / REFERENCES / f"outputs_{index}.npz"


def write_cases(folder: Path, cases: Sequence[Case]) -> None:
    for index, case in enumerate(cases):
        inputs, outputs = _case_files(folder, index)
        inputs.parent.mkdir(exist_ok=True)
        write_npz(inputs, case.sample.inputs)
        write_npz(outputs, case.expected)


def read_cases(folder: Path, report: dict[str, Any]) -> list[Case]:
    files = [_case_files(folder, index) for index in range(len(report["samples"]))]
    if not files or not all(path.is_file() for pair in files for path in pair):
        raise InputError(
            f"{folder} lacks its reference inputs and outputs.",
            "Copy the whole folder, or export again.",
        )
    return [
        Case(Sample(label, read_npz(inputs)), read_npz(outputs))
        for label, (inputs, outputs) in zip(report["samples"], files, strict=True)
    ]


def list_files(folder: Path) -> set[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in found}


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


def portable_json(text: str | bytes) -> str:
    """A config without the path that it was loaded from."""

    def without_paths(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if not key.endswith("name_or_path")}

    return json.dumps(json.loads(text, object_hook=without_paths), indent=2, sort_keys=True) + "\n"
