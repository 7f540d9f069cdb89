"""The graphs of a saved export, with the samples that were saved for each."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

from export_model.data.cases import Case, read_cases
from export_model.errors import InputError
from export_model.folder import layout
from export_model.folder.checksums import changed_files
from export_model.folder.reports import read_report
from export_model.kinds import PIPELINE, TRANSFORMERS
from export_model.report import Port, Report
from export_model.shapes.arrays import Arrays
from export_model.shapes.input_checks import conform
from export_model.shapes.value_ranges import check_ranges


@dataclasses.dataclass(eq=False)
class ExportedGraph:
    subfolder: str
    """It is "" for the graph at the top of the folder."""
    folder: Path
    report: Report
    saved_cases: list[Case]

    @property
    def file(self) -> Path:
        return self.folder / layout.MODEL

    @property
    def saved_inputs(self) -> Arrays:
        return self.saved_cases[0].sample.inputs

    @functools.cached_property
    def source_ports(self) -> list[Port]:
        """The inputs at any size, and in the source model's types, which --fp16-io changes."""
        types = {
            name: array.dtype.name
            for name, array in self.saved_inputs.items()
            if array.dtype.kind in "biuf"
        }
        ports = []
        for port in self.report.inputs:
            shape = port.shape
            if shape and shape != [1]:  # `conform` takes a plain number for an input of one value
                shape = [None for _ in shape]
            ports.append(Port(port.name, types.get(port.name, port.dtype), shape))
        return ports

    def why_outside_domain(self, inputs: Arrays) -> str | None:
        """Return the reason for which `load` would refuse these inputs, if it would."""
        report = self.report
        try:
            conform(inputs, report.inputs, "It", report.axis_rules, report.conditions)
            check_ranges(inputs, report.value_ranges, "It")
        except InputError as error:
            return error.cause
        return None


def read_graphs(folder: Path, saved: Report) -> list[ExportedGraph]:
    """Return the graphs in the order in which they run: an encoder comes before its decoder."""
    if saved.kind == PIPELINE:
        raise InputError(
            f"{folder} is a pipeline. Its graphs take each other's outputs, and are run together "
            "only at export.",
            "Give --inputs to the export, or validate one of its components, such as "
            f"{folder / next(iter(saved.components), '')}.",
        )
    if layout.VISION in saved.components:
        raise InputError(
            f"{folder} is a vision-language model, whose graphs are compared with PyTorch on your "
            "own data only at export.",
            "Give --inputs to the export, or leave it out here.",
        )
    name, parent = folder.resolve().name, folder.resolve().parent
    is_part = name in (layout.ENCODER, layout.EMBEDDING, layout.VISION)
    if saved.kind == TRANSFORMERS and is_part and (parent / layout.REPORT).is_file():
        raise InputError(f"{folder} is a part of one model.", f"Validate {parent}.")
    graphs = []
    for name in [layout.ENCODER, ""] if layout.ENCODER in saved.components else [""]:
        report = read_report(folder / name)
        # A changed graph fails the validation. Other files would make the source look wrong.
        changed = [x for x in changed_files(folder / name, report) if layout.MODEL not in x]
        if changed:
            raise InputError(
                f"{folder / name / changed[0]} is missing, or does not match its checksum.",
                "Copy the whole folder again, or export again.",
            )
        graphs.append(ExportedGraph(name, folder / name, report, read_cases(folder / name, report)))
    return graphs
