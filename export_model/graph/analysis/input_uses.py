"""What a graph does with each of its inputs, which decides the values that it is tested on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.decisions import with_bodies
from export_model.graph.analysis.detectors import NMS
from export_model.graph.composite_ops import ATTENTION

_SIZE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Tile": (1,),
}
_BOUNDED_BY_SIZES = ops.COMPARISONS | ops.names("ArgMax ArgMin NonZero Shape Size")


def sets_amount_of_work(value: ir.Value) -> bool:
    """Whether its values become a size or a loop's length, so that large ones exhaust memory."""
    assert value.graph is not None
    loops = (node for node in value.graph.all_nodes() if q.kind(node) == "Loop")
    if any(q.stored(q.optional(node, 1)) is None or node.inputs[0] is None for node in loops):
        return True  # a `while`, which may never end
    return _becomes_a_size(value, lambda node: q.kind(node) not in _BOUNDED_BY_SIZES)


def _becomes_a_size(value: ir.Value, follows: Callable[[ir.Node], bool]) -> bool:
    return any(
        index in _SIZE_OPERANDS.get(q.kind(node), ()) or (q.kind(node), index) == ("Loop", 0)
        for node, index in q.uses_downstream(value, follows)
    )


def roundings_that_set_sizes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that round floats to sizes, as of a phoneme in frames, and not of a found box."""
    stops = _BOUNDED_BY_SIZES | ops.HEAVY
    nodes = list(q.all_nodes(graph))
    # The readers of an If's result are no successors of the NMS inside it.
    suppressions = (x for x in nodes if any(q.kind(y) == NMS for y in with_bodies(x)))
    of_boxes = set(q.reachable(suppressions, lambda node: node.successors()))

    def rounds(node: ir.Node) -> bool:
        is_to_integer = q.kind(node) == "Cast" and ir.DataType(q.attr(node, "to")).is_integer()
        is_rounding = is_to_integer or q.kind(node) in ("Ceil", "Floor", "Round")
        return is_rounding and q.operand(node, 0).dtype == q.FLOAT

    return [
        node
        for node in nodes
        if rounds(node)
        and node not in of_boxes
        and _becomes_a_size(node.outputs[0], lambda reader: q.kind(reader) not in stops)
    ]


def is_additive_mask(value: ir.Value) -> bool:
    """Whether it is added to attention's scores, so that huge and infinite values are usual."""
    passing = ops.MOVEMENT | {"Cast"}
    for node, index in q.uses_downstream(value, lambda n: q.kind(n) in passing):
        if q.kind(node) == ATTENTION and index > 2:
            return True
        if q.kind(node) == "Add" and q.stored(q.operand(node, 1 - index)) is None:
            after = q.uses_downstream(node.outputs[0], lambda n: q.kind(n) in passing | {"Add"})
            if any(q.kind(each) == "Softmax" for each, _ in after):
                return True
    return False


def table_rows(ids: ir.Value, all_of_them: bool = False) -> int | None:
    """The length of the shortest table that these integers index. None if they index none.

    With `all_of_them`, a table does not count if the model may replace some ids before it.
    """
    passing = ops.VIEWS | ops.names("Cast Expand Identity")

    def keeps_ids(node: ir.Node) -> bool:
        if q.kind(node) == "Where":  # ours only makes a negative id fail
            return not all_of_them or q.integers(node.inputs[1]) == [ops.OUT_OF_RANGE]
        return q.kind(node) in passing or (q.kind(node) == "Concat" and len(node.inputs) == 1)

    lengths = (_indexed_length(*use) for use in q.uses_downstream(ids, keeps_ids))
    return min(filter(None, lengths), default=None)


def compared_values(start: ir.Value) -> list[int] | None:
    """Return the integers that an input is compared with, or None if it is used in other ways."""

    def passes(node: ir.Node) -> bool:
        return q.kind(node) in ops.MOVEMENT | {"Cast", f"{ops.ML}.ArrayFeatureExtractor"}

    found: list[int] = []
    for node, index in q.uses_downstream(start, passes):
        if (passes(node) and index == 0) or q.kind(node) == "Shape":
            continue
        known = q.attr(node, "cats_int64s") or q.attr(node, "keys_int64s")
        if q.kind(node) == "Equal":
            known = q.integers(node.inputs[1 - index])
        if not known:
            return None
        found += known
    return found


def _indexed_length(node: ir.Node, index: int) -> int | None:
    """The length of the axis on which a node looks up this input, if that is fixed."""
    table = q.optional(node, 0)
    if q.kind(node) in ops.contrib("EmbedLayerNormalization QEmbedLayerNormalization"):
        shape = q.static_shape(q.operand(node, 2)) if index == 0 else None
        return shape[0] if shape else None
    if index != 1 or table is None:
        return None
    if q.kind(node) in ("Gather", f"{ops.MICROSOFT}.GatherBlockQuantized"):
        axis = q.attr(node, "axis", q.attr(node, "gather_axis", 0))
    elif q.kind(node) == "GatherND" and q.made_by(node.inputs[1], "Concat", "Unsqueeze"):
        # `table[ids]` is captured as this, after a Transpose.
        axis = q.attr(node, "batch_dims", 0)
        if (swap := q.made_by(table, "Transpose")) and (order := q.permutation(swap)):
            table, axis = q.operand(swap, 0), order[axis]
    else:
        return None
    shape = q.static_shape(table)
    return shape[axis] if shape else None


