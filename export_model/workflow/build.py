"""Building one graph: from a source model to a validated file."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from export_model import progress
from export_model.data.cases import Case, write_cases
from export_model.data.search_samples import long_text_sizes
from export_model.execution.layer_timing import CachedLayerTimer
from export_model.execution.reference_cpu import in_standard_ops
from export_model.folder.staging import require_space
from export_model.graph.analysis.flops import count_macs
from export_model.graph.analysis.stats import describe_graph
from export_model.graph.files import require_fits_one_file, weight_bytes
from export_model.report import Decision, Report, Stats
from export_model.shapes.decoder import DecoderSpec
from export_model.validation.forecasts import forecast
from export_model.validation.guards.resolver import GuardResolver, prepare_cases
from export_model.validation.source import CapturedGraph, SourceModel
from export_model.workflow import planning, reporting
from export_model.workflow.assertions import enforce_in_file
from export_model.workflow.recipe import Plan, Recipe, run_passes
from export_model.workflow.repair import validate_and_repair
from export_model.workflow.steps import (
    BuildContext,
    Destination,
    SavedGraph,
    check,
    lower_and_save,
)

_LARGEST_EXTRA_CASE_BYTES = 1 << 22
"""A larger case that validation chose itself is run, but not saved."""


def build_graph(source: SourceModel, recipe: Recipe, destination: Destination) -> Report:
    """Write the graph and its reference files, and return the report, which may show a failure.

    The caller adds the notes to the report and saves it.
    """
    captured = _capture(source, recipe, destination)
    # Token limits need real text, which only a model with a known tokenizer can be given.
    decoder = DecoderSpec.of(captured.model.graph) if source.dataset.knows_inputs else None
    criteria = recipe.criteria.for_model(source.kind, decoder)
    recipe = dataclasses.replace(recipe, criteria=criteria)
    report = reporting.new_report(source.name, source.kind, recipe)
    criteria.record(report)

    progress.stage("Running the reference")
    long_text = (
        None if report.max_kl is None else long_text_sizes(captured.model, source.axis_rules)
    )
    resolver = prepare_cases(
        source,
        captured,
        validate=recipe.options.validate,
        is_rounded=recipe.scheme is not None,
        long_text=long_text,
    )
    simplified, report.decisions, report.before = _simplify(source, captured, recipe)
    build = BuildContext(source, recipe, destination, captured, simplified)

    timer = CachedLayerTimer() if recipe.options.tune else None
    report.tuned_on = None if timer is None else timer.processor
    algorithms = planning.choose_algorithms(build, timer)
    search = planning.start_search(build, resolver.cases, algorithms, timer, report.before, decoder)
    plan = Plan(algorithms, None if search is None else search.plan)
    saved = lower_and_save(build, plan, search, resolver.cases.cases)

    if recipe.options.validate:
        saved, report.validation = validate_and_repair(build, saved, search, resolver)
    elif resolver.needs_results:
        check(build, resolver)  # only to learn which guards can be dropped
    report.precision = None if search is None else search.summary(saved.macs)
    _finish(build, saved, resolver, report)
    return report


def _capture(source: SourceModel, recipe: Recipe, destination: Destination) -> CapturedGraph:
    """Capture the graph, and refuse early what could not be saved."""
    require_space(destination.folder, recipe.disk_needed(source.weight_bytes()))
    captured = source.capture()
    if recipe.options.single_file:
        require_fits_one_file(recipe.least_weight_bytes(weight_bytes(captured.model)))
    return captured


def _simplify(
    source: SourceModel, captured: CapturedGraph, recipe: Recipe
) -> tuple[ir.Model, list[Decision], Stats]:
    """Return a simplified copy, the passes' decisions, and the statistics from before them."""
    progress.stage("Simplifying")
    model = captured.model.clone()
    decisions = run_passes(model, recipe.simplifying_passes())
    macs = count_macs(model, source.dataset.natural_shapes)
    return model, decisions, describe_graph(in_standard_ops(captured.model), macs)


def _finish(
    build: BuildContext, saved: SavedGraph, resolver: GuardResolver, report: Report
) -> None:
    """Predict other providers' results, write the domain into the file, and save the rest."""
    source, recipe, destination = build.source, build.recipe, build.destination
    reporting.record_graph(report, saved)
    in_domain = [resolver.cases.all[index].case for index in resolver.samples()]
    if report.passed and recipe.target.runs_anywhere:
        report.forecasts = forecast(
            destination.model_file, report, in_domain, recipe.criteria, recipe.to_check
        )
    cases = _cases_to_save(resolver)
    write_cases(destination.folder, cases)
    for name, content in saved.companion_files.items():
        path = destination.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    report.axis_rules, report.domain = resolver.statement(report.validation is not None)
    enforce_in_file(build, report, [case.sample.inputs for case in in_domain])
    reporting.record_source(report, source, cases)
    reporting.add_notes(report, source, recipe, saved)


def _cases_to_save(resolver: GuardResolver) -> list[Case]:
    """Choose the cases that `validate` will run later."""
    every = resolver.cases.all
    kept = [each for each in every if each.required and each.case.sample.always_saved]
    for each in (every[index] for index in resolver.samples()):
        arrays = (*each.case.sample.inputs.values(), *each.case.expected.values())
        if each not in kept and sum(x.nbytes for x in arrays) <= _LARGEST_EXTRA_CASE_BYTES:
            kept.append(each)
    return [each.case for each in kept or every[:1]]
