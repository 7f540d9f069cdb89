"""The steps of one graph's build that repair repeats: lower, save and check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from export_model import progress
from export_model.data.cases import Case
from export_model.exporters.onnx_files.original import add_quantizer_operands
from export_model.exporters.onnx_source import OnnxSource
from export_model.folder import layout
from export_model.graph.analysis.decisions import choices, quantizer_keys
from export_model.graph.analysis.detectors import selections
from export_model.graph.analysis.flops import count_macs
from export_model.graph.analysis.stats import describe_graph
from export_model.graph.files import embed, load_graph, save_external_data, serialize
from export_model.graph.fingerprint import record_fingerprint
from export_model.graph.inference import restore_outputs, with_known_types
from export_model.graph.ports import describe_ports
from export_model.passes.base import run_passes
from export_model.precision.search import Search
from export_model.providers.lookup import all_providers
from export_model.report import Decision, Port, Precision, Stats
from export_model.report.notes import add_note
from export_model.report.validation import metric_values
from export_model.shapes.axes import Shapes
from export_model.validation.checks import Outcome, run_checks
from export_model.validation.forced_decisions import add_operands, ranking_keys
from export_model.validation.guards.resolver import GuardResolver
from export_model.validation.near_ties import FOLLOWED, follow_near_ties
from export_model.validation.source import CapturedGraph, SourceModel
from export_model.workflow.quantized import check_with_same_rounding
from export_model.workflow.recipe import Plan, Recipe


@dataclass(frozen=True)
class Destination:
    """Where one graph is written."""

    folder: Path
    scratch: Path
    """An empty folder for files that the export does not keep."""
    shared_weights: Path | None = None
    """Another graph of the same bundle, whose weights file this one may read too."""

    @property
    def model_file(self) -> Path:
        return self.folder / layout.MODEL


@dataclass(frozen=True)
class BuildContext:
    """What all the steps after simplification share."""

    source: SourceModel
    recipe: Recipe
    destination: Destination
    captured: CapturedGraph
    simplified: ir.Model
    """The graph that plans are made for. Each round of repair starts again from it."""
    typical_shapes: Shapes
    """Those of the inputs, and any that `planning.measure_shapes` found."""


@dataclass(frozen=True)
class SavedGraph:
    """What the report needs to know of the graph that one plan gave."""

    plan: Plan
    precision: Precision | None
    stats: Stats
    opset: int | None
    inputs: list[Port]
    outputs: list[Port]
    decisions: list[Decision]
    cautions: list[str]
    companion_files: Mapping[str, str | bytes]


def offload_weights(build: BuildContext) -> None:
    """Move the weights to a file, in the checkpoint's type, for the worker process to map."""
    path = build.destination.scratch / "weights"
    if not path.exists():
        save_external_data(build.simplified, path, narrow=True)
        build.source.release()


def captured_in_a_file(build: BuildContext) -> ir.Model:
    """Return a copy of the captured graph that the worker process can run."""
    model = build.captured.model.clone()
    save_external_data(model, build.destination.scratch / "captured")
    build.source.release()
    return with_known_types(model)


def lower_and_save(
    build: BuildContext, plan: Plan, search: Search | None, cases: Sequence[Case]
) -> SavedGraph:
    """Apply the plan's precision and the target's passes to a copy of the graph, and save it."""
    source, recipe, typical = build.source, build.recipe, build.source.dataset.typical_shapes
    progress.stage(f"Building the {recipe.target.name} graph")
    model = build.simplified.clone()
    passes = recipe.precision_passes(plan, search) + recipe.target_passes(plan)
    decisions = run_passes(model, passes)
    restore_outputs(model, source.output_shapes(build.captured.model, cases))
    macs = count_macs(model, build.typical_shapes)
    saved = SavedGraph(
        plan=plan,
        precision=None if search is None else search.summary(macs),
        stats=describe_graph(model, macs),
        opset=model.opset_imports.get(""),
        inputs=describe_ports(model.graph.inputs),
        outputs=describe_ports(model.graph.outputs),
        decisions=decisions,
        cautions=recipe.target.cautions(model, typical),
        companion_files=source.companion_files(model),
    )
    _save(build, model)
    return saved


