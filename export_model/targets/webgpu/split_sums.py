"""Split the long sums of fp16 convolutions and MatMuls, since the kernels hold them in fp16.

    Conv(x, W)    ->  Conv(x[:, :c], W[:, :c]) + Conv(x[:, c:], W[:, c:])
    MatMul(x, W)  ->  ReduceSum(MatMul(x as [parts, rows, terms], W as [parts, terms, columns]))

Each doubling of the parts gains 3 dB. It does not fire in fp32, nor on a weight that is computed.
"""

from __future__ import annotations

import itertools
import math

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, replace, typed_like
from export_model.passes.base import NodePass

LONGEST = 2560
"""A sum of this many terms has an SNR of about 42 dB."""
LONGEST_AT_THE_END = 256
"""A narrow last layer often makes most of a model's error, and costs little to split."""
_FEW_OUTPUTS = 64
_MOST_PARTS = 8
_VECTOR = 4
"""The kernels are fastest where each part's length is a multiple of this."""
_SUBJECT = "long sums"
_PART = "part of a sum"
"""Node metadata, on what this pass has made."""


class SplitSums(NodePass):
    name = "split-sums"

    def rewrite(self, node: ir.Node) -> bool:
        if q.kind(node) not in ("Conv", "Gemm", "MatMul") or node.outputs[0].dtype != q.FLOAT16:
            return False
        weight = q.operand(node, 1)
        shape = q.static_shape(weight) or ()
        is_constant = q.stored(q.behind(weight, "Flatten", "Reshape", "Transpose")) is not None
        if not is_constant or len(shape) < 2 or _PART in node.metadata_props:
            return False
        is_conv = q.kind(node) == "Conv"
        terms = math.prod(shape[1:]) if is_conv else shape[q.attr(node, "transB", 0) - 2]
        is_cheap = math.prod(shape) <= _FEW_OUTPUTS * terms
        longest = LONGEST_AT_THE_END if is_cheap and _is_last(node) else LONGEST
        if terms <= longest:
            return False
        b, wanted = Builder(node), min(_MOST_PARTS, math.ceil(terms / longest))
        b.metadata[_PART] = "1"
        if is_conv:
            parts = min(wanted, shape[1] // _VECTOR) if q.attr(node, "group", 1) == 1 else 1
        else:
            plain = len(shape) == 2 and not q.attr(node, "transA") and q.rank(q.operand(node, 0))
            parts = _even_parts(terms, wanted) if plain else 1
        if parts < 2:
            return self.declined(_SUBJECT, node, "its terms do not divide into parts")
        result = _conv(b, node, shape[1], parts) if is_conv else _matmul(b, node, terms, parts)
        replace(node.outputs[0], typed_like(result, node.outputs[0]))
        return self.chose(_SUBJECT, node, f"in {parts} parts")


def _is_last(node: ir.Node) -> bool:
    """Whether it reaches an output with no more than a bias and a change of shape or type."""
    value = node.outputs[0]
    while not value.is_graph_output():
        reader = q.only_reader(value, "Add", "Cast", "Transpose", *ops.VIEWS)
        if reader is None or (q.kind(reader) == "Add" and not any(map(q.is_weight, reader.inputs))):
            return False
        value = reader.outputs[0]
    return True


def _even_parts(terms: int, wanted: int) -> int:
    choices = (*range(wanted, 2 * _MOST_PARTS + 1), *range(wanted - 1, 1, -1))
    return next((n for step in (_VECTOR, 1) for n in choices if terms % (n * step) == 0), 1)


def _conv(b: Builder, node: ir.Node, channels: int, parts: int) -> ir.Value:
    edges = [channels // _VECTOR * index // parts * _VECTOR for index in range(parts)] + [channels]
    spans = list(itertools.pairwise(edges))
    sizes = [stop - start for start, stop in spans]
    pieces = b.node("Split", node.inputs[0], sizes, axis=1, outputs=parts).outputs
    total = None
    for piece, (start, stop) in zip(pieces, spans, strict=True):
        weight = b.Slice(node.inputs[1], [start], [stop], [1])
        part = b.Conv(piece, weight, None if start else q.optional(node, 2), **q.attrs(node))
        total = part if total is None else b.Add(total, part)
    assert total is not None
    return total


def _matmul(b: Builder, node: ir.Node, terms: int, parts: int) -> ir.Value:
    x, weight, *bias = q.operands(node)
    if q.attr(node, "transB"):
        weight = b.Transpose(weight, perm=(1, 0))
    columns = (q.static_shape(weight) or ())[-1]
    rows = b.Transpose(b.Reshape(x, [-1, parts, terms // parts]), perm=(1, 0, 2))
    total = b.ReduceSum(b.MatMul(rows, b.Reshape(weight, [parts, -1, columns])), [0], keepdims=0)
    if q.kind(node) == "MatMul":
        return b.Reshape(total, b.Concat(b.Shape(x, end=-1), [columns], axis=0), allowzero=1)
    alpha, beta = (float(q.attr(node, name, 1)) for name in ("alpha", "beta"))
    total = total if alpha == 1 else b.Mul(total, alpha)
    return b.Add(total, bias[0] if beta == 1 else b.Mul(bias[0], beta)) if bias else total
