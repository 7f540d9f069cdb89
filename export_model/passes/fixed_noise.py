"""Replace random ops by lookups in fixed tables, so that two models can be given the same noise.

    RandomNormalLike(x)  ->  Reshape(Gather(table, Mod(Range(start, start + Size(x)))), Shape(x))

Each stream has its own table, and `start` follows from the seed and from the iteration of each
enclosing loop. So the outputs change if a pass merges, copies, folds, hoists or drops a random
node, or changes its distribution. The tables are the same on every machine, and saved reference
outputs depend on them. No graph that is saved has this pass applied.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.bodies import Bodies
from export_model.graph.analysis.randomness import STREAM, number_random_nodes, random_nodes
from export_model.graph.builder import Builder, replace_outputs
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.passes.base import Pass
from export_model.passes.opsets.converting import to_working_opset
from export_model.shapes.arrays import NOISE_SEED

_PERIOD = 32749
"""A table's length. It is prime, so that no axis repeats, and its products fit in 32 bits."""
_STRIDE = 7919
"""How far apart successive seeds, or iterations, start in a table."""
_OPSET_WITH_RANGE, _OPSET_WITH_ALLOWZERO = 11, 14

_Draw = Callable[..., ir.Value]


def _table(name: str, is_normal: bool) -> np.ndarray:
    """Return a stream's standard noise. numpy keeps `RandomState`'s numbers the same for good."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if is_normal:
        return random.standard_normal(_PERIOD).astype(np.float32)
    # No two are equal, and none is a round number, so sorting or comparing them meets no tie.
    return ((random.permutation(_PERIOD) + 0.382) / _PERIOD).astype(np.float32)


def fixed_noise(stream: int, seed: int, count: int, is_normal: bool) -> np.ndarray:
    """Return the standard normal or uniform values that a node outside any loop is given."""
    return _table(str(stream), is_normal)[(seed * _STRIDE + np.arange(count)) % _PERIOD]


def with_fixed_noise(model: ir.Model) -> ir.Model:
    """Return a copy with the further input `NOISE_SEED`, or the model if it is not random."""
    if not random_nodes(model):
        return model
    copy = with_known_types(model)
    if copy.opset_imports[""] < _OPSET_WITH_RANGE:
        to_working_opset(copy)
    FixNoise()(copy)
    return copy


def as_reference(path: Path) -> Path | ir.Model:
    """Return what to run as the reference: the file itself or, if it is random, a copy."""
    model = load_graph(path)
    number_random_nodes(model)
    return with_fixed_noise(model) if random_nodes(model) else path


class FixNoise(Pass):
    name = "fix-noise"
    required = True

    def run(self, model: ir.Model) -> bool:
        nodes, bodies, seen = random_nodes(model), Bodies(model), Counter[str]()
        if nodes:
            model.graph.inputs.append(ir.val(NOISE_SEED, q.INT64, []))
        for node in nodes:
            stream = node.metadata_props.get(STREAM, "")
            # Two copies of one node would draw different numbers.
            name = stream + "+" * seen[stream] + str(q.attr(node, "seed", ""))
            seen[stream] += 1
            b = Builder(node)
            start = _start(b, model.graph.inputs[-1], bodies.around(node))
            results = _results(b, node, _noise_emitter(b, name, start, model.opset_imports[""]))
            replace_outputs(node, results[: len(node.outputs)])
        return bool(nodes)


def _start(b: Builder, seed: ir.Value, owners: list[ir.Node]) -> ir.Value:
    """Emit the position in the table. `owners` are the nodes whose bodies `b` is in."""
    start = b.Mod(b.Mul(seed, _STRIDE), _PERIOD)
    for loop in owners:
        if q.kind(loop) in ("Loop", "Scan"):
            count = b.Mod(b.Add(start, b.Reshape(_iteration(loop), [])), _PERIOD)
            start = b.Mod(b.Mul(count, _STRIDE), _PERIOD)
    return start


def _iteration(loop: ir.Node) -> ir.Value:
    """Return the number of the current iteration. A Scan gets one more input for that."""
    body: ir.Graph = q.attr(loop, "body")
    if q.kind(loop) == "Loop":
        return body.inputs[0]
    b, count = Builder(loop), q.attr(loop, "num_scan_inputs")
    axis = q.attr(loop, "scan_input_axes", [0])[-1]
    steps = b.Range(0, b.Gather(b.Shape(loop.inputs[-1]), b.const(axis)), 1)
    loop.resize_inputs(len(loop.inputs) + 1)
    loop.replace_input_with(len(loop.inputs) - 1, steps)
    loop.attributes["num_scan_inputs"] = ir.AttrInt64("num_scan_inputs", count + 1)
    for name in ("scan_input_axes", "scan_input_directions"):
        if name in loop.attributes:
            loop.attributes[name] = ir.AttrInt64s(name, [*q.attr(loop, name), 0])
    body.inputs.append(ir.val(b.name(), q.INT64, []))
    return body.inputs[-1]


def _noise_emitter(b: Builder, name: str, start: ir.Value, opset: int) -> _Draw:
    """Return a function that emits standard noise in fp32, in the shape of a tensor."""

    def draw(like: ir.Value, is_normal: bool = False) -> ir.Value:
        positions = b.Mod(b.Range(start, b.Add(start, b.Size(like)), 1), _PERIOD)
        values = b.Gather(_table(name, is_normal), positions)
        allowzero = 1 if opset >= _OPSET_WITH_ALLOWZERO else None
        return b.Reshape(values, b.Shape(like), allowzero=allowzero)

    return draw


def _results(b: Builder, node: ir.Node, draw: _Draw) -> list[ir.Value]:
    """Emit the node's outputs as functions of standard noise."""
    op, x = node.op_type, q.optional(node, 0) or b.ConstantOfShape(list(q.attr(node, "shape")))
    if op == "Dropout":
        return _dropout(b, node, draw(x))
    if op == "Multinomial":
        result = _gumbel_max(b, b.cast(x, q.FLOAT), q.attr(node, "sample_size", 1), draw)
    elif op == "Bernoulli":  # as in the op's function body, which is what onnxruntime runs
        result = b.Greater(draw(x), b.cast(x, q.FLOAT))
    elif op.startswith("RandomNormal"):
        mean, scale = q.attr(node, "mean", 0.0), q.attr(node, "scale", 1.0)
        result = b.Add(b.Mul(draw(x, is_normal=True), scale), mean)
    else:
        low, high = q.attr(node, "low", 0.0), q.attr(node, "high", 1.0)
        result = b.Add(b.Mul(draw(x), high - low), low)
    usual = ir.DataType.INT32 if op == "Multinomial" else x.dtype
    return [b.cast(result, ir.DataType(q.attr(node, "dtype", usual)))]


def _dropout(b: Builder, node: ir.Node, uniform: ir.Value) -> list[ir.Value]:
    x, ratio = q.operand(node, 0), q.optional(node, 1) or b.const(0.5, q.FLOAT)
    kept = b.Sub(1.0, b.Mul(b.cast(ratio, q.FLOAT), b.cast(q.operand(node, 2), q.FLOAT)))
    mask = b.Less(uniform, kept)
    return [b.Mul(x, b.cast(b.Div(b.cast(mask, q.FLOAT), kept), x.dtype)), mask]


def _gumbel_max(b: Builder, logits: ir.Value, count: int, draw: _Draw) -> ir.Value:
    """Sample `count` classes for each row."""
    rows = b.Expand(logits, [count, 1, 1])
    scores = b.Sub(rows, b.Log(b.Neg(b.Log(draw(rows)))))
    return b.Transpose(b.ArgMax(scores, axis=2, keepdims=0), perm=[1, 0])
