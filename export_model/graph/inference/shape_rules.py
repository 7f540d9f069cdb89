"""Shape inference for our own ops, and for those that onnx-shape-inference gets wrong."""

from __future__ import annotations

import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnx_shape_inference import registry

from export_model.errors import first_line
from export_model.graph import query as q
from export_model.graph.builder import retype, typed_like
from export_model.graph.composite_ops import DOMAIN, MIXERS
from export_model.graph.inference import broadcasting
from export_model.graph.ops import BROADCASTING, MICROSOFT, ML, OPSET

logger = logging.getLogger(__name__)
FAILURE = "inference failure"
"""In a node's `meta`: why its rule failed."""
_LEFT_OUT = "export_model.not_inferred"
_UNKNOWN = re.compile(r"\b_d\d")
"""How the library names a size that no input's shape gives."""
_LONGEST_FORMULA = 40


def register() -> None:
    registry.register(DOMAIN, "GroupNorm")(_like_first_input)
    registry.register(DOMAIN, "WholeAttention")(_attention)
    registry.register(DOMAIN, "ExpertMatMul")(_expert_matmul)
    for kind in MIXERS:
        registry.register(*kind.split("."))(_like_first_two_inputs)
    registry.register(MICROSOFT, "SkipGroupNorm")(_like_first_input)
    registry.register(MICROSOFT, "NhwcConv")(_channels_last_conv)
    registry.register(MICROSOFT, "QLinearConv")(_integer_conv)
    registry.register(MICROSOFT, "DynamicQuantizeLSTM")(_integer_lstm)
    registry.collect()
    registry.register(MICROSOFT, "GatherBlockQuantized")(_block_lookup)
    for kind in ("Binarizer", "Imputer"):
        registry.register(ML, kind)(_like_first_input)
    for kind in ("Normalizer", "Scaler"):
        registry.register(ML, kind)(_floats_of_same_shape)
    # A later version than the library's takes its place.
    registry.register("", "ConstantOfShape", since_version=10)(_constant_of_shape)
    for kind, rule in (("Slice", _slice), ("AveragePool", _pool), ("MaxPool", _pool)):
        usual = registry.get("", kind, version=OPSET)
        registry.register("", kind, since_version=17)(functools.partial(rule, usual))
    registry.register("", "If", since_version=2)(_if)
    registry.register("", "Loop", since_version=2)(_loop)
    registry.register(MICROSOFT, "QGemm")(
        functools.partial(_qgemm, registry.get(MICROSOFT, "QGemm", 1))
    )
    corrections = dict.fromkeys((*BROADCASTING, "Expand", "MatMul"), broadcasting.broadcast)
    corrections |= {"Cast": _cast, "Squeeze": broadcasting.squeeze}
    for domain, kind, versions in list(registry.iter_supported()):
        for version in set(versions):
            usual = registry.get(domain, kind, version)
            if not domain and kind in corrections:
                usual = functools.partial(corrections[kind], usual)
            registry.register(domain, kind, version)(functools.partial(_attempt, usual))


def leave_out(node: ir.Node) -> None:
    """Keep inference away from a node whose rule proved wrong. The saved file has this mark too."""
    node.metadata_props[_LEFT_OUT] = node.op_type  # a node that is made from it inherits metadata


def is_left_out(node: ir.Node) -> bool:
    return node.metadata_props.get(_LEFT_OUT) == node.op_type


def _attempt(rule: Any, context: Any, node: ir.Node) -> None:
    """Apply a rule. Its failure says more about the rule than the graph, so the others go on."""
    node.meta.pop(FAILURE, None)
    try:
        if not is_left_out(node):
            rule(context, node)
    except Exception as error:
        logger.debug("No shape is inferred for %s: %s", node.name, error)
        node.meta[FAILURE] = first_line(error)
    for value in node.outputs:
        if any(map(_is_long_and_unknown, dims := q.dims(value) or [])):
            value.shape = ir.Shape([_shortened(dim) for dim in dims])


def _is_long_and_unknown(dim: q.Dim) -> bool:
    return isinstance(dim, str) and len(dim) > _LONGEST_FORMULA and bool(_UNKNOWN.search(dim))


