"""Checking that an export's files are still those that were validated."""

from __future__ import annotations

import hashlib
from pathlib import Path

from export_model.folder.layout import PAGE, REPORT
from export_model.report import Report

_TEXT = (".json", ".txt", ".jinja")


def checksum(path: Path) -> str:
    """Return a file's SHA-256. Text is hashed with Unix line endings, since git may change them."""
    if path.suffix in _TEXT:
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(folder: Path, report: Report) -> dict[str, str]:
    """Hash an export's files. For a component, hash only its report, which has the rest."""

    def is_listed(name: str) -> bool:
        component, _, rest = name.partition("/")
        return rest == REPORT if component in report.components else name not in (REPORT, PAGE)

    return {name: checksum(folder / name) for name in report.files if is_listed(name)}


def has_changed(folder: Path, report: Report, name: str) -> bool:
    """Tell whether a file differs from its checksum. One without a checksum does not."""
    return name in report.checksums and checksum(folder / name) != report.checksums[name]


def changed_files(folder: Path, report: Report) -> list[str]:
    """List the files that are missing, or do not match their checksums."""
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return [
        name
        for name, saved in report.checksums.items()
        if name not in present or checksum(folder / name) != saved
    ]
