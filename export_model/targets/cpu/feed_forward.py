"""Run a feed-forward block as 1x1 convolutions, where that was timed to be faster.

    gelu(x @ A + a) @ B + b  ->  Conv(gelu(Conv(x, A, a)), B, b), between two Transposes

On x86, onnxruntime keeps such a chain in a blocked layout, whose kernels can outrun its MatMul.
Other processors would pay for the Transposes, so it fires only under --tune. Gated blocks count.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, end_edit, new_model, replace
from export_model.passes import order
from export_model.passes.base import AlgorithmPass, run_passes
from export_model.shapes.axes import Shapes
from export_model.targets.cpu.split_projection import SplitProjection
from export_model.targets.cpu.unfusing import AvoidSlowFusions
from export_model.targets.target import LayerTimer

_SUBJECT = "feed-forward blocks"
_BETWEEN = ops.names("Gelu Mul Relu Sigmoid Tanh")
_WORTHWHILE = 1.02


@dataclass(frozen=True)
class _Block:
    source: ir.Value
    nodes: tuple[ir.Node, ...]
    """In order. A MatMul stands for the Add of its bias too."""

    @classmethod
    def ending_in(cls, last: ir.Node) -> _Block | None:
        if not _is_linear(last):
            return None
        nodes: dict[ir.Node, None] = {}
        sources: set[ir.Value] = set()

        def include(value: ir.Value) -> bool:
            node = _matmul_behind(value) or value.producer()
            if node is None or node.graph is not last.graph or value.is_graph_output():
                return False
            if node in nodes:
                return True
            if _is_linear(node):
                sources.add(q.operand(node, 0))
            elif q.kind(node) not in _BETWEEN or not all(map(include, q.operands(node))):
                return False
            nodes[node] = None
            return True

        if not include(q.operand(last, 0)) or len(sources) > 1:
            return None
        users = {use.node for node in nodes for use in _result(node).uses()}
        return cls(sources.pop(), (*nodes, last)) if users <= {*nodes, last} else None

    def emit(
        self, b: Builder, x: ir.Value, as_convolutions: bool, weight: Callable[[ir.Value], ir.Value]
    ) -> ir.Value:
        """The block's result for `x`. `weight` gives what stands for each constant."""
        made = {self.source: _as_image(b, x) if as_convolutions else x}
        for node in self.nodes:
            if node.op_type != "MatMul":
                y = b.op(node.op_type, *(made[each] for each in q.operands(node)), **q.attrs(node))
            else:
                y, matrix = made[q.operand(node, 0)], weight(q.operand(node, 1))
                bias = [weight(each) for each in filter(None, [_bias(node)])]
                if as_convolutions:
                    y = b.Conv(y, b.Unsqueeze(b.Transpose(matrix, perm=(1, 0)), [2, 3]), *bias)
                else:
                    y = functools.reduce(b.Add, bias, b.MatMul(y, matrix))
            made[_result(node)] = y
        if not as_convolutions:
            return y
        shape = b.Concat(b.Shape(x, end=-1), b.Shape(matrix, start=1), axis=0)
        return b.Reshape(b.Transpose(y, perm=(0, 2, 3, 1)), shape, allowzero=1)


def _as_image(b: Builder, x: ir.Value) -> ir.Value:
    """One row of pixels. Conv takes no empty image, so no tokens make an empty batch."""
    tokens = b.ReduceProd(b.Shape(x, end=-1))
    shape = b.vector(b.Min(tokens, 1), 1, b.Max(tokens, 1), b.size(x, 2))
    return b.Transpose(b.Reshape(x, shape, allowzero=1), perm=(0, 3, 1, 2))


def _is_linear(node: ir.Node) -> bool:
    if q.kind(node) != "MatMul" or node.outputs[0].dtype != q.FLOAT:
        return False
    x, matrix = q.operands(node)
    is_constant = q.is_weight(q.behind(matrix, "Slice"))
    return q.rank(x) == 3 and is_constant and len(q.static_shape(matrix) or ()) == 2


def _bias(matmul: ir.Node) -> ir.Value | None:
    add = q.only_reader(matmul.outputs[0], "Add")
    bias = None if add is None else q.other_operand(add, matmul.outputs[0])
    fits = bias is not None and q.dims(bias) == (q.dims(q.operand(matmul, 1)) or [])[1:]
    return bias if fits else None


def _result(node: ir.Node) -> ir.Value:
    biased = node.op_type == "MatMul" and _bias(node) is not None
    return (q.readers(node.outputs[0])[0] if biased else node).outputs[0]


def _matmul_behind(value: ir.Value) -> ir.Node | None:
    add = q.made_by(value, "Add")
    matmuls = (q.made_by(each, "MatMul") for each in (q.operands(add) if add else ()))
    return next((x for x in matmuls if x and _is_linear(x) and _result(x) is value), None)


class FeedForwardTiming(TypedDict):
    conv_speedup: float


class FeedForwardAsConvolutions(AlgorithmPass):
    name = "feed-forward-as-conv"

    def rewrite(self, node: ir.Node) -> bool:
        timing = self._algorithms.get(q.name_of(node))
        if timing is None or (block := _Block.ending_in(node)) is None:
            return False
        reason = f"convolutions were timed {timing['conv_speedup']:.2f} times as fast as MatMul"
        if timing["conv_speedup"] < _WORTHWHILE:
            return self.declined(_SUBJECT, node, reason)
        result = _result(node)
        b = Builder.following(result)
        b.metadata[q.ROLE] = "matmul"
        replace(result, block.emit(b, block.source, True, lambda each: each))
        return self.chose(_SUBJECT, node, "1x1 convolutions", reason)


def time_feed_forwards(
    model: ir.Model, shapes: Shapes, timer: LayerTimer
) -> dict[str, FeedForwardTiming]:
    """Time each block both ways at the tensors' `shapes`. The key is its last MatMul's name."""
    model = model.clone()
    SplitProjection()(model)
    timings = {}
    for node in model.graph.all_nodes():
        block = _Block.ending_in(node)
        if block is None or (shape := shapes.get(q.name_of(block.source))) is None:
            continue
        graphs = {
            name: functools.partial(_alone, block, shape, as_convolutions=name == "Conv")
            for name in ("Conv", "MatMul")
        }
        steps = [q.dims(q.operand(x, 1)) if _is_linear(x) else x.op_type for x in block.nodes]
        times = timer(f"feed-forward: {shape}, {steps}", graphs)
        timings[q.name_of(node)] = FeedForwardTiming(conv_speedup=times["MatMul"] / times["Conv"])
    return timings


def _alone(block: _Block, shape: Sequence[int], as_convolutions: bool) -> ir.Model:
    model, b = new_model("layer")
    model.graph.inputs.append(x := ir.val("x", q.FLOAT, list(shape)))

    def ones(like: ir.Value) -> ir.Value:
        return b.const(np.broadcast_to(np.float32(1), q.static_shape(like) or ()))

    model.graph.outputs.append(block.emit(b, x, as_convolutions, ones))
    end_edit(model)
    run_passes(model, order.finishing(rewriting=[AvoidSlowFusions()]))
    return model
