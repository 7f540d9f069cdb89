"""The report of an export. `report.json` holds it, field for field."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from export_model.report.domain import Domain, ValueRange
from export_model.report.graph import Decision, Fit, Port, Stats
from export_model.report.precision import Precision
from export_model.report.validation import Forecast, Validation

FORMAT_VERSION = 1
FULL_TEXT = 256
"""From this many tokens on, a decoder's limits apply as stated. A mean of fewer is noisier."""
TAIL_KL_FACTOR = 12
"""The limit on the 99th percentile of a text's KL per token, as a multiple of that on its mean."""
REPLY_KL_FACTOR = 1.5
"""The limit on the mean KL of the replies in a chat sample, as a multiple of that on a text."""


def short_text_slack(tokens: int) -> float:
    """Return the factor by which a decoder's limits are looser on a text of this length."""
    return math.sqrt(max(1, FULL_TEXT / tokens))


@dataclass
class Adapter:
    """A LoRA that was merged into the weights."""

    file: str
    scale: float
    sha256: str


@dataclass
class Source:
    """Where the weights came from. It holds no local path."""

    name: str
    revision: str | None = None
    """A hub model's commit."""
    subfolder: str | None = None
    variant: str | None = None
    loras: list[Adapter] = field(default_factory=list)
    license: dict[str, str | list[str]] = field(default_factory=dict)
    """Those of `license`, `license_name` and `license_link` that its model card states."""
    base_model: str | None = None
    """If the source is an adapter, its base model, with `@` and the commit if it is on the hub."""
    has_remote_code: bool = False
    """Whether it was exported with its own code. The folder then has a copy of that."""


@dataclass
class Example:
    """One input to a transformers pipeline, and the start of each model's output."""

    input: str
    original: str
    exported: str
    difference: str = ""
    """Where two generated texts part, and how sure each model was there."""
    runtime: str = ""
    """The library that ran the export. Older reports do not say, and had only onnxruntime."""


@dataclass
class Report:
    """The result of an export. `folder` says where it is, and is not saved."""

    model: str
    kind: str
    fp16: bool
    optimize_for: str
    floor_db: float
    """The threshold on PSNR."""
    versions: dict[str, str]
    format_version: int = FORMAT_VERSION
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    natural_shapes: dict[str, list[int]] = field(default_factory=dict)
    """The typical input shapes, at which FLOPs were counted and layers were tuned."""
    axis_rules: dict[str, dict[str, int]] = field(default_factory=dict)
    """For a dynamic axis, what its size must be a "multiple" of, its "minimum" and its "limit"."""
    samples: list[str] = field(default_factory=list)
    before: Stats | None = None
    after: Stats | None = None
    decisions: list[Decision] = field(default_factory=list)
    precision: Precision | None = None
    predicted_fit: list[Fit] = field(default_factory=list)
    validation: Validation | None = None
    components: dict[str, Report] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    folder: Path | None = None
    scheme: str | None = None
    """The name of the precision scheme; None if the precision was not lowered."""
    min_snr: float | None = None
    """The threshold on SNR. With None, PSNR alone was checked."""
    domain: Domain | None = None
    source: Source | None = None
    checksums: dict[str, str] = field(default_factory=dict)
    """SHA-256, by file."""
    forecasts: list[Forecast] = field(default_factory=list)
    tuned_on: str | None = None
    """The processor on which `--tune` timed the layers."""
    task: str | None = None
    """The pipeline task of a transformers export, such as text-generation."""
    example: Example | None = None
    max_kl: float | None = None
    min_agreement: float | None = None
    """The limits on KL divergence and top-1 agreement, if a decoder is validated by those."""
    opset: int | None = None
    min_channel_snr: float | None = None
    """The threshold on the SNR of each group of channels. None if those were not checked."""
    allowances_db: dict[str, float] = field(default_factory=dict)
    """How much lower the thresholds are for some outputs, such as a sentence model's tokens."""
    source_outputs: list[str] = field(default_factory=list)
    """If --outputs chose the `outputs`, the names of all that the source model has."""
    source_sha256: str | None = None
    """A hash of the source checkpoint's weights, or of the source ONNX file."""
    follows_rounding: bool = False
    """Whether the source is a quantized module, whose reference rounds ties as the export does."""

    @property
    def passed(self) -> bool | None:
        """The verdict; None if the export was not validated."""
        return None if self.validation is None else self.validation.passed

    @property
    def conditions(self) -> list[str]:
        """The guards on shapes that `load` enforces, beyond `axis_rules`."""
        return self.domain.conditions + self.domain.remote_conditions if self.domain else []

    @property
    def value_ranges(self) -> dict[str, ValueRange]:
        """The ranges of values that `load` enforces, by input."""
        return self.domain.values if self.domain else {}

    @property
    def context_length(self) -> int | None:
        """The most tokens that the graph takes, if there is a limit."""
        return self.axis_rules.get("sequence", {}).get("limit")

    def tallies(self) -> dict[str, tuple[int, int]]:
        """Count, for each kind of layer, how many were rewritten and how many there are."""
        totals = Counter(decision.subject for decision in self.decisions)
        applied = Counter(decision.subject for decision in self.decisions if decision.applied)
        return {subject: (applied[subject], total) for subject, total in totals.items()}

    def to_dict(self) -> dict[str, Any]:
        def without_folder(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: value for key, value in items if key != "folder"}

        return dataclasses.asdict(self, dict_factory=without_folder)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"
