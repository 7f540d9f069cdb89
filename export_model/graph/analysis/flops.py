"""Counting multiply-accumulates in convolutions, MatMuls and attention.

Attention counts both of its MatMuls in full, fused or not and whatever its mask. Elementwise work,
norms and Softmax are not counted, as is usual. An op that may do such work, but is unknown here or
has an unknown shape, is listed as uncounted.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.bf16 import BFLOAT16, computes_in_bf16
from export_model.graph.analysis.bodies import CONTROL_FLOW
from export_model.graph.analysis.experts import lowered_expert
from export_model.graph.analysis.shapes import at_sizes, can_evaluate_shapes
from export_model.graph.composite_ops import (
    ATTENTION,
    CAUSAL_CONV,
    DOMAIN,
    EXPERT_MATMUL,
    GROUP_NORM,
    LINEAR_RECURRENCE,
    SELECTIVE_SCAN,
)
from export_model.logs import ExportWarning
from export_model.shapes.axes import Shapes

_NO_MACS = {GROUP_NORM, "SimplifiedLayerNormalization"} | ops.contrib(
    "BiasAdd BiasGelu BiasSplitGelu EmbedLayerNormalization FastGelu Gelu GroupNorm QuickGelu "
    "GatherBlockQuantized "
    "RotaryEmbedding SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization"
)
_NO_FORMULA = ops.names("CausalConvWithState DFT Det LinearAttention STFT SequenceMap")


class _UnknownSizeError(Exception):
    pass


@dataclass
class Count:
    by_category: Counter[str] = field(default_factory=Counter)
    by_op: Counter[str] = field(default_factory=Counter)
    by_module: Counter[str] = field(default_factory=Counter)
    by_node: Counter[str] = field(default_factory=Counter)
    by_type: Counter[ir.DataType | None] = field(default_factory=Counter)
    """Of the arithmetic. Every 8-bit op counts as INT8."""
    uncounted: Counter[str] = field(default_factory=Counter)
    attention_nodes: set[str] = field(default_factory=set)

    @property
    def total(self) -> int:
        return sum(self.by_category.values())

    def share(self, dtype: ir.DataType) -> float | None:
        total = self.by_type.total()
        return self.by_type[dtype] / total if total else None

    def add_shares(self, other: Count) -> None:
        """Let another count weigh in the shares, though not in the total."""
        self.by_type += other.by_type
        self.by_node += other.by_node
        self.attention_nodes |= other.attention_nodes

    def macs(self) -> dict[str, int]:
        return {"total": self.total} | {
            c: self.by_category[c] for c in ("conv", "matmul", "attention")
        }


def count_macs(model: ir.Model, inputs: Shapes) -> Count:
    """Count at these input shapes. Ops on weights alone run at load, and are left out."""
    count = Count()
    _count_graph(at_sizes(model, inputs).graph, 1, count, set())
    if count.uncounted.keys() & {*_FORMULAS, *CONTROL_FLOW} and not can_evaluate_shapes():
        text = "Some ops are uncounted. 'pip install onnxscript' may find their shapes."
        warnings.warn(text, ExportWarning, stacklevel=1)
    return count


def _count_graph(graph: ir.Graph, times: int, count: Count, constants: set[ir.Value]) -> None:
    attention = _around_softmax(graph)
    for node in graph:
        kind, bodies = q.kind(node), list(q.subgraphs(node))
        if folds_at_load(node, constants):
            constants.update(node.outputs)
            continue
        try:
            if kind in _FORMULAS:
                category, formula = _FORMULAS[kind]
                category = (
                    "attention" if node in attention else node.metadata_props.get(q.ROLE, category)
                )
                _add(count, node, category, times * formula(node))
            elif kind in CONTROL_FLOW:
                body = max(bodies, key=lambda each: _alone(each, constants).total)
                inner = _alone(body, constants)
                if inner.total or inner.uncounted:
                    _count_body(node, body, times, count, constants)
            elif kind in _NO_FORMULA or not (kind in _NO_MACS or onnx.defs.has(kind)):
                count.uncounted[kind] += 1
        except _UnknownSizeError:
            count.uncounted[kind] += 1


def _count_body(
    node: ir.Node, body: ir.Graph, times: int, count: Count, constants: set[ir.Value]
) -> None:
    """A loop of unknown length is listed as uncounted, but one iteration weighs in the shares."""
    try:
        _count_graph(body, times * _iterations(node), count, constants)
    except _UnknownSizeError:
        count.add_shares(_alone(body, constants))
        raise


def folds_at_load(node: ir.Node, folded: Container[ir.Value]) -> bool:
    """Whether the runtime computes the node just once, given the earlier results that it does."""
    fixed = all(x in folded or q.stored(x) is not None for x in q.operands(node))
    return fixed and q.kind(node) not in ops.RANDOM and not any(q.subgraphs(node))


def _alone(graph: ir.Graph, constants: set[ir.Value]) -> Count:
    count = Count()
    _count_graph(graph, 1, count, constants)
    return count


def _add(count: Count, node: ir.Node, category: str, macs: int) -> None:
    count.by_category[category] += macs
    count.by_op[q.kind(node)] += macs
    count.by_module[q.module_of(node)] += macs
    count.by_node[q.name_of(node)] += macs
    float_type = BFLOAT16 if computes_in_bf16(node) else node.outputs[0].dtype
    count.by_type[q.INT8 if is_on_integers(node) else float_type] += macs
    if category == "attention":
        count.attention_nodes.add(q.name_of(node))


def is_on_integers(node: ir.Node) -> bool:
    """Tell whether a node that multiplies does so in 8 bits."""
    on_integers = q.kind(node) in ops.INTEGER_LINEAR_OPS or q.attr(node, "accuracy_level") == 4
    return on_integers or all(q.made_by(x, "DequantizeLinear") for x in node.inputs[:2])


def _around_softmax(graph: ir.Graph) -> set[ir.Node]:
    """The pairs of MatMuls that have a Softmax between them, and no weight as an operand."""

    def nearest(start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node]]) -> list[ir.Node]:
        layer = [start]
        for _ in range(8):
            layer = list(dict.fromkeys(n for each in layer for n in step(each)))
            found = [n for n in layer if _FORMULAS.get(q.kind(n), ("",))[0] == "matmul"]
            if found:
                return [n for n in found if not any(map(q.is_weight, n.inputs))]
            layer = [n for n in layer if q.kind(n) in ops.BESIDE_SOFTMAX]
        return []

    matmuls: set[ir.Node] = set()
    for node in graph:
        if q.kind(node) == "Softmax":
            before, after = nearest(node, ir.Node.predecessors), nearest(node, ir.Node.successors)
            matmuls.update(before + after if before and after else ())
    return matmuls


def _shape(value: ir.Value | None) -> tuple[int, ...]:
    shape = None if value is None else q.static_shape(value)
    if shape is None:
        raise _UnknownSizeError
    return shape


def _iterations(node: ir.Node) -> int:
    if node.op_type == "Scan":
        return _shape(node.inputs[-1])[q.attr(node, "scan_input_axes", [0])[-1]]
    trips = 1 if node.op_type == "If" else q.scalar(node.inputs[0])
    if trips is None or trips >= 2**31 - 1:
        raise _UnknownSizeError
    return int(trips)


def _conv(node: ir.Node) -> int:
    weight = node.inputs[3 if node.op_type == "QLinearConv" else 1]
    walked = node.inputs[0] if node.op_type == "ConvTranspose" else node.outputs[0]
    return math.prod(_shape(walked)) * math.prod(_shape(weight)[1:])


def _expert_matmul(node: ir.Node) -> int:
    return _shape(node.inputs[1])[0] * math.prod(_shape(node.inputs[2]))


def _share_of_one_expert(node: ir.Node) -> int | None:
    """Count a MatMul of a lowered `ExpertMatMul`. The sum is the same whichever are chosen."""
    expert = lowered_expert(node)
    if expert is None:
        return None
    weights = q.attr(node, "K", 0) * q.attr(node, "N", 0) or math.prod(_shape(node.inputs[1]))
    return round(_shape(expert.experts)[0] * weights / expert.parts)


def _matmul(node: ir.Node) -> int:
    if (share := _share_of_one_expert(node)) is not None:
        return share
    left = _shape(node.inputs[0])
    inner = (
        left[-1] if not q.attr(node, "transA") else left[0 if q.attr(node, "transBatchA") else -2]
    )
    return math.prod(_shape(node.outputs[0])) * inner


def _einsum(node: ir.Node) -> int:
    """Operands are contracted from left to right."""
    given, _, result = q.attr(node, "equation").replace(" ", "").partition("->")
    terms: list[dict[object, int]] = []
    for letters, value in zip(given.split(","), node.inputs, strict=True):
        shape, (head, _, tail) = _shape(value), letters.partition("...")
        labels = [*head, *range(len(head) + len(tail) - len(shape), 0), *tail]
        terms.append(dict(zip(labels, shape, strict=True)))
    total, held = 0, terms[0]
    for index, term in enumerate(terms[1:], 2):
        held = {label: max(held.get(label, 1), term.get(label, 1)) for label in held | term}
        total += math.prod(held.values())
        later = set(result).union(*terms[index:])
        once = {c for c in given if given.count(c) == 1} if not result else set()
        held = {k: size for k, size in held.items() if isinstance(k, int) or k in later | once}
    return total


def _recurrent(node: ir.Node) -> int:
    steps = math.prod(_shape(node.inputs[0])[:2])
    return steps * (math.prod(_shape(node.inputs[1])) + math.prod(_shape(node.inputs[2])))


def _causal_conv(node: ir.Node) -> int:
    weight = node.inputs[2 if node.domain == DOMAIN else 1]
    return math.prod(_shape(node.outputs[0])) * _shape(weight)[-1]


def _recurrence(node: ir.Node) -> int:
    """Each token writes to all of the state and reads it. The delta rule reads it once more."""
    tokens, passes = _shape(node.inputs[0])[1], 2 + (q.optional(node, 5) is not None)
    return tokens * passes * math.prod(_shape(node.outputs[1]))


def _selective_scan(node: ir.Node) -> int:
    """Only reading the state is a sum of products."""
    return _shape(node.inputs[0])[1] * math.prod(_shape(node.outputs[1]))


def _past(node: ir.Node, index: int) -> int:
    return _shape(node.inputs[index])[-2] if q.optional(node, index) is not None else 0


def _attention(node: ir.Node) -> int:
    """Each element of the query, and each of the output, meets every key once."""
    query = _shape(node.inputs[0])
    if len(query) == 5:  # packed as [batch, sequence, heads, 3, size]
        return 2 * math.prod(query) // 3 * query[1]
    key = _shape(node.inputs[1])
    keys = key[2] if len(key) == 4 and node.domain != DOMAIN else key[1]
    keys += _past(node, 6 if node.op_type == "MultiHeadAttention" else 4)
    return (math.prod(query) + math.prod(_shape(node.outputs[0]))) * keys


def _projecting_attention(node: ir.Node) -> int:
    """onnxruntime's Attention op includes the Q, K and V projections."""
    (batch, tokens, width), packed = _shape(node.inputs[0]), _shape(node.inputs[1])[1]
    sizes = np.array(q.attr(node, "qkv_hidden_sizes", [packed // 3] * 3))
    return batch * tokens * (width * packed + int(sizes[0] + sizes[2]) * (tokens + _past(node, 4)))


def _grouped_attention(node: ir.Node) -> int:
    keys = _shape(node.outputs[1])[2] if len(node.outputs) > 1 else _shape(node.inputs[0])[1]
    return 2 * math.prod(_shape(node.outputs[0])) * keys


_FORMULAS: dict[str, tuple[str, Callable[[ir.Node], int]]] = {
    kind: entry
    for kinds, entry in [
        (ops.names("Conv ConvInteger ConvTranspose DeformConv QLinearConv"), ("conv", _conv)),
        (ops.contrib("FusedConv NhwcConv QLinearConv"), ("conv", _conv)),
        (ops.names("Gemm MatMul MatMulInteger QLinearMatMul"), ("matmul", _matmul)),
        (ops.contrib("FusedGemm FusedMatMul MatMulNBits"), ("matmul", _matmul)),
        (ops.contrib("DynamicQuantizeMatMul MatMulIntegerToFloat QGemm"), ("matmul", _matmul)),
        ({EXPERT_MATMUL}, ("matmul", _expert_matmul)),
        (ops.names("Einsum"), ("matmul", _einsum)),
        (ops.RECURRENT | ops.contrib("DynamicQuantizeLSTM"), ("matmul", _recurrent)),
        (
            {"Attention", ATTENTION} | ops.contrib("MultiHeadAttention"),
            ("attention", _attention),
        ),
        ({CAUSAL_CONV} | ops.contrib("CausalConvWithState"), ("conv", _causal_conv)),
        ({LINEAR_RECURRENCE} | ops.contrib("LinearAttention"), ("matmul", _recurrence)),
        ({SELECTIVE_SCAN}, ("matmul", _selective_scan)),
        (ops.contrib("Attention"), ("attention", _projecting_attention)),
        (ops.contrib("GroupQueryAttention"), ("attention", _grouped_attention)),
    ]
    for kind in kinds
}
