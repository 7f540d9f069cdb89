"""Move activations onto the integers, and drop a pair that repeats the one before it.

    Q(Relu(x))     ->  Clip(Q(x), zero point), and likewise a Clip of floats
    Q(DQ(q))       ->  q, if both have one scale and zero point
    Q(DQ(q))       ->  Clip(Q(DQ(q))) otherwise, or onnxruntime would merge their two scales

Rounding is monotonic, so these are exact. The layer before the Relu then has a quantized result.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass
from export_model.passes.quantized.queries import Grid, integer_range


class SimplifyPairs(NodePass):
    name = "quantized-pairs"

    def rewrite(self, node: ir.Node) -> bool:
        grid = Grid.per_tensor(node) if q.kind(node) == "QuantizeLinear" else None
        if grid is None or node.outputs[0].dtype is None:
            return False
        x, result = q.operand(node, 0), node.outputs[0]
        while (clip := q.only_reader(result, "Clip")) is not None and _bounds(clip) is not None:
            result = clip.outputs[0]
        low, high = integer_range(result)
        while (clip := q.made_by(x, "Clip", "Relu")) is not None and (bounds := _bounds(clip)):
            steps = np.rint(np.array(bounds, np.float32) * (1 / grid.scale)) + grid.zero_point
            low, high = map(int, np.clip(steps, low, high))
            x = q.operand(clip, 0)
        source = q.made_by(x, "DequantizeLinear")
        is_repeated = grid.equals(Grid.of(source))
        needs_clip = source is not None and not is_repeated
        if (
            x is node.inputs[0]
            and not is_repeated
            and not (needs_clip and result.producer() is node)
        ):
            return False
        b = Builder(node)
        if source is not None and is_repeated:
            integers = q.operand(source, 0)
        else:
            integers = b.QuantizeLinear(x, *node.inputs[1:])
        replace(
            result, b.Clip(integers, low, high) if needs_clip else _clipped(b, integers, low, high)
        )
        return True


def _bounds(node: ir.Node) -> tuple[float, float] | None:
    if q.kind(node) == "Relu":
        return 0, np.inf
    given = q.optional(node, 1), q.optional(node, 2)
    low, high = (
        d if x is None else q.scalar(x) for x, d in zip(given, (-np.inf, np.inf), strict=True)
    )
    return None if low is None or high is None or not low <= high else (low, high)


def _clipped(b: Builder, integers: ir.Value, low: int, high: int) -> ir.Value:
    least, most = integer_range(integers)
    if low <= least and most <= high:
        return integers
    while (clip := q.made_by(integers, "Clip")) is not None and _bounds(clip) is not None:
        integers = q.operand(clip, 0)
    return b.Clip(integers, *(int(np.clip(x, low, high)) for x in (least, most)))
