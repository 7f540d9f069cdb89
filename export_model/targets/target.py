"""What a graph is built for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import onnx_ir as ir

from export_model.graph.analysis.observers import Observer
from export_model.passes import order
from export_model.passes.base import NodePass, Pass
from export_model.providers.processors import Processor
from export_model.shapes.axes import Shapes
from export_model.shapes.input_checks import AxisRules

Algorithms = Mapping[str, Any]
"""A target's choice for each layer, by node name. Only that target's passes read it."""
Measure = Callable[[Observer], Mapping[str, float]]
"""Runs the graph on samples. Gives the largest magnitude that the gauge shows, by node name."""
LayerTimer = Callable[[str, Mapping[str, Callable[[], ir.Model]]], Mapping[str, float]]
"""Times rival graphs of one layer on this machine, and gives each one's seconds.

The text must say all that makes the layer what it is: timings are remembered by it, and a graph is
built only if its time is not known.
"""


class AlgorithmPass(NodePass):
    """A pass that applies what its target chose for each layer."""

    def __init__(self, forms: Algorithms | None = None) -> None:
        super().__init__()
        self._forms = forms or {}


@dataclass(frozen=True)
class Target:
    """The defaults give a graph of standard ops, for the CPU."""

    name: str

    provider: ClassVar[str] = "cpu"
    """Where an export runs unless the user chooses."""
    quantization_backend: ClassVar[str] = "onnxruntime"
    """The catalog name of the backend that quantizes for this target."""
    runs_anywhere: ClassVar[bool] = False
    """Whether the CPU may stand in for `provider` without a warning."""
    predicted_providers: ClassVar[tuple[str, ...]] = ()
    """The providers whose fit the report predicts."""
    static_shapes: ClassVar[bool] = False
    """Whether every dynamic axis must be fixed."""
    can_be_tuned: ClassVar[bool] = False
    """Whether its layers have forms that a stopwatch on this machine's CPU can choose among."""

    def why_not_computed_in(self, dtype: ir.DataType) -> str | None:
        """None if the graph may do its arithmetic in this type."""
        return None

    def choose_algorithms(
        self, model: ir.Model, natural: Shapes, rules: AxisRules, max_weight_growth: float | None
    ) -> Algorithms:
        """Make the choices that depend on sizes or costs. It is called once, and edits nothing."""
        return {}

    def tune_algorithms(
        self, model: ir.Model, natural: Shapes, max_weight_growth: float | None, watch: LayerTimer
    ) -> Algorithms:
        """Takes the place of `choose_algorithms` under --tune, in a target that `can_be_tuned`."""
        raise NotImplementedError

    def algorithm_seconds(self, forms: Algorithms, node: str, processor: Processor) -> float | None:
        """The time of a layer to which it gave a faster form. None for any other layer."""
        return None

    def measure_algorithms(self, model: ir.Model, measure: Measure) -> Algorithms:
        """Make the choices that depend on the values in the graph's tensors."""
        return {}

    def added_bytes(self, weight_bytes: int, max_weight_growth: float | None) -> int:
        """The most that those forms can add to the weights."""
        return 0

    def fusing(self, forms: Algorithms) -> list[Pass]:
        """The passes that see attention and group norm whole."""
        return []

    def rewriting(self) -> list[Pass]:
        """The passes that run once those two are in standard ops."""
        return []

    def passes(self, forms: Algorithms) -> list[Pass]:
        """All that a graph goes through after its precision is applied."""
        return order.finishing(self.fusing(forms), self.rewriting())

    def cautions(self, model: ir.Model, natural: Shapes) -> list[str]:
        """What the user should know about the finished graph, for the report's notes."""
        return []

    def finish_file(self, model: ir.Model, weights: Path) -> None:
        """Last touches to the graph, once its weights are written."""
