"""Finding a detector's post-processing, and the outputs that hold its detections."""

from __future__ import annotations

from collections import deque

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.decisions import is_layer, operand_keys, reads, with_bodies
from export_model.graph.builder import Builder, begin_edit, end_edit, redirect

NMS = "NonMaxSuppression"
_ROI_POOLS = ("MaxRoiPool", "RoiAlign")


def selections(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes that choose boxes: NMS or, without it, a Gather of the boxes of a TopK."""
    suppressing = [x for x in graph if any(q.kind(inner) == NMS for inner in with_bodies(x))]
    return suppressing or [node for node in graph if _gathers_top_boxes(node)]


def _gathers_top_boxes(node: ir.Node) -> bool:
    if q.kind(node) not in ("Gather", "GatherElements", "GatherND"):
        return False
    (data, indices), shapes = q.operands(node), map(q.dims, (q.operand(node, 0), node.outputs[0]))
    if not all(shape and len(shape) > 1 and shape[-1] == 4 for shape in shapes):
        return False
    if q.is_weight(data) or q.attr(node, "axis", 0) in (-1, (q.rank(data) or 0) - 1):
        return False
    integers = q.reachable([indices], lambda x: q.data_sources(x) if x.dtype == q.INT64 else ())
    return data.dtype != q.INT64 and any(q.made_by(value, "TopK") for value in integers)


def postprocessing(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes between a detector's layers and its boxes. Other graphs have none.

    The boxes are those of its outputs, and the proposals that a second stage pools.
    """
    starts = selections(graph)
    if not starts:
        return []
    starts += [node for node in graph if q.kind(node) in _ROI_POOLS]
    starts += filter(None, (value.producer() for value in graph.outputs))

    def sources(node: ir.Node) -> list[ir.Node]:
        if is_layer(node) or q.kind(node) in ("Shape", "Size"):
            return []
        values = reads(node)[1:] if q.kind(node) in _ROI_POOLS else reads(node)
        return list(filter(None, (value.producer() for value in values)))

    found = set(q.reachable(starts, sources))
    return [node for node in graph if node in found and not is_layer(node)]


def detector_keys(graph: ir.Graph) -> list[str]:
    """Name the operands of the decisions in a detector's post-processing."""
    return operand_keys(graph, postprocessing(graph))


def detection_outputs(graph: ir.Graph) -> list[list[str]]:
    """Name the outputs that depend on a selection, grouped by the nearest one."""
    selecting, groups = set(selections(graph)), dict[ir.Node, list[str]]()
    for output in graph.outputs if selecting else ():
        queue, seen = deque([output]), {output}
        while queue and (node := queue[0].producer()) not in selecting:
            queue.popleft()
            if node is not None and q.kind(node) not in ("Shape", "Size"):
                queue += [value for value in reads(node) if value not in seen]
                seen.update(reads(node))
        if queue and node is not None:
            groups.setdefault(node, []).append(q.name_of(output))
    return list(groups.values())


def last_suppressions(graph: ir.Graph) -> list[ir.Node]:
    """Return the NMS nodes of the main graph that no later selection depends on."""
    starts = [value for node in selections(graph) for value in reads(node)]
    earlier = {value.producer() for value in q.reachable(starts, q.data_sources)}
    return [node for node in graph if q.kind(node) == NMS and node not in earlier]


def finding_nothing(model: ir.Model, at_every_step: bool) -> ir.Model:
    """Return a copy whose last NMS keeps no box, or in which no filter and no NMS keeps any."""
    copy = model.clone()
    begin_edit(copy)
    filters = [x for x in postprocessing(copy.graph) if q.kind(x) in (NMS, "NonZero")]
    for node in filters if at_every_step else last_suppressions(copy.graph):
        result, uses = node.outputs[0], list(node.outputs[0].uses())
        b = Builder(node, after=True)
        end = b.Mul(b.Shape(result, end=1), 0)
        redirect(result, b.Slice(result, [0], end, [0 if q.kind(node) == NMS else 1]), uses)
    end_edit(copy)
    return copy
