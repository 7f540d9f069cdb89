"""Filling in an export's report."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import onnx_ir as ir

import export_model
from export_model.analysis.flops import Count
from export_model.analysis.shapes import ports
from export_model.analysis.stats import describe_graph
from export_model.folder.cases import Case
from export_model.passes.base import Pass
from export_model.report import Report
from export_model.workflow.original import Original
from export_model.workflow.recipe import Recipe

_LIBRARIES = ("torch", "diffusers", "transformers", "onnx", "onnxscript", "onnxruntime")


def new_report(name: str, kind: str, recipe: Recipe) -> Report:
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


def record_graph(report: Report, final: ir.Model, count: Count, passes: Sequence[Pass]) -> None:
    report.after, report.opset = describe_graph(final, count), final.opset_imports.get("")
    report.inputs, report.outputs = ports(final.graph.inputs), ports(final.graph.outputs)
    report.decisions = [decision for step in passes for decision in step.decisions]


def record_original(
    report: Report, original: Original, cases: Sequence[Case], recipe: Recipe
) -> None:
    report.samples = [case.sample.label for case in cases]
    report.natural_shapes = {name: list(x) for name, x in original.natural_shapes.items()}
    report.source, report.notes = original.source, list(dict.fromkeys(original.notes))
    kept = [port.name for port in report.inputs + report.outputs if port.dtype == "float32"]
    if recipe.options.fp16_io and kept:
        report.notes.append(f"Not safe in fp16, so still float32: {', '.join(kept)}.")
    if report.validation is not None and report.validation.held_out == 0:
        report.notes.append(
            "No sample was held out: calibration or repair saw them all, so other inputs may fare "
            "worse. With three samples or more, every third is held out."
        )
    share = report.precision.fp16_share if report.precision and report.precision.repairs else None
    if report.fp16 and share is not None and share < 0.5:
        report.notes.append(f"After repair, only {share:.0%} of the arithmetic is fp16.")
    share = report.precision.int8_share if report.precision else None
    looser = "A lower --min-snr" if report.max_kl is None else "A higher --max-kl"
    has_layers = share or (report.precision and report.precision.layers)
    if report.scheme in ("int8", "int4") and not has_layers:
        report.notes.append(
            f"Nothing is {report.scheme}: the model has no layers with fp32 weights."
        )
    elif report.scheme == "int4" and report.precision:
        if (share := report.precision.int4_share or 0) < 0.5:
            report.notes.append(
                f"Only {share:.0%} of the weights have 4 bits: the rest have no such form, or "
                f"need their accuracy. {looser} may allow more."
            )
    elif share is not None and share < 0.5:
        report.notes.append(
            f"Only {share:.0%} of the arithmetic is int8: the rest is as fast in fp32, or needs "
            f"its accuracy. {looser} may allow more."
        )
    if report.max_kl is not None and not any(
        "from your inputs" in x.label for x in original.samples
    ):
        report.notes.append(
            "KL was measured on English. It may be several times as high in another language: "
            "give such text with --inputs FILE.txt."
        )
    if report.tuned_on:
        report.notes.append(f"The layers' forms were timed on {report.tuned_on}.")
