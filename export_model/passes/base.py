"""The base classes of passes, and running a list of them."""

from __future__ import annotations

import abc
import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import onnx_ir as ir

from export_model.errors import ExportError, PassFailedError, first_line
from export_model.graph import query as q
from export_model.graph.builder import absent_outputs_kept, begin_edit, end_edit
from export_model.report import Decision

logger = logging.getLogger(__name__)


class Pass(ir.passes.InPlacePass):
    """A named transformation that removes the nodes it leaves unused, and records its choices."""

    name: ClassVar[str]
    required: ClassVar[bool] = False
    """Whether --skip cannot name it: the graph needs it to load, or it is in no `Recipe`."""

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
            raise PassFailedError(
                f"Pass '{self.name}' failed with {type(error).__name__}: {first_line(error)}",
                f"Please report this bug, with the output of -v.{'' if self.required else skip}",
                self.name,
            ) from error
        logger.debug("Pass %s %s", self.name, "changed the graph" if changed else "changed nothing")
        return ir.passes.PassResult(model, changed)

    @abc.abstractmethod
    def run(self, model: ir.Model) -> bool:
        """Edit the model, and say whether anything changed."""

    def chose(self, subject: str, node: ir.Node, form: str, reason: str = "") -> bool:
        """Record that `node` becomes the fused op or the algorithm that `form` names."""
        return self._record(Decision(subject, _place(node), True, form, reason))

    def declined(self, subject: str, node: ir.Node, reason: str) -> bool:
        """Record why `node` stays in standard ops."""
        return self._record(Decision(subject, _place(node), False, "standard ops", reason))

    def _record(self, decision: Decision) -> bool:
        logger.debug("Pass %s: %s", self.name, decision)
        self.decisions.append(decision)
        return decision.applied


class NodePass(Pass):
    """A pass that looks at each node once, in graph order, subgraphs included."""

    def run(self, model: ir.Model) -> bool:
        nodes = list(q.all_nodes(model.graph))
        return sum(node.graph is not None and self.rewrite(node) for node in nodes) > 0

    @abc.abstractmethod
    def rewrite(self, node: ir.Node) -> bool:
        """Rewrite around one node, and say whether anything changed."""


class AlgorithmPass(NodePass):
    """A pass that applies what its target chose for each layer, by node name."""

    def __init__(self, algorithms: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._algorithms = algorithms or {}


def run_passes(model: ir.Model, passes: Sequence[Pass]) -> list[Decision]:
    """Run the passes on `model`, in place, and return what they decided for each layer.

    `ir.passes.Sequential` would wrap our errors, and so hide their remedies and exit statuses.
    """
    for step in passes:
        step(model)
    return [decision for step in passes for decision in step.decisions]


def _place(node: ir.Node) -> str:
    return q.module_of(node) or q.name_of(node)
