"""Choosing each layer's algorithm, and starting the search for its precision."""

from __future__ import annotations

import functools
import logging

from export_model import progress
from export_model.data.search_samples import RunCost, SearchSampler, Splits
from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.folder.caches import shares_disk_with_cache
from export_model.graph import query as q
from export_model.graph.analysis.observers import Observer
from export_model.graph.analysis.shapes import at_sizes, concrete_shapes
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.precision.calibration import run_observer
from export_model.precision.growth import growth
from export_model.precision.plan import pinned_by
from export_model.precision.scheme import Scheme
from export_model.precision.search import Search, SearchContext
from export_model.providers.processors import processor_named
from export_model.report import Stats
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.axes import Shapes
from export_model.shapes.decoder import DecoderSpec
from export_model.targets.target import Algorithms, LayerTimer
from export_model.validation.checks import with_output_profiles
from export_model.validation.guards.suite import ValidationSuite
from export_model.workflow.estimate import Estimate, ModelSize
from export_model.workflow.steps import BuildContext, offload_weights

logger = logging.getLogger(__name__)

_TOKENS_PER_CHANNEL, _FEWEST_TOKENS = 4, 2048
"""GPTQ estimates how a layer's input channels correlate, so a wider layer needs more tokens."""


def measure_shapes(build: BuildContext) -> Shapes:
    """Add to the typical shapes those that depend on data, as the length of an utterance does.

    They are measured on a sample of the typical shapes. A layer's cost cannot be told without them.
    """
    dataset, typical = build.source.dataset, build.source.dataset.typical_shapes
    samples = (sample.inputs for sample in (*dataset.calibration, *dataset.test))
    fitting = [x for x in samples if all(x[name].shape == tuple(typical[name]) for name in typical)]
    if not fitting:
        return typical
    progress.stage("Measuring shapes that depend on data")
    offload_weights(build)
    model, known = build.simplified.clone(), concrete_shapes(at_sizes(build.simplified, typical))
    values = (value for node in model.graph for value in node.outputs)
    unknown = [x for x in values if x.name and x.name not in known and q.is_plain_tensor(x)]
    if not unknown:
        return typical
    begin_edit(model)
    model.graph.outputs.clear()
    model.graph.outputs.extend([Builder.following(value).Shape(value) for value in unknown])
    end_edit(model)
    (outputs,) = evaluate(in_standard_ops(model), fitting[:1])
    shapes = (tuple(shape.tolist()) for shape in outputs.values())
    return {**typical, **dict(zip(map(q.name_of, unknown), shapes, strict=True))}


def choose_algorithms(build: BuildContext, timer: LayerTimer | None) -> Algorithms:
    """Let the target choose from shapes, or from timings if there is a `timer`, and from values."""
    model, source, target = build.simplified, build.source, build.recipe.target
    calibration = [sample.inputs for sample in source.dataset.calibration]

    def measure(observer: Observer) -> dict[str, float]:
        if not calibration:
            return {}
        progress.stage("Measuring layers", len(calibration))
        offload_weights(build)
        return run_observer(model, observer, calibration)

    typical, max_growth = source.dataset.typical_shapes, build.recipe.options.max_weight_growth
    if timer is None:
        chosen = target.choose_algorithms(model, typical, source.axis_rules, max_growth)
    else:
        progress.stage("Timing layers")
        chosen = target.tune_algorithms(model, typical, max_growth, timer)
    return {**chosen, **target.measure_algorithms(model, measure)}


def start_search(
    build: BuildContext,
    suite: ValidationSuite,
    algorithms: Algorithms,
    timer: LayerTimer | None,
    stats: Stats,
    decoder: DecoderSpec | None,
    size: ModelSize,
) -> Search | None:
    """Calibrate and make a first precision plan. Returns None if the precision stays as it is.

    `stats` describe the fp32 graph.
    """
    model, source, recipe = build.simplified, build.source, build.recipe
    scheme = recipe.scheme
    if scheme is None:
        return None
    pins = recipe.options.keep_fp32
    if recipe.allow_unmatched_pins:
        pins = [pattern for pattern in pins if pinned_by(pattern, model.graph.all_nodes())]
    cost = RunCost(suite.ports, suite.workload, stats, source.dataset.typical_shapes)
    calibration, tuning, sensitivity = Splits([], [])
    if scheme.needs_calibration(recipe.target):
        progress.stage("Preparing the calibration samples")
        calibration, tuning, sensitivity = _search_samples(build, scheme, suite, cost, size)
        logger.debug("%d calibration and %d tuning samples", len(calibration), len(tuning))
        offload_weights(build)
    shares_disk = recipe.options.cache and shares_disk_with_cache(build.destination.folder)
    context = SearchContext(
        model=model,
        target=recipe.target,
        scratch=build.destination.scratch,
        typical_shapes=build.typical_shapes,
        criteria=with_output_profiles(
            recipe.criteria.with_margin(recipe.margin_db), model, suite.cases
        ),
        calibration=calibration,
        tuning=tuning,
        test=source.dataset.test,
        sensitivity=sensitivity,
        run_seconds=cost.seconds,
        pins=pins,
        growth=growth(model, source.axis_rules, list(map(cost.sizes_of, calibration))),
        algorithms=algorithms,
        processor=functools.partial(processor_named, recipe.options.processor),
        timer=timer,
        decoder=decoder,
        prequantized=recipe.prequantized,
        use_cache=recipe.options.cache,
        disk_bytes=int(Estimate(size, recipe).disk_bytes) if shares_disk else 0,
    )
    second = recipe.second_scheme
    search = scheme.search(context) if second is None else second.search_after(scheme, context)
    search.run()
    return search


def _search_samples(
    build: BuildContext,
    scheme: Scheme,
    suite: ValidationSuite,
    cost: RunCost,
    size: ModelSize,
) -> Splits:
    """Return the samples. A scheme that trades accuracy gets more, at the validated shapes."""
    if not scheme.trades_accuracy:
        return Splits([sample.inputs for sample in build.source.dataset.calibration], [])

    def is_taken(inputs: Arrays) -> bool:
        return suite.try_reference(Sample("a sample for the search", inputs)) is not None

    sampler = SearchSampler(build.source.dataset, cost, is_taken)
    if not size.is_decoder:
        splits = sampler.fill(suite.cases)
        build.source.release()
        return splits
    wanted = max(_TOKENS_PER_CHANNEL * size.widest_input, _FEWEST_TOKENS)
    return sampler.fill_for_decoder(suite.texts, min(wanted, scheme.calibration_tokens))
