"""The model that an export is made from and compared with: a PyTorch module, or an ONNX file."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import onnx_ir as ir

from export_model.folder.cases import Case
from export_model.progress import Progress
from export_model.report import Source, ValueRange
from export_model.samples.arrays import Arrays, Sample
from export_model.samples.axes import Shapes
from export_model.samples.conforming import AxisRules
from export_model.samples.expressions import Sizes
from export_model.samples.material import Purpose


class Original(Protocol):
    name: str
    kind: str
    samples: list[Sample]
    calibration: list[Sample]
    natural_shapes: dict[str, tuple[int, ...]]
    axis_rules: AxisRules
    notes: list[str]
    source: Source | None
    traced_shapes: Shapes
    """Input shapes at which the graph is known to be the model."""
    conditions: list[str]
    """What `capture` assumed about the sizes of the dynamic axes."""
    branches: list[str]
    """Those of the conditions that the model's own code tests."""
    inherited_conditions: list[str]
    """Those outside which the original itself is not known to be right."""
    inherited_ranges: dict[str, ValueRange]
    """The same, for the values of its inputs."""
    is_users_code: bool
    knows_its_inputs: bool
    """Whether its samples were drawn by code that knows what each input means."""

    def weight_bytes(self) -> int: ...

    def capture(self, progress: Progress) -> ir.Model:
        """The graph. Its weights stay readable after `release`."""

    def reference(self, sample: Sample) -> Arrays: ...

    def references(self) -> AbstractContextManager[Callable[[Sample], Arrays]]:
        """The same function, for many calls in a row. What they change is undone only once."""

    def draw(self, sizes: Sizes, shapes: Shapes, seed: int) -> Sample | None:
        """A new sample. None if there is no way to make one but to resize the user's."""

    def draw_for(
        self, purpose: Purpose, sizes: Sizes, shapes: Shapes, seed: int, noise: float
    ) -> Arrays | None:
        """Like `draw`, but for a search, and so from other sentences and pictures."""

    def conditions_near(self, sample: Sample) -> list[str] | None:
        """What capture would have assumed at this sample's sizes. None if it fails there."""

    def runs_traced_ops(self, sample: Sample, sizes: Sizes) -> bool:
        """Whether its code runs the same operations on this sample as it did in capture."""

    def files_for(self, final: ir.Model) -> dict[str, str | bytes]:
        """What goes beside the finished graph."""

    def output_shapes(self, captured: ir.Model, cases: Sequence[Case]) -> list[ir.Shape | None]:
        """What the saved graph is to declare."""

    def excerpts(self, sample: Sample, names: Collection[str]) -> Arrays:
        """The reference's own values for tensors of the captured graph."""

    def release(self) -> None:
        """Free the model's memory."""
