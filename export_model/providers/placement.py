"""Which nodes of a session onnxruntime assigned to its provider, and which to the CPU."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import onnxruntime as ort

from export_model.graph import ops
from export_model.providers.provider import ONNXRUNTIME, Provider

_HEAVY_OPS = (
    ops.HEAVY
    | ops.names("Attention FusedConv FusedMatMul MultiHeadAttention NhwcConv")
    | ops.names("GroupQueryAttention MatMulNBits")
    | {kind.rpartition(".")[2] for kind in ops.INTEGER_LINEAR_OPS}
)
_DATA_MOVEMENT = ops.MOVEMENT | ops.names("Cast Constant MemcpyFromHost MemcpyToHost Shape Size")


@dataclass
class Placement:
    taken: dict[str, int]
    """How many nodes of each op the provider took."""
    left_on_cpu: list[str]
    compute_nodes: int
    """How many MatMuls, convolutions and attentions there are, or else other arithmetic nodes."""
    compute_nodes_taken: int
    bf16: str = ""
    """How a runtime with bf16 kernels runs the graph's bf16 layers, as in `Check.bf16`."""

    @property
    def fault(self) -> str:
        """Why a result does not count as this provider's, or "" if it does."""
        if self.compute_nodes and not self.compute_nodes_taken:
            return "it took no real work, so the results came from the CPU"
        if 2 * self.compute_nodes_taken < self.compute_nodes:
            share = f"{self.compute_nodes_taken} of the {self.compute_nodes} nodes"
            return f"it took only {share} that do the real work, and left the rest on the CPU"
        return ""


def find_placement(session: ort.InferenceSession, provider: Provider) -> Placement:
    if provider.runtime != ONNXRUNTIME:  # it takes every layer, or does not load the graph
        return Placement({}, session.left_on_cpu, 0, 0, session.bf16)
    taken: Counter[str] = Counter()
    left = []
    for part in session.get_provider_graph_assignment_info():
        if part.ep_name == provider.onnxruntime_name:
            taken.update(node.op_type for node in part.get_nodes())
        else:
            left += [(node.name, node.op_type) for node in part.get_nodes()]
    present = {*taken, *(op for _, op in left)}
    compute_ops = present & _HEAVY_OPS or present - _DATA_MOVEMENT or present
    compute_nodes_taken = sum(taken[op] for op in compute_ops)
    return Placement(
        dict(taken.most_common()),
        [f"{name} ({op})" for name, op in left],
        compute_nodes=compute_nodes_taken + sum(op in compute_ops for _, op in left),
        compute_nodes_taken=compute_nodes_taken,
    )