def _save(build: BuildContext, model: ir.Model) -> None:
    progress.stage("Saving")
    destination, single_file = build.destination, build.recipe.options.single_file
    weights = destination.folder / layout.WEIGHTS
    save_external_data(model, weights, build.recipe.shared_weights)
    build.source.release()
    for provider in all_providers():
        provider.refresh_metadata(model, weights)
    build.recipe.target.finish_file(model, weights)
    if single_file:
        embed(model, weights)
    record_fingerprint(model, destination.folder)
    destination.model_file.write_bytes(serialize(model))


def check(build: BuildContext, resolver: GuardResolver) -> Outcome:
    """Run the saved file on every case, and let the resolver learn from the results."""
    path, recipe, cases = build.destination.model_file, build.recipe, resolver.suite.cases
    is_detector = bool(selections(build.simplified.graph))
    if is_detector:
        offload_weights(build)
        resolver.suite.record_decisions(build.simplified)
    if recipe.follows_rounding:
        outcome = check_with_same_rounding(path, build.source, cases, recipe)
    elif (
        isinstance(build.source, OnnxSource)
        and quantizer_keys(build.captured.model.graph)
        and not is_detector
    ):
        outcome = _check_with_same_integers(build, build.source.path, cases)
    else:
        outcome = _run_checks(build, cases)
        if recipe.scheme is None and not is_detector:
            outcome = _with_near_ties_settled(build, cases, outcome)
    resolver.update(outcome)
    return outcome


def _run_checks(build: BuildContext, cases: Sequence[Case]) -> Outcome:
    recipe = build.recipe
    return run_checks(build.destination.model_file, cases, recipe.criteria, recipe.to_check)


def _possibly_tied(cases: Sequence[Case], outcome: Outcome) -> list[Case]:
    """Return the cases of a single run that failed with finite outputs."""
    return [case for case in cases if outcome.finite_failures(case) and case.rollout is None]


def _with_near_ties_settled(
    build: BuildContext, cases: Sequence[Case], outcome: Outcome
) -> Outcome:
    """Check an fp32 graph again, if a case that failed may have had a near tie."""
    failed = _possibly_tied(cases, outcome)
    if not failed or not choices(build.simplified.graph):
        return outcome
    if build.source.kind == "onnx":  # a file cannot follow the export, so the export follows it
        original = captured_in_a_file(build)
        add_operands(original, ranking_keys(original.graph), failed)
        outcome = _run_checks(build, cases)
        if any(map(outcome.passes, failed)):
            add_note(FOLLOWED)
    elif follow_near_ties(load_graph(build.destination.model_file), build.source, failed):
        add_note(FOLLOWED)
        outcome = _run_checks(build, cases)
    return outcome


def _check_with_same_integers(
    build: BuildContext, original: Path, cases: Sequence[Case]
) -> Outcome:
    """Check a dynamically quantized file's export. Where it fails, it rounds as the original."""
    for case in cases:
        case.decision_operands = None  # those of an earlier round of repair
    before = _run_checks(build, cases)
    failed = _possibly_tied(cases, before)
    if not failed:
        return before
    add_quantizer_operands(original, failed)
    outcome = _run_checks(build, cases)
    if settled := list(filter(outcome.passes, failed)):
        results = (result for case in settled for result in before.finite_failures(case) or ())
        lowest = min(metric_values(results, "snr"), default=None)
        figure = "" if lowest is None else f" Without that, the lowest SNR is {lowest:.1f} dB."
        add_note(
            "The original quantizes its activations, and amplifies a value that is rounded the "
            f"other way. So some runs were compared with both files rounding alike.{figure}"
        )
    return outcome
