"""The base class of the precision schemes, such as fp16 and int8, that `catalog.py` lists."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from export_model.passes.base import Pass
from export_model.precision.search import Search, SearchContext
from export_model.providers.kernels import Kernels
from export_model.providers.provider import Provider
from export_model.report import Diagnosis, Report
from export_model.shapes.arrays import Arrays
from export_model.targets.target import Target
from export_model.validation.criteria import Criteria


@dataclass(frozen=True)
class Scheme(abc.ABC):
    name: str
    kernels: Kernels
    """The provider kernels that its graphs are planned for, and that emulation imitates."""

    criteria: ClassVar[Criteria]
    """What an export must meet, unless the user sets a threshold."""
    smallest_size: ClassVar[float] = 0.0
    """The least that the saved weights can be, as a share of their size in fp32."""
    keeps_prequantized: ClassVar[bool] = False
    """Whether the weights that a checkpoint has in 4 bits keep their integers."""
    trades_accuracy: ClassVar[bool] = False
    """Whether it gives up accuracy for speed, down to the threshold.

    Such a scheme gets more samples, and room below the threshold when it is part of a bundle.
    """
    calibration_tokens: ClassVar[int] = 1024
    """The most tokens that such a scheme calibrates a decoder on."""
    min_expert_snr: ClassVar[float] = 30
    """What each expert of a mixture must reach alone, in dB, or its layer gets more bits."""
    converts_inputs_and_outputs: ClassVar[bool] = False
    """Whether --fp16-io applies."""

    def why_not_on(self, provider: Provider) -> str | None:
        """Say why the provider cannot run this scheme's graphs, or return None if it can."""
        return None

    def needs_calibration(self, target: Target) -> bool:
        return True

    @abc.abstractmethod
    def search(self, context: SearchContext) -> Search:
        """Return a search that has not run yet."""

    def search_after(self, first: Scheme, context: SearchContext) -> Search:
        """Return a search that runs that of `first`, and gives this precision to what is left."""
        raise NotImplementedError

    def plans_for(self, processor: str) -> bool:
        """Tell whether its plan depends on the kind of processor that --processor names."""
        return False

    def notes(self, report: Report) -> list[str]:
        """Say what the user should know of a finished export, such as that little was gained."""
        return []

    def emulation(self, model: ir.Model, rounding: bool = True) -> Pass | None:
        """Return a pass that makes the CPU round as other hardware would, if the graph needs one.

        The graph may come from any exporter. Without `rounding`, the pass gives the same weights
        exact arithmetic, which tells a fault of precision from any other.
        """
        return None

    def fp32_fallback(self, model: ir.Model, report: Report | None) -> Pass | None:
        """Return a pass that makes the graph compute in fp32, if it is unsafe on `kernels`."""
        return None

    def first_overflow(self, model: ir.Model, inputs: Arrays) -> Diagnosis | None:
        """Find the first tensor of a converted graph that leaves this precision's range."""
        return None
