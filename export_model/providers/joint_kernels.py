"""One emulation for several providers that sum in fp16, since building each takes long."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.passes.base import Pass
from export_model.providers.kernels import Kernels


class JointKernels(Kernels):
    """Each node errs as much as on any member, so a graph that passes with these passes on all."""

    def __init__(self, members: Sequence[Kernels]) -> None:
        self._members = members
        self._inexact: dict[Kernels, set[ir.Node]] = {}

    def with_seeds(self, count: int) -> list[Kernels]:
        variants = (member.with_seeds(count) for member in self._members)
        return [JointKernels(members) for members in zip(*variants, strict=True)]

    def rounds_intermediates(self, node: ir.Node) -> bool:
        return any(member.rounds_intermediates(node) for member in self._members)

    def inexact_nodes(self, model: ir.Model) -> list[ir.Node]:
        # Recorded now, since a member may look at a node's consumers, which the emulation changes.
        self._inexact = {member: set(member.inexact_nodes(model)) for member in self._members}
        return super().inexact_nodes(model)

    def decompositions(self) -> list[Pass]:
        return [step for member in self._members for step in member.decompositions()]

    def emulate(self, b: Builder, node: ir.Node) -> ir.Value | None:
        """Add up the members' errors. Those of a MatMul or Conv are alike, and count once."""
        members = [member for member, nodes in self._inexact.items() if node in nodes]
        if q.kind(node) in ops.LINEAR_OPS:
            members = [max(members, key=lambda member: member.sums_from_bias)]
        total = None
        for member in members:
            if (result := member.emulate(b, node)) is not None:
                total = result if total is None else b.Add(total, b.Sub(result, node.outputs[0]))
        return total
