"""Everything that capture and validation need to know about a PyTorch model."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch

from export_model.data.dataset import Dataset
from export_model.report import Port, Source
from export_model.shapes.arrays import Arrays
from export_model.shapes.input_checks import AxisRules

Tensors = dict[str, torch.Tensor]


def label_of(dim: Any) -> str:
    """The name of a dynamic axis. It is empty for a hint such as `Dim.AUTO`."""
    return dim if isinstance(dim, str) else getattr(dim, "__name__", "")


class LazyModule:
    """A module that is loaded when needed, and can be let go of in between."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load, self._module = load, None

    def get(self) -> Any:
        if self._module is None:
            self._module = self._load()
        return self._module

    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.get().parameters())

    def release(self) -> None:
        # Tracing leaves cycles that hold the weights. Collecting them takes a second or more.
        large = self._module is not None and self.weight_bytes() > 1 << 26
        self._module = None
        if large:
            gc.collect()


@dataclass
class CaptureSpec:
    name: str
    """For the report. It holds no local path."""
    kind: str
    module: LazyModule
    call: Callable[[Any, Tensors], Tensors]
    """Runs the module on named inputs, and names its outputs."""
    example: Arrays
    """What the model is traced on."""
    dynamic: dict[str, dict[int, Any]]
    """For each input, its dynamic axes: a name of ours or a `torch.export.Dim`."""
    dataset: Dataset
    output_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    axis_rules: AxisRules = field(default_factory=dict)
    files: dict[str, str | bytes] = field(default_factory=dict)
    """Files that go beside the model."""
    graph_files: Callable[[ir.Model], dict[str, str]] = lambda final: {}
    """Gives those that describe the finished graph."""
    provenance: Source | None = None
    is_users_code: bool = False
    """Whether the user wrote the module, and not a library that we know."""
    architecture: str | None = None
    """Text that, with the shapes, determines the graph. Without it, the graph is not cached."""
    conditions: list[str] = field(default_factory=list)
    """On the axes' sizes, outside which the model itself is not known to be right."""
    ports: list[Port] = field(default_factory=list)
    """The inputs that a family's graph will have."""
    translations: dict[Any, Callable[..., Any]] = field(default_factory=dict)
    """The user's own, by op."""
    export_branches: bool = False
    """Whether the user's code is told that it is being exported."""
