"""Building one graph: from a source model to a validated file."""

from __future__ import annotations

import dataclasses
import sys
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

import export_model
from export_model import progress
from export_model.data.cases import Case, write_cases
from export_model.data.dataset import Dataset
from export_model.execution.layer_timing import CachedLayerTimer
from export_model.execution.reference_cpu import evaluate, standard_ops_to_count
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.experts import has_experts
from export_model.graph.analysis.flops import count_macs
from export_model.graph.analysis.prequantized import PrequantizedWeights
from export_model.graph.analysis.stats import describe_graph, weight_bytes
from export_model.graph.files import load_graph, require_fits_one_file, serialize
from export_model.passes.assertions import (
    StoredDomain,
    add_assertions,
    only_assertions,
    store_domain,
)
from export_model.passes.base import run_passes
from export_model.providers.fit import predict
from export_model.providers.lookup import provider_named
from export_model.report import Decision, Report, Stats
from export_model.report.notes import add_note
from export_model.shapes.array_store import ArrayStore
from export_model.shapes.arrays import NOISE_SEED, Arrays
from export_model.shapes.decoder import DecoderSpec
from export_model.validation import pooled
from export_model.validation.criteria import Criteria
from export_model.validation.forecasts import predict_providers
from export_model.validation.guards.resolver import GuardResolver
from export_model.validation.guards.suite import ValidationSuite
from export_model.validation.metrics.tokens import DEFAULT_LIMITS
from export_model.validation.source import CapturedGraph, SourceModel
from export_model.workflow import planning, quantized
from export_model.workflow.detectors import DetectorCheck
from export_model.workflow.estimate import ModelSize, estimate_from_graph
from export_model.workflow.experts import EveryExpertCheck
from export_model.workflow.recipe import Plan, Recipe
from export_model.workflow.repair import validate_and_repair
from export_model.workflow.steps import BuildContext, Destination, SavedGraph, check, lower_and_save

_LIBRARIES = ("torch", "diffusers", "transformers", "onnx", "onnxscript", "onnxruntime")
_LARGEST_EXTRA_CASE_BYTES = 1 << 22
"""A larger case that validation chose itself is run, but not saved."""
_RULE_AS_GUARD = {"minimum": "{} >= {}", "limit": "{} <= {}", "multiple": "{} % {} == 0"}


def build_graph(source: SourceModel, recipe: Recipe, destination: Destination) -> Report:
    """Write the graph and its reference files, and return the report, which may show a failure.

    The caller adds the notes to the report and saves it.
    """
    captured = _capture(source, recipe)
    # Token limits need real text, which only a model with a known tokenizer can be given.
    decoder = DecoderSpec.of(captured.model.graph) if source.dataset.knows_inputs else None
    recipe = _adapted_recipe(recipe, source, captured, decoder, destination)
    report = new_report(source.name, source.kind, recipe)
    report.source_outputs, report.source_sha256 = list(captured.source_outputs), source.sha256
    if recipe.criteria.tokens is not None:
        report.max_kl, report.min_agreement = recipe.criteria.tokens

    # Samples outlive the scratch folder, which Windows cannot empty while a file in it is mapped.
    suite = ValidationSuite(source, captured, ArrayStore(destination.scratch.parent))
    size = ModelSize.of_graph(suite, decoder is not None)
    estimate_from_graph(size, recipe, destination.folder)
    resolver = GuardResolver(suite, is_lower_precision=recipe.scheme is not None)
    if not recipe.options.validate:
        resolver.add_minimal_cases()
    else:
        resolver.add_cases(with_texts=report.max_kl is not None)
    simplified, report.decisions, report.before = _simplify(source, captured, recipe)
    typical = source.dataset.typical_shapes
    build = BuildContext(source, recipe, destination, captured, simplified, typical)

    # These two come before the search: one runs the source model, and one may refuse the samples.
    experts = EveryExpertCheck(build, suite.cases[0].sample) if recipe.options.validate else None
    detector = DetectorCheck(build, suite.cases) if recipe.options.validate else None
    if recipe.scheme is not None and ops.LINEAR_OPS.intersection(report.before.uncounted):
        build = dataclasses.replace(build, typical_shapes=planning.measure_shapes(build))
        count = count_macs(simplified, build.typical_shapes)
        report.before.macs, report.before.uncounted = count.macs(), sorted(count.uncounted)
    timer = CachedLayerTimer() if recipe.options.tune else None
    report.tuned_on = None if timer is None else timer.processor
    algorithms = planning.choose_algorithms(build, timer)
    search = planning.start_search(build, suite, algorithms, timer, report.before, decoder, size)
    plan = Plan(algorithms, None if search is None else search.plan)
    saved = lower_and_save(build, plan, search, suite.cases)

    if experts is not None and detector is not None:
        saved, report.validation = validate_and_repair(build, saved, search, resolver)
        while experts.review(report.validation, search):
            plan = Plan(algorithms, None if search is None else search.plan)
            saved = lower_and_save(build, plan, search, suite.cases)
            saved, report.validation = validate_and_repair(build, saved, search, resolver)
        detector.add_to(report.validation)
    elif resolver.has_guard_probes:
        check(build, resolver)  # only to learn which guards can be dropped
    _finish(build, saved, resolver, report)
    return report


