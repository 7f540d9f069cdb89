"""Everything that capture and validation need to know about a PyTorch model."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from export_model.samples import Arrays, Sample

Tensors = dict[str, torch.Tensor]
T = TypeVar("T")


class OnDemand(Generic[T]):
    """Something large that is loaded when needed, and can be let go of in between."""

    def __init__(self, load: Callable[[], T]) -> None:
        self._load = functools.cache(load)

    def get(self) -> T:
        return self._load()

    def release(self) -> None:
        self._load.cache_clear()
        gc.collect()


@dataclass
class Spec:
    name: str
    """For the report. It holds no local path."""
    kind: str
    module: OnDemand[Any]
    call: Callable[[Any, Tensors], Tensors]
    """Runs the module on named inputs, and names its outputs."""
    example: Arrays
    """What the model is traced on."""
    dynamic: dict[str, dict[int, Any]]
    """For each input, its dynamic axes: a name of ours or a `torch.export.Dim`."""
    natural_shapes: dict[str, tuple[int, ...]]
    samples: list[Sample]
    calibration: list[Sample]
    output_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    multiples: dict[str, int] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    """Text files that go beside the model."""
    notes: list[str] = field(default_factory=list)
    architecture: str | None = None
    """Text that, with the shapes, fixes the graph. None where the code is not a library's."""
