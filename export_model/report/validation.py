"""The parts of a report that hold the results of validation."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

BF16_KERNELS, BF16_EMULATED, NO_BF16 = "bf16 kernels", "bf16 emulated", "no bf16 kernels here"
"""The ways in which a provider runs bf16 layers. Without kernels, OpenVINO may not round at all."""
OUTSIDE_DOMAIN = "outside domain"


@dataclass
class Comparison:
    """The metrics of one output on one sample. A metric that does not apply is None."""

    sample: str
    output: str
    psnr: float | None
    max_error: float | None
    passed: bool
    problem: str = ""
    """Why it fails at any threshold, such as a wrong shape."""
    shortfall: str = ""
    """Which threshold it misses."""
    snr: float | None = None
    """The signal is the reference's spread around its mean."""
    row_snr: float | None = None
    """The SNR of the worst row along the last axis."""
    agreeing: int | None = None
    compared: int | None = None
    """Of this many labels or top tokens, `agreeing` match the reference."""
    kl: float | None = None
    cosine: float | None = None
    """The cosine similarity of the worst row."""
    by_tokens: bool = False
    """Whether it is a decoder's output that is validated by KL and top-1 agreement, not by SNR."""
    channel_snr: float | None = None
    channels: str = ""
    """The group of channels with the lowest SNR, which is `channel_snr`."""
    tail_kl: float | None = None
    """The 99th percentile of a long text's KL per token."""
    confident: int | None = None
    confident_agreeing: int | None = None
    """In chat replies, how many top tokens the reference is sure of, and how many of them match."""
    lost_lead: float | None = None
    """The largest fraction of its logit margin over the runner-up that such a token lost.

    Above 1, the top token changed. The few tokens that the limits allow to change are left out.
    """
    allowance_db: float = 0
    """How much lower this output's thresholds are than those of the export."""
    in_place: bool = False
    """Whether it is from a decoder's second run of the sample, with the cache updated in place."""
    worst_psnr: float | None = None
    """In a detector, the PSNR of the worst detection. A box's peak is its own longer side."""
    detections: int | None = None
    unpaired: int | None = None
    """Of the `detections` of both sides, how many show an object that the other side lacks."""
    near_ties: bool = False
    """Whether it only counts those, since a run with the reference's decisions was judged."""


def metric_values(comparisons: Iterable[Comparison], metric: str) -> list[float]:
    """Return one field, such as "snr", from each comparison that has it."""
    values = (getattr(comparison, metric) for comparison in comparisons)
    return [value for value in values if value is not None]


@dataclass
class Check:
    """One way of running the export, compared with the reference."""

    provider: str
    status: str
    """"passed", "failed" or "not run"."""
    emulated: bool = False
    """The CPU rounded each tensor to the export's precision. No such hardware took part."""
    expanded: bool = False
    """Contrib ops that the CPU has no kernel for were decomposed into standard ops."""
    reason: str = ""
    comparisons: list[Comparison] = field(default_factory=list)
    taken: dict[str, int] = field(default_factory=dict)
    """How many nodes of each op type were assigned to the provider."""
    left_on_cpu: list[str] = field(default_factory=list)
    offloaded: bool = False
    """The graph ran on a provider other than the CPU."""
    adapter: str = ""
    """The device that the provider used, if it reports one."""
    software: bool = False
    """The adapter is a driver that computes on the CPU: real arithmetic, but no real GPU."""
    kernels_of: str = ""
    """The provider whose rounding inside kernels was emulated too."""
    margin_db: float = 0
    """What was added to each threshold, since that rounding is only estimated."""
    bf16: str = ""
    """How the graph's bf16 layers ran, if it has any, such as `BF16_KERNELS`."""
    updates_in_place: bool = False
    """Whether the session could update a decoder's cache in place, as generation then does."""

    @property
    def worst(self) -> Comparison | None:
        """The comparison to show first: one with a problem, then a failure, then by PSNR."""

        def rank(comparison: Comparison) -> tuple[bool, float]:
            if comparison.problem:
                return False, -math.inf
            return comparison.passed, math.inf if comparison.psnr is None else comparison.psnr

        return min(self.comparisons, key=rank, default=None)

    @property
    def label(self) -> str:
        """The provider's name, followed by what was unusual about the run."""
        whose = f" of {self.kernels_of}" if self.kernels_of else ""
        qualifiers = {
            f"emulated rounding{whose}": self.emulated,
            "contrib ops expanded": self.expanded,
            "software adapter": self.software,
            self.bf16: bool(self.bf16),
        }
        how = ", ".join(text for text, applies in qualifiers.items() if applies)
        return f"{self.provider} ({how})" if how else self.provider


