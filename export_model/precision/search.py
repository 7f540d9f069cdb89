"""The way to a precision plan: what a search is given, and what repair may ask of it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import onnx_ir as ir

from export_model.analysis.flops import Count
from export_model.precision.plan import PrecisionPlan
from export_model.progress import Progress, silent
from export_model.report import Precision
from export_model.samples.arrays import Arrays
from export_model.samples.axes import Shapes
from export_model.targets.processors import Processor, processor_named
from export_model.targets.target import Forms, Stopwatch, Target
from export_model.validation.criteria import Criteria


@dataclass(frozen=True)
class Brief:
    """All that a search may use. It holds none of the samples that give the verdict."""

    model: ir.Model
    """The fp32 graph, which is never edited. Its weights are in a file in `scratch`."""
    target: Target
    scratch: Path
    natural: Shapes
    criteria: Criteria
    calibration: Sequence[Arrays] = ()
    steering: Sequence[Arrays] = ()
    """Further samples, on which plans are tried."""
    effort: Callable[[Arrays], float] = lambda inputs: 1.0
    """About how many seconds a run takes. It is a formula, and so the same on every machine."""
    pins: Sequence[str] = ()
    growth: Mapping[str, float] = field(default_factory=dict)
    """How many times larger some tensors get at the largest accepted sizes."""
    forms: Forms = field(default_factory=dict)
    processor: Callable[[], Processor] = processor_named
    stopwatch: Stopwatch | None = None
    """If there is one, layers are timed with it, and not predicted."""
    progress: Progress = silent
    writes_text: bool = False
    """Whether the model is a decoder. Its first steering sample is then one long text."""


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
