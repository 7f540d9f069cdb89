"""Everything that capture and validation need to know about a PyTorch model."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from export_model.data.dataset import Dataset
from export_model.exporters.mapped_weights import stored_bytes
from export_model.graph.analysis.prequantized import QuantizedMatrix
from export_model.report import Port, Source
from export_model.shapes.arrays import Arrays
from export_model.shapes.input_checks import AxisRules

Tensors = dict[str, torch.Tensor]
DynamicAxes = dict[str, dict[int, Any]]
"""For each input, its dynamic axes by index. Each is a name or a `torch.export.Dim`."""


def label_of(dim: object) -> str:
    """Return the name of a dynamic axis, which is empty for a hint such as `Dim.AUTO`."""
    return dim if isinstance(dim, str) else getattr(dim, "__name__", "")


def shapes_with(
    arrays: Mapping[str, np.ndarray], dynamic: DynamicAxes, new_size: Callable[[object, int], int]
) -> dict[str, tuple[int, ...]]:
    """Return the arrays' shapes, with `new_size(dim, size)` as the size of each dynamic axis."""
    return {
        name: tuple(
            new_size(dynamic[name][axis], size) if axis in dynamic.get(name, {}) else size
            for axis, size in enumerate(array.shape)
        )
        for name, array in arrays.items()
    }


class LazyModule:
    """A module that is loaded when it is needed, and can be released in between to save memory."""

    def __init__(self, load: Callable[[], torch.nn.Module]) -> None:
        self._load = load
        self._module: torch.nn.Module | None = None

    def get(self) -> Any:
        if self._module is None:
            self._module = self._load()
        return self._module

    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.get().parameters())

    def stored_weight_bytes(self) -> int:
        return sum(map(stored_bytes, self.get().parameters()))

    def release(self) -> None:
        # Tracing leaves cycles that hold the weights. Collecting them takes a second or more.
        large = self._module is not None and self.weight_bytes() > 1 << 26
        self._module = None
        if large:
            gc.collect()


@dataclass
class CaptureSpec:
    """A PyTorch module, how to call it, what to trace it on, and its samples."""

    name: str
    """The model's name in the report. It holds no local path."""
    kind: str
    module: LazyModule
    call: Callable[[Any, Tensors], Tensors]
    """Runs the module on named inputs, and names its outputs."""
    example: Arrays
    """The inputs that the model is traced on."""
    dynamic: DynamicAxes
    dataset: Dataset
    output_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    axis_rules: AxisRules = field(default_factory=dict)
    files: dict[str, str | bytes] = field(default_factory=dict)
    """Files that go beside the model."""
    graph_files: Callable[[ir.Model], dict[str, str]] = lambda final: {}
    """Returns further such files, which describe the finished graph."""
    provenance: Source | None = None
    sha256: str | None = None
    """The hash of a checkpoint's weights."""
    quantized_matrices: Sequence[QuantizedMatrix] = ()
    """The matrices that its checkpoint stores quantized. The module has them dequantized."""
    is_users_code: bool = False
    """Whether the user wrote the module, and not a library that we know."""
    architecture: str | None = None
    """Text that, with the shapes, determines the graph. Without it, the graph is not cached."""
    conditions: list[str] = field(default_factory=list)
    """Conditions on the axes, outside which the model itself is not known to be right."""
    ports: list[Port] = field(default_factory=list)
    """The inputs that the graph will have. Only library models set them."""
    translations: dict[Any, Callable[..., Any]] = field(default_factory=dict)
    """The user's own translations, by op overload."""
    export_branches: bool = False
    """Whether `torch.onnx.is_in_onnx_export()` and similar flags are True in the user's code."""
