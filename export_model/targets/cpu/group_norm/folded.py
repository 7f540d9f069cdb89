"""Fold the scales and shifts before a channels-last group norm into its statistics.

    GroupNorm(Dequantize(x) * scales + bias + time)  ->  Cast(x) * scale + shift

It does not fire where something else reads the tensors between, nor on a tensor so small that the
added ops on its statistics cost more than is saved.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph.builder import Builder, replace
from export_model.passes.base import AlgorithmPass
from export_model.targets.cpu.group_norm.choice import norm_algorithm
from export_model.targets.cpu.group_norm.decomposition import NormSource


class FoldIntoGroupNorms(AlgorithmPass):
    name = "fold-into-group-norm"

    def rewrite(self, node: ir.Node) -> bool:
        if norm_algorithm(self._algorithms, node) is None:
            return False
        source, b = NormSource.of(node), Builder(node)
        if not source.steps:
            return False
        x = source.widened(b, source.raw)
        scale, shift = source.factors(b, *source.row_statistics(b, x))
        replace(node.outputs[0], b.Add(b.Mul(x, scale), shift))
        return True
