"""Compose and cancel Transposes.

    a -> Transpose(p) -+                              a -+
                       +-> Add -> Transpose(p^-1)  =>    +-> Add
    b -> Transpose(p) -+                              b -+

For each permutation in the graph, every node that can work in any layout (see `moves`) either
stays or moves to the other side of it. A minimum cut picks the choice with the fewest Transposes,
so fan-out needs no special case, and nothing moves unless the count goes down. Transposes of
weights cost nothing, and one that moves only size-1 axes becomes a Reshape.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit, replace
from export_model.graph.cut import Side, cheapest_move
from export_model.passes.base import Pass
from export_model.passes.layout import moves
from export_model.passes.layout.moves import Movable, Perm


def count_transposes(model: ir.Model) -> int:
    """The Transposes that run at inference, which leaves out those of weights."""
    nodes = model.graph.all_nodes()
    return sum(q.kind(node) == "Transpose" and not _is_constant(node.outputs[0]) for node in nodes)


class CancelTransposes(Pass):
    name = "transposes"

    def __init__(self, channels_last: Collection[str] = ()) -> None:
        """`channels_last` names further ops that may move. With any, Reshapes are crossed too."""
        super().__init__()
        self._channels_last = channels_last

    def run(self, model: ir.Model) -> bool:
        changed = _simplify_locally(model)
        while True:
            before = count_transposes(model)
            if self._channels_last:
                changed |= _sink(model)
            for graph in list(model.graphs()):
                perms = {q.permutation(node) for node in graph if q.kind(node) == "Transpose"}
                for perm in sorted(p for p in perms if p is not None):
                    moved = _nodes_to_move(graph, perm, self._channels_last)
                    for item in moved:
                        moves.move(item, perm)
                    if moved:
                        changed = True
                        end_edit(model)
                        _simplify_locally(model)
            if count_transposes(model) >= before:
                return changed


def _sink(model: ir.Model) -> bool:
    """Let a Transpose that ends a channels-last region meet the one that begins the next."""
    begin_edit(model)
    changed = False
    for node in list(model.graph.all_nodes()):
        transpose = q.made_by(q.optional(node, 0), "Transpose")
        if transpose is not None and q.permutation(transpose) in moves.TO_CHANNELS_FIRST:
            changed |= moves.sink_below_reshape(node)
        else:
            changed |= moves.lift_above_flattening(node)
    end_edit(model)
    return _simplify_locally(model) or changed


def _is_constant(value: ir.Value) -> bool:
    return q.is_weight(q.behind(value, "Transpose", "Unsqueeze", "Reshape", "Cast"))


def _nodes_to_move(graph: ir.Graph, perm: Perm, also: Collection[str]) -> list[Movable]:
    """The nodes to move across `perm`, in graph order."""
    described = (moves.movable(node, perm, also) for node in graph)
    items = {item.node: item for item in described if item}
    values = {q.operand(node, i): None for node, item in items.items() for i in item.data}
    values |= {value: None for node in items for value in node.outputs}
    moved = cheapest_move(edge for value in values for edge in _hyperedges(value, perm, items))
    return [item for node, item in items.items() if node in moved]


def _hyperedges(value: ir.Value, perm: Perm, items: dict[ir.Node, Movable]) -> list[set[Hashable]]:
    """Return one tensor's hyperedges for the minimum cut. Each that is cut costs a Transpose."""
    dims = q.dims(value)
    if _is_constant(value):
        return []
    users: set[Hashable] = {n for n, i in value.uses() if n in items and i in items[n].data}
    producer = value.producer()
    own = items[producer].output_perm(perm) if producer in items else perm
    if dims is not None and len(dims) < len(perm):
        # It is broadcast into its users, and has a layout of its own only if a reduction made it.
        padded = [1] * (len(perm) - len(dims)) + dims
        free = moves.moves_only_unit_axes(padded, q.inverse(perm))
        edges = [] if free else [users | {Side.STAY}]
        if producer in items and not moves.moves_only_unit_axes(dims, q.inverse(own)):
            edges.append({producer} | _fixed_ends(value, own, {}))
        return edges
    if moves.moves_only_unit_axes(dims, q.inverse(perm)):
        return []
    ends = users | _fixed_ends(value, perm, items)
    if producer in items:
        ends.add(producer)
    elif producer is None or q.kind(producer) != "Transpose":
        ends.add(Side.STAY)
    elif q.permutation(producer) == perm:
        # A swap that is also the far end of another edge must not count as saved twice.
        source = q.operand(producer, 0)
        shared = source.producer() in items or any(n in items for n in source.consumers())
        ends.add(Side.STAY if shared and perm == q.inverse(perm) else Side.MOVE)
    return [ends]


