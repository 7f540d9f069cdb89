"""A precision plan: what stays in fp32 and why, and how the other layers are quantized."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from export_model.errors import InputError
from export_model.graph import query as q


@dataclass(frozen=True)
class Reason:
    """Why a node stays in fp32."""

    kind: str
    text: str
    from_target: bool = False
    """Whether it is a limit of the target, and so says nothing about the layer."""


MERGED = Reason("merged", "saves casts between fp32 neighbours")
_REPAIR = Reason("repair", "rounding here cost the most accuracy")


@dataclass
class PrecisionPlan:
    """Plain data, by node and tensor name. What is not listed takes the scheme's precision."""

    fp32_nodes: dict[str, Reason] = field(default_factory=dict)
    fp32_tensors: set[str] = field(default_factory=set)
    """The activations and weights that are never rounded."""
    exact_weight_readers: set[str] = field(default_factory=set)
    """The fp32 nodes whose weights are stored in fp32 too. The others read rounded weights."""
    allows_tf32: bool = True
    """Whether CUDA may round the operands of the layers that stay in fp32."""
    configs: dict[str, str] = field(default_factory=dict)
    """For each node of a quantized graph that reads weights, the name of its config."""

    def keep_nodes(self, nodes: Iterable[ir.Node | None], reason: Reason) -> None:
        """Keep nodes in fp32. A node that is already kept keeps its first reason."""
        for node in nodes:
            if node is not None:
                self.fp32_nodes.setdefault(q.name_of(node), reason)

    def keep_tensor(self, value: ir.Value, reason: Reason) -> None:
        """Keep a tensor in fp32, with its producer and its readers."""
        self.fp32_tensors.add(q.name_of(value))
        self.keep_nodes([value.producer(), *q.readers(value)], reason)

    def pin(self, model: ir.Model, patterns: Sequence[str]) -> None:
        """Keep the nodes that match the patterns of --keep-fp32, and their weights."""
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
    """Return the float nodes whose module path or name matches a --keep-fp32 pattern."""
    search = re.compile(pattern).search
    return [n for n in filter(uses_floats, nodes) if search(q.module_of(n)) or search(q.name_of(n))]
