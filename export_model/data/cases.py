"""The samples that an export was checked on, with the original's outputs, kept as .npz files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from export_model.data.rollout import Rollout
from export_model.errors import InputError
from export_model.folder.layout import REFERENCES
from export_model.report import Report
from export_model.shapes.arrays import Arrays, Sample, read_npz, write_npz
from export_model.shapes.decoder import ALL_LOGITS


@dataclass
class Case:
    sample: Sample
    expected: Arrays
    allowance_db: float = 0
    """How far under the thresholds its results may be, if it is a probe of unusual values."""
    rollout: Rollout | None = None
    """The steps that lead to it, if it is the last of many."""


def _case_files(folder: Path, index: int) -> tuple[Path, Path]:
    return folder / REFERENCES / f"inputs_{index}.npz", folder / REFERENCES / f"outputs_{index}.npz"


def write_cases(folder: Path, cases: Sequence[Case]) -> None:
    for index, case in enumerate(cases):
        inputs, outputs = _case_files(folder, index)
        inputs.parent.mkdir(exist_ok=True)
        write_npz(inputs, case.sample.inputs)
        write_npz(outputs, case.expected)


def read_cases(folder: Path, report: Report) -> list[Case]:
    files = [_case_files(folder, index) for index in range(len(report.samples))]
    if not files or not all(path.is_file() for pair in files for path in pair):
        raise InputError(
            f"{folder} lacks its reference inputs and outputs.",
            "Copy the whole folder, or export again.",
        )
    cases = [
        Case(Sample(label, read_npz(inputs)), read_npz(outputs))
        for label, (inputs, outputs) in zip(report.samples, files, strict=True)
    ]
    names = {port.name for port in report.outputs} - {ALL_LOGITS}
    if any(case.expected.keys() != names for case in cases) or not any(
        array.size for case in cases for array in case.expected.values()
    ):
        raise InputError(
            f"The reference outputs in {folder} are empty, or are another model's.", "Export again."
        )
    return cases
