"""What each output of a graph is, which decides how it is judged."""

from __future__ import annotations

import enum

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q

_TRANSPARENT = ops.VIEWS | ops.names("Cast Identity Transpose")
_EMBEDDING_WORDS = ("embed", "hidden_state", "pooler")


class OutputKind(enum.Enum):
    VALUES = enum.auto()
    """Floats of no known meaning, or integers that involve no float and so must be exact."""
    LOGITS = enum.auto()
    PROBABILITIES = enum.auto()
    """Of classes, from a Softmax."""
    SCORES = enum.auto()
    """What a last linear layer gives. They may be logits, so their top class is reported."""
    BOUNDED = enum.auto()
    """From a Sigmoid or Tanh. Their scale is 1, however small the values are."""
    EMBEDDINGS = enum.auto()
    NEXT_TOKENS = enum.auto()
    CACHE = enum.auto()
    """These two are a decoder's outputs, where it is judged by what it predicts."""
    LABELS = enum.auto()
    """Integers or bools that a decision on floats gave, as ArgMax does."""
    LEVELS = enum.auto()
    """Integers that are rounded floats, as in a uint8 image."""


CLASSIFYING = (OutputKind.LOGITS, OutputKind.PROBABILITIES, OutputKind.SCORES)


def output_kinds(model: ir.Model) -> dict[str, OutputKind]:
    """The model's types must be known."""
    return {
        q.name_of(value): _float_kind(value) if _is_float(value) else _integer_kind(value)
        for value in model.graph.outputs
    }


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _float_kind(value: ir.Value) -> OutputKind:
    name, source = q.name_of(value).lower(), q.behind(value, *_TRANSPARENT)
    if q.made_by(source, "Sigmoid", "Tanh") is not None and "pooler" not in name:
        return OutputKind.BOUNDED
    if q.made_by(source, "Softmax") is not None:
        return OutputKind.PROBABILITIES
    if "logit" in name or q.made_by(source, "LogSoftmax") is not None:
        return OutputKind.LOGITS
    if any(word in name for word in _EMBEDDING_WORDS) and q.rank(value) in (2, 3):
        return OutputKind.EMBEDDINGS
    return (
        OutputKind.SCORES
        if q.rank(value) in (2, 3) and _is_linear(source, depth=3)
        else OutputKind.VALUES
    )


def _is_linear(value: ir.Value, depth: int) -> bool:
    """Whether it is a product with a weight, but for a bias, a temperature or a mask."""
    if q.made_by(q.behind(value, "Add", "Cast", "Mul"), "MatMulInteger") is not None:
        return True
    value = q.behind(value, "Cast")
    if (product := q.made_by(value, "Gemm", "MatMul")) is not None:
        return q.is_weight(q.behind(q.operand(product, 1), "Cast", "Transpose"))
    step = q.made_by(value, "Add", "Div", "Mul", "Where")
    return (
        step is not None and depth > 0 and any(_is_linear(x, depth - 1) for x in q.operands(step))
    )


def _integer_kind(output: ir.Value) -> OutputKind:
    """From the nodes at which floats become the integers that the output is computed from."""
    seen, stack, borders = {output}, [output], set()
    while stack:
        node = stack.pop().producer()
        if node is None or q.kind(node) in ("Shape", "Size"):
            continue
        for value in (*q.operands(node), *(v for body in q.subgraphs(node) for v in body.outputs)):
            if not _is_float(value):
                stack += [] if value in seen else [value]
                seen.add(value)
            elif _depends_on_floats_given(value):
                rounds = q.kind(node) == "Cast" and node.outputs[0].dtype != q.BOOL
                borders.add(
                    OutputKind.LEVELS if rounds and not _is_decision(value) else OutputKind.LABELS
                )
    if not borders:
        return OutputKind.VALUES
    return (
        OutputKind.LEVELS
        if borders == {OutputKind.LEVELS} and output.dtype != q.BOOL
        else OutputKind.LABELS
    )


def _is_decision(value: ir.Value) -> bool:
    """Whether the float holds integers that were only passing through."""
    source = q.behind(value, *_TRANSPARENT)
    return q.made_by(source, "ArgMax", "ArgMin", *ops.COMPARISONS) is not None


def _depends_on_floats_given(start: ir.Value) -> bool:
    """Whether a float input or a weight feeds it. Floats made of sizes and counts stay exact."""
    seen, stack = {start}, [start]
    while stack:
        value = stack.pop()
        node, tensor = value.producer(), q.stored(value)
        if _is_float(value) and (node is None if tensor is None else tensor.size > 1):
            return True
        if node is not None and q.kind(node) not in ("Shape", "Size"):
            if any(q.subgraphs(node)):
                return True
            fresh = set(q.operands(node)) - seen
            seen |= fresh
            stack += fresh
    return False
