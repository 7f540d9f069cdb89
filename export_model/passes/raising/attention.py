"""Recognize decomposed attention, from any exporter or written by hand, as one node.

    MatMul(Softmax(MatMul(q, kT) * scale + mask), v)  ->  WholeAttention(q, k, v, mask)

It follows the data from each Softmax, so the order of scaling and masking does not matter. The new
node's Transposes then cancel against the graph's own. A row that allows no key gives what it gave
before: NaN, unless the graph zeroes it. It does not fire where something else reads the scores or
the weights, or where a mask replaces scores that the graph itself may have made NaN.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import ml_dtypes
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.attention import emit_attention
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass
from export_model.passes.layout.moves import sink_below_reshape
from export_model.passes.raising.non_finite import may_hide_a_whole_row, may_make_nan, upstream

SUBJECT = "written-out attentions"
_ABSORBING = -3e38
"""About the lowest finite float. Adding a bias to it changes nothing."""


class _UnsuitableError(Exception):
    """It is attention, but `WholeAttention` cannot express it."""


@dataclass
class _Scores:
    """What lies between the first MatMul and the Softmax: `matmul * scale + masks`."""

    matmul: ir.Node
    scale: float = 1.0
    factors: list[tuple[str, ir.Value]] = field(default_factory=list)
    """Each Mul or Div by a tensor that is the same for all keys, as a scale by head is."""
    masks: list[tuple[ir.Node, ir.Value, float]] = field(default_factory=list)
    """An Add with its bias and the scale after it, or a Where with its scores and its fill."""

    def fills(self) -> list[tuple[ir.Node, ir.Value]]:
        """Each Where, with its scores."""
        return [(step, value) for step, value, _ in self.masks if step.op_type == "Where"]


class RaiseAttention(NodePass):
    name = "raise-attention"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) != "Softmax" or (path := _path_to_matmul(q.operand(node, 0))) is None:
            return False
        try:
            second = _weighted_sum(node)
            if second is None:
                return False
            scores = _read_scores(node, path)
            _check_axes(node, [*q.operands(scores.matmul), q.operand(second, 1)])
            _check_masked_scores(scores, q.operand(second, 1))
        except _UnsuitableError as reason:
            return self.declined(SUBJECT, node, str(reason))
        self.chose(SUBJECT, node, "Attention")
        b = Builder(second)
        b.metadata = dict(node.metadata_props)
        zeroes_masked_rows = second.inputs[0] is not node.outputs[0]
        replace(second.outputs[0], _emit(b, scores, q.operand(second, 1), zeroes_masked_rows))
        return True


def _check_axes(softmax: ir.Node, tensors: list[ir.Value]) -> None:
    if any((q.rank(tensor) or 0) < 2 for tensor in tensors):
        raise _UnsuitableError("one of its tensors is a vector, or has an unknown rank")
    if q.attr(softmax, "axis", -1) not in (-1, (q.rank(softmax.outputs[0]) or 0) - 1):
        raise _UnsuitableError("its Softmax is not on the last axis")


def _path_to_matmul(value: ir.Value, depth: int = 6) -> list[ir.Value] | None:
    """The values from here back to the nearest MatMul of two computed tensors."""
    paths, dtype = [[value]], value.dtype
    for _ in range(depth):
        longer = []
        for path in paths:
            matmul = q.made_by(path[-1], "MatMul")
            if matmul is not None and not any(map(q.is_weight, matmul.inputs)):
                return path
            if (step := q.made_by(path[-1], *ops.BESIDE_SOFTMAX)) is not None:
                is_cast = step.op_type == "Cast"
                longer += [[*path, x] for x in q.operands(step) if is_cast or x.dtype == dtype]
        paths = longer
    return None


def _weighted_sum(softmax: ir.Node) -> ir.Node | None:
    weights = softmax.outputs[0]
    users = {q.kind(user): user for user in q.readers(weights)}
    is_nan_checked = users.keys() == {"IsNaN", "Where"} and len(q.readers(weights)) == 2
    if is_nan_checked and not weights.is_graph_output():
        guard = users["Where"]  # how exporters zero a row that allows no key
        if guard.inputs[0] is users["IsNaN"].outputs[0] and q.scalar(guard.inputs[1]) == 0:
            weights = guard.outputs[0]
    matmuls = [x for x in q.readers(weights) if q.kind(x) == "MatMul" and x.inputs[0] is weights]
    if matmuls and not q.is_weight(matmuls[0].inputs[1]):
        if q.only_reader(weights) is None:
            raise _UnsuitableError("its attention weights are used elsewhere")
        return matmuls[0]
    for step in q.readers(weights):
        if q.kind(step) in ops.BESIDE_SOFTMAX and "MatMul" in map(q.kind, step.successors()):
            raise _UnsuitableError(f"a {step.op_type} stands between Softmax and the values")
    return None


def _read_scores(softmax: ir.Node, path: list[ir.Value]) -> _Scores:
    if any(q.only_reader(value) is None for value in path):
        raise _UnsuitableError("its scores are used elsewhere")
    *steps, matmul = (value.producer() for value in path)
    assert matmul is not None
    scores, shape = _Scores(matmul), q.dims(matmul.outputs[0]) or []
    for index, (step, inner) in enumerate(zip(steps, path[1:], strict=True)):
        assert step is not None
        masked = any(earlier and earlier.op_type in ("Add", "Where") for earlier in steps[index:])
        if not (_take_scale(scores, step, inner, masked) or _take_mask(scores, step, inner, shape)):
            raise _UnsuitableError(
                f"its scores pass through a {step.op_type} that is neither a scale nor a mask"
            )
    _check_fills(scores)
    return scores


def _check_fills(scores: _Scores) -> None:
    """In a row that allows no key, a moderate fill such as -1e9 competes with the other masks."""
    fills = {number for step, _, number in scores.masks if step.op_type == "Where"} - {-math.inf}
    biases = [value for step, value, _ in scores.masks if step.op_type == "Add"]
    if len(fills) > 1 or (
        fills and min(fills) > _ABSORBING and not all(map(_is_position_bias, biases))
    ):
        raise _UnsuitableError("it mixes masks whose fill values would compete in a padded row")


def _sources_apart_from_v(tensor: ir.Value, value: ir.Value) -> set[ir.Value]:
    """Return what feeds the tensor but not V. A NaN in V reaches every row, masked or not."""
    return upstream(tensor, known=upstream(value, ends=["Where"]))


def _check_masked_scores(scores: _Scores, value: ir.Value) -> None:
    if not scores.fills():
        return
    last_fill = scores.fills()[0][1]
    if any(may_make_nan(x.producer()) for x in _sources_apart_from_v(last_fill, value)):
        raise _UnsuitableError("its mask replaces scores that may be NaN, as after a division by 0")


def _without_padding(b: Builder, scores: _Scores, key: ir.Value, value: ir.Value) -> ir.Value:
    """Zero the keys that are hidden from every query, if a caller's NaN could reach them alone."""
    sources = _sources_apart_from_v(key, value) if scores.fills() else set()
    is_cache = any(x.is_graph_output() for x in sources)  # it holds the graph's own earlier keys
    if is_cache or not any(x.is_graph_input() for x in sources):
        return key
    for step, kept in scores.fills():
        if (q.dims(q.operand(step, 0)) or [])[-2:-1] in ([], [1]):
            branches = (key if x is kept else b.const(0, key.dtype) for x in step.inputs[1:])
            key = b.Where(step.inputs[0], *branches)
    return key


