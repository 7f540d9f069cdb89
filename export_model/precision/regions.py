"""A precision plan as a reader wants it: connected regions, each with one reason."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import networkx
import onnx_ir as ir

from export_model.graph import query as q
from export_model.precision.calibration import Ranges
from export_model.precision.plan import MERGED, PrecisionPlan
from export_model.report import Region, TensorRange

_MOST_TELLING_FIRST = [
    "pinned",
    "target",
    "repair",
    "overflow",
    "angle",
    "mask",
    "underflow",
    "epsilon",
]


def regions(model: ir.Model, plan: PrecisionPlan) -> list[Region]:
    nodes = [node for node in model.graph.all_nodes() if node.name in plan.fp32_nodes]
    groups = networkx.utils.UnionFind(nodes)
    for node in nodes:
        sources = (value.producer() for value in q.operands(node) if value.dtype == q.FLOAT)
        groups.union(
            node, *(source for source in sources if source and source.name in plan.fp32_nodes)
        )
    members: dict[ir.Node, dict[str, ir.Node]] = {}
    for node in nodes:
        members.setdefault(groups[node], {})[q.name_of(node)] = node
    first_found = {name: index for index, name in enumerate(plan.fp32_nodes)}

    def importance(name: str) -> tuple[int, int]:
        reason = plan.fp32_nodes[name]
        kind = "target" if reason.from_target else reason.kind
        return [*_MOST_TELLING_FIRST, kind].index(kind), first_found[name]

    found = []
    for group in members.values():
        ranked = sorted(group, key=importance)
        main = plan.fp32_nodes[ranked[0]]
        if main == MERGED:
            continue  # only the input or output casts have moved
        others = dict.fromkeys(plan.fp32_nodes[name].kind for name in ranked)
        also = [kind for kind in others if kind not in (main.kind, MERGED.kind)]
        module = _common_module(group.values()) or q.module_of(group[ranked[0]])
        reason = main.text + (f" (also: {', '.join(also)})" if also else "")
        found.append(Region(main.kind, reason, module, list(group)))
    return found


def _common_module(nodes: Iterable[ir.Node]) -> str:
    paths = [path.split(".") for path in map(q.module_of, nodes) if path]
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return ".".join(names[0] for names in levels)


def tensor_ranges(model: ir.Model, plan: PrecisionPlan, ranges: Ranges) -> list[TensorRange]:
    """Every measured tensor, in graph order."""
    found = []
    for node in model.graph.all_nodes():
        for value in node.outputs:
            largest = ranges.largest.get(q.name_of(value), -math.inf)
            if largest >= 0:
                shown = float(f"{largest:.6g}") if math.isfinite(largest) else None
                found.append(
                    TensorRange(
                        q.name_of(value), q.module_of(node), shown, node.name in plan.fp32_nodes
                    )
                )
    return found
