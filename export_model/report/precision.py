"""The parts of a report that describe mixed precision and quantization."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field


@dataclass
class Region:
    """Connected nodes that stayed in fp32."""

    kind: str
    reason: str
    module: str
    nodes: list[str]


@dataclass
class TensorRange:
    """A tensor's largest magnitude on the calibration samples. It is None if that was infinite."""

    name: str
    module: str
    largest: float | None
    fp32: bool


@dataclass
class LayerForm:
    """The quantization config (`form`) of one convolution, MatMul or embedding table."""

    module: str
    node: str
    form: str
    reason: str
    macs: int | None
    """Multiply-accumulates at the typical shape. None if the layer was never a candidate."""
    snr: float | None
    """The outputs' estimated SNR if only this layer were quantized. None if it is not quantized."""
    kl: float | None = None
    """The same estimate as a KL divergence, which replaces `snr` for a decoder."""


@dataclass
class Tradeoff:
    """One quantization plan on the Pareto front of speed and accuracy."""

    speed: float
    """The speedup of the convolutions and MatMuls over fp32."""
    size: float
    """The size of their weights, as a fraction of that in fp32."""
    snr: float
    measured: bool = False
    """Whether the plan was run. If not, `snr` is an estimate."""
    chosen: bool = False


class Cause(enum.StrEnum):
    """Why a part of a model is not quantized."""

    ACCURACY = "accuracy"
    NO_KERNEL = "no kernel"
    NOT_FASTER = "not faster"
    ATTENTION = "attention"
    PINNED = "pinned"
    ALREADY_QUANTIZED = "already quantized"
    NOT_REACHED = "not reached"
    EXACT = "exact"
    NO_WEIGHTS = "no weights"
    NOT_FINITE = "not finite"
    NOT_FP32 = "not fp32"


@dataclass
class Precision:
    """What a precision scheme did to the graph."""

    fp16_share: float | None
    """The fraction of the Conv, MatMul and attention arithmetic that runs in fp16."""
    regions: list[Region]
    ranges: list[TensorRange]
    repairs: list[str]
    int8_share: float | None = None
    """The fraction of that arithmetic that runs on 8-bit integers."""
    layers: list[LayerForm] = field(default_factory=list)
    tradeoffs: list[Tradeoff] = field(default_factory=list)
    processor: str | None = None
    """The kind of CPU for which the layers' latencies were predicted. None if they were timed."""
    int4_share: float | None = None
    """The fraction of the layers' weights that is stored in 4 bits."""
    shortfall: dict[str, float] = field(default_factory=dict)
    """If the scheme's share is under half, the share of each `Cause` that makes up the rest."""
    bf16_share: float | None = None
    """The fraction of the arithmetic that is bf16."""
    prequantized_matrices: int = 0
    """Under int4, how many matrices the checkpoint has in up to 4 bits."""
    kept_matrices: int = 0
    """How many of those have the same integers, scales and zero points in the graph."""
