"""The graph that measures sensitivity: the fp32 graph, with each candidate behind a switch.

A candidate that is switched on adds a fraction of its error to its layer's output.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, redirect
from export_model.precision.quantization.backends.base import QuantizationBackend, replaced_values
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.conversion import members_in
from export_model.precision.quantization.layers import Layer, LayerNode
from export_model.validation.metrics.metric import Metric

ConfigsByLayer = Mapping[Layer, Sequence[QuantizationConfig]]
LayerConfig = tuple[Layer, QuantizationConfig]

_MOST_DECISIONS = 16
_DECISIONS = ops.COMPARISONS | ops.names("ArgMax ArgMin Ceil Floor Round Sign TopK")


class SwitchedGraph(NamedTuple):
    model: ir.Model
    positions: dict[LayerConfig, int]
    """Each candidate's index in `switches` and in `local_errors`."""
    switches: str
    """The input that has a bool for each candidate."""
    gain: str
    """The input that says which fraction of the error is added."""
    observed: dict[str, str]
    """For each output that is observed, the tensor's name in the fp32 graph."""
    local_errors: str
    """The output that has the power of each candidate's error at its own layer, if it is on."""


def with_switches(
    model: ir.Model, configs: ConfigsByLayer, backend: QuantizationBackend, metric: Metric
) -> SwitchedGraph:
    candidates = [(layer, config) for layer in configs for config in configs[layer]]
    positions = {candidate: index for index, candidate in enumerate(candidates)}
    copy = model.clone()
    begin_edit(copy)
    b = Builder.at_start(copy.graph, "switch")
    switches, gain = ir.val(b.name(), q.BOOL, [len(positions)]), ir.val(b.name(), q.FLOAT, [])
    copy.graph.inputs.extend([switches, gain])
    tensors = {x.name: x for x in _observable(copy) if x.name and metric.observes(x.name)}
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(tensors.values())
    powers: dict[LayerConfig, list[ir.Value]] = {candidate: [] for candidate in candidates}
    # Backwards, so that each candidate is emitted while the nodes before it are still unchanged.
    for layer, member in reversed(list(members_in(copy, configs))):
        outputs = [member.output] if member.bias_add else [x for x in member.node.outputs if x.name]
        uses = [list(value.uses()) for value in outputs]
        b, errors = Builder.following(outputs[0]), []
        for config in configs[layer]:
            is_on = b.Gather(switches, b.const(positions[layer, config]))
            power, *parts = _error_if(b, is_on, gain, member, (layer, config), backend, metric)
            powers[layer, config].append(power)
            errors.append(parts)
        for value, readers, *parts in zip(outputs, uses, *errors, strict=True):
            perturbed = b.Add(value, b.Sum(*parts))
            perturbed.shape = value.shape
            redirect(value, perturbed, readers)
            if value.is_graph_output():
                copy.graph.outputs[copy.graph.outputs.index(value)] = perturbed
    observed = dict(zip(map(q.name_of, copy.graph.outputs), tensors, strict=True))
    b = Builder.at_end(copy.graph, "local")
    local_errors = b.Concat(*(b.Reshape(b.Sum(*parts), [1]) for parts in powers.values()), axis=0)
    copy.graph.outputs.append(local_errors)
    inputs = q.name_of(switches), q.name_of(gain)
    output = q.name_of(local_errors)
    return SwitchedGraph(in_standard_ops(copy), positions, *inputs, observed, output)


def _observable(model: ir.Model) -> list[ir.Value]:
    """Return the float outputs, and the inputs of ops such as ArgMax, which hide a small error."""
    inexact: set[ir.Value | None] = set()
    decided = []
    for node in model.graph:
        if q.kind(node) in ops.HEAVY | {"Gather"} or inexact.intersection(node.inputs):
            inexact.update(x for x in node.outputs if x.dtype == q.FLOAT)
        to_integer = q.kind(node) == "Cast" and node.outputs[0].dtype not in ops.KERNEL_TYPES
        if q.kind(node) in _DECISIONS or to_integer:
            decided += [x for x in q.operands(node) if x in inexact]
    floats = [x for x in model.graph.outputs if any(q.is_tensor(x, t) for t in ops.KERNEL_TYPES)]
    return floats + decided[-_MOST_DECISIONS:]


def _error_if(
    b: Builder,
    is_on: ir.Value,
    gain: ir.Value,
    member: LayerNode,
    candidate: LayerConfig,
    backend: QuantizationBackend,
    metric: Metric,
) -> Sequence[ir.Value]:
    """Emit the power of a candidate's error at one node, then `gain` times each output's error."""
    exact = replaced_values(member, candidate[1])

    def error(b: Builder) -> list[ir.Value]:
        pairs = zip(backend.emitter(*candidate)(b, member), exact, strict=True)
        parts = [b.Sub(new, old) for new, old in pairs if old.name]
        squares = b.Mul(parts[0], parts[0])
        if metric.weighs_tokens_equally:  # a text's first token may be 1,000 times the others
            signal = b.ReduceMean(b.Mul(exact[0], exact[0]), [-1])
            squares = b.Div(b.ReduceMean(squares, [-1]), b.Max(signal, 1e-20))
        power = b.ReduceMean(squares, keepdims=0)
        return _without_shapes([power, *(b.Mul(part, gain) for part in parts)])

    def zeros(b: Builder) -> list[ir.Value]:
        count = 1 + sum(bool(old.name) for old in exact)
        return _without_shapes([b.Identity(b.const(0, q.FLOAT)) for _ in range(count)])

    return b.branch(is_on, error, zeros)


def _without_shapes(values: list[ir.Value]) -> list[ir.Value]:
    for value in values:
        value.shape = None
    return values
