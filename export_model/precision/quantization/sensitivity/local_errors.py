"""Each config's error at its own layer, which tells how a layer's configs compare.

It is measured with the backend's own nodes, but on a subset of the output channels. So a weight is
quantized whole only in the configs that are really tried.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis.bodies import Bodies
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.precision.quantization.backends.base import QuantizationBackend
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.conversion import emitter_for_any_graph, members_in
from export_model.precision.quantization.layers import Layer, LayerKind, LayerNode
from export_model.shapes.arrays import Arrays
from export_model.validation.metrics.metric import Metric
from export_model.validation.metrics.padding import PaddingFilter

ConfigsByLayer = Mapping[Layer, Sequence[QuantizationConfig]]


def local_errors(
    model: ir.Model,
    configs: ConfigsByLayer,
    backend: QuantizationBackend,
    metric: Metric,
    sample: Arrays,
    judges_padding: bool,
) -> np.ndarray:
    """Return the error power of each config of each layer, in that order.

    Only the ratios within a layer mean anything, so a layer's only config is not measured.
    """
    compared = {layer: configs[layer] for layer in configs if len(configs[layer]) > 1}
    emitters = {
        (layer, config): emitter_for_any_graph(backend, layer, config)
        for layer in compared
        for config in configs[layer]
    }
    powers: dict[object, list[tuple[str, int]]] = {candidate: [] for candidate in emitters}
    copy = model.clone()
    begin_edit(copy)
    outputs, bodies, padding = [], Bodies(copy), PaddingFilter(copy.graph, judges_padding)
    for layer, member in list(members_in(copy, compared)):
        if member.kind == LayerKind.EMBEDDING and layer.computing:
            continue  # the linear layer that it is tied to speaks for both
        b = Builder(member.node, after=True)
        sampled = member if member.kind == LayerKind.OTHER else _on_subset(b, member)
        step = member.weight.outputs // sampled.weight.outputs
        index, exact = next(pair for pair in enumerate(sampled.node.outputs) if pair[1].name)
        rms = None
        if metric.weighs_tokens_equally:  # a text's first token may be 1,000 times the others
            rms = b.Sqrt(b.Max(b.ReduceMean(b.Mul(exact, exact), [-1]), 1e-20))
        for config in configs[layer]:
            error = b.Sub(emitters[layer, config](b, sampled)[index], exact)
            error = b.Div(error, rms) if rms else error
            if not member.is_conv:
                error = padding.real_tokens(b, error, like=member.node.outputs[index])
            power = b.ReduceSumSquare(b.Reshape(error, [-1]))
            outputs.append(bodies.carry_out(power, 1, "ReduceSum"))
            powers[layer, config].append((q.name_of(outputs[-1]), step))
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(outputs)
    end_edit(copy)
    found = evaluate(in_standard_ops(copy), [padding.inputs(sample)])[0] if outputs else {}
    parts = (powers.get((layer, config)) for layer in configs for config in configs[layer])
    return np.array([sum(step * found[name].item() for name, step in x) if x else 1 for x in parts])


def _on_subset(b: Builder, member: LayerNode) -> LayerNode:
    """Emit the node again, with a subset of its weight's rows and no bias."""
    node, weight = member.node, member.weight.subset()
    matrix = weight.stored_matrix().astype(np.float32)
    data = b.const(matrix.T if weight.outputs_last else matrix.reshape(weight.shape))
    if member.kind == LayerKind.EMBEDDING:
        inputs = data, b.Mod(q.operand(node, 1), weight.outputs)
    else:
        inputs = member.input, data
    if member.has_experts:  # the first one stands for all
        return LayerNode(b.node("MatMul", *inputs), member.kind, (replace(weight, index=1),))
    return LayerNode(b.node(node.op_type, *inputs, **q.attrs(node)), member.kind, (weight,))
