"""Finding the graph, the report and the tokenizer of an export that takes text."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from export_model.errors import InputError
from export_model.folder.reports import locate, refuse_failed, require_files
from export_model.report import Report
from export_model.runtime.text.tokenizer import SavedTokenizer, require_exported_tokenizer


class TextExport(NamedTuple):
    file: Path
    """The graph."""
    folder: Path
    """Where the tokenizer and the configs are."""
    report: Report

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> TextExport:
        file, report = locate(Path(path).expanduser())
        if report is None:
            raise InputError(f"{path} is not an export.", "Give a folder that export-model wrote.")
        refuse_failed(Path(path), report)
        require_files(file.parent, report)
        return cls(file, file.parent, report)

    def tokenizer(self) -> SavedTokenizer:
        require_exported_tokenizer(self.folder, self.report)
        return SavedTokenizer(self.folder)
