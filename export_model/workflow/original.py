"""The model that an export is made from and compared with: a PyTorch module, or an ONNX file."""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

import onnx_ir as ir

from export_model.progress import Progress
from export_model.samples.arrays import Arrays, Sample
from export_model.samples.conforming import AxisRules


class Original(Protocol):
    name: str
    kind: str
    samples: list[Sample]
    calibration: list[Sample]
    natural_shapes: dict[str, tuple[int, ...]]
    axis_rules: AxisRules
    files: dict[str, str]
    notes: list[str]

    def weight_bytes(self) -> int: ...

    def capture(self, progress: Progress) -> ir.Model:
        """The graph. Its weights stay readable after `release`."""

    def reference(self, sample: Sample) -> Arrays: ...

    def excerpts(self, sample: Sample, names: Collection[str]) -> Arrays:
        """The reference's own values for tensors of the captured graph."""

    def release(self) -> None:
        """Free the model's memory."""
