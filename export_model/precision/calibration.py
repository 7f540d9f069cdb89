"""Measuring each tensor's range on the fp32 graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis import observers
from export_model.graph.composite_ops import ATTENTION
from export_model.providers.kernels import Kernels
from export_model.shapes.arrays import Arrays

PART_OF = "part_of"
"""Node metadata: the name of the attention node that this one helps to compute."""


@dataclass
class Ranges:
    """Magnitudes seen in calibration."""

    largest: dict[str, float] = field(default_factory=dict)
    smallest: dict[str, float] = field(default_factory=dict)
    """Only for tensors that something is divided by."""
    attention_scores: dict[str, float] = field(default_factory=dict)
    """By node: the largest among an attention node's scores."""
    sums: dict[str, float] = field(default_factory=dict)
    """By node: a bound on its running sums, if its kernel would hold them in fp16."""
    growing: Collection[str] = ()
    """Tensors whose `largest` was extrapolated to the largest supported shapes."""

    def include(self, other: Ranges) -> None:
        """Widen these ranges to cover those of further samples."""
        for ours, theirs, pick in (
            (self.largest, other.largest, max),
            (self.smallest, other.smallest, min),
            (self.attention_scores, other.attention_scores, max),
            (self.sums, other.sums, max),
        ):
            ours |= {name: pick(value, ours.get(name, value)) for name, value in theirs.items()}


def _singular_input(node: ir.Node) -> ir.Value | None:
    """Return the input at whose zero the op, or its slope, is infinite."""
    op = q.kind(node)
    if op == "Div":
        return node.inputs[1]
    is_root = op == "Pow" and (q.scalar(node.inputs[1]) or 1) < 1
    return node.inputs[0] if is_root or op in ("Log", "Reciprocal", "Sqrt") else None


def with_attention_decomposed(model: ir.Model) -> ir.Model:
    """Return a copy in standard ops, with `PART_OF` set on the nodes that came from attention."""
    copy = model.clone()
    for node in copy.graph.all_nodes():
        if q.kind(node) == ATTENTION:
            node.metadata_props[PART_OF] = q.name_of(node)
    return in_standard_ops(copy)


def measure(
    model: ir.Model, wanted: Callable[[ir.Value], Collection[str]], samples: Sequence[Arrays]
) -> dict[observers.StatisticKey, float]:
    """Return the `wanted` statistics of each tensor, as their maximum over the samples."""
    return _maxima(*observers.with_statistics(model, wanted), samples)


def _maxima(
    observed: ir.Model, keys: Sequence[observers.StatisticKey], samples: Sequence[Arrays]
) -> dict[observers.StatisticKey, float]:
    runs = evaluate(observed, samples, counted=True)
    vectors = [vector for outputs in runs for vector in outputs.values()]
    pairs = zip(keys, np.fmax.reduce(vectors), strict=True)
    return {key: float(maximum) for key, maximum in pairs if key[0]}


def run_observer(
    model: ir.Model, observer: observers.Observer, samples: Sequence[Arrays]
) -> dict[str, float]:
    """Return the largest magnitude that the observer gives, by node name."""
    copy = model.clone()
    nodes = observers.add_observers(copy, observer)
    copy, keys = observers.with_statistics(copy, lambda x: [observers.LARGEST] * (x.name in nodes))
    maxima = _maxima(in_standard_ops(copy), keys, samples)
    return {nodes[name]: largest for (name, _), largest in maxima.items()}


def calibrate(model: ir.Model, samples: Sequence[Arrays], kernels: Kernels) -> Ranges:
    """Run the fp32 graph on the samples, and return the ranges of its tensors."""
    progress.stage("Calibrating", len(samples))
    tensors = {value.name for value in q.all_values(model)}
    divisors = {value.name for value in map(_singular_input, model.graph.all_nodes()) if value}
    lowered = with_attention_decomposed(model)
    nodes = list(lowered.graph.all_nodes())
    owners = {node.name: node.metadata_props.get(PART_OF, q.name_of(node)) for node in nodes}
    scores = {
        node.outputs[0].name: node.metadata_props[PART_OF]
        for node in nodes
        if node.op_type in ("MatMul", "Mul") and PART_OF in node.metadata_props
    }
    sums = observers.add_observers(lowered, kernels.largest_running_sum)
    wanted = {name: [observers.LARGEST] for name in (*tensors, *scores, *sums)}
    wanted |= {name: [observers.LARGEST, observers.SMALLEST] for name in divisors}
    measured = measure(lowered, lambda value: wanted.get(value.name, ()), samples)
    ranges = Ranges()
    for (name, statistic), value in measured.items():
        if statistic == observers.SMALLEST:
            ranges.smallest[name] = -value
        elif name in tensors:
            ranges.largest[name] = value
        else:
            by_node = ranges.sums if name in sums else ranges.attention_scores
            owner = owners[sums[name]] if name in sums else scores[name]
            by_node[owner] = max(value, by_node.get(owner, 0))
    return ranges
