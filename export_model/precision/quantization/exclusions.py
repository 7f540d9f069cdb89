"""The layers that stay exact whatever the threshold, and why."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.precision.exact import keep_angles_and_indices
from export_model.precision.plan import PrecisionPlan, Reason
from export_model.precision.quantization.layers import Weight, site_of

_LEAST_FILL = 9e3
_NESTED = Reason("nested", "is inside a loop or a branch, where errors are not measured")
_MASK = Reason("mask", "has weights that hold a mask's fill value")
_WHOLE = Reason("index", "has weights that are all whole numbers, as indices and masks are")


def exclusions(model: ir.Model, pins: Sequence[str]) -> dict[str, Reason]:
    """By node name. It has every pinned node, and of the others only those with weights."""
    plan = PrecisionPlan()
    plan.pin(model, pins)
    pinned = dict(plan.fp32_nodes)
    keep_angles_and_indices(model, plan, "int8")
    found: dict[str, Reason] = {}
    for site in filter(None, map(site_of, model.graph.all_nodes())):
        reason = plan.fp32_nodes.get(site.name)
        reason = reason or (None if site.node.graph is model.graph else _NESTED)
        reason = reason or next(filter(None, map(_why_exact, site.weights)), None)
        found |= {} if reason is None else {site.name: reason}
    return found | pinned


def _why_exact(weight: Weight) -> Reason | None:
    data = q.read(weight.tensor).ravel()
    largest = max(data.max(), -data.min())
    if not largest < _LEAST_FILL:
        return _MASK
    whole = all((part == np.rint(part)).all() for part in (data[:256], data))
    return _WHOLE if whole and largest else None