def _is_position_bias(bias: ir.Value) -> bool:
    """Tell whether its values all come from a weight that holds no mask fill."""
    data = q.small_weight(q.behind(bias, *ops.MOVEMENT - {"Concat", "Pad"}))
    return data is not None and bool(data.min(initial=0) > -1e3)


def _take_scale(scores: _Scores, step: ir.Node, inner: ir.Value, masked: bool) -> bool:
    """Record `step` if it is a scale. A tensor moves to the query, so may not follow a mask."""
    if step.op_type != "Mul" and not (step.op_type == "Div" and step.inputs[0] is inner):
        return False
    other = q.other_operand(step, inner)
    if (q.rank(other) or 0) > (q.rank(inner) or 0):
        return False
    if factor := q.scalar(other):
        scores.scale *= factor if step.op_type == "Mul" else 1 / factor
    elif not masked and _fits(other, [*(q.dims(inner) or [])[:-1], 1]):
        scores.factors.append((step.op_type, other))
    else:
        return False
    return True


def _take_mask(scores: _Scores, step: ir.Node, inner: ir.Value, shape: list[q.Dim]) -> bool:
    if step.op_type == "Add" and _fits(bias := q.other_operand(step, inner), shape):
        scores.masks.append((step, bias, scores.scale))
        return True
    if step.op_type == "Where" and scores.scale > 0 and _fits(q.operand(step, 0), shape):
        fill = q.scalar(step.inputs[1 if step.inputs[2] is inner else 2])
        if fill is not None and fill * scores.scale <= -1e9:
            scores.masks.append((step, inner, fill))
            return True
    return False


