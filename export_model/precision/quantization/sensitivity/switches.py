"""The graph that measures sensitivity: the fp32 graph, with a config of each layer behind a switch.

A layer that is switched on adds a small fraction of its config's error to its output, so that the
graph's outputs respond linearly.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.bodies import CONTROL_FLOW
from export_model.graph.builder import Builder, begin_edit, redirect
from export_model.precision.quantization.backends.base import QuantizationBackend, replaced_values
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.conversion import members_in
from export_model.precision.quantization.layers import Layer, LayerNode
from export_model.validation.metrics.metric import Metric
from export_model.validation.metrics.padding import PaddingFilter

GAIN = 1 / 64
"""The fraction of a layer's error that is added to its output."""
_MAY_HOLD_LAYERS = ops.HEAVY | {"Gather", *CONTROL_FLOW}
_MOST_DECISIONS = 16
_DECISIONS = ops.COMPARISONS | ops.names("ArgMax ArgMin Ceil Floor Round Sign TopK")
"""Ops with discrete results. The error is observed at the inputs of the last few of them."""


class SwitchedGraph(NamedTuple):
    model: ir.Model
    switches: list[str]
    """A boolean input for each layer, so that a block reads only those of its own layers."""
    observed: dict[str, str]
    """For each output, the tensor's name in the fp32 graph."""
    padding: PaddingFilter


def with_switches(
    model: ir.Model,
    configs: Mapping[Layer, QuantizationConfig],
    backend: QuantizationBackend,
    metric: Metric,
    judges_padding: bool,
) -> SwitchedGraph:
    copy = model.clone()
    begin_edit(copy)
    b = Builder.at_start(copy.graph, "switch")
    switches = {layer: ir.val(b.name(), q.BOOL, []) for layer in configs}
    copy.graph.inputs.extend(switches.values())
    tensors = {x.name: x for x in _observable(copy) if x.name and metric.observes(x.name)}
    padding, end = PaddingFilter(copy.graph, judges_padding), Builder.at_end(copy.graph, "real")
    for name, value in tensors.items():
        if not value.is_graph_output():  # the metric knows the outputs' masks, and no others
            tensors[name] = padding.real_tokens(end, value)
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(tensors.values())
    # Backwards, so that each config is emitted while the nodes before it are still unchanged.
    for layer, member in reversed(list(members_in(copy, configs))):
        outputs = [x for x in replaced_values(member, configs[layer]) if x.name]
        uses, b = [list(value.uses()) for value in outputs], Builder.following(outputs[0])
        errors = _errors_if(b, switches[layer], member, layer, configs[layer], backend)
        for value, readers, error in zip(outputs, uses, errors, strict=True):
            perturbed = b.Add(value, error)
            perturbed.shape = value.shape
            redirect(value, perturbed, readers)
            if value.is_graph_output():
                b.graph.outputs[b.graph.outputs.index(value)] = perturbed
    observed = dict(zip(map(q.name_of, copy.graph.outputs), tensors, strict=True))
    names = list(map(q.name_of, switches.values()))
    return SwitchedGraph(in_standard_ops(copy), names, observed, padding)


def _observable(model: ir.Model) -> list[ir.Value]:
    """Return the float outputs, and the inputs of ops such as ArgMax, which hide a small error."""
    inexact: set[ir.Value | None] = set()
    decided = []
    for node in model.graph:
        if q.kind(node) in _MAY_HOLD_LAYERS or inexact.intersection(node.inputs):
            inexact.update(x for x in node.outputs if x.dtype == q.FLOAT)
        to_integer = q.kind(node) == "Cast" and node.outputs[0].dtype not in ops.KERNEL_TYPES
        if q.kind(node) in _DECISIONS or to_integer:
            decided += [x for x in q.operands(node) if x in inexact]
    floats = [x for x in model.graph.outputs if any(q.is_tensor(x, t) for t in ops.KERNEL_TYPES)]
    return floats + decided[-_MOST_DECISIONS:]


def _errors_if(
    b: Builder,
    is_on: ir.Value,
    member: LayerNode,
    layer: Layer,
    config: QuantizationConfig,
    backend: QuantizationBackend,
) -> Sequence[ir.Value]:
    """Emit `GAIN` times the error in each of a node's outputs, or else zeros."""
    exact = replaced_values(member, config)

    def errors(b: Builder) -> list[ir.Value]:
        pairs = zip(backend.emitter(layer, config)(b, member), exact, strict=True)
        return _without_shapes([b.Mul(b.Sub(new, old), GAIN) for new, old in pairs if old.name])

    def zeros(b: Builder) -> list[ir.Value]:
        return _without_shapes([b.Identity(b.const(0, q.FLOAT)) for old in exact if old.name])

    return b.branch(is_on, errors, zeros)


def _without_shapes(values: list[ir.Value]) -> list[ir.Value]:
    for value in values:
        value.shape = None
    return values
