"""Decisions: the nodes that turn floats into something discrete, such as TopK, Round and NMS.

In a near tie, rounding alone decides their result, and all that follows may differ by far more than
rounding. So two graphs are compared by giving one the operands that the other's decisions had:

    scores -> Greater -> ...       scores -> output        input -> Greater -> ...

An operand's key is made from the name of its decision's result, which passes keep.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit, redirect
from export_model.shapes.arrays import Arrays

_DECISIONS = ops.COMPARISONS | ops.names(
    "ArgMax ArgMin Ceil Floor NonMaxSuppression NonZero Round Sign TopK"
)
_OPERAND, _FORCED = ", operand ", " (forced)"


def reads(node: ir.Node) -> list[ir.Value]:
    """Return a node's operands, and the values of its graph that its bodies read."""
    inner = (x for body in q.subgraphs(node) for n in q.all_nodes(body) for x in q.operands(n))
    return list(dict.fromkeys([*q.operands(node), *(x for x in inner if x.graph is node.graph)]))


def with_bodies(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in q.subgraphs(node) for inner in q.all_nodes(body))]


def _is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def _decides(node: ir.Node) -> bool:
    is_to_integer = q.kind(node) == "Cast" and not _is_float(node.outputs[0])
    return (q.kind(node) in _DECISIONS or is_to_integer) and any(map(_is_float, q.operands(node)))


def is_layer(node: ir.Node) -> bool:
    """Tell whether it is a convolution or a MatMul with weights, or holds one."""
    return any(
        q.kind(x) in ops.HEAVY | ops.INTEGER_LINEAR_OPS and any(map(q.is_weight, q.operands(x)))
        for x in with_bodies(node)
    )


def _operands(node: ir.Node) -> dict[str, ir.Value]:
    computed = (x for x in reads(node) if _is_float(x) and not q.is_weight(x))
    return {f"{node.outputs[-1].name}{_OPERAND}{i}": x for i, x in enumerate(computed)}


def is_operand_key(name: str) -> bool:
    return _OPERAND in name


def _computed_from(graph: ir.Graph, starts: Iterable[ir.Value]) -> set[ir.Value]:
    found = set(starts)
    for node in graph:
        if q.kind(node) not in ("Shape", "Size") and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def operand_keys(graph: ir.Graph, nodes: Collection[ir.Node]) -> list[str]:
    """Name the operands of the decisions among `nodes` that depend on the inputs' values.

    A Loop or an If that holds a decision counts as one.
    """
    inexact = _computed_from(graph, graph.inputs) if nodes else set()
    decisions = (x for x in nodes if any(map(_decides, with_bodies(x))) and not is_layer(x))
    return [key for node in decisions for key, x in _operands(node).items() if x in inexact]


def quantizer_keys(graph: ir.Graph) -> list[str]:
    """Name the operands of the nodes that quantize activations with a scale found at run time."""
    return [key for x in graph if q.kind(x) == "DynamicQuantizeLinear" for key in _operands(x)]


def choices(graph: ir.Graph) -> list[ir.Value]:
    """Return the results of the decisions after a sum, which each runtime rounds in its own way.

    A TopK counts anywhere, since PyTorch leaves the order of equal values open.
    """
    layers = (node for node in graph if q.kind(node) in ops.HEAVY | ops.REDUCTIONS | ops.NORMS)
    inexact = _computed_from(graph, [value for node in layers for value in node.outputs])
    return [
        node.outputs[-1]
        for node in graph
        if q.kind(node) == "TopK" or (_decides(node) and not inexact.isdisjoint(node.inputs))
    ]


def with_operands(results: Collection[ir.Value]) -> list[ir.Value]:
    """Add the computed floats that these decisions read. A TopK has no rule for ties to check."""
    nodes = (x for x in (value.producer() for value in results) if x and q.kind(x) != "TopK")
    operands = (x for node in nodes for x in _operands(node).values() if x.producer() is not None)
    return list(dict.fromkeys([*results, *operands]))


def observing(model: ir.Model, keys: Collection[str]) -> ir.Model:
    """Return a copy that also outputs these operands, under their keys."""
    return _instrumented(model, keys, is_forced=False)


def forced(model: ir.Model, keys: Collection[str]) -> ir.Model:
    """Return the same, but its decisions read `forced_inputs` in place of their own operands."""
    return _instrumented(model, keys, is_forced=True)


def forced_inputs(inputs: Arrays, operands: Arrays) -> Arrays:
    return inputs | {key + _FORCED: array for key, array in operands.items()}


def _instrumented(model: ir.Model, keys: Collection[str], is_forced: bool) -> ir.Model:
    copy = model.clone()
    begin_edit(copy)
    found = [(node, *item) for node in copy.graph for item in _operands(node).items()]
    for node, key, value in (each for each in found if each[1] in keys):
        observed = Builder(node).Identity(value)
        observed.name = key
        copy.graph.outputs.append(observed)
        if is_forced:
            _force(node, value, key + _FORCED)
    end_edit(copy)
    return copy


def _force(node: ir.Node, value: ir.Value, name: str) -> None:
    assert node.graph is not None
    given, members = ir.val(name, value.dtype), with_bodies(node)
    given.shape = None if value.shape is None else value.shape.copy()
    node.graph.inputs.append(given)
    redirect(value, given, [use for use in value.uses() if use[0] in members])
    if q.kind(node) == "TopK" and _is_float(value):  # only the choice is forced, not the scores
        chosen, uses = node.outputs[0], list(node.outputs[0].uses())
        b = Builder(node, after=True)
        own = b.GatherElements(value, node.outputs[1], axis=q.attr(node, "axis", -1))
        redirect(chosen, own, uses)
        if chosen.is_graph_output():
            own.name, chosen.name = chosen.name, b.name()
            node.graph.outputs[node.graph.outputs.index(chosen)] = own
