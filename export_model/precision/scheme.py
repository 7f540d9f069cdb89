"""A way to lower a graph's precision."""

from __future__ import annotations

import abc
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from export_model.graph.builder import Builder
from export_model.passes.base import Pass
from export_model.precision.calibration import Ranges
from export_model.precision.plan import PrecisionPlan
from export_model.report import Diagnosis
from export_model.samples.arrays import Arrays
from export_model.targets.kernels import Kernels
from export_model.targets.target import Target
from export_model.validation.criteria import Criteria


@dataclass(frozen=True)
class Scheme(abc.ABC):
    """What is particular to one precision. `PrecisionSearch` calibrates and repairs for all."""

    name: str
    kernels: Kernels
    """Those that its graphs are planned for, and emulated on."""

    criteria: ClassVar[Criteria]
    """What an export must meet, unless the user sets a floor."""
    size: ClassVar[float] = 1.0
    """Of its weights, as a part of their size in fp32."""

    def needs_calibration(self, target: Target) -> bool:
        return True

    @abc.abstractmethod
    def plan(
        self,
        model: ir.Model,
        target: Target,
        ranges: Ranges,
        pins: Sequence[str],
        promoted: Collection[str],
    ) -> PrecisionPlan:
        """Decide what stays in fp32, and edit nothing.

        The plan must `pin` the user's patterns, and `promote` the tensors that repair chose.
        """

    @abc.abstractmethod
    def conversion(self, plan: PrecisionPlan, narrow_ports: bool) -> Pass:
        """The pass that applies a plan. With `narrow_ports`, to inputs and outputs too."""

    @abc.abstractmethod
    def rounded_tensors(self, model: ir.Model, plan: PrecisionPlan) -> list[str]:
        """The tensors of the fp32 graph that the plan rounds, in graph order."""

    @abc.abstractmethod
    def round(self, b: Builder, value: ir.Value) -> ir.Value:
        """An fp32 tensor with the error that this scheme would give it."""

    def computed(self, b: Builder, node: ir.Node) -> ir.Value:
        """An fp32 node's result, with any error that arises inside it under this scheme."""
        return node.outputs[0]

    def emulation(self, model: ir.Model, rounding: bool = True) -> Pass | None:
        """A pass that makes the CPU round as other hardware would; None if the graph needs none.

        The graph may come from any exporter. Without `rounding`, the pass gives the same weights
        exact arithmetic, which tells a fault of precision from any other.
        """
        return None

    def first_overflow(self, model: ir.Model, inputs: Arrays) -> Diagnosis | None:
        """The first tensor of a converted graph that leaves this precision's range."""
        return None
