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
    DECODER = enum.auto()
    """A decoder's logits or cache, where it is judged by KL divergence."""
    LABELS = enum.auto()
    """Integers or bools that a decision on floats gave, as ArgMax does."""
    ROUNDED = enum.auto()
    """Integers that are rounded floats, as in a uint8 image."""


CLASSIFYING = (OutputKind.LOGITS, OutputKind.PROBABILITIES, OutputKind.SCORES)


def output_kinds(model: ir.Model) -> dict[str, OutputKind]:
    """Classify each output by its name and its last ops. The model's types must be known."""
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
    is_scores = q.rank(value) in (2, 3) and _is_linear(source, depth=3)
    return OutputKind.SCORES if is_scores else OutputKind.VALUES


def _is_linear(value: ir.Value, depth: int) -> bool:
    """Tell whether it comes from a linear layer, but for a bias, a temperature or a mask."""
    if q.made_by(q.behind(value, "Add", "Cast", "Mul"), "MatMulInteger") is not None:
        return True
    value = q.behind(value, "Cast")
    if (matmul := q.made_by(value, "Gemm", "MatMul")) is not None:
        return q.is_weight(q.behind(q.operand(matmul, 1), "Cast", "Transpose"))
    step = q.made_by(value, "Add", "Div", "Mul", "Where")
    operands = q.operands(step) if step is not None and depth > 0 else ()
    return any(_is_linear(operand, depth - 1) for operand in operands)


def _integer_kind(output: ir.Value) -> OutputKind:
    """Classify an integer output by the nodes at which floats become its integers."""
    seen, stack, are_rounded = {output}, [output], []
    while stack:
        node = stack.pop().producer()
        if node is None or q.kind(node) in ("Shape", "Size"):
            continue
        for value in (*q.operands(node), *(v for body in q.subgraphs(node) for v in body.outputs)):
            if _is_float(value) and _depends_on_float_data(value):
                is_cast = q.kind(node) == "Cast" and node.outputs[0].dtype != q.BOOL
                are_rounded.append(is_cast and not _is_decision(value))
            elif not _is_float(value) and value not in seen:
                seen.add(value)
                stack.append(value)
    if not are_rounded:
        return OutputKind.VALUES
    return OutputKind.ROUNDED if all(are_rounded) and output.dtype != q.BOOL else OutputKind.LABELS


def _is_decision(value: ir.Value) -> bool:
    """Tell whether the float holds integers that were only passing through."""
    source = q.behind(value, *_TRANSPARENT)
    return q.made_by(source, "ArgMax", "ArgMin", *ops.COMPARISONS) is not None


def _depends_on_float_data(start: ir.Value) -> bool:
    """Tell whether a float input or a weight feeds it. Floats made of sizes stay exact."""
    for value in q.reachable([start], q.data_sources):
        node, tensor = value.producer(), q.stored(value)
        if _is_float(value) and (node is None if tensor is None else tensor.size > 1):
            return True
        if node is not None and any(q.subgraphs(node)):
            return True
    return False
