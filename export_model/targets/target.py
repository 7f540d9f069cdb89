"""What a graph is built for. `load()` imports this module, so it imports passes only on use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import onnx_ir as ir

from export_model.providers.processors import Processor
from export_model.shapes.axes import Shapes
from export_model.shapes.input_checks import AxisRules

if TYPE_CHECKING:
    from export_model.graph.analysis.observers import Observer
    from export_model.passes.base import Pass


Algorithms = Mapping[str, Any]
"""A target's choice for each layer, by node name, as plain JSON data. Only its passes read it."""
Measure = Callable[["Observer"], Mapping[str, float]]
"""Runs the graph on samples. Returns the largest observed magnitude, by node name."""
LayerTimer = Callable[[str, Mapping[str, Callable[[], ir.Model]]], Mapping[str, float]]
"""Times the candidate graphs of one layer on this machine, and returns each one's seconds.

The text is the key of the timing cache, so it must describe the layer fully. A graph is built only
if its time is not cached.
"""


@dataclass(frozen=True)
class Target:
    """The defaults give a graph of standard ops, for the CPU."""

    name: str

    provider: ClassVar[str] = "cpu"
    """Where an export runs by default. A target that is named after a provider must give that."""
    quantization_backend: ClassVar[str] = "onnxruntime"
    """The catalog name of the backend that quantizes for this target."""
    runs_anywhere: ClassVar[bool] = False
    """Whether an export may fall back from `provider` to the CPU without a warning."""
    predicted_providers: ClassVar[tuple[str, ...]] = ()
    """The providers whose fit the report predicts."""
    static_shapes: ClassVar[bool] = False
    """Whether every dynamic axis must be fixed."""
    can_be_tuned: ClassVar[bool] = False
    """Whether --tune can choose its layers' algorithms by timing them on this machine's CPU."""
    can_be_packaged: ClassVar[bool] = False
    """Whether its graphs are known to give the same results in transformers.js."""

    def why_not_computed_in(self, dtype: ir.DataType) -> str | None:
        """None if the graph may do its arithmetic in this type."""
        return None

    def choose_algorithms(
        self, model: ir.Model, typical: Shapes, rules: AxisRules, max_weight_growth: float | None
    ) -> Algorithms:
        """Make the choices that depend on sizes or costs. It is called once, and edits nothing."""
        return {}

    def tune_algorithms(
        self, model: ir.Model, typical: Shapes, max_weight_growth: float | None, timer: LayerTimer
    ) -> Algorithms:
        """Takes the place of `choose_algorithms` under --tune, in a target that `can_be_tuned`."""
        raise NotImplementedError

    def algorithm_seconds(
        self, algorithms: Algorithms, node: str, processor: Processor
    ) -> float | None:
        """Return the time of a layer that it chose a faster algorithm for, or else None."""
        return None

    def measure_algorithms(self, model: ir.Model, measure: Measure) -> Algorithms:
        """Make the choices that depend on the values in the graph's tensors."""
        return {}

    def needs_no_casts(self, model: ir.Model) -> set[ir.Node | ir.Value]:
        """The fp32 nodes, inputs and outputs whose Casts from and to fp16 its passes remove."""
        return set()

    def added_bytes(self, weight_bytes: int, max_weight_growth: float | None) -> int:
        """The most that the chosen algorithms can add to the weights."""
        return 0

    def fusing(self, algorithms: Algorithms) -> list[Pass]:
        """The passes that run while attention and the other composite ops are single nodes."""
        return []

    def rewriting(self) -> list[Pass]:
        """The passes that run once those are in standard ops."""
        return []

    def passes(self, algorithms: Algorithms) -> list[Pass]:
        """All that a graph goes through after its precision is applied."""
        from export_model.passes import order

        return order.finishing(self.fusing(algorithms), self.rewriting())

    def cautions(self, model: ir.Model, typical: Shapes) -> list[str]:
        """What the user should know about the finished graph, for the report's notes."""
        return []

    def finish_file(self, model: ir.Model, weights: Path) -> None:
        """Last touches to the graph, once its weights are written."""
