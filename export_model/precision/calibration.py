"""Measuring each tensor's range on the fp32 graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis import observers
from export_model.graph.whole_ops import ATTENTION
from export_model.providers.kernels import Kernels
from export_model.shapes.arrays import Arrays

INSIDE = "inside"
"""Node metadata: the name of the attention node that this one helps to compute."""


@dataclass
class Ranges:
    """Magnitudes seen in calibration."""

    largest: dict[str, float] = field(default_factory=dict)
    smallest: dict[str, float] = field(default_factory=dict)
    """Only for tensors that something is divided by."""
    interior: dict[str, float] = field(default_factory=dict)
    """By node: the largest among an attention node's scores."""
    running_sums: dict[str, float] = field(default_factory=dict)
    """By node: a bound on them, where its kernel would hold them in fp16."""
    growing: Collection[str] = ()
    """Tensors whose `largest` is what they would reach at the largest accepted sizes."""

    def include(self, other: Ranges) -> None:
        for own, found, pick in (
            (self.largest, other.largest, max),
            (self.smallest, other.smallest, min),
            (self.interior, other.interior, max),
            (self.running_sums, other.running_sums, max),
        ):
            own |= {name: pick(size, own.get(name, size)) for name, size in found.items()}


def singular_input(node: ir.Node) -> ir.Value | None:
    """The input at whose zero the op, or its slope, is infinite."""
    kind = q.kind(node)
    if kind == "Div":
        return node.inputs[1]
    singular = kind in ("Log", "Reciprocal", "Sqrt") or (
        kind == "Pow" and (q.scalar(node.inputs[1]) or 1) < 1
    )
    return node.inputs[0] if singular else None


def with_attention_written_out(model: ir.Model) -> ir.Model:
    """A copy in standard ops, with `INSIDE` set on what came from attention."""
    copy = model.clone()
    for node in copy.graph.all_nodes():
        if q.kind(node) == ATTENTION:
            node.metadata_props[INSIDE] = q.name_of(node)
    return in_standard_ops(copy)


def measure(
    model: ir.Model, wanted: Callable[[ir.Value], Collection[str]], samples: Sequence[Arrays]
) -> dict[observers.StatisticKey, float]:
    return _largest(*observers.with_statistics(model, wanted), samples)


def _largest(
    probed: ir.Model, keys: Sequence[observers.StatisticKey], samples: Sequence[Arrays]
) -> dict[observers.StatisticKey, float]:
    vectors = [vector for outputs in evaluate(probed, samples) for vector in outputs.values()]
    return {
        key: float(top) for key, top in zip(keys, np.fmax.reduce(vectors), strict=True) if key[0]
    }


def run_observer(
    model: ir.Model, observer: observers.Observer, samples: Sequence[Arrays]
) -> dict[str, float]:
    """The largest magnitude that the gauge shows, by node name."""
    gauged = model.clone()
    nodes = observers.add_observers(gauged, observer)
    probed, keys = observers.with_statistics(
        gauged, lambda v: [observers.LARGEST] * (v.name in nodes)
    )
    found = _largest(in_standard_ops(probed), keys, samples)
    return {nodes[name]: largest for (name, _), largest in found.items()}


def calibrate(model: ir.Model, samples: Sequence[Arrays], kernels: Kernels) -> Ranges:
    own = {value.name for value in q.all_values(model)}
    divisors = {value.name for node in model.graph.all_nodes() if (value := singular_input(node))}
    lowered = with_attention_written_out(model)
    products = (node for node in lowered.graph.all_nodes() if node.op_type in ("MatMul", "Mul"))
    inside = {
        n.outputs[0].name: n.metadata_props[INSIDE] for n in products if INSIDE in n.metadata_props
    }
    owners = {q.name_of(n): n.metadata_props.get(INSIDE, n.name) for n in lowered.graph.all_nodes()}
    sums = observers.add_observers(lowered, kernels.largest_running_sum)

    def wanted(value: ir.Value) -> list[str]:
        if value.name in divisors:
            return [observers.LARGEST, observers.SMALLEST]
        return (
            [observers.LARGEST] if any(value.name in each for each in (own, inside, sums)) else []
        )

    ranges = Ranges()
    for (name, statistic), found in measure(lowered, wanted, samples).items():
        if statistic == observers.SMALLEST:
            ranges.smallest[name] = -found
        elif name in own:
            ranges.largest[name] = found
        elif name in sums:
            owner = owners[sums[name]] or ""
            ranges.running_sums[owner] = max(found, ranges.running_sums.get(owner, 0))
        else:
            ranges.interior[inside[name]] = max(found, ranges.interior.get(inside[name], 0))
    return ranges
