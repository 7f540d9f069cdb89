"""Compute logits only for each text's last token, which is all that generation reads.

    logits = head(x)  ->  logits = head(x[last token]);  all_logits = head(x), if asked

A prompt then skips the widest MatMul of the model, and logits that may take gigabytes. The head
runs once, on both sets of rows. It does not fire unless each step from `x` on works row by row.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import decoder, ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, redirect, typed_like
from export_model.passes.base import Pass
from export_model.shapes.decoder import ALL_LOGITS, ALL_POSITIONS, LOGITS, DecoderSpec

_MATMULS = ops.names("MatMul MatMulInteger") | ops.contrib("MatMulNBits")
_ROW_BY_ROW = ops.UNARY | ops.BROADCASTING | ops.names("DynamicQuantizeLinear QuantizeLinear")


class KeepLastLogits(Pass):
    name = "last-logits"

    def run(self, model: ir.Model) -> bool:
        graph = model.graph
        spec, logits = DecoderSpec.of(graph), decoder.port(model, LOGITS)
        if spec is None or spec.has_last_token_logits or logits is None:
            return False
        shape, (x, head) = q.dims(logits) or [], _head(logits)
        if x is None or isinstance(shape[1], int):
            return False
        uses = [use for use in x.uses() if use.node in head]
        switch = ir.val(ALL_POSITIONS, q.BOOL, [], const_value=ir.tensor(np.array(False)))
        graph.inputs.append(switch)
        graph.register_initializer(switch)
        b = Builder.following(x)
        length = b.Shape(x, start=1, end=2)
        wanted = b.Slice(x, [0], b.Where(switch, length, [0]), [1])
        rows = b.Concat(_last_row(b, model, x, length), wanted, axis=1)
        redirect(x, typed_like(rows, x, [shape[0], None, (q.dims(x) or [])[2]]), uses)
        for value in (value for node in head for value in node.outputs):
            if len(dims := q.dims(value) or []) == 3:
                value.shape = ir.Shape([dims[0], None, dims[2]])
        b = Builder.following(logits)
        logits.name = b.name()
        last, every = (b.Slice(logits, [i], [end], [1]) for i, end in ((0, 1), (1, 2**62)))
        typed_like(last, logits, [shape[0], 1, shape[2]]).name = LOGITS
        typed_like(every, logits, [shape[0], None, shape[2]]).name = ALL_LOGITS
        graph.outputs[graph.outputs.index(logits)] = last
        graph.outputs.append(every)
        return True


def _last_row(b: Builder, model: ir.Model, x: ir.Value, length: ir.Value) -> ir.Value:
    """Emit each text's last row. transformers pads on the left, onnxruntime-genai on the right."""
    mask = decoder.port(model, "attention_mask")
    if mask is None or q.rank(mask) != 2:
        return b.Slice(x, [-1], [2**62], [1])
    # CUDA's ArgMax takes only floats, and cannot choose the last of a tie.
    own = b.cast(b.Slice(mask, b.Neg(length), [2**62], [1]), q.FLOAT)
    place = b.ArgMax(b.Mul(own, b.CumSum(own, b.const(1))), axis=1)
    return b.Unsqueeze(b.GatherND(x, place, batch_dims=1), [1])


def _head(logits: ir.Value) -> tuple[ir.Value | None, set[ir.Node]]:
    """The one tensor that the last MatMul and all after it are computed from, and those nodes."""
    assert logits.graph is not None
    computed = set(logits.graph.inputs)
    for node in logits.graph:
        computed.update(node.outputs if computed.intersection(node.inputs) else ())
    needed, head, shape = {logits}, set[ir.Node](), q.dims(logits) or []
    for node in reversed(logits.graph):
        if not needed.intersection(node.outputs):
            continue
        escapes = any(x not in head for value in node.outputs for x in value.consumers())
        escapes |= any(x.is_graph_output() and x is not logits for x in node.outputs)
        if escapes or len(shape) != 3 or not _works_by_row(node, computed):
            break
        head.add(node)
        needed = needed.difference(node.outputs) | computed.intersection(q.operands(node))
        x = next(iter(needed))
        has_tokens = q.rank(x) == 3 and q.same_dims((q.dims(x) or [])[:2], shape[:2])
        is_whole = len(needed) == 1 and any(q.kind(each) in _MATMULS for each in head)
        if is_whole and has_tokens and x.dtype in ops.KERNEL_TYPES:
            return x, head
    return None, set()


def _works_by_row(node: ir.Node, computed: set[ir.Value]) -> bool:
    if q.kind(node) in _MATMULS:
        return node.inputs[1] not in computed
    if q.kind(node) in ops.REDUCTIONS:
        return q.integers(q.optional(node, 1)) in ([-1], [2])
    constants = [x for x in q.operands(node) if x not in computed]
    return q.kind(node) in _ROW_BY_ROW and all(q.rank(x) in (0, 1) for x in constants)
