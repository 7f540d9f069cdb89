"""What an export did and how it was checked. `report.json` is this, field for field."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
FULL_TEXT = 256
"""Tokens in a text for which a decoder's limits hold as stated. A mean over fewer scatters more."""


@dataclass
class Port:
    """An input or output of the graph."""

    name: str
    dtype: str
    shape: list[int | str | None] | None

    @property
    def signature(self) -> str:
        """Its type and shape as text, such as float32[batch, 3]."""
        if self.shape is None:
            return f"{self.dtype} of any shape"
        sizes = ("?" if dim is None else str(dim) for dim in self.shape)
        return f"{self.dtype}[{', '.join(sizes)}]"


@dataclass
class Stats:
    nodes: int
    transposes: int
    weight_bytes: int
    ops: dict[str, int]
    macs: dict[str, int] = field(default_factory=dict)
    uncounted: list[str] = field(default_factory=list)


@dataclass
class Decision:
    """What a target did with one layer."""

    subject: str
    module: str
    applied: bool
    form: str
    reason: str


@dataclass
class Region:
    """Connected nodes that stayed in fp32."""

    kind: str
    reason: str
    module: str
    nodes: list[str]


@dataclass
class TensorRange:
    name: str
    module: str
    largest: float | None
    """The largest magnitude on the calibration samples; None if it was infinite."""
    fp32: bool


@dataclass
class LayerForm:
    """How one convolution, product or table is stored and computed."""

    module: str
    node: str
    form: str
    reason: str
    macs: int | None
    """At the natural size. None for a layer that was never a candidate."""
    snr: float | None
    """An estimate of the outputs', if no other layer were rounded. None if this one is not."""
    kl: float | None = None
    """The same estimate, in place of `snr`, for a decoder that is judged by what it predicts."""


@dataclass
class Tradeoff:
    """One plan that the search could have taken."""

    speed: float
    """Of its convolutions and products, as times their speed in fp32."""
    size: float
    """Of their weights, as a part of their size in fp32."""
    snr: float
    measured: bool = False
    """Whether the plan was run. If not, `snr` is an estimate."""
    chosen: bool = False


@dataclass
class Precision:
    fp16_share: float | None
    """The part of the Conv, MatMul and attention arithmetic that runs in fp16."""
    regions: list[Region]
    ranges: list[TensorRange]
    repairs: list[str]
    int8_share: float | None = None
    """The part of that arithmetic that is on 8-bit integers."""
    layers: list[LayerForm] = field(default_factory=list)
    tradeoffs: list[Tradeoff] = field(default_factory=list)
    processor: str | None = None
    """The kind that the layers' times were predicted for. None if they were timed."""
    int4_share: float | None = None
    """The part of the layers' weights that is stored in 4 bits."""


@dataclass
class Comparison:
    """One output on one sample. A measure that does not apply to the output is None."""

    sample: str
    output: str
    psnr: float | None
    max_error: float | None
    passed: bool
    problem: str = ""
    """Why it fails at any threshold, such as a wrong shape."""
    shortfall: str = ""
    """Which threshold it is under."""
    snr: float | None = None
    """The signal is the reference's spread around its mean."""
    row_snr: float | None = None
    """Of the worst row along the last axis."""
    agreeing: int | None = None
    compared: int | None = None
    """Of this many labels, `agreeing` are the reference's."""
    kl: float | None = None
    cosine: float | None = None
    """Of the worst row."""
    by_tokens: bool = False
    """It is an output of a decoder that is judged by KL and its top tokens, not in decibels."""
    channel_snr: float | None = None
    channels: str = ""
    """The group of channels with the lowest SNR, which is `channel_snr`."""


@dataclass
class Check:
    """One way of running the export, compared with the reference."""

    provider: str
    status: str
    """"passed", "failed" or "not run"."""
    emulated: bool = False
    """Every fp16 tensor was rounded to fp16 on the CPU. No fp16 hardware took part."""
    expanded: bool = False
    """CUDA-only ops ran as their standard-op expansions."""
    reason: str = ""
    comparisons: list[Comparison] = field(default_factory=list)
    taken: dict[str, int] = field(default_factory=dict)
    """How many nodes of each op the provider took."""
    left_on_cpu: list[str] = field(default_factory=list)
    offloaded: bool = False
    """The graph was given to a provider other than the CPU's."""
    adapter: str = ""
    """What that provider computed on, if it can tell."""
    software: bool = False
    """The adapter is a driver that computes on the CPU: real arithmetic, but no real GPU."""
    kernels_of: str = ""
    """The emulation also followed the rounding inside this provider's kernels."""
    margin_db: float = 0
    """What was added to each threshold, since that rounding is only estimated."""

    @property
    def worst(self) -> Comparison | None:
        def badness(each: Comparison) -> tuple[bool, float]:
            if each.problem:
                return False, -math.inf
            return each.passed, math.inf if each.psnr is None else each.psnr

        return min(self.comparisons, key=badness, default=None)

    @property
    def label(self) -> str:
        whose = f" of {self.kernels_of}" if self.kernels_of else ""
        ways = {
            f"emulated fp16 rounding{whose}": self.emulated,
            "CUDA ops expanded": self.expanded,
            "software adapter": self.software,
        }
        how = ", ".join(way for way, used in ways.items() if used)
        return f"{self.provider} ({how})" if how else self.provider


@dataclass
class Diagnosis:
    stage: str
    """"capture", "pass NAME", "precision", "model", "provider", "pipeline" or "graph"."""
    message: str
    tensor: str = ""
    module: str = ""


