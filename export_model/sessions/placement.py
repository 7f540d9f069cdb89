"""Which nodes a provider really took."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from export_model.graph import ops
from export_model.sessions.opening import Session
from export_model.targets.provider import Provider

_PRODUCTS = ops.HEAVY | ops.names("Attention FusedConv FusedMatMul MultiHeadAttention NhwcConv")
_NO_WORK = ops.MOVEMENT | ops.names("Cast Constant MemcpyFromHost MemcpyToHost Shape Size")


@dataclass
class Placement:
    taken: dict[str, int]
    """How many nodes of each op the provider took."""
    left_on_cpu: list[str]
    idle: bool
    """Whether it took none of the graph's products or, if there are none, of its arithmetic."""


def find_placement(session: Session, provider: Provider) -> Placement:
    taken: Counter[str] = Counter()
    left = []
    for part in session.get_provider_graph_assignment_info():
        if part.ep_name == provider.onnxruntime_name:
            taken.update(node.op_type for node in part.get_nodes())
        else:
            left += [(node.name, node.op_type) for node in part.get_nodes()]
    present = {*taken, *(op for _, op in left)}
    real_work = present & _PRODUCTS or present - _NO_WORK or present
    return Placement(
        dict(taken.most_common()),
        [f"{name} ({op})" for name, op in left],
        idle=not provider.is_host and real_work.isdisjoint(taken),
    )
