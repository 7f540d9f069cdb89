"""What a scheme leaves in fp32, and why."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from export_model.errors import InputError
from export_model.graph import query as q


@dataclass(frozen=True)
class Reason:
    kind: str
    text: str
    from_target: bool = False
    """Whether it is a limit of the target, and so says nothing about the layer."""


MERGED = Reason("merged", "saves casts between fp32 neighbours")
_REPAIR = Reason("repair", "rounding here cost the most accuracy")


@dataclass
class PrecisionPlan:
    """All by name. Whatever is not listed takes the scheme's precision, if it can."""

    fp32_nodes: dict[str, Reason] = field(default_factory=dict)
    fp32_tensors: set[str] = field(default_factory=set)
    """Never rounded, be they computed or stored."""
    exact_weight_readers: set[str] = field(default_factory=set)
    """The fp32 nodes whose weights are stored in fp32 too. The others read rounded weights."""

    def keep_nodes(self, nodes: Iterable[ir.Node | None], reason: Reason) -> None:
        """A node keeps the first reason that it is given."""
        for node in nodes:
            if node is not None:
                self.fp32_nodes.setdefault(q.name_of(node), reason)

    def keep_tensor(self, value: ir.Value, reason: Reason) -> None:
        """Its producer and its readers stay in fp32 with it."""
        self.fp32_tensors.add(q.name_of(value))
        self.keep_nodes([value.producer(), *q.readers(value)], reason)

    def pin(self, model: ir.Model, patterns: Sequence[str]) -> None:
        """Apply --keep-fp32."""
        for pattern in patterns:
            nodes = pinned_by(pattern, model.graph.all_nodes())
            if not nodes:
                candidates = filter(uses_floats, model.graph.all_nodes())
                examples = list(dict.fromkeys(q.module_of(n) or q.name_of(n) for n in candidates))
                raise InputError(
                    f"--keep-fp32 '{pattern}' matches no module path or node name.",
                    f"They look like: {', '.join(examples[:: len(examples) // 4 + 1])}.",
                )
            self.keep_nodes(nodes, Reason("pinned", f"matches --keep-fp32 '{pattern}'"))
            self.exact_weight_readers.update(map(q.name_of, nodes))

    def promote(self, model: ir.Model, tensors: Collection[str]) -> None:
        """Keep the tensors that repair chose."""
        for value in q.all_values(model):
            if value.name in tensors:
                self.keep_tensor(value, _REPAIR)


def uses_floats(node: ir.Node) -> bool:
    if q.kind(node) in ("Shape", "Size"):
        return False
    return any(value.dtype == q.FLOAT for value in (*q.operands(node), *node.outputs))


def pinned_by(pattern: str, nodes: Iterable[ir.Node]) -> list[ir.Node]:
    return [
        n
        for n in nodes
        if uses_floats(n)
        and (re.search(pattern, q.module_of(n)) or re.search(pattern, q.name_of(n)))
    ]
