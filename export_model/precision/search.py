"""The search for a precision plan: what it is given, and what repair may ask of it."""

from __future__ import annotations

import abc
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import onnx_ir as ir

from export_model.graph.analysis.flops import Count
from export_model.graph.analysis.prequantized import PrequantizedWeights
from export_model.passes.base import Pass
from export_model.precision.plan import PrecisionPlan
from export_model.providers.processors import Processor, processor_named
from export_model.report import Precision
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.axes import Shapes
from export_model.shapes.decoder import DecoderSpec
from export_model.targets.target import Algorithms, LayerTimer, Target
from export_model.validation.criteria import Criteria

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchContext:
    """All that a search may use. It measures errors on the calibration and tuning splits alone."""

    model: ir.Model
    """The fp32 graph, which is never edited. Its weights are in a file in `scratch`."""
    target: Target
    scratch: Path
    typical_shapes: Shapes
    """The inputs' typical shapes, and those of any tensors whose size depends on data."""
    criteria: Criteria
    calibration: Sequence[Arrays] = ()
    tuning: Sequence[Sample] = ()
    """The samples on which plans are tried, each judged by `criteria.for_sample`."""
    test: Sequence[Sample] = ()
    """The samples that validation will judge. A search may ask only which branches they take."""
    sensitivity: Arrays | None = None
    """For a decoder, one small sample of mixed texts, on which each layer's error is measured."""
    run_seconds: Callable[[Arrays], float] = lambda inputs: 1.0
    """About how many seconds a run takes. It is a formula, and so the same on every machine."""
    pins: Sequence[str] = ()
    """The patterns of --keep-fp32."""
    growth: Mapping[str, float] = field(default_factory=dict)
    """How many times larger some tensors' values get at the largest supported shapes."""
    algorithms: Algorithms = field(default_factory=dict)
    processor: Callable[[], Processor] = processor_named
    timer: LayerTimer | None = None
    """If there is one, the layers' times are measured with it, and not predicted."""
    decoder: DecoderSpec | None = None
    prequantized: PrequantizedWeights = field(default_factory=PrequantizedWeights)
    use_cache: bool = False
    disk_bytes: int = 0
    """What the export will need on the cache's disk, and so the cache must leave free."""


class Search(abc.ABC):
    """Makes a first `plan`, and a more accurate one each time that validation fails."""

    aims_at_threshold: ClassVar[bool] = False
    """If so, a narrow miss is to be expected, and is repaired without looking for a fault."""
    repairs_near_misses: ClassVar[bool] = False
    """The same, for a graph that rounds by itself: any pass can tip it over the threshold."""

    def __init__(self, context: SearchContext) -> None:
        self.context = context
        self.plan = PrecisionPlan()
        self.repairs: list[str] = []

    @abc.abstractmethod
    def run(self) -> None:
        """Calibrate, and make the first plan."""

    @property
    @abc.abstractmethod
    def has_seen_samples(self) -> bool:
        """Whether the plan depends on samples, so that only others count as held out."""

    @abc.abstractmethod
    def repair(
        self, inputs: Arrays, criteria: Criteria, psnr: float | None, error_ratio: float
    ) -> bool:
        """Switch to a plan that is more accurate on these inputs. Returns False if there is none.

        `psnr` and `error_ratio` are those of the plan that failed.
        """

    def repair_modules(self, modules: Collection[str]) -> bool:
        """Give these modules a higher precision, for an error that no sample shows.

        Returns False if they have the highest.
        """
        return False

    def add_repair(self, text: str) -> None:
        logger.debug("Repair: %s", text)
        self.repairs.append(text)

    @abc.abstractmethod
    def conversion(self, plan: PrecisionPlan, convert_io: bool) -> Pass:
        """Return the pass that applies a plan. With `convert_io`, to inputs and outputs too."""

    def nodes_excluded_from_bf16(self) -> set[str]:
        """Name the quantized nodes of the current plan that bf16 must not convert afterwards."""
        return set()

    def record(self, error_ratio: float) -> None:  # noqa: B027
        """Remember how the current plan did, for `return_to_best`."""

    def return_to_best(self) -> bool:
        """Go back to the plan that did best. Returns False if that is the current one."""
        return False

    @abc.abstractmethod
    def what_was_tried(self) -> str:
        """Return a sentence for the diagnosis, once repair has failed."""

    @abc.abstractmethod
    def summary(self, count: Count) -> Precision:
        """Describe the plan for the report. `count` has the finished graph's arithmetic."""
