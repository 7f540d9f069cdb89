"""Filling in an export's report."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import export_model
from export_model.data.cases import Case
from export_model.report import Report
from export_model.report.notes import add_note
from export_model.validation.source import SourceModel
from export_model.workflow.recipe import Recipe
from export_model.workflow.steps import SavedGraph

_LIBRARIES = ("torch", "diffusers", "transformers", "onnx", "onnxscript", "onnxruntime")


def new_report(name: str, kind: str, recipe: Recipe) -> Report:
    """Start a report with what the user asked for, and the versions of the libraries in use."""
    used = {each: str(sys.modules[each].__version__) for each in _LIBRARIES if each in sys.modules}
    return Report(
        name,
        kind,
        fp16=recipe.options.scheme == "fp16",
        optimize_for=recipe.target.name,
        floor_db=recipe.criteria.min_psnr,
        versions={"export-model": export_model.__version__} | used,
        scheme=recipe.options.scheme,
        min_snr=recipe.criteria.min_snr,
        min_channel_snr=recipe.criteria.min_channel_snr,
    )


def record_graph(report: Report, saved: SavedGraph) -> None:
    report.after, report.opset = saved.stats, saved.opset
    report.inputs, report.outputs = saved.inputs, saved.outputs
    report.decisions += saved.decisions


def record_source(report: Report, source: SourceModel, saved_cases: Sequence[Case]) -> None:
    report.samples = [case.sample.label for case in saved_cases]
    report.natural_shapes = {name: list(x) for name, x in source.dataset.natural_shapes.items()}
    report.source = source.provenance


def add_notes(report: Report, source: SourceModel, recipe: Recipe, saved: SavedGraph) -> None:
    """Add the notes that follow from a finished report."""
    kept = [port.name for port in report.inputs + report.outputs if port.dtype == "float32"]
    if recipe.options.fp16_io and kept:
        add_note(f"Not safe in {report.scheme}, so still float32: {', '.join(kept)}.")
    if report.validation is not None and report.validation.held_out == 0:
        add_note(
            "No sample was held out: calibration or repair saw them all, so other inputs may fare "
            "worse. With three samples or more, every third is held out."
        )
    if recipe.scheme is not None:
        add_note(*recipe.scheme.notes(report))
    if report.max_kl is not None and not source.dataset.has_user_corpus:
        add_note(
            "KL was measured on English. It may be several times as high in another language: "
            "give such text with --inputs FILE.txt."
        )
    if report.tuned_on:
        add_note(f"The layers were timed on {report.tuned_on}.")
    add_note(*saved.cautions)
