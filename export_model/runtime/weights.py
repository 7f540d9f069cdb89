"""Checking that a weights file is the one that its graph was exported with."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from export_model.errors import InputError
from export_model.folder.checksums import checksum
from export_model.graph.fingerprint import matches_fingerprint, spans_of
from export_model.report import Report

_MAX_CHECKSUM_BYTES = 1 << 28


def require_own_weights(model: ir.Model, file: Path, report: Report | None) -> None:
    """Refuse weights that do not belong to the graph in `file`. Another tool's are not checked."""
    matches = matches_fingerprint(model, file.parent)
    if matches is None and report is not None:
        matches = _matches_report(model, file, report)
    if matches is False:
        raise InputError(
            f"The weights in {' or '.join(spans_of(model))} are not those that {file} was exported "
            "with. They are damaged, or are another export's.",
            "Copy or download the whole folder again, or export again.",
        )


def _matches_report(model: ir.Model, file: Path, report: Report) -> bool:
    """Check a graph with no fingerprint by its files' lengths, and by small files' checksums."""
    spans = spans_of(model)
    for name in spans.keys() & report.files:
        is_shared = "/" in name  # another graph has further tensors in it
        if not is_shared and (file.parent / name).stat().st_size != max(map(sum, spans[name])):
            return False
    for name in (*spans, file.name) if spans else ():
        component, _, rest = name.rpartition("/")
        owner = report.components.get(component, report)
        saved = owner.checksums.get(name if owner is report else rest)
        path = file.parent / name
        if saved and path.stat().st_size <= _MAX_CHECKSUM_BYTES and checksum(path) != saved:
            return False
    return True
