"""Test cases, which are samples with their reference outputs, and their .npz files."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from export_model.data.decoder_samples import CHAT_LABEL
from export_model.errors import InputError
from export_model.folder.layout import REFERENCES
from export_model.report import Report, ValueRange
from export_model.shapes.arrays import Arrays, Sample, read_npz, write_npz
from export_model.shapes.containers import output_of
from export_model.shapes.decoder import ALL_LOGITS
from export_model.shapes.expressions import Sizes

RESIZED = ", resized to "
"""Marks the label of a resized copy, since a saved case keeps nothing else of its origin."""
_PROBE_ALLOWANCE_DB = 6.0


@dataclass(frozen=True, eq=False)
class ValueProbe:
    """A change to a sample's values, such as zeros or a larger magnitude."""

    label: str
    changes: Arrays
    limits: Mapping[str, ValueRange] = field(default_factory=dict)
    """The ranges that exclude such values. Without any, a failure here fails the export."""
    is_ordinary: bool = False
    """Whether real inputs may be like it, so that repair is tried before it is excluded."""
    overflow_limits: Mapping[str, ValueRange] = field(default_factory=dict)
    """Further ranges, for a result that is not finite: one large value may be enough for that."""
    is_constant: bool = False
    """Whether an input has one value throughout, so that the result may be only rounding error."""


@dataclass(frozen=True)
class Rollout:
    """Many steps of a recurrent model, with its state fed back as in streaming."""

    frames: Sequence[Arrays]
    """The inputs of each step in turn, over and over. Only the first one's state is used."""
    feedback: Mapping[str, str]
    """For each input that is state, the output that gives its next value."""
    steps: int

    def run(self, call: Callable[[Arrays], Arrays]) -> Iterator[tuple[Arrays, Arrays]]:
        """Yield each step's inputs and outputs."""
        state = {name: self.frames[0][name] for name in self.feedback}
        for step in range(self.steps):
            inputs = self.frames[step % len(self.frames)] | state
            outputs = call(inputs)
            yield inputs, outputs
            state = {name: outputs[output] for name, output in self.feedback.items()}

    def last_outputs(self, call: Callable[[Arrays], Arrays]) -> Arrays:
        return deque(self.run(call), maxlen=1)[0][1]


@dataclass(eq=False)
class Case:
    """A sample, and the outputs that the source model gives for it."""

    sample: Sample
    expected: Arrays
    sizes: Sizes = field(default_factory=dict)
    """The size of each dynamic axis. It is not saved."""
    required: bool = False
    """Whether the sample is the dataset's. Any other may be left out of the domain."""
    is_resized: bool = False
    """Whether its values are another sample's, cropped or repeated."""
    runs_traced_ops: bool | None = None
    """Where the source model takes another branch, whether it still runs the traced ops."""
    probe: ValueProbe | None = None
    rollout: Rollout | None = None
    """The steps that lead to it, if it is the last of many."""
    decision_operands: Arrays | None = None
    """What a detector's score filters and NMS, or an ONNX file's ArgMin, read in the fp32 graph."""
    is_tied: bool = False
    """Whether it is a probe on which rounding changes the source model's own detections."""

    @property
    def allowance_db(self) -> float:
        """How far under the thresholds it may be. A plan is tuned to samples, and not to probes."""
        return 0 if self.probe is None else _PROBE_ALLOWANCE_DB


def _case_files(folder: Path, index: int) -> tuple[Path, Path]:
    return folder / REFERENCES / f"inputs_{index}.npz", folder / REFERENCES / f"outputs_{index}.npz"


def _operands_file(folder: Path, index: int) -> Path:
    return folder / REFERENCES / f"decisions_{index}.npz"


def write_cases(folder: Path, cases: Sequence[Case]) -> None:
    for index, case in enumerate(cases):
        inputs, outputs = _case_files(folder, index)
        inputs.parent.mkdir(exist_ok=True)
        write_npz(inputs, case.sample.inputs)
        write_npz(outputs, case.expected)
        if case.decision_operands:
            write_npz(_operands_file(folder, index), case.decision_operands)


def read_cases(folder: Path, report: Report) -> list[Case]:
    files = [_case_files(folder, index) for index in range(len(report.samples))]
    if not files or not all(path.is_file() for pair in files for path in pair):
        raise InputError(
            f"{folder} lacks its reference inputs and outputs.",
            "Copy the whole folder, or export again.",
        )
    cases = [
        Case(Sample(label, read_npz(inputs)), read_npz(outputs), is_resized=RESIZED in label)
        for label, (inputs, outputs) in zip(report.samples, files, strict=True)
    ]
    for index, case in enumerate(cases):
        if (operands := _operands_file(folder, index)).is_file():
            case.decision_operands = read_npz(operands)
        case.sample.ends_in_replies = case.sample.label.startswith(CHAT_LABEL)
    names = {port.name for port in report.outputs} - {ALL_LOGITS}
    if any({output_of(x, names) for x in case.expected} != names for case in cases) or not any(
        array.size for case in cases for array in case.expected.values()
    ):
        raise InputError(
            f"The reference outputs in {folder} are empty, or are another model's.", "Export again."
        )
    return cases
