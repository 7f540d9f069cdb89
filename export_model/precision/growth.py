"""How far a tensor can outgrow its calibrated range, at the largest shapes that an export supports.

A sum over a dynamic axis grows with that axis, and so does what is computed from it, until
something divides that growth out or bounds it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.input_uses import roundings_that_set_sizes
from export_model.graph.analysis.workload import size_at
from export_model.shapes.expressions import Sizes
from export_model.shapes.input_checks import AxisRules

_SUMS = ops.names("ReduceL1 ReduceL2 ReduceSum ReduceSumSquare")
_BOUNDING = ops.COMPARISONS | ops.names(
    "ArgMax ArgMin Cos Erf InstanceNormalization LayerNormalization Log LpNormalization Shape "
    "Sigmoid Sign Sin Size Softmax Tanh"
)
_KEEPS_MASK = ops.MOVEMENT | ops.names("Mul Sub")
_UNLIMITED = 1 << 24
"""What an axis without a limit is taken to reach."""


def growth(model: ir.Model, rules: AxisRules, calibrated: Sequence[Sizes]) -> dict[str, float]:
    """Return a factor for each tensor that can grow, by name."""
    if not calibrated or not calibrated[0]:
        return {}
    smallest = {axis: max(1, min(sizes[axis] for sizes in calibrated)) for axis in calibrated[0]}
    largest = {axis: rules.get(axis, {}).get("limit", _UNLIMITED) for axis in smallest}

    def ratio(dim: q.Dim) -> float:
        before, after = size_at(dim, smallest), size_at(dim, largest)
        if before is None or after is None:
            return max(largest[axis] / smallest[axis] for axis in smallest)
        return max(1, after / max(before, 1))

    factors: dict[ir.Value, float] = {}
    counts: set[ir.Value] = set()  # computed from sizes alone
    alignments = _alignments(model.graph)
    for node in model.graph.all_nodes():
        kind, inputs = q.kind(node), q.operands(node)
        computed = [x for x in inputs if q.stored(x) is None]
        if kind in ("Shape", "Size") or (computed and counts.issuperset(computed)):
            counts.update(node.outputs)
        incoming = [factors.get(x, 1.0) for x in inputs]
        factor = math.prod(incoming) if kind in ("Mul", "MatMul") else max(incoming, default=1.0)
        if kind in _BOUNDING or (kind == "Div" and (inputs[1] in counts or incoming[1] > 1)):
            factor = 1.0
        elif kind == "Pow":
            factor **= min(4, q.scalar(inputs[1]) or 1)
        if kind != "MatMul" or alignments.isdisjoint(inputs):
            factor *= math.prod(map(ratio, _summed_axes(node)))
        if kind in ("Sqrt", "ReduceL2"):
            factor = math.sqrt(factor)
        if factor > 1:
            factors |= dict.fromkeys(node.outputs, min(factor, 1e30))
    return {q.name_of(value): factor for value, factor in factors.items()}


def _alignments(graph: ir.Graph) -> set[ir.Value]:
    """Return the masks that are made from durations. As a matrix, one repeats and does not sum."""
    after = set(q.reachable(roundings_that_set_sizes(graph), lambda node: node.successors()))
    masks: set[ir.Value] = set()
    for node in q.all_nodes(graph):
        floats = [x for x in q.operands(node) if x.dtype == q.FLOAT and q.stored(x) is None]
        is_cast = q.kind(node) == "Cast" and q.operand(node, 0).dtype == q.BOOL
        if is_cast or (q.kind(node) in _KEEPS_MASK and floats and masks.issuperset(floats)):
            masks.update(node.outputs)
    return {mask for mask in masks if mask.producer() in after}


def _summed_axes(node: ir.Node) -> list[q.Dim]:
    kind = q.kind(node)
    if kind not in (*_SUMS, "CumSum", "MatMul", "Gemm", "Einsum"):
        return []
    dims = q.dims(q.operand(node, 0)) or []
    if kind in (*_SUMS, "CumSum"):
        axes = q.integers(q.optional(node, 1))
        return [dims[axis] for axis in axes] if axes and dims else dims
    sources = (q.behind(value, *ops.BESIDE_SOFTMAX, "Transpose") for value in q.operands(node))
    if any(q.made_by(source, "Softmax") for source in sources):
        return []  # a weighted mean
    if kind == "Einsum":
        operands, _, result = q.attr(node, "equation").replace(" ", "").partition("->")
        letters = operands.split(",")[0].rpartition("...")[2]
        return [d for c, d in zip(letters[::-1], dims[::-1], strict=False) if c not in result]
    if any(map(q.is_weight, node.inputs[:2])):
        return []
    return dims[:1] if q.attr(node, "transA") else dims[-1:]
