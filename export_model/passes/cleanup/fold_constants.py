"""Evaluate small constant expressions and fill in shapes, with onnxscript's folder.

onnxscript's default rewrite rules are left out on purpose: they match 0 and 1 with a tolerance, and
so delete `+ 1e-12` and `* 1.000005`. Weights are left to `FoldWeights`, which does not read them.
"""

from __future__ import annotations

import math

import onnx_ir as ir
from onnx_ir.passes import common

from export_model.graph import query as q
from export_model.graph.analysis.randomness import is_random
from export_model.passes.base import Pass

LARGEST_INPUT = 8192
"""A weight of more elements is not read, and so not folded here."""
LARGEST_RESULT = 1 << 16


def widens_weight(node: ir.Node) -> bool:
    """Whether the node lets a weight be stored in fewer bytes than it is used in."""
    if q.kind(node) not in ("Cast", "BitShift") or (tensor := q.stored(node.inputs[0])) is None:
        return False
    return tensor.size > q.SMALL_CONSTANT and (
        node.op_type == "BitShift"
        or ir.DataType(q.attr(node, "to")).bitwidth > tensor.dtype.bitwidth
    )


def _has_strings(node: ir.Node) -> bool:
    is_cast = q.attr(node, "to") == ir.DataType.STRING
    tensors = filter(None, map(q.stored, node.inputs))
    return is_cast or any(tensor.dtype == ir.DataType.STRING for tensor in tensors)


class FoldConstants(Pass):
    name = "fold-constants"

    def __init__(self, largest: int = LARGEST_RESULT) -> None:
        """`largest` bounds the elements of a result that is bigger than its inputs."""
        super().__init__()
        self._largest = largest

    def run(self, model: ir.Model) -> bool:
        from onnxscript import optimizer  # not in the runtime-only install

        folded = optimizer.fold_constants(
            model,
            onnx_shape_inference=True,
            output_size_limit=self._largest,
            should_fold=self._should_fold,
        )
        lift = common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)
        lifted = lift(model)
        for node in model.graph.all_nodes():
            node.metadata_props.pop(optimizer.FOLDED_FROM_KEY, None)
        for value in q.all_values(model):
            value.metadata_props.pop(optimizer.FOLDED_FROM_KEY, None)
        return folded.modified or lifted.modified

    def _should_fold(self, node: ir.Node) -> bool:
        if node.domain or is_random(node) or node.op_type.endswith("QuantizeLinear"):
            return False
        if node.op_type == "DequantizeLinear" or widens_weight(node):
            return False
        if _has_strings(node):  # the folder's tensors of them cannot be saved
            return False
        if math.prod(q.static_shape(node.outputs[0]) or ()) > self._largest:
            return False
        tensors = [q.stored(value) for value in q.operands(node)]
        # What was computed here is in memory already, and so is safe to read at any size.
        return all(
            t is not None and (t.size <= LARGEST_INPUT or type(t) is ir.Tensor) for t in tensors
        )
