"""Recognize attention that was written out, by any exporter or by hand, as one Attention node.

    MatMul(Softmax(MatMul(q, kT) * scale + mask), v)  ->  Attention(q, k, v, mask)

It follows the data from each Softmax, so the order of scaling and masking does not matter. The new
node's Transposes then cancel against the graph's own. A row that allows no key, which gave NaN,
gives zeros. It does not fire where something else reads the scores or the weights.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass
from export_model.passes.layouts import sink_below_reshape

SUBJECT = "written-out attentions"
_SWAP = (0, 2, 1, 3)


class _UnsuitableError(Exception):
    """It is attention, but not of a form that the Attention node has."""


@dataclass
class _Scores:
    """`product * scale + masks`."""

    product: ir.Node
    scale: float = 1.0
    factors: list[ir.Node] = field(default_factory=list)
    """Multiplications and divisions by a scalar that is not a constant."""
    masks: list[tuple[ir.Node, ir.Value, float]] = field(default_factory=list)
    """An Add with its bias and the scale after it, or a Where with its scores and its fill."""


class RaiseAttention(NodePass):
    name = "raise-attention"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Softmax" or (path := _path_to_product(q.operand(node, 0))) is None:
            return False
        try:
            second = _weighted_sum(node)
            if second is None:
                return False
            scores, rank = _read_scores(node, path), q.rank(node.outputs[0])
            ranks = {q.rank(value) for value in (*q.operands(scores.product), q.operand(second, 1))}
            if (
                rank not in (2, 3, 4)
                or ranks != {rank}
                or q.attr(node, "axis", -1) not in (-1, rank - 1)
            ):
                raise _UnsuitableError(
                    "its tensors are not all of rank 2, 3 or 4, with Softmax on the last axis"
                )
        except _UnsuitableError as reason:
            return self.declined(SUBJECT, node, str(reason))
        self.chose(SUBJECT, node, "Attention")
        b = Builder(second)
        b.metadata = dict(node.metadata_props)
        replace(second.outputs[0], _emit(b, scores, q.operand(second, 1), rank))
        return True


def _path_to_product(value: ir.Value, depth: int = 6) -> list[ir.Value] | None:
    """The values from here back to the nearest MatMul of two computed tensors."""
    paths = [[value]]
    for _ in range(depth):
        longer = []
        for path in paths:
            product = q.made_by(path[-1], "MatMul")
            if product is not None and not any(map(q.is_weight, product.inputs)):
                return path
            step = q.made_by(path[-1], *ops.BESIDE_SOFTMAX)
            longer += (
                [
                    [*path, x]
                    for x in q.operands(step)
                    if x.dtype == value.dtype or step.op_type == "Cast"
                ]
                if step
                else []
            )
        paths = longer
    return None


def _weighted_sum(softmax: ir.Node) -> ir.Node | None:
    weights = softmax.outputs[0]
    users = {q.kind(user): user for user in q.readers(weights)}
    if (
        users.keys() == {"IsNaN", "Where"}
        and len(q.readers(weights)) == 2
        and not weights.is_graph_output()
    ):
        guard = users["Where"]  # how exporters zero a row that allows no key
        if guard.inputs[0] is users["IsNaN"].outputs[0] and q.scalar(guard.inputs[1]) == 0:
            weights = guard.outputs[0]
    products = [
        user
        for user in q.readers(weights)
        if q.kind(user) == "MatMul" and user.inputs[0] is weights
    ]
    if products and not q.is_weight(products[0].inputs[1]):
        if q.only_reader(weights) is None:
            raise _UnsuitableError("its attention weights are used elsewhere")
        return products[0]
    for step in q.readers(weights):
        if q.kind(step) in ops.BESIDE_SOFTMAX and any(
            q.kind(user) == "MatMul" for user in step.successors()
        ):
            raise _UnsuitableError(f"a {step.op_type} stands between Softmax and the values")
    return None


def _read_scores(softmax: ir.Node, path: list[ir.Value]) -> _Scores:
    if any(q.only_reader(value) is None for value in path):
        raise _UnsuitableError("its scores are used elsewhere")
    *steps, product = (value.producer() for value in path)
    assert product is not None
    scores, shape = _Scores(product), q.dims(product.outputs[0]) or []
    for step, inner in zip(steps, path[1:], strict=True):
        assert step is not None
        other = q.other_operand(step, inner) if step.op_type in ("Add", "Mul", "Div") else None
        if other is not None and (
            step.op_type == "Mul" or (step.op_type == "Div" and step.inputs[0] is inner)
        ):
            factor = q.scalar(other)
            if factor:
                scores.scale *= factor if step.op_type == "Mul" else 1 / factor
                continue
            if (
                set(q.dims(other) or ()) <= {1}
                and q.rank(other) in (0, 1)
                and not _masked_before(steps, step)
            ):
                scores.factors.append(step)
                continue
        elif step.op_type == "Add" and other is not None and _fits(other, shape):
            scores.masks.append((step, other, scores.scale))
            continue
        elif step.op_type == "Where" and scores.scale > 0 and _fits(q.operand(step, 0), shape):
            fill = q.scalar(step.inputs[1 if step.inputs[2] is inner else 2])
            if fill is not None and fill * scores.scale <= -1e9:
                scores.masks.append((step, inner, fill))
                continue
        raise _UnsuitableError(
            f"its scores pass through a {step.op_type} that is neither a scale nor a mask"
        )
    return scores


def _masked_before(steps: list[Any], factor: ir.Node) -> bool:
    """Whether a mask was applied before this computed factor, which would then scale it too."""
    return any(step.op_type in ("Add", "Where") for step in steps[steps.index(factor) :])


def _fits(mask: ir.Value, shape: list[q.Dim]) -> bool:
    """Whether the mask broadcasts to the scores without enlarging them."""
    dims = q.dims(mask)
    return (
        dims is not None
        and len(dims) <= len(shape)
        and all(own == 1 or size != 1 for own, size in zip(dims[::-1], shape[::-1], strict=False))
    )


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    node = q.made_by(value, "Mul", "Div")
    for index in (1, 0) if node is not None else ():
        assert node is not None
        factor, x = q.scalar(node.inputs[index]), q.operand(node, 1 - index)
        if factor and q.rank(x) == q.rank(value) and (index or node.op_type == "Mul"):
            return x, factor if node.op_type == "Mul" else 1 / factor
    return value, 1.0


def _mask(b: Builder, scores: _Scores, dtype: ir.DataType) -> ir.Value | None:
    total = None
    for step, value, number in scores.masks:
        if step.op_type == "Where":
            # A finite fill absorbs the score, so a row that allows no key stays uniform.
            fill = number if number == -float("inf") else float(ml_dtypes.finfo(dtype.numpy()).min)
            branches = [b.const(0 if x is value else fill, dtype) for x in step.inputs[1:]]
            term = b.Where(step.inputs[0], *branches)
        else:
            term = value if number == 1 else b.Mul(value, number)
        total = term if total is None else b.Add(total, term)
    return total


def _emit(b: Builder, scores: _Scores, value: ir.Value, rank: int) -> ir.Value:
    (query, first), (key, second) = map(_unscaled, q.operands(scores.product))
    if (reshape := q.made_by(key, "Reshape")) is not None and sink_below_reshape(reshape):
        key = _unscaled(q.operand(scores.product, 1))[0]  # dynamo transposes the keys at rank 3
    for step in scores.factors:
        factor = next(x for x in q.operands(step) if (q.rank(x) or 0) < 2)
        query = b.op(step.op_type, query, factor)
    tensors = [query, b.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2]), value]
    outer = [(q.dims(tensor) or [])[:-2] for tensor in tensors]
    if not all(q.same_dims(each, outer[0]) for each in outer):
        for other in list(tensors):
            target = b.Concat(b.Shape(other, end=-2), [1, 1], axis=0)
            tensors = [b.Expand(tensor, target) for tensor in tensors]
        for tensor, old in zip(tensors, (query, key, value), strict=True):
            tail = (q.dims(old) or [])[-2:]
            tensor.shape = ir.Shape(
                [
                    *(q.dims(scores.product.outputs[0]) or [])[:-2],
                    *(tail[::-1] if old is key else tail),
                ]
            )
    assert value.dtype is not None
    mask, added = _mask(b, scores, value.dtype), {2: [0, 1], 3: [1]}.get(rank)
    if mask is not None and (missing := rank - (q.rank(mask) or 0)):
        mask = b.Unsqueeze(mask, list(range(missing)))
    if added:
        tensors = [b.Unsqueeze(tensor, added) for tensor in tensors]
        mask = None if mask is None else b.Unsqueeze(mask, added)
    inputs = [b.Transpose(tensor, perm=_SWAP) for tensor in tensors]
    result = b.Transpose(
        b.WholeAttention(*inputs, mask, domain=ops.DOMAIN, scale=scores.scale * first * second),
        perm=_SWAP,
    )
    return b.Squeeze(result, added) if added else result
