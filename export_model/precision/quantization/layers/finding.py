"""Finding the layers whose weights can be quantized, and those that must stay in fp32."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.bodies import CONTROL_FLOW, Bodies
from export_model.graph.analysis.experts import lowered_expert
from export_model.graph.composite_ops import ATTENTION, EXPERT_MATMUL
from export_model.precision.exact import WHOLE_NUMBER_WEIGHTS, keep_angles_and_indices
from export_model.precision.plan import PrecisionPlan, Reason
from export_model.precision.quantization.layers.layer import Layer, LayerKind, LayerNode, Weight

FEWEST_WEIGHTS = 256
_FEWEST_INPUTS = 8
_LONGEST_SUM = 1 << 16
"""A longer sum of 8-bit products may overflow 32 bits."""
_LARGEST_KERNEL = 64
"""In positions. im2col takes up to that many bytes for each value of the input."""
_SMALLEST_MASK_FILL = 9e3
_MEANS = ops.names("AveragePool GlobalAveragePool ReduceMean")
_NESTED = Reason("nested", "is in the body of an op other than If, Loop and Scan")
_EXPERT_IN_FILE = Reason(
    "expert", "is an expert, which is checked and quantized only in an export from PyTorch"
)
_MASK = Reason("mask", "has weights that hold a mask's fill value")


def ignored_nodes(model: ir.Model, pins: Sequence[str], scheme: str) -> dict[str, Reason]:
    """Return, by name, the pinned nodes and the layers that stay in fp32 at any threshold."""
    plan = PrecisionPlan()
    plan.pin(model, pins)
    pinned = dict(plan.fp32_nodes)
    keep_angles_and_indices(model, plan, scheme)
    bodies = Bodies(model)
    ignored: dict[str, Reason] = {}
    for member in filter(None, map(as_layer_node, model.graph.all_nodes())):
        reason = plan.fp32_nodes.get(member.name)
        if any(q.kind(owner) not in CONTROL_FLOW for owner in bodies.around(member.node)):
            reason = reason or _NESTED
        if lowered_expert(member.node) is not None:
            reason = reason or _EXPERT_IN_FILE
        reason = reason or next(filter(None, map(_why_not_quantized, member.weights)), None)
        if reason is not None:
            ignored[member.name] = reason
    return ignored | pinned


def _why_not_quantized(weight: Weight) -> Reason | None:
    largest = np.max(weight.map_rows(lambda rows: np.abs(rows).max()))
    if not largest < _SMALLEST_MASK_FILL:
        return _MASK

    def are_whole(rows: np.ndarray) -> bool:
        return bool((rows == np.rint(rows)).all())

    first_row = weight.stored_matrix()[0].astype(np.float32)
    is_whole = are_whole(first_row) and all(weight.map_rows(are_whole))
    return WHOLE_NUMBER_WEIGHTS if is_whole and largest else None


def find_layers(
    model: ir.Model, ignored: Container[str | None] = (), is_decoder: bool = False
) -> list[Layer]:
    """Return the layers in graph order, with those of subgraphs.

    A decoder's tied embedding shares its linear layer's config, and is stored once. A decoder need
    not keep NaN, since its only float inputs are its own earlier outputs.
    """
    import networkx  # not in the runtime-only install

    nodes = (node for node in q.all_nodes(model.graph) if node.name not in ignored)
    members = list(filter(None, map(as_layer_node, nodes)))
    connected = networkx.utils.UnionFind()
    for member in members:
        may_tie = member.kind == LayerKind.EMBEDDING and len(member.weight.shape) == 2
        kind = LayerKind.LINEAR if is_decoder and may_tie else member.kind
        shared: list[object] = [(kind, weight.key) for weight in member.weights]
        if member.kind == LayerKind.LINEAR:
            shared.append((member.input, member.is_conv, member.node.graph))
        connected.union(member.name, *shared)
    groups: dict[object, list[LayerNode]] = {}
    for member in members:
        groups.setdefault(connected[member.name], []).append(member)
    batch_is_1, pooled, layers = _batch_is_1(model), _before_global_pools(model), []
    takes_floats = any(x.dtype and x.dtype.is_floating_point() for x in model.graph.inputs)
    for group in groups.values():
        computing = [member for member in group if member.kind != LayerKind.EMBEDDING]
        lookups = [member for member in group if member.kind == LayerKind.EMBEDDING]
        single_item = all(_has_single_item(member, batch_is_1) for member in computing)
        keeps_nan = takes_floats and not is_decoder and not single_item
        is_nested = any(member.node.graph is not model.graph for member in group)
        is_pooled = all(member.is_conv and member.node in pooled for member in group)
        layers.append(Layer((*computing, *lookups), single_item, keeps_nan, is_nested, is_pooled))
    return layers


def _before_global_pools(model: ir.Model) -> set[ir.Node]:
    """Return the nodes that lead to a mean over all the positions of each channel."""
    pools = (
        node
        for node in model.graph.all_nodes()
        if q.kind(node) in _MEANS
        and (q.rank(q.operand(node, 0)) or 0) > 2
        and (dims := q.dims(node.outputs[0])) is not None
        and all(dim == 1 for dim in dims[2:])
        and all(isinstance(dim, int) for dim in dims[1:2])  # a layer norm has its tokens there
    )
    return set(q.reachable(pools, lambda node: node.predecessors()))


def _batch_is_1(model: ir.Model) -> bool:
    """Tell whether the batch is fixed at 1.

    The inputs alone do not tell, since [1, n, width] may be one step of n sequences. Attention and
    convolutions do, since they have their batch on axis 0.
    """
    batched = [q.operand(x, 0) for x in model.graph.all_nodes() if q.kind(x) in ("Conv", ATTENTION)]
    return bool(batched) and all(map(_starts_with_1, (*model.graph.inputs, *batched)))


def _starts_with_1(value: ir.Value) -> bool:
    return (dims := q.dims(value)) is not None and dims[:1] in ([], [1])


def _has_single_item(member: LayerNode, batch_is_1: bool) -> bool:
    if member.is_conv:
        return _starts_with_1(member.input)
    return batch_is_1 and q.static_shape(member.input) is not None  # a dynamic length may be padded


def as_layer_node(node: ir.Node) -> LayerNode | None:
    """Classify a node. Returns None if it has no weights to quantize."""
    op = q.kind(node)
    if op not in ops.LINEAR_OPS | ops.RECURRENT | {"Gather", EXPERT_MATMUL}:
        return None
    if not any(value.dtype == q.FLOAT for value in node.outputs):  # a recurrent op may omit any
        return None
    weights = tuple(_weights(node))
    if not weights or all(map(q.is_weight, q.operands(node))):
        return None
    if op == "Gather":
        is_lookup = q.attr(node, "axis", 0) == 0
        return LayerNode(node, LayerKind.EMBEDDING, weights) if is_lookup else None
    if op == EXPERT_MATMUL:
        is_plain = _FEWEST_INPUTS <= weights[0].inputs <= _LONGEST_SUM
        is_linear = is_plain and len(weights) == len(node.inputs[2:])
        return LayerNode(node, LayerKind.LINEAR if is_linear else LayerKind.OTHER, weights)
    if len(weights) > 1 or weights[0].index != 1 or not _is_plain_matmul(node, weights[0]):
        return LayerNode(node, LayerKind.OTHER, weights)
    pointwise = set(weights[0].shape[2:]) <= {1} and set(q.attr(node, "strides", [1])) == {1}
    if pointwise and not any(q.attr(node, "pads", [])):
        return LayerNode(node, LayerKind.LINEAR, weights)
    # Integer kernels add inputs in pairs. An odd count would pair weights of different positions.
    kind = LayerKind.OTHER if weights[0].inputs % 2 else LayerKind.CONVOLUTION
    return LayerNode(node, kind, weights)


def _weights(node: ir.Node) -> Iterator[Weight]:
    is_experts = q.kind(node) == EXPERT_MATMUL
    count = None if is_experts else 3 if q.kind(node) in ops.RECURRENT else 2
    for index, value in enumerate(node.inputs[:count]):
        shape = None if value is None else q.static_shape(value)
        if value is None or shape is None or len(shape) < 2 or math.prod(shape) < FEWEST_WEIGHTS:
            continue
        if q.kind(node) in ops.RECURRENT:
            shape = (math.prod(shape[:-1]), shape[-1])
        transpose = q.made_by(value, "Transpose")
        transposed = transpose is not None and q.permutation(transpose) == (1, 0)
        source = q.behind(q.operand(transpose, 0) if transpose and transposed else value, "Cast")
        tensor = q.stored(source)
        if tensor is not None and tensor.dtype in ops.KERNEL_TYPES:
            is_right_matrix = index == 1 and q.kind(node) in ("Gemm", "MatMul") and len(shape) == 2
            outputs_last = (is_experts and index > 0) or (
                is_right_matrix and not q.attr(node, "transB")
            )
            yield Weight(index, q.name_of(source), tensor, shape, transposed, outputs_last)


def _is_plain_matmul(node: ir.Node, weight: Weight) -> bool:
    """Tell whether one integer MatMul and a per-channel bias can compute the node."""
    if q.kind(node) not in ("Conv", "Gemm", "MatMul") or q.rank(q.operand(node, 0)) is None:
        return False
    if node.op_type != "Conv" and len(weight.shape) != 2:
        return False
    bias = q.optional(node, 2)
    if bias is not None and (q.rank(bias) != 1 or q.small_weight(q.behind(bias, "Cast")) is None):
        return False
    defaults = {"group": 1, "transA": 0, "alpha": 1, "beta": 1}
    return (
        all(q.attr(node, name, value) == value for name, value in defaults.items())
        and weight.inputs >= _FEWEST_INPUTS
        and weight.tensor.size // weight.outputs <= _LONGEST_SUM
        and math.prod(weight.shape[2:]) <= _LARGEST_KERNEL
    )