def _fixed_ends(value: ir.Value, perm: Perm, items: dict[ir.Node, Movable]) -> set[Hashable]:
    ends: set[Hashable] = {Side.STAY} if value.is_graph_output() else set()
    for node, index in value.uses():
        if q.kind(node) == "Transpose":
            if q.permutation(node) == q.inverse(perm):
                ends.add(Side.MOVE)
        elif q.kind(node) != "Shape" and not (node in items and index in items[node].data):
            ends.add(Side.STAY)
    return ends


def _simplify_locally(model: ir.Model) -> bool:
    """The local rewrites: compose, drop, share, and turn into a Reshape."""
    begin_edit(model)
    changed = False
    first: dict[Hashable, ir.Value] = {}
    for node in list(model.graph.all_nodes()):
        if q.kind(node) == "Shape":
            changed |= _read_shape_earlier(node)
        elif q.kind(node) == "Einsum":
            changed |= _einsum_as_transpose(node)
    for node in list(model.graph.all_nodes()):
        if q.kind(node) == "Transpose":
            changed |= _compose(node, first)
    for node in list(model.graph.all_nodes()):
        if q.kind(node) == "Transpose":
            changed |= _as_reshape(node)
    if changed:
        end_edit(model)
        begin_edit(model)
    return changed


def _compose(node: ir.Node, first: dict[Hashable, ir.Value]) -> bool:
    perm, x, result = q.permutation(node), q.operand(node, 0), node.outputs[0]
    if perm is None:
        return False
    earlier = q.made_by(x, "Transpose")
    if earlier is not None and (inner := q.permutation(earlier)) is not None:
        perm, x = tuple(inner[axis] for axis in perm), q.operand(earlier, 0)
    twin = x if perm == tuple(sorted(perm)) else first.setdefault((id(node.graph), x, perm), result)
    if twin is not result:
        replace(result, twin)
    elif x is not node.inputs[0]:
        node.replace_input_with(0, x)
        node.attributes["perm"] = ir.AttrInt64s("perm", perm)
    else:
        return False
    return True


def _as_reshape(node: ir.Node) -> bool:
    perm, x = q.permutation(node), q.operand(node, 0)
    if perm is None or not moves.moves_only_unit_axes(q.dims(x), perm):
        return False
    b = Builder(node)
    target = b.vector(*(b.size(x, axis) for axis in perm))
    replace(node.outputs[0], b.Reshape(x, target, allowzero=1))
    return True


def _einsum_as_transpose(node: ir.Node) -> bool:
    before, _, after = q.attr(node, "equation").replace(" ", "").partition("->")
    if not before.isalpha() or sorted(before) != sorted(set(after)):
        return False
    perm = [before.index(letter) for letter in after]
    replace(node.outputs[0], Builder(node).Transpose(node.inputs[0], perm=perm))
    return True


def _read_shape_earlier(node: ir.Node) -> bool:
    """A Transpose should not run only so that its shape can be read."""
    transpose = q.made_by(node.inputs[0], "Transpose")
    if transpose is None or (perm := q.permutation(transpose)) is None:
        return False
    x, axes = q.operand(transpose, 0), perm[q.attr(node, "start", 0) : q.attr(node, "end")]
    b = Builder(node)
    replace(node.outputs[0], b.Gather(b.Shape(x), b.const(axes, q.INT64)))
    return True