def _shortened(dim: q.Dim) -> q.Dim:
    """Name a long formula of unknown sizes. In a detector's, each step would take sympy minutes."""
    if not _is_long_and_unknown(dim):
        return dim
    return f"_d{int.from_bytes(hashlib.sha256(str(dim).encode()).digest()[:5])}"


def _cast(usual: Any, context: Any, node: ir.Node) -> None:
    """The library goes on computing with a size in integers, even after a Cast to float."""
    dtype = ir.DataType(q.attr(node, "to"))
    if dtype in (q.INT64, ir.DataType.INT32):
        usual(context, node)
    else:
        context.set_shape_and_dtype(node.outputs[0], q.operand(node, 0).shape, dtype)


def _qgemm(usual: Any, context: Any, node: ir.Node) -> None:
    """The library does not know that the result is quantized if it has a zero point."""
    if (zero_point := q.optional(node, 8)) is not None:
        retype(node.outputs[0], zero_point.dtype)
    usual(context, node)


def _like_first_input(context: Any, node: ir.Node) -> None:
    for value in node.outputs:
        typed_like(value, q.operand(node, 0))


def _floats_of_same_shape(context: Any, node: ir.Node) -> None:
    context.set_shape_and_dtype(node.outputs[0], q.operand(node, 0).shape, q.FLOAT)


def _like_first_two_inputs(context: Any, node: ir.Node) -> None:
    for value, given in zip(node.outputs, q.operands(node), strict=False):
        typed_like(value, given)


def _attention(context: Any, node: ir.Node) -> None:
    query, value = q.dims(q.operand(node, 0)), q.dims(q.operand(node, 2))
    if query and value:
        typed_like(node.outputs[0], q.operand(node, 0), [*query[:3], value[3]])


def _expert_matmul(context: Any, node: ir.Node) -> None:
    rows, weight = q.dims(q.operand(node, 0)), q.dims(q.operand(node, 2))
    if rows and weight:
        typed_like(node.outputs[0], q.operand(node, 0), [rows[0], weight[1]])


def _block_lookup(context: Any, node: ir.Node) -> None:
    """The library counts the table's bytes, where each holds two values."""
    table, ids = (q.dims(q.operand(node, index)) for index in (0, 1))
    if table is not None and ids is not None and isinstance(width := table[-1], int):
        packing = (
            8 // q.attr(node, "bits", 4) if q.operand(node, 0).dtype == ir.DataType.UINT8 else 1
        )
        axis, rest = q.attr(node, "gather_axis", 0) % len(table), [*table[:-1], width * packing]
        typed_like(node.outputs[0], q.operand(node, 2), [*rest[:axis], *ids, *rest[axis + 1 :]])


def _channels_last_conv(context: Any, node: ir.Node) -> None:
    """The library reads NhwcConv as channels-first."""
    x, weight = q.dims(q.operand(node, 0)), q.static_shape(q.operand(node, 1))
    if x is not None and weight is not None:
        sizes = _convolved(node, x[1:3], weight[1:3])
        typed_like(node.outputs[0], q.operand(node, 0), [x[0], *sizes, weight[0]])


def _integer_conv(context: Any, node: ir.Node) -> None:
    """The library does not know its `channels_last`."""
    x, weight = q.dims(q.operand(node, 0)), q.static_shape(q.operand(node, 3))
    if x is None or weight is None:
        return
    last = q.attr(node, "channels_last", 0)
    shape = [x[0], *_convolved(node, x[1:-1] if last else x[2:], weight[2:])]
    shape.insert(len(shape) if last else 1, weight[0])
    typed_like(node.outputs[0], q.operand(node, 7), shape)


def _integer_lstm(context: Any, node: ir.Node) -> None:
    x, recurrent = q.dims(q.operand(node, 0)), q.static_shape(q.operand(node, 2))
    if x is not None and recurrent is not None:
        state = [recurrent[0], x[1], recurrent[1]]
        for value, shape in zip(node.outputs, ([x[0], *state], state, state), strict=False):
            typed_like(value, q.operand(node, 0), shape)


