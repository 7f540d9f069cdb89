"""Where a graph runs: one of onnxruntime's execution providers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import onnx_ir as ir
import onnxruntime as ort

from export_model.passes.base import Pass
from export_model.providers.kernels import Kernels


class GraphicsAdapter(NamedTuple):
    name: str
    is_software: bool
    """Whether it is a driver that computes on the CPU."""


@dataclass(frozen=True)
class Provider:
    name: str

    title: ClassVar[str]
    """Its name in a sentence."""
    onnxruntime_name: ClassVar[str]
    is_host: ClassVar[bool] = False
    """Whether it is the CPU provider: always there, and given whatever another one refuses."""
    needs: ClassVar[str] = ""
    """What a machine must have for it, as a phrase that follows "it needs"."""
    remedy: ClassVar[str] = ""
    """What to do where it cannot run."""
    disabled_optimizers: ClassVar[Sequence[str]] = ()
    device: ClassVar[str | None] = None
    """onnxruntime's name for its memory, if inputs and outputs are to be bound there."""
    why_no_int8: ClassVar[str | None] = "it has no kernels for integer convolutions and products"
    """None if it runs those of an int8 export."""
    why_no_int4: ClassVar[str | None] = None
    """None if it has products on weights that are stored in blocks."""

    @property
    def kernels(self) -> Kernels:
        return Kernels()

    def why_missing(self) -> str | None:
        """What is known to be lacking here, before any session is tried."""
        if self.onnxruntime_name in ort.get_available_providers():
            return None
        return f"this onnxruntime has no {self.title} provider (it needs {self.needs})"

    def adapter(self) -> GraphicsAdapter | None:
        """What it computes on, if it can tell."""
        return None

    def settings(self, model: ir.Model) -> dict[str, str]:
        """onnxruntime's provider options for this graph."""
        return {}

    def attach(self, options: ort.SessionOptions, settings: dict[str, str]) -> list[Any] | None:
        """Ready a session to open on it. Gives the `providers` argument of that session."""
        return [(self.onnxruntime_name, settings)]

    def known_fault(self, model: ir.Model) -> str | None:
        """Why it may run this graph without an error, and give a wrong result."""
        return None

    def is_own_op(self, node: ir.Node) -> bool:
        """Whether it has a kernel for the node, and the CPU has none."""
        return False

    def expansions(self) -> list[Pass]:
        """Passes that write its own ops in standard ones, so that any CPU can check them."""
        return []

    def obstacles(self, model: ir.Model) -> Iterable[tuple[ir.Node, str]]:
        """Each node that runs, with the reason that it would stay on the CPU, or ""."""
        return ((node, "") for node in model.graph.all_nodes())

    def partition_obstacle(self, nodes: Sequence[ir.Node]) -> str:
        """Why it would give back a partition of nodes that it accepts one by one, or ""."""
        return ""

    def refresh_metadata(self, model: ir.Model, weights: Path) -> None:
        """Update whatever it reads from a saved graph's metadata, whichever the target was."""
