"""How a provider's kernels round on the inside."""

from __future__ import annotations

from typing import ClassVar

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.passes.base import Pass


def rounded(b: Builder, value: ir.Value) -> ir.Value:
    """An fp32 tensor, with each element rounded to the nearest fp16 number."""
    return b.Cast(b.Cast(value, to=int(q.FLOAT16)), to=int(q.FLOAT))


class Kernels:
    """The defaults describe kernels that compute in fp32, and round only their result."""

    sums_in_fp16: ClassVar[bool] = False
    sums_from_bias: ClassVar[bool] = False
    """Whether a product's running sum starts from its bias, whose size then costs it digits."""
    margin_db: ClassVar[float] = 0
    """How far above a threshold the emulation must be, since a real run scatters around it."""

    def draws(self, count: int) -> list[Kernels]:
        """Up to `count` of these kernels, whose estimated errors are independent of each other."""
        return [self]

    def rounding_inside(self, model: ir.Model) -> list[ir.Node]:
        """The nodes of a mixed-precision graph for which the defaults do not hold."""
        return [
            node
            for node in model.graph.all_nodes()
            if node.outputs[0].dtype == q.FLOAT16 and self.rounds_inside(node)
        ]

    def rounds_inside(self, node: ir.Node) -> bool:
        """Whether the node would be one of those, if it were fp16."""
        return False

    def unmodelled(self, node: ir.Node) -> bool:
        """Whether the node's fp16 kernel rounds on the inside in a way that we cannot emulate."""
        return False

    def unfusing(self) -> list[Pass]:
        """Passes that write fused ops as the steps after which their kernels round."""
        return []

    def emulate(self, b: Builder, node: ir.Node) -> ir.Value | None:
        """What the kernel gives before its last rounding, in fp32 ops that follow the node.

        The node has fp32 inputs and an exact fp32 result. None if it is `unmodelled`.
        """
        return None

    def hazard(self, node: ir.Node) -> tuple[str, str] | None:
        """Why the node is unsafe in fp16 whatever the samples show: a word, and a sentence."""
        return None

    def largest_running_sum(self, b: Builder, node: ir.Node) -> ir.Value | None:
        """For an fp32 node, a bound on the sums that its kernel would hold in fp16."""
        return None
