"""The way to a precision plan: what a search is given, and what repair may ask of it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import onnx_ir as ir

from export_model.graph.analysis.flops import Count
from export_model.passes.base import Pass
from export_model.precision.plan import PrecisionPlan
from export_model.providers.processors import Processor, processor_named
from export_model.report import Precision
from export_model.shapes.arrays import Arrays
from export_model.shapes.axes import Shapes
from export_model.shapes.decoder import DecoderSpec
from export_model.targets.target import Algorithms, LayerTimer, Target
from export_model.validation.criteria import Criteria


@dataclass(frozen=True)
class SearchContext:
    """All that a search may use. It holds none of the samples that give the verdict."""

    model: ir.Model
    """The fp32 graph, which is never edited. Its weights are in a file in `scratch`."""
    target: Target
    scratch: Path
    natural: Shapes
    criteria: Criteria
    calibration: Sequence[Arrays] = ()
    tuning: Sequence[Arrays] = ()
    """Further samples, on which plans are tried."""
    run_seconds: Callable[[Arrays], float] = lambda inputs: 1.0
    """About how many seconds a run takes. It is a formula, and so the same on every machine."""
    pins: Sequence[str] = ()
    growth: Mapping[str, float] = field(default_factory=dict)
    """How many times larger some tensors get at the largest accepted sizes."""
    algorithms: Algorithms = field(default_factory=dict)
    processor: Callable[[], Processor] = processor_named
    timer: LayerTimer | None = None
    """If there is one, layers are timed with it, and not predicted."""
    decoder: DecoderSpec | None = None
    """Set if the model is a decoder. Its first tuning sample is then one long text."""


class Search(abc.ABC):
    plan: PrecisionPlan
    """The current one."""

    aims_at_the_floor: ClassVar[bool] = False
    """If so, a narrow miss is to be expected, and is repaired without looking for a fault."""

    @property
    @abc.abstractmethod
    def has_seen_samples(self) -> bool: ...

    @abc.abstractmethod
    def repair(
        self, inputs: Arrays, criteria: Criteria, reached: float | None, noise: float
    ) -> bool:
        """Take a more accurate plan, for the sake of these inputs. Says whether there was one.

        `reached` and `noise` are the PSNR and the noise of the plan that failed.
        """

    @abc.abstractmethod
    def conversion(self, plan: PrecisionPlan, narrow_ports: bool) -> Pass:
        """Return the pass that applies a plan. With `narrow_ports`, to inputs and outputs too."""

    def record(self, noise: float) -> None:  # noqa: B027
        """How the current plan did, so that `return_to_best` can."""

    def return_to_best(self) -> bool:
        """Says whether an earlier plan was better than the current one."""
        return False

    @abc.abstractmethod
    def what_was_tried(self) -> str:
        """A sentence for the diagnosis, once repair has failed."""

    @abc.abstractmethod
    def summary(self, count: Count) -> Precision:
        """For the report. `count` is that of the finished graph."""
