"""How a provider's kernels round their intermediate results."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import onnx_ir as ir

from export_model.graph import query as q

if TYPE_CHECKING:
    from export_model.graph.builder import Builder
    from export_model.passes.base import Pass

USE_TF32 = "export_model.use_tf32"
"""A model's metadata: "0" if its fp32 layers need all their digits."""
_DROPPED_BITS = 13


def rounded(b: Builder, value: ir.Value) -> ir.Value:
    """Round each element of an fp32 tensor to the nearest fp16 number."""
    return b.Cast(b.Cast(value, to=int(q.FLOAT16)), to=int(q.FLOAT))


def in_tf32(b: Builder, value: ir.Value) -> ir.Value:
    """Round to TF32 by Veltkamp's splitting, whose three roundings clear the low bits."""
    scaled = b.Mul(value, 2.0**_DROPPED_BITS + 1)
    return b.Sub(scaled, b.Sub(scaled, value))


class Kernels:
    """A model of a provider's kernels. By default they compute in fp32, and round only results."""

    sums_in_fp16: ClassVar[bool] = False
    sums_from_bias: ClassVar[bool] = False
    """Whether a linear layer's running sum starts from its bias, so a large bias costs digits."""
    margin_db: ClassVar[float] = 0
    """How far above a threshold the emulation must be, since a real run scatters around it."""

    def with_seeds(self, count: int) -> list[Kernels]:
        """Return up to `count` copies with different seeds, whose errors are independent."""
        return [self]

    def inexact_nodes(self, model: ir.Model) -> list[ir.Node]:
        """Return the nodes of a mixed-precision graph whose kernels round intermediate results."""
        in_fp16 = (node for node in model.graph.all_nodes() if node.outputs[0].dtype == q.FLOAT16)
        return list(filter(self.rounds_intermediates, in_fp16))

    def keeps_tf32_on(self, model: ir.Model) -> bool:
        """Tell whether a layer of this graph would run in TF32 after its promotion to fp32."""
        return False

    def rounds_intermediates(self, node: ir.Node) -> bool:
        """Tell whether the node's fp16 kernel rounds intermediate results."""
        return False

    def unmodelled(self, node: ir.Node) -> bool:
        """Tell whether the node's fp16 kernel rounds in a way that we cannot emulate."""
        return False

    def decompositions(self) -> list[Pass]:
        """Return the passes that decompose fused ops into the steps after which they round."""
        return []

    def emulate(self, b: Builder, node: ir.Node) -> ir.Value | None:
        """Emit fp32 ops that compute the kernel's result, before its last rounding.

        The node has fp32 inputs and an exact fp32 result. Returns None if it is `unmodelled`.
        """
        return None

    def hazard(self, node: ir.Node) -> tuple[str, str] | None:
        """Return a category and a reason if the node is unsafe in fp16, whatever samples show."""
        return None

    def largest_running_sum(self, b: Builder, node: ir.Node) -> ir.Value | None:
        """Emit a bound on the sums that this fp32 node's kernel would hold in fp16."""
        return None
