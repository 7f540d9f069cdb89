"""Which nodes a provider really took."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from export_model.graph import ops
from export_model.providers.provider import Provider
from export_model.providers.sessions import Session

_PRODUCTS = (
    ops.HEAVY
    | ops.names("Attention FusedConv FusedMatMul MultiHeadAttention NhwcConv")
    | ops.names("GroupQueryAttention MatMulNBits")
    | {kind.rpartition(".")[2] for kind in ops.INTEGER_PRODUCTS}
)
_NO_WORK = ops.MOVEMENT | ops.names("Cast Constant MemcpyFromHost MemcpyToHost Shape Size")


@dataclass
class Placement:
    taken: dict[str, int]
    """How many nodes of each op the provider took."""
    left_on_cpu: list[str]
    work: int
    """The graph's products or, if it has none, its other arithmetic nodes."""
    work_taken: int

    @property
    def fault(self) -> str:
        """Why a result cannot count as this provider's; empty if it can."""
        if self.work and not self.work_taken:
            return "it took no real work, so the results came from the CPU"
        if 2 * self.work_taken < self.work:
            return (
                f"it took only {self.work_taken} of the {self.work} nodes that do the real work, "
                "and left the rest on the CPU"
            )
        return ""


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
    work_taken = sum(taken[op] for op in real_work)
    return Placement(
        dict(taken.most_common()),
        [f"{name} ({op})" for name, op in left],
        work=work_taken + sum(op in real_work for _, op in left),
        work_taken=work_taken,
    )
