"""Simplify the target that TorchScript's exporter computes for each Expand.

    Where(Equal(sizes, -1), 1, sizes)  ->  sizes, with each constant -1 made 1

Shape inference cannot see through that test, and would lose every axis name after it. It does not
fire unless each size is a constant or comes from a Shape, and so cannot be -1 at run time.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.graph.ops import VIEWS
from export_model.passes.base import NodePass


def _filled_with(value: ir.Value | None) -> float | None:
    if (mul := q.made_by(value, "Mul")) is not None:
        left, right = map(_filled_with, mul.inputs)
        return None if left is None or right is None else left * right
    fill = q.made_by(value, "ConstantOfShape")
    tensor = None if fill is None else q.attr(fill, "value")
    data = q.constant(value) if tensor is None else tensor.numpy()
    return float(data.flat[0]) if data is not None and len(np.unique(data)) == 1 else None


class SimplifyExpandTargets(NodePass):
    name = "expand-targets"
    required = True

    def rewrite(self, node: ir.Node) -> bool:
        choice = q.made_by(node.inputs[1], "Where") if q.kind(node) == "Expand" else None
        test = q.made_by(choice.inputs[0], "Equal") if choice is not None else None
        if choice is None or test is None or test.inputs[0] is not choice.inputs[2]:
            return False
        if (_filled_with(test.inputs[1]), _filled_with(choice.inputs[1])) != (-1, 1):
            return False
        sizes = q.operand(choice, 2)
        joined = q.made_by(q.behind(sizes, "Reshape"), "Concat")
        parts: list[ir.Value | np.ndarray] = []
        for part in q.operands(joined) if joined is not None else [sizes]:
            source = q.behind(part, "Gather", "Slice", *VIEWS)
            data = q.constant(q.behind(part, *VIEWS))
            if data is None and q.made_by(source, "Shape") is None:
                return False
            parts.append(part if data is None else np.abs(data).reshape(-1))
        node.replace_input_with(1, Builder(node).Concat(*parts, axis=0))
        return True
