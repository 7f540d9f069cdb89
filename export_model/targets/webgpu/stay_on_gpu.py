"""Rewrite bool and int64 work that would fetch a tensor back from the GPU, and wait for it.

    Add(Cast(x) in int64, n)  ->  Cast(Add(Cast(x) in int32, Cast(n)))
    Or(a, b)                  ->  Not(And(Not(a), Not(b)))

It fires only on integers that come from flags, sizes and small constants, as positions do. Those
from the values of the model's inputs may need 64 bits.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, end_edit, replace, typed_like
from export_model.passes.base import Pass

_INT32 = ir.DataType.INT32
_ELEMENTWISE = ops.COMPARISONS | ops.names("Add Clip Concat Max Min Sub Where")
_IN_FIRST_INPUT = ops.VIEWS | ops.names("Cast Expand Gather Split Tile Transpose")
_REWRITTEN_TYPES = (q.BOOL, q.INT64)
_LARGEST = 1 << 24


class StayOnGpu(Pass):
    name = "stay-on-gpu"

    def __init__(self, has_kernel: Callable[[ir.Node], bool]) -> None:
        super().__init__()
        self._has_kernel = has_kernel

    def run(self, model: ir.Model) -> bool:
        self._on_gpu: set[ir.Value] = set()
        self._small: set[ir.Value] = set()
        self._from_inputs = _computed_from_inputs(model)
        changed = _drop_index_checks(model)
        for node in list(model.graph.all_nodes()):
            fetches = not self._has_kernel(node) and self._on_gpu.intersection(q.operands(node))
            results = self._rewritten(node) if fetches else None
            if results is not None or self._gives_small_integers(node):
                self._small.update(results or node.outputs)
            if results is not None:
                for old, new in zip(list(node.outputs), results, strict=True):
                    if node.graph is not None:
                        replace(old, typed_like(new, old))
                self._on_gpu.update(results)
                changed = True
            elif self._has_kernel(node) and q.kind(node) not in ("Shape", "Size"):
                self._on_gpu.update(node.outputs)
        return changed

    def _is_small(self, value: ir.Value) -> bool:
        if value.dtype != q.INT64 or value in self._small:
            return True
        data = q.small_weight(value)
        return data is not None and bool(np.all((data > -_LARGEST) & (data < _LARGEST)))

    def _gives_small_integers(self, node: ir.Node) -> bool:
        if q.kind(node) in ("Shape", "Size"):
            return True
        if q.kind(node) == "Cast" and (source := q.operand(node, 0)).dtype not in _REWRITTEN_TYPES:
            return source not in self._from_inputs
        if q.kind(node) == "Mul":  # safe with a flag for a factor
            flags = (q.behind(each, "Cast").dtype == q.BOOL for each in q.operands(node))
            return any(flags) and all(map(self._is_small, q.operands(node)))
        safe = _ELEMENTWISE | ops.MOVEMENT | ops.names("Abs Cast Div Mod Neg Range")
        inputs = q.operands(node)[:1] if q.kind(node) == "Slice" else q.operands(node)
        return q.kind(node) in safe and all(map(self._is_small, inputs))

    def _rewritten(self, node: ir.Node) -> list[ir.Value] | None:
        b, kind = Builder(node), q.kind(node)
        if kind == "Or":
            return [b.Not(b.And(*map(b.Not, node.inputs)))]
        if kind not in _ELEMENTWISE | _IN_FIRST_INPUT | {"Mul"}:
            return None
        places = range(1) if kind in _IN_FIRST_INPUT else range(kind == "Where", len(node.inputs))
        data = [x for index in places if (x := node.inputs[index]) is not None]
        if data[0].dtype not in _REWRITTEN_TYPES or not self._gives_small_integers(node):
            return None
        if any(x.dtype == q.INT64 and x in self._on_gpu and not q.made_by(x, "Cast") for x in data):
            return None  # narrowing it would itself take the CPU
        inputs = [
            _narrowed(b, value) if index in places and value is not None else value
            for index, value in enumerate(node.inputs)
        ]
        twin = b.node(node.op_type, *inputs, outputs=len(node.outputs), **q.attrs(node))
        return [b.cast(new, old.dtype) for old, new in zip(node.outputs, twin.outputs, strict=True)]


def _drop_index_checks(model: ir.Model) -> bool:
    """A lookup on the GPU does not fail on an index that is out of range, so nothing is gained."""
    checks = [
        node
        for node in model.graph.all_nodes()
        if q.kind(node) == "Where"
        and q.scalar(node.inputs[1]) == ops.OUT_OF_RANGE
        and (test := q.made_by(node.inputs[0], "Less")) is not None
        and (test.inputs[0], q.scalar(test.inputs[1])) == (node.inputs[2], 0)
    ]
    for node in checks:
        replace(node.outputs[0], q.operand(node, 2))
    if checks:
        end_edit(model)
    return bool(checks)


def _computed_from_inputs(model: ir.Model) -> set[ir.Value]:
    """From their values, and not only from their sizes."""
    found = {value for graph in model.graphs() for value in graph.inputs}
    for node in model.graph.all_nodes():
        reads = any(q.subgraphs(node)) or found.intersection(q.operands(node))
        if reads and q.kind(node) not in ("Shape", "Size"):
            found.update(node.outputs)
    return found


def _narrowed(b: Builder, value: ir.Value) -> ir.Value:
    cast = q.made_by(value, "Cast")
    if cast is not None and value.dtype == q.INT64:
        return b.cast(q.operand(cast, 0), _INT32)
    return b.cast(value, _INT32)
