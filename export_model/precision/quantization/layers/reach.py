"""Which layers inside If, Loop and Scan the samples reach. Nothing is known of the others."""

from __future__ import annotations

import dataclasses
import logging
import statistics
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.execution.reference_cpu import in_standard_ops, optimized_runner
from export_model.graph import query as q
from export_model.graph.analysis.bodies import Bodies
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.precision.plan import PrecisionPlan, Reason
from export_model.precision.quantization.layers.layer import Layer
from export_model.precision.search import SearchContext
from export_model.shapes.arrays import Arrays

logger = logging.getLogger(__name__)

UNREACHED = Reason("unreached", "is in a branch or loop that too few samples reach")
PARTLY_REACHED = "it shares its weights with a branch or loop that too few samples reach"
SAFE_BITS = 16
"""The fewest bits of such weights. They add 48 dB to the 8 bits that are measured elsewhere."""


def count_runs(
    model: ir.Model, layers: Iterable[Layer], samples: Sequence[Arrays]
) -> list[dict[str, int]]:
    """For each sample, count how often each member of these layers runs, by node name."""
    copy, names = model.clone(), {name for layer in layers for name in layer.names}
    begin_edit(copy)
    bodies, nodes = Bodies(copy), [x for x in q.all_nodes(copy.graph) if x.name in names]
    counters: dict[ir.Graph | None, ir.Value] = {}
    for node in nodes:
        if node.graph not in counters:
            one = Builder(node).Identity(np.ones(1, np.float32))
            counters[node.graph] = bodies.carry_out(one, 1, "ReduceSum")
    outputs = {q.name_of(node): q.name_of(counters[node.graph]) for node in nodes}
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(counters.values())
    end_edit(copy)
    progress.stage("Finding the branches that the samples take", len(samples))
    with optimized_runner(in_standard_ops(copy), samples) as runner:
        return [{name: int(x[outputs[name]][0]) for name in outputs} for x in runner.outputs()]


def reached_layers(
    context: SearchContext, layers: Sequence[Layer], plan: PrecisionPlan
) -> list[Layer]:
    """Return the layers that run in every split of the samples. The plan keeps the rest in fp32.

    Of the test split, only the held-out samples count. If there is none, the verdict says so.
    A layer of which only some nodes run is marked, since its weights serve the others too.
    """
    nested = [layer for layer in layers if layer.is_nested]
    if not nested:
        return list(layers)
    test = [sample for sample in context.test if sample.held_out] or context.test
    samples = [*context.calibration, *(sample.inputs for sample in (*context.tuning, *test))]
    counts, calibration = count_runs(context.model, nested, samples), len(context.calibration)
    searched = calibration + len(context.tuning)
    splits = counts[:calibration], counts[calibration:searched], counts[searched:]

    def is_reached(name: str) -> bool:
        return all(any(sample[name] for sample in split) for split in splits)

    kept = []
    for layer in layers:
        if not layer.is_nested:
            kept.append(layer)
        elif any(map(is_reached, layer.names)):
            runs = statistics.fmean(x[name] for x in counts[:searched] for name in layer.names)
            is_whole = all(map(is_reached, layer.names))
            kept.append(dataclasses.replace(layer, runs=runs, is_reached=is_whole))
        else:
            logger.debug("%s stays in fp32: it %s", layer.names[0], UNREACHED.text)
            plan.keep_nodes((member.node for member in layer.members), UNREACHED)
    return kept