def _capture(source: SourceModel, recipe: Recipe) -> CapturedGraph:
    """Capture the graph, and refuse early what could not be saved."""
    captured = source.capture()
    if recipe.options.single_file:
        require_fits_one_file(recipe.least_weight_bytes(weight_bytes(captured.model)))
    return captured


def _adapted_recipe(
    recipe: Recipe,
    source: SourceModel,
    captured: CapturedGraph,
    decoder: DecoderSpec | None,
    destination: Destination,
) -> Recipe:
    """Add what follows from the captured graph, and from where it is saved."""
    recipe = quantized.recipe_for(captured, recipe)
    criteria = _criteria(source, captured.model, recipe, decoder)
    recipe = dataclasses.replace(recipe, criteria=criteria)
    if recipe.scheme is not None and recipe.scheme.keeps_prequantized:
        prequantized = PrequantizedWeights(captured.quantized_matrices)
        recipe = dataclasses.replace(recipe, prequantized=prequantized)
    if not recipe.options.single_file:
        recipe = dataclasses.replace(recipe, shared_weights=destination.shared_weights)
    return recipe


def _criteria(
    source: SourceModel, model: ir.Model, recipe: Recipe, decoder: DecoderSpec | None
) -> Criteria:
    """Adapt the criteria to the model, and in quantization to the outputs that its users read."""
    criteria, options = recipe.criteria, recipe.options
    has_no_limits = all(limit is None for limit in options.limits)
    if recipe.scheme is not None and has_no_limits and has_experts(model.graph):
        # Any rounding gives some tokens other experts, so SNR would fail all but fp32.
        criteria = dataclasses.replace(criteria, tokens=criteria.tokens or DEFAULT_LIMITS)
    criteria = criteria.for_model(source.kind, decoder)
    if recipe.scheme is None or not recipe.scheme.trades_accuracy or options.outputs:
        return criteria
    outputs = list(map(q.name_of, model.graph.outputs))
    has_defaults = options.min_snr is None and options.min_psnr is None
    return dataclasses.replace(criteria, allowances_db=pooled.allowances(outputs, has_defaults))


def _simplify(
    source: SourceModel, captured: CapturedGraph, recipe: Recipe
) -> tuple[ir.Model, list[Decision], Stats]:
    """Return a simplified copy, the passes' decisions, and the statistics from before them."""
    progress.stage("Simplifying")
    model = captured.model.clone()
    decisions = run_passes(model, recipe.simplifying_passes())
    macs = count_macs(model, source.dataset.typical_shapes)
    return model, decisions, describe_graph(standard_ops_to_count(captured.model), macs)


def _finish(
    build: BuildContext, saved: SavedGraph, resolver: GuardResolver, report: Report
) -> None:
    """Predict other providers' results, write the domain into the file, and save the rest."""
    source, recipe, destination = build.source, build.recipe, build.destination
    report.after, report.opset, report.precision = saved.stats, saved.opset, saved.precision
    report.inputs, report.outputs = saved.inputs, saved.outputs
    report.decisions += saved.decisions
    report.natural_shapes = {name: list(x) for name, x in source.dataset.typical_shapes.items()}
    report.source, in_domain = source.provenance, resolver.reported_cases()
    if report.passed and recipe.target.runs_anywhere:
        report.forecasts = predict_providers(
            destination.model_file, report, in_domain, recipe.criteria, recipe.to_check
        )
    cases = _cases_to_save(resolver.suite.cases, in_domain)
    report.samples = [case.sample.label for case in cases]
    write_cases(destination.folder, cases)
    for name, content in saved.companion_files.items():
        path = destination.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    report.axis_rules, report.domain = resolver.domain(report.validation is not None)
    _add_domain_to_file(build, report, [case.sample.inputs for case in in_domain])
    _add_notes(report, source.dataset, recipe)
    add_note(*saved.cautions)