def rests_on_order_of_ties(output: ir.Value) -> bool:
    """Whether a sort feeds it. PyTorch leaves open which of two equal values comes first."""
    assert output.graph is not None
    sorts = (node for node in output.graph if q.kind(node) in ("NonMaxSuppression", "TopK"))
    for indices in (node.outputs[-1] for node in sorts):
        uses = q.uses_downstream(indices, lambda node: True)
        if output is indices or any(output in node.outputs for node, _ in uses):
            return True
    return False


class Distribution(NamedTuple):
    mean: np.ndarray
    spread: np.ndarray
    """Both broadcast against the input."""


def expected_distribution(value: ir.Value, by_weights: bool = True) -> Distribution | None:
    """The input that the first layers would bring to a mean of 0, and to channels of equal weight.

    `(x - mean) / std` and a batch norm say what a model was trained on. So do weights that are a
    thousand times smaller for one column, such as one in dollars, but they count only `by_weights`:
    the column may also be unused. None if there is no such layer.
    """
    gain, shift, rank, start = np.ones(()), np.zeros(()), q.rank(value) or 0, value
    while (step := _affine_step(value, rank)) is not None:
        node, factor, offset = step
        value, gain, shift = node.outputs[0], gain * factor, shift * factor + offset
    weights = _weight_of_each_channel(value, rank) if by_weights else None
    if value is start and weights is None:
        return None
    usable = np.isfinite(gain) & np.isfinite(shift) & (gain != 0)
    gain, shift = np.where(usable, gain, 1), np.where(usable, shift, 0)
    return Distribution(-shift / gain, 1 / np.abs(gain) / (1 if weights is None else weights))


def standardizing_nodes(value: ir.Value) -> list[ir.Node]:
    """The nodes that scale and shift an input by constants, up to the last one that shifts it."""
    found: list[ir.Node] = []
    pending, rank = [], q.rank(value) or 0
    while (step := _affine_step(value, rank)) is not None:
        node, _, offset = step
        pending.append(node)
        if np.any(offset):
            found, pending = found + pending, []
        value = node.outputs[0]
    return found


def _affine_step(value: ir.Value, rank: int) -> tuple[ir.Node, np.ndarray, np.ndarray] | None:
    """A reader that gives `value * factor + offset` for constants, with those two."""
    one, zero = np.ones(()), np.zeros(())
    for node in q.readers(value):
        kind = q.kind(node)
        constants = [q.small_weight(x) for x in q.operands(node) if x is not value]
        numbers = [each.astype(float) for each in constants if each is not None]
        if len(numbers) < len(constants) or not q.same_dims(q.dims(node.outputs[0]), q.dims(value)):
            continue
        if kind == f"{ops.ML}.Scaler":
            factor = np.array(q.attr(node, "scale", 1.0))
            return node, factor, -np.array(q.attr(node, "offset", 0.0)) * factor
        if kind == f"{ops.ML}.Imputer" or (kind == "Cast" and node.outputs[0].dtype == value.dtype):
            return node, one, zero
        if kind == "BatchNormalization":
            gamma, beta, mean, variance = (x.reshape(-1, *[1] * (rank - 2)) for x in numbers)
            factor = gamma / np.sqrt(variance + q.attr(node, "epsilon", 1e-5))
            return node, factor, beta - mean * factor
        if kind not in ops.ARITHMETIC or len(numbers) != 1:
            continue
        (number,), is_first = numbers, node.inputs[0] is value
        if kind == "Add":
            return node, one, number
        if kind == "Sub":
            return (node, one, -number) if is_first else (node, -one, number)
        if kind == "Mul":
            return node, number, zero
        if is_first and number.all():
            return node, 1 / number, zero
    return None


def _weight_of_each_channel(value: ir.Value, rank: int) -> np.ndarray | None:
    """The norm of the weights that read each channel, as a multiple of the median channel's."""
    for node in q.readers(value):
        kind, tensor = q.kind(node), q.stored(q.optional(node, 1))
        if kind == "Concat" and (found := _weights_behind_concat(node, value, rank)) is not None:
            return found
        if tensor is None or node.inputs[0] is not value or q.attr(node, "transA"):
            continue
        if kind in ("MatMul", "Gemm") and len(tensor.shape) == 2:
            axis, shape = q.attr(node, "transB", 0), [-1]
        elif kind == "Conv" and q.attr(node, "group", 1) == 1:
            axis, shape = 1, [-1, *[1] * (rank - 2)]
        else:
            continue
        rows = np.moveaxis(q.read(tensor), axis, 0)
        norms = np.linalg.norm(rows.reshape(len(rows), -1).astype(np.float32), axis=1)
        if median := np.median(norms):
            # Weight decay leaves an unused channel with next to nothing, which says nothing.
            return np.where(norms > 1e-7 * median, norms / median, 1).reshape(shape)
    return None


def _weights_behind_concat(node: ir.Node, value: ir.Value, rank: int) -> np.ndarray | None:
    """Those of the channels that the value gives, as numbers do beside a table's embeddings."""
    weights, axis = _weight_of_each_channel(node.outputs[0], rank), q.attr(node, "axis") % rank
    if weights is None or axis != rank - weights.ndim:
        return weights
    start = 0
    for part in q.operands(node):
        width = (q.dims(part) or [None] * rank)[axis]
        if not isinstance(width, int):
            break
        if part is value:
            return weights[start : start + width]
        start += width
    return None
