"""The source model: what an export is made from and compared with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from export_model.data.cases import Case
from export_model.data.dataset import Dataset
from export_model.graph.analysis.prequantized import QuantizedMatrix
from export_model.report import Source, ValueRange
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.axes import Shapes
from export_model.shapes.expressions import Sizes
from export_model.shapes.input_checks import AxisRules


class CapturedGraph(NamedTuple):
    """A source model's graph, with the assumptions that were made to capture it."""

    model: ir.Model
    traced_shapes: Shapes
    """Input shapes at which the graph is known to equal the source model."""
    guards: Sequence[str] = ()
    """The conditions on the dynamic axes that tracing assumed, such as "height % 2 == 0"."""
    branches: Collection[str] = ()
    """The guards that come from a branch in the model's own code, and not from a PyTorch op."""
    source_outputs: Sequence[str] = ()
    """If the user chose the graph's outputs, the names of all that the source model has."""
    quantized_matrices: Sequence[QuantizedMatrix] = ()
    """The matrices that the checkpoint stores quantized. The graph has them dequantized."""
    is_quantized: bool = False
    """Whether it is of a PyTorch module that quantizes some tensors, with scales of its own."""
    has_integer_layers: bool = False
    """Whether that goes for both weights and activations."""


class ExpertCase(NamedTuple):
    """Rows for each expert of one layer, and what the source model gives. Axis 0 counts runs."""

    rows: np.ndarray
    experts: np.ndarray
    """Each row's expert, in ascending order."""
    results: np.ndarray
    groups: np.ndarray
    """An expert's rows with the same number are judged together. Its ordinary tokens have 0."""


class SourceModel(Protocol):
    """A PyTorch module or an ONNX file."""

    name: str
    kind: str
    provenance: Source | None
    sha256: str | None
    """A hash by which `validate` can tell it from another model. A user's module has none."""
    dataset: Dataset
    axis_rules: AxisRules
    inherited_guards: Sequence[str]
    """Guards on the axes, outside which the source model itself is not known to be right."""
    inherited_ranges: Mapping[str, ValueRange]
    """The same for the values of its inputs."""
    is_users_code: bool
    """Whether the user wrote its Python code. Such code is tested at more shapes and values."""

    def weight_bytes(self) -> int:
        """Return the size of its weights as the graph has them: for PyTorch, in fp32."""

    def stored_weight_bytes(self) -> int:
        """Return their size as they are kept, which for a 16-bit checkpoint is half."""

    def capture(self) -> CapturedGraph:
        """Return the graph. Its weights stay readable after `release`."""

    def reference(self, sample: Sample) -> Arrays:
        """Run the untouched model."""

    def references(self) -> AbstractContextManager[Callable[[Sample], Arrays]]:
        """Give `reference` for many calls in a row. What they change is undone once, at the end."""

    def reference_with_ties(
        self, sample: Sample, choices: Sequence[np.ndarray]
    ) -> tuple[Arrays, int]:
        """Run it with near ties broken as in a graph's `choices`, and count the changes."""

    def reference_with_rounding(
        self, sample: Sample, quantized: Sequence[np.ndarray], choices: Sequence[np.ndarray]
    ) -> Arrays:
        """Run it with ties rounded as in a graph's `quantized` tensors, less their zero points.

        Quantized scores are often equal, so it takes the graph's `choices` among those too.
        """

    def expert_cases(self, sample: Sample) -> Mapping[str, ExpertCase]:
        """Run every expert on tokens of this sample. The keys are the layers' module paths."""

    def guards_at(self, sample: Sample) -> list[str] | None:
        """Trace again on this sample and return the guards, or None if tracing fails."""

    def runs_traced_ops(self, sample: Sample, sizes: Sizes) -> bool:
        """Tell whether its code runs the same operations on this sample as it did in capture."""

    def companion_files(self, final: ir.Model) -> Mapping[str, str | bytes]:
        """Return the files that go beside the finished graph, by name."""

    def output_shapes(self, captured: ir.Model, cases: Sequence[Case]) -> list[ir.Shape | None]:
        """Return the output shapes that the saved graph is to declare."""

    def tensor_samples(self, sample: Sample, names: Collection[str]) -> Arrays:
        """Return a part of each named tensor of the captured graph, as the source computes it."""

    def release(self) -> None:
        """Free the model's memory. It is loaded again when it is needed."""
