"""Where a graph runs: one of onnxruntime's execution providers, or another runtime."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from export_model.providers.kernels import Kernels

if TYPE_CHECKING:
    from export_model.passes.base import Pass


ProviderList = list[tuple[str, dict[str, str]]]
ONNXRUNTIME = "onnxruntime"


class Session(Protocol):
    """What another runtime's session shares with onnxruntime's, and how it runs the graph."""

    left_on_cpu: list[str]
    """The nodes that onnxruntime's CPU provider computes for it."""
    bf16: str
    """How it runs the graph's bf16 layers, as in `Check.bf16`."""

    def get_inputs(self) -> Sequence[Any]: ...

    def get_outputs(self) -> Sequence[Any]: ...

    def run(
        self,
        output_names: Sequence[str] | None,
        inputs: Mapping[str, np.ndarray],
        /,
        shared: bool = False,
    ) -> list[np.ndarray]:
        """With `shared`, it copies neither inputs nor outputs, as onnxruntime never does."""


class GraphicsAdapter(NamedTuple):
    name: str
    is_software: bool
    """Whether it is a driver that computes on the CPU."""


@dataclass(frozen=True)
class Provider:
    """An execution provider. A subclass overrides what differs from these defaults."""

    name: str

    title: ClassVar[str]
    """Its name in a sentence."""
    runtime: ClassVar[str] = ONNXRUNTIME
    """The library that runs its graphs. A provider with another one overrides `open`."""
    onnxruntime_name: ClassVar[str]
    is_host: ClassVar[bool] = False
    """Whether it is the CPU provider: always there, and running the nodes that others refuse."""
    is_opt_in: ClassVar[bool] = False
    """Whether it is used only if --provider or the target names it. Then it must be installed."""
    needs: ClassVar[str] = ""
    """What a machine must have for it, as a phrase that follows "it needs"."""
    remedy: ClassVar[str] = ""
    """What to do where it cannot run."""
    disabled_optimizers: ClassVar[Sequence[str]] = ()
    device: ClassVar[str | None] = None
    """onnxruntime's name for its memory, if inputs and outputs are to be bound there."""
    why_no_int8: ClassVar[str | None] = "it has no kernels for integer convolutions and MatMuls"
    """Why it cannot run an int8 export, or None if it can."""
    why_no_int4: ClassVar[str | None] = None
    """Why it cannot run MatMulNBits, or None if it can."""
    has_bf16_kernels: ClassVar[bool] = False
    """Whether it has them on any processor."""
    has_fp32_group_query_attention: ClassVar[bool] = False
    """Whether it has that kernel in fp32, as the CPU provider does."""

    @property
    def kernels(self) -> Kernels:
        return Kernels()

    def why_missing(self) -> str | None:
        """Return what this machine lacks for it, without opening a session, or None."""
        if self.onnxruntime_name in ort.get_available_providers():
            return None
        return f"this onnxruntime has no {self.title} provider (it needs {self.needs})"

    def plugin_library(self) -> str | None:
        """Return the path of its library, if onnxruntime comes without it."""
        return None

    def adapter(self) -> GraphicsAdapter | None:
        """Return the device that it computes on, if that is known."""
        return None

    def has_bf16_instructions(self) -> bool:
        """Tell whether this machine can run its bf16 kernels."""
        return False

    def settings(self, model: ir.Model) -> dict[str, str]:
        """Return its runtime's options for this graph."""
        return {}

    def attach(self, options: ort.SessionOptions, settings: dict[str, str]) -> ProviderList | None:
        """Prepare a session's options for it, and return the session's `providers` argument."""
        return [(self.onnxruntime_name, settings)]

    def open(self, model: ir.Model, path: Path | None, options: ort.SessionOptions) -> Session:
        """Open a session in another `runtime`, with the threads and the profiling of `options`.

        `path` is the file that `model` was read from, if there is one.
        """
        raise NotImplementedError

    def profile(self, session: Any) -> list[tuple[str, float]]:
        """Return the op and the seconds of each kernel in a profiled session's last run."""
        events = json.loads(Path(session.end_profiling()).read_bytes())
        start = max(event["ts"] for event in events if event["name"] == "model_run")
        ran = (x for x in events if x["name"].endswith("_kernel_time") and x["ts"] >= start)
        kernels = ((event["args"]["op_name"], event["dur"] / 1e6) for event in ran)
        # The nodes inside control flow are listed too, and would count twice.
        return [(op, seconds) for op, seconds in kernels if op not in ("If", "Loop", "Scan")]

    def known_fault(self, model: ir.Model) -> str | None:
        """Return why it is known to fail or to give wrong results on this graph, or None."""
        return None

    def is_exclusive_op(self, node: ir.Node) -> bool:
        """Tell whether it has a kernel for the node, and the CPU has none."""
        return False

    def expansions(self) -> list[Pass]:
        """Return the passes that lower those ops to standard ones, so that a CPU can run them."""
        return []

    def obstacles(self, model: ir.Model) -> Iterable[tuple[ir.Node, str]]:
        """Yield each node that runs, with the reason that it would stay on the CPU, or ""."""
        return ((node, "") for node in model.graph.all_nodes())

    def partition_obstacle(self, nodes: Sequence[ir.Node]) -> str:
        """Return why it would refuse a partition of nodes that it accepts one by one, or ""."""
        return ""

    def refresh_metadata(self, model: ir.Model, weights: Path) -> None:
        """Update whatever it reads from a saved graph's metadata, whichever the target was."""