@dataclass
class Validation:
    passed: bool
    floor_db: float
    checks: list[Check]
    diagnosis: Diagnosis | None = None
    min_snr: float | None = None
    held_out: int | None = None
    """How many samples neither calibration nor repair saw; None where that is not known."""
    max_kl: float | None = None
    min_agreement: float | None = None
    """The limits for a decoder that was judged by what it predicts."""

    @property
    def longest_text(self) -> Comparison | None:
        """Of such a decoder, on the check where it is farthest from the reference."""
        found = [x for check in self.checks for x in check.comparisons if x.by_tokens]
        texts = (x for x in found if x.compared and x.kl is not None)
        return max(texts, key=lambda x: (x.compared, x.kl), default=None)

    @property
    def psnr(self) -> float | None:
        """The lowest PSNR of any output, on any sample, in any check."""
        return self._lowest("psnr")

    @property
    def snr(self) -> float | None:
        return self._lowest("snr")

    def _lowest(self, measure: str) -> float | None:
        found = [each for check in self.checks for each in check.comparisons]
        if any(each.problem for each in found):
            return None
        found = [each for each in found if not each.by_tokens]
        return min((x for each in found if (x := getattr(each, measure)) is not None), default=None)


@dataclass
class Fallback:
    node: str
    op: str
    reason: str
    shape_arithmetic: bool = False


@dataclass
class Fit:
    """A prediction, from the provider's published rules, of what it will leave on the CPU."""

    provider: str
    partitions: int
    fallbacks: list[Fallback]


@dataclass
class Forecast:
    """Whether an fp16 export is expected to pass on a provider, from an emulation of it."""

    provider: str
    holds: bool | None
    """None if the emulation cannot tell."""
    psnr: float | None = None
    snr: float | None = None
    reason: str = ""


@dataclass
class ValueRange:
    """The values that one input may hold. The defaults allow any."""

    minimum: float | None = None
    maximum: float | None = None
    min_rms: float | None = None
    max_rms: float | None = None
    """Both limit the RMS of each item along the first axis that is not all zeros."""
    max_offset: float | None = None
    """Some value must be at most this far from 0, or an offset drowns their differences."""
    constant: bool = True
    """Whether it may hold one value throughout, other than 0."""
    zeros: bool = True
    """Whether an item along the first axis may be all zeros."""
    integers: bool = True
    """Whether integers may stand for its floats. Not if the model treats the two differently."""
    nan: bool = True
    infinity: bool = True


@dataclass
class Domain:
    """What the inputs' sizes must meet, beyond `Report.axis_rules`, and what their values must."""

    conditions: list[str] = field(default_factory=list)
    """Expressions in the axes' names, such as "height % 2 == 0"."""
    remote_conditions: list[str] = field(default_factory=list)
    """Enforced like the others, but no size of practical use was found that breaks them."""
    tried: dict[str, list[int]] = field(default_factory=dict)
    """For each axis, the sizes that validation ran."""
    untried: list[str] = field(default_factory=list)
    """Sizes and values that validation wanted to try, each with the reason that it did not."""
    values: dict[str, ValueRange] = field(default_factory=dict)
    """For each input on some of whose values the export was found not to match the original."""
    probes: list[str] = field(default_factory=list)
    """The variations of a sample's values on which it did match."""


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


@dataclass
class Example:
    """One input to a transformers pipeline, and the start of each side's answer."""

    input: str
    original: str
    exported: str


@dataclass
class Report:
    """The result of an export. `folder` says where it is, and is not saved."""

    model: str
    kind: str
    fp16: bool
    optimize_for: str
    floor_db: float
    versions: dict[str, str]
    format_version: int = FORMAT_VERSION
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    natural_shapes: dict[str, list[int]] = field(default_factory=dict)
    """The input shapes at which arithmetic was counted and layers were tuned."""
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
    """The threshold on SNR. With None, PSNR alone was judged."""
    domain: Domain | None = None
    source: Source | None = None
    checksums: dict[str, str] = field(default_factory=dict)
    """SHA-256, by file."""
    forecasts: list[Forecast] = field(default_factory=list)
    tuned_on: str | None = None
    """The processor on which the layers' forms were timed, if they were."""
    task: str | None = None
    """What a transformers export does, by Hugging Face's name."""
    example: Example | None = None
    max_kl: float | None = None
    min_agreement: float | None = None
    """The limits that a decoder is judged by in place of the thresholds, if it is."""
    opset: int | None = None
    min_channel_snr: float | None = None
    """The threshold on each group of channels. None in a report from before those were judged."""

    def __post_init__(self) -> None:
        if self.fp16:  # the first reports say only this
            self.scheme = "fp16"

    @property
    def passed(self) -> bool | None:
        """The verdict; None if the export was not validated."""
        return None if self.validation is None else self.validation.passed

    @property
    def conditions(self) -> list[str]:
        """All that `load` enforces on sizes, beyond `axis_rules`."""
        return self.domain.conditions + self.domain.remote_conditions if self.domain else []

    @property
    def value_ranges(self) -> dict[str, ValueRange]:
        """All that `load` enforces on values, by input."""
        return self.domain.values if self.domain else {}

    def tallies(self) -> dict[str, tuple[int, int]]:
        """For each kind of layer, how many took a faster form, and how many there are."""
        totals = Counter(decision.subject for decision in self.decisions)
        applied = Counter(decision.subject for decision in self.decisions if decision.applied)
        return {subject: (applied[subject], total) for subject, total in totals.items()}

    def to_dict(self) -> dict[str, Any]:
        def without_folder(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: value for key, value in items if key != "folder"}

        return dataclasses.asdict(self, dict_factory=without_folder)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"
