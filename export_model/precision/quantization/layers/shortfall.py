"""Why arithmetic or weights were not quantized, with each cause's share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.bodies import CONTROL_FLOW
from export_model.graph.analysis.flops import count_macs, is_on_integers
from export_model.precision.plan import PrecisionPlan
from export_model.precision.quantization.layers.finding import FEWEST_WEIGHTS
from export_model.precision.quantization.layers.layer import Layer
from export_model.precision.search import SearchContext
from export_model.report.precision import Cause

_BY_REASON = {
    "pinned": Cause.PINNED,
    "unreached": Cause.NOT_REACHED,
    "nested": Cause.NO_KERNEL,
    "expert": Cause.NO_KERNEL,
}
"""By the kind of a plan's `Reason`. Any other kind is of something that must stay exact."""


def of_arithmetic(
    context: SearchContext, plan: PrecisionPlan, causes: Mapping[Layer, Cause], share: float
) -> dict[str, float]:
    """Divide what is not int8 among its causes, by the arithmetic of the fp32 graph.

    `causes` has each layer that the search left in fp32 arithmetic, and `share` is the int8 part.
    """
    count = count_macs(context.model, context.typical_shapes)
    by_name = {name: cause for layer, cause in causes.items() for name in layer.names}
    for name, reason in plan.fp32_nodes.items():
        by_name[name] = _BY_REASON.get(reason.kind, Cause.EXACT)
    macs = Counter[str]()
    for node in q.all_nodes(context.model.graph):
        name = q.name_of(node)
        is_quantized = is_on_integers(node) or (name in plan.configs and name not in by_name)
        if count.by_node[name] and not is_quantized:
            cause = Cause.ATTENTION if name in count.attention_nodes else by_name.get(name)
            macs[cause or _why_no_layer(node)] += count.by_node[name]
    return _shares(macs, 1 - share)


def of_weights(causes: Mapping[Layer, Cause], share: float) -> dict[str, float]:
    """Divide the weights of the layers in `causes` likewise. `share` is that of all the others."""
    sizes = Counter[str]()
    for layer, cause in causes.items():
        sizes[cause] += layer.size
    return _shares(sizes, 1 - share)


def _shares(amounts: Counter[str], whole: float) -> dict[str, float]:
    return {str(cause): whole * amount / amounts.total() for cause, amount in amounts.most_common()}


def _why_no_layer(node: ir.Node) -> Cause:
    """Say why a node that multiplies is not among the layers."""
    if q.kind(node) == ops.MATMUL_NBITS:
        return Cause.ALREADY_QUANTIZED
    if q.operand(node, 0).dtype != q.FLOAT:
        return Cause.NOT_FP32
    if q.kind(node) not in ops.HEAVY:
        return Cause.NO_KERNEL
    weights = [tensor for value in q.operands(node)[:2] for tensor in _stored_sources(value)]
    if not weights:
        return Cause.NO_WEIGHTS
    largest = max(weights, key=lambda tensor: tensor.size)
    if largest.dtype.bitwidth <= 8 or largest.dtype.is_integer():
        return Cause.ALREADY_QUANTIZED
    return Cause.NOT_FASTER if largest.size < FEWEST_WEIGHTS else Cause.NO_KERNEL


def _stored_sources(value: ir.Value) -> list[ir.TensorProtocol]:
    """Return the constants that an operand is computed from, unless it depends on more."""
    tensors = []
    for source in q.reachable([value], q.data_sources):
        tensor = q.stored(source)
        if tensor is not None:
            tensors.append(tensor)
        elif not q.data_sources(source) or q.made_by(source, *CONTROL_FLOW):
            return []
    return tensors