def _convolved(node: ir.Node, before: Sequence[q.Dim], kernel: Sequence[int]) -> list[q.Dim]:
    count, automatic = len(kernel), q.attr(node, "auto_pad", "").startswith("SAME")
    pads, ones = q.attr(node, "pads", [0] * 2 * count), [1] * count
    sizes: list[q.Dim] = []
    for i, size in enumerate(before):
        reach = q.attr(node, "dilations", ones)[i] * (kernel[i] - 1) - pads[i] - pads[count + i]
        stride = q.attr(node, "strides", ones)[i]
        sizes.append(
            (size - 1 - reach * (not automatic)) // stride + 1 if isinstance(size, int) else None
        )
    return sizes


def _constant_of_shape(context: Any, node: ir.Node) -> None:
    """The library gives no shape for a computed size, as in `torch.ones(batch, length)`."""
    sizes, fill = context.get_symbolic_value(q.operand(node, 0)), q.attr(node, "value")
    retype(node.outputs[0], q.FLOAT if fill is None else fill.dtype)
    if sizes is not None:
        context.set_shape(node.outputs[0], ir.Shape(sizes))


def _slice(usual: Any, context: Any, node: ir.Node) -> None:
    """The library takes a dynamic axis to be at least as long as a constant end."""
    result, dims = node.outputs[0], q.dims(q.operand(node, 0))
    known, result.shape = result.shape, None
    usual(context, node)
    found = q.dims(result)
    if dims is not None and found is not None and len(found) == len(dims):
        bounds = [q.integers(q.optional(node, index)) for index in (1, 2, 3, 4)]
        axes = [axis % len(dims) for axis in bounds[2] or range(len(bounds[0] or ()))]
        for axis, (before, after) in enumerate(zip(dims, found, strict=True)):
            if isinstance(before, int) or not isinstance(after, int):
                continue
            size = context.new_symbolic_dim()
            if isinstance(before, str) and axis in axes and bounds[1] and not bounds[3]:
                start, end = ((each or [])[axes.index(axis)] for each in bounds[:2])
                size = ir.SymbolicDim(f"Max(0, Min({before}, {end}) - {start})")
            found[axis] = size
        result.shape = ir.Shape(found)
    if known is not None and (result.shape is None or not result.shape.is_static()):
        result.shape = known


def _pool(usual: Any, context: Any, node: ir.Node) -> None:
    """With `ceil_mode`, the library writes a size that it cannot read again."""
    known = [value.shape for value in node.outputs]
    if not q.attr(node, "ceil_mode") and not q.attr(node, "auto_pad", "").startswith("SAME"):
        return usual(context, node)
    for value in node.outputs:
        value.shape = None
    usual(context, node)
    for value, before in zip(node.outputs, known, strict=True):
        if (dims := q.dims(value)) is not None:
            fresh = [context.new_symbolic_dim() if "ceiling" in str(x) else x for x in dims]
            value.shape = before if before is not None and fresh != dims else ir.Shape(fresh)


def _if(context: Any, node: ir.Node) -> None:
    """Where one branch's shape is unknown, the library takes the other's for the result."""
    branches = [body.outputs for body in q.subgraphs(node)]
    for result, a, b in zip(node.outputs, *branches, strict=True):
        _either(context, result, a, b)


def _loop(context: Any, node: ir.Node) -> None:
    """The library takes every Loop to run to its full count, and refuses one with no condition."""
    starts, turns = node.inputs[2:], None
    if q.optional(node, 1) is None and (count := node.inputs[0]) is not None:
        (turns,) = context.get_symbolic_value(count) or [None]
    ends = q.attr(node, "body").outputs[1:]
    for result, start, end in itertools.zip_longest(node.outputs, starts, ends):
        if start is not None:
            _either(context, result, end, start)  # the start may be an optional
            continue
        result.type = end.type or result.type
        if end.shape is not None:
            stacked = context.new_symbolic_dim() if turns is None else turns
            context.set_shape(result, ir.Shape([stacked, *end.shape]))


def _either(context: Any, result: ir.Value, a: ir.Value, b: ir.Value) -> None:
    result.type = a.type or b.type or result.type
    if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
        pairs = zip(a.shape, b.shape, strict=True)
        merged = [x if x == y else context.new_symbolic_dim() for x, y in pairs]
        context.set_shape(result, ir.Shape(merged))