def _cases_to_save(cases: list[Case], in_domain: list[Case]) -> list[Case]:
    """Choose the cases that `validate` will run later."""
    kept = [case for case in cases if case.required and case.sample.always_saved]
    for case in in_domain:
        if NOISE_SEED in case.sample.inputs:  # the file has no such input
            continue
        arrays = (case.sample.inputs | case.expected | (case.decision_operands or {})).values()
        if case not in kept and sum(array.nbytes for array in arrays) <= _LARGEST_EXTRA_CASE_BYTES:
            kept.append(case)
    return kept or cases[:1]


def new_report(model: str, kind: str, recipe: Recipe) -> Report:
    """Start a report with what the user asked for, and the versions of the libraries in use."""
    used = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    return Report(
        model,
        kind,
        fp16=recipe.options.scheme == "fp16",
        optimize_for=recipe.target.name,
        floor_db=recipe.criteria.min_psnr,
        versions={"export-model": export_model.__version__} | used,
        scheme=recipe.options.scheme,
        follows_rounding=recipe.follows_rounding,
        min_snr=recipe.criteria.min_snr,
        min_channel_snr=recipe.criteria.min_channel_snr,
        allowances_db=dict(recipe.criteria.allowances_db),
    )


def _add_notes(report: Report, dataset: Dataset, recipe: Recipe) -> None:
    """Add the notes that follow from a finished report."""
    kept = [port.name for port in report.inputs + report.outputs if port.dtype == "float32"]
    if recipe.options.fp16_io and kept:
        add_note(f"Not safe in {report.scheme}, so still float32: {', '.join(kept)}.")
    if report.validation is not None and report.validation.held_out == 0:
        add_note(
            "No sample was held out: calibration or repair saw them all, so other inputs may fare "
            "worse. With three samples or more, every third is held out."
        )
    if report.validation is not None:
        add_note(*report.validation.notes)
    for scheme in filter(None, (recipe.scheme, recipe.second_scheme)):
        add_note(*scheme.notes(report))
    if report.max_kl is not None and not (dataset.generator and dataset.generator.corpus):
        add_note(
            "KL may be higher in a language or field that the built-in samples lack: give such "
            "text with --inputs FILE.txt."
        )
    if report.tuned_on:
        add_note(f"The layers were timed on {report.tuned_on}.")


def _add_domain_to_file(build: BuildContext, report: Report, accepted: Sequence[Arrays]) -> None:
    """Add assertions beside the validated nodes, and check that they pass the `accepted` inputs."""
    assert report.domain is not None and report.after is not None
    source, target, path = build.source, build.recipe.target, build.destination.model_file
    conditions = [
        _RULE_AS_GUARD[key].format(axis, size)
        for axis, rule in report.axis_rules.items()
        for key, size in rule.items()
        if axis.isidentifier() and (key, size) != ("multiple", 1)
    ]
    conditions += report.domain.conditions
    # Remote guards fail only at impractical sizes. A library's model has many, about strides.
    conditions += [
        text
        for text in report.domain.remote_conditions
        if text in build.captured.branches or not source.dataset.knows_inputs
    ]
    # A test of values makes the host wait for the device, and rules out CUDA graphs.
    tests_values = target.runs_anywhere or provider_named(target.provider).is_host
    model = load_graph(path)
    before = set(model.graph)
    value_ranges = report.value_ranges if tests_values else {}
    add_assertions(model, conditions, value_ranges, tied_axes=source.is_users_code)
    if len(model.graph) > len(before):
        evaluate(only_assertions(model), accepted)  # it raises if one of them fails
    store_domain(model, StoredDomain(report.axis_rules, report.conditions, report.value_ranges))
    path.write_bytes(serialize(model))
    report.predicted_fit = predict(model, target.predicted_providers)
    added = Counter(q.kind(node) for node in model.graph if node not in before)
    report.after.nodes += added.total()
    report.after.ops = dict((Counter(report.after.ops) + added).most_common())
