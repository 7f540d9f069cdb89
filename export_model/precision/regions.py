"""A precision plan for the report: its connected fp32 regions, and its tensors' ranges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import onnx_ir as ir

from export_model.graph import query as q
from export_model.precision.calibration import Ranges
from export_model.precision.plan import MERGED, PrecisionPlan
from export_model.report import Region, TensorRange

_KINDS = ["pinned", "target", "repair", "overflow", "angle", "mask", "underflow", "epsilon"]
"""A region shows the reason whose kind comes first here. Kinds that are not listed come last."""


def regions(model: ir.Model, plan: PrecisionPlan) -> list[Region]:
    """Group the fp32 nodes into connected regions, each with its main reason."""
    import networkx  # not in the runtime-only install

    nodes = [node for node in model.graph.all_nodes() if node.name in plan.fp32_nodes]
    groups = networkx.utils.UnionFind(nodes)
    for node in nodes:
        producers = (value.producer() for value in q.operands(node) if value.dtype == q.FLOAT)
        groups.union(node, *(x for x in producers if x and x.name in plan.fp32_nodes))
    members: dict[ir.Node, dict[str, ir.Node]] = {}
    for node in nodes:
        members.setdefault(groups[node], {})[q.name_of(node)] = node
    positions = {name: index for index, name in enumerate(plan.fp32_nodes)}

    def importance(name: str) -> tuple[int, int]:
        reason = plan.fp32_nodes[name]
        kind = "target" if reason.from_target else reason.kind
        return [*_KINDS, kind].index(kind), positions[name]

    rows = []
    for group in members.values():
        ranked = sorted(group, key=importance)
        main = plan.fp32_nodes[ranked[0]]
        if main == MERGED:
            continue  # only the input or output casts have moved
        others = dict.fromkeys(plan.fp32_nodes[name].kind for name in ranked)
        also = [kind for kind in others if kind not in (main.kind, MERGED.kind)]
        module = _common_module(group.values()) or q.module_of(group[ranked[0]])
        reason = main.text + (f" (also: {', '.join(also)})" if also else "")
        rows.append(Region(main.kind, reason, module, list(group)))
    return rows


def _common_module(nodes: Iterable[ir.Node]) -> str:
    paths = [path.split(".") for path in map(q.module_of, nodes) if path]
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return ".".join(names[0] for names in levels)


def tensor_ranges(model: ir.Model, plan: PrecisionPlan, ranges: Ranges) -> list[TensorRange]:
    """List every calibrated tensor's largest magnitude, in graph order."""
    rows = []
    for node in model.graph.all_nodes():
        for name in map(q.name_of, node.outputs):
            largest = ranges.largest.get(name, -math.inf)
            if largest >= 0:
                shown = float(f"{largest:.6g}") if math.isfinite(largest) else None
                is_fp32 = node.name in plan.fp32_nodes
                rows.append(TensorRange(name, q.module_of(node), shown, is_fp32))
    return rows