def _fits(mask: ir.Value, shape: list[q.Dim]) -> bool:
    """Whether the mask broadcasts to the scores without enlarging them."""
    dims = q.dims(mask)
    if dims is None or len(dims) > len(shape):
        return False
    return all(own == 1 or size != 1 for own, size in zip(dims[::-1], shape[::-1], strict=False))


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """The tensor before a constant factor, and that factor."""
    node = q.made_by(value, "Mul", "Div")
    if node is None:
        return value, 1.0
    for index in (1, 0) if node.op_type == "Mul" else (1,):
        factor, x = q.scalar(node.inputs[index]), q.operand(node, 1 - index)
        if factor and q.rank(x) == q.rank(value):
            return x, factor if node.op_type == "Mul" else 1 / factor
    return value, 1.0


def _mask(b: Builder, scores: _Scores, dtype: ir.DataType) -> ir.Value | None:
    """Combine the masks in their order, since a fill replaces whatever came before it."""
    total = None
    for step, value, number in reversed(scores.masks):
        if step.op_type == "Where":
            # A finite fill absorbs the score, so a row that allows no key stays uniform.
            fill = number if number == -math.inf else float(ml_dtypes.finfo(dtype.numpy()).min)
            branches = [
                (total or b.const(0, dtype)) if x is value else b.const(fill, dtype)
                for x in step.inputs[1:]
            ]
            total = b.Where(step.inputs[0], *branches)
        else:
            term = value if number == 1 else b.Mul(value, number)
            total = term if total is None else b.Add(term, total)
    return total


def _emit(b: Builder, scores: _Scores, value: ir.Value, zeroes_masked_rows: bool) -> ir.Value:
    (query, first), (key, second) = map(_unscaled, q.operands(scores.matmul))
    if (reshape := q.made_by(key, "Reshape")) is not None and sink_below_reshape(reshape):
        key = _unscaled(q.operand(scores.matmul, 1))[0]  # dynamo transposes the keys at rank 3
    for op, factor in scores.factors:
        query = b.op(op, query, factor)
    key = _without_padding(b, scores, key, value)
    *outer, rows, columns = range(q.rank(key) or 0)
    key = b.Transpose(key, perm=[*outer, columns, rows])
    assert value.dtype is not None
    mask = _mask(b, scores, value.dtype)
    result = emit_attention(b, [query, key, value], mask, scores.scale * first * second)
    if mask is None or zeroes_masked_rows or not may_hide_a_whole_row(mask):
        return result
    # The node gives zeros in such a row. Its largest bias is -inf, and 0 times that is NaN.
    return b.Add(result, b.Mul(b.ReduceMax(mask, [-1]) if q.rank(mask) else mask, 0.0))
