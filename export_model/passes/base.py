"""What all passes share."""

from __future__ import annotations

import abc
from typing import ClassVar

import onnx_ir as ir

from export_model.errors import ExportError, first_line
from export_model.graph import query as q
from export_model.graph.builder import absent_outputs_kept, begin_edit, end_edit
from export_model.report import Decision


class Pass(ir.passes.InPlacePass):
    """A named transformation that tidies up after itself and records its choices."""

    name: ClassVar[str]
    required: ClassVar[bool] = False
    """Whether the graph would not load without it, so that it cannot be skipped."""

    def __init__(self) -> None:
        super().__init__()
        self.decisions: list[Decision] = []

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        try:
            begin_edit(model)
            with absent_outputs_kept(model):
                changed = self.run(model)
            if changed:
                end_edit(model)
        except (ExportError, MemoryError, OSError):
            raise
        except Exception as error:
            skip = f" To go on without the pass, try --skip {self.name}."
            raise ExportError(
                f"Pass '{self.name}' failed with {type(error).__name__}: {first_line(error)}",
                f"Please report this bug, with the output of -v.{'' if self.required else skip}",
            ) from error
        return ir.passes.PassResult(model, changed)

    @abc.abstractmethod
    def run(self, model: ir.Model) -> bool:
        """Edit the model, and say whether anything changed."""

    def chose(self, subject: str, node: ir.Node, form: str, reason: str = "") -> bool:
        """Record that `node` takes a faster form."""
        self.decisions.append(Decision(subject, _place(node), True, form, reason))
        return True

    def declined(self, subject: str, node: ir.Node, reason: str) -> bool:
        """Record why `node` stays in standard ops."""
        self.decisions.append(Decision(subject, _place(node), False, "standard ops", reason))
        return False


class NodePass(Pass):
    """A pass that looks at each node once, in graph order, subgraphs included."""

    def run(self, model: ir.Model) -> bool:
        nodes = list(model.graph.all_nodes())
        return sum(node.graph is not None and self.rewrite(node) for node in nodes) > 0

    @abc.abstractmethod
    def rewrite(self, node: ir.Node) -> bool:
        """Rewrite around one node, and say whether anything changed."""


def _place(node: ir.Node) -> str:
    return q.module_of(node) or q.name_of(node)