@dataclass
class Diagnosis:
    """The cause of a failed validation."""

    stage: str
    """"capture", "pass NAME", "precision", "model", "provider", "pipeline", "graph", "domain" or
    "references"."""
    message: str
    tensor: str = ""
    module: str = ""


def file_and_line(file: str, line: int | None) -> str:
    return file if line is None else f"{file}, line {line}"


@dataclass
class ItemResult:
    """How the export did on one text, image, sound or sample of the user's data."""

    file: str
    line: int | None = None
    text: str | None = None
    text_pair: str | None = None
    status: str = ""
    """"passed", "failed", or `OUTSIDE_DOMAIN` if the export refuses it."""
    reason: str = ""
    worst: Comparison | None = None
    """Of all its outputs in all checks, the one that is nearest to its limit or furthest beyond."""
    truncated: bool = False
    """Whether its text fills the source model's length limit, beyond which it was cut off."""
    label: str | None = None
    source_label: str | None = None
    exported_label: str | None = None
    """The names of the right class and of the two predictions, if it counts towards accuracy."""

    @property
    def location(self) -> str:
        return file_and_line(self.file, self.line)


@dataclass
class Accuracy:
    """The fractions of the `labelled` items in the domain that each side classifies correctly."""

    labelled: int
    source: float
    exported: float
    """The lowest of any check."""
    changed: int
    """On how many of them the two sides predict different classes."""


@dataclass
class Validation:
    """The verdict, and the checks behind it. `floor_db` is the threshold on PSNR."""

    passed: bool
    floor_db: float
    checks: list[Check]
    diagnosis: Diagnosis | None = None
    min_snr: float | None = None
    held_out: int | None = None
    """How many samples neither calibration nor repair saw. None if that is not known."""
    max_kl: float | None = None
    min_agreement: float | None = None
    """The limits on KL divergence and top-1 agreement, if a decoder was validated by those."""
    items: list[ItemResult] = field(default_factory=list)
    """In `validate` with the user's data, every item, with the worst first."""
    accuracy: Accuracy | None = None

    @property
    def notes(self) -> list[str]:
        """What a reader of the verdict must know about how the checks ran."""
        notes, ways = [], {check.bf16 for check in self.checks}
        if any(ways) and BF16_KERNELS not in ways:
            notes.append(
                "bf16 was only emulated: no bf16 kernel ran. Run 'export-model validate' on a "
                "processor with bf16 instructions."
            )
        due = [x for x in self.checks if x.updates_in_place and x.status == "passed"]
        if due and not any(x.in_place for check in due for x in check.comparisons):
            notes.append(
                "Generation updates the cache in place, but no sample could run in that way. To "
                "check it, give --inputs a short text, or the inputs of one step."
            )
        if any(x.near_ties for x in self._comparisons()):
            counted = [x for x in self._comparisons() if x.detections is not None]
            unpaired, total = (sum(metric_values(counted, x)) for x in ("unpaired", "detections"))
            notes.append(
                "Near ties changed the detections in some samples, so those were compared with the "
                "export making the original's decisions. By its own, "
                f"{unpaired / max(total, 1):.1%} of all detections were lost or added."
            )
        return notes

    @property
    def long_texts(self) -> list[Comparison]:
        """A decoder's comparisons on the texts to which its limits apply in full.

        If there is none, as in `validate`, they are those on its longest text.
        """
        texts = [x for x in self._comparisons() if x.by_tokens and x.compared and x.kl is not None]
        texts = [text for text in texts if text.confident is None]
        longest = max(metric_values(texts, "compared"), default=0)
        return [text for text in texts if text.tail_kl is not None or text.compared == longest]

    @property
    def worst_text(self) -> Comparison | None:
        """The one of `long_texts` with the highest KL."""
        return max(self.long_texts, key=lambda text: text.kl or 0, default=None)

    @property
    def psnr(self) -> float | None:
        """The lowest PSNR on any sample, in any check, of any output that has no allowance."""
        return self._lowest("psnr")

    @property
    def snr(self) -> float | None:
        return self._lowest("snr")

    @property
    def with_allowance(self) -> list[Comparison]:
        """The comparisons of the outputs that have lower thresholds."""
        return [comparison for comparison in self._comparisons() if comparison.allowance_db]

    def _comparisons(self) -> list[Comparison]:
        return [comparison for check in self.checks for comparison in check.comparisons]

    def _lowest(self, metric: str) -> float | None:
        if any(comparison.problem for comparison in self._comparisons()):
            return None
        in_decibels = (x for x in self._comparisons() if not x.by_tokens and not x.allowance_db)
        return min(metric_values(in_decibels, metric), default=None)


@dataclass
class Forecast:
    """A prediction, from emulating its rounding, of whether the export passes on a provider."""

    provider: str
    holds: bool | None
    """None if the emulation cannot tell."""
    psnr: float | None = None
    snr: float | None = None
    reason: str = ""
