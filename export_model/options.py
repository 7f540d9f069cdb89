"""What the user asked for, checked once."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from export_model.errors import InputError, unknown

TARGETS = ("portable", "cpu", "cuda", "coreml")
PROVIDERS = ("cpu", "cuda", "coreml")
FP16_FLOOR_DB = 35.0
FP32_FLOOR_DB = 80.0


def choice(what: str, given: str, choices: Sequence[str]) -> str:
    """`given` as it is spelt in `choices`, whatever its case."""
    if given.strip().lower() not in choices:
        raise unknown(what, given, choices)
    return given.strip().lower()


def listed(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """A repeatable option as a tuple, without repeats."""
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given or ()))


@dataclass
class Options:
    """How to build and check a graph, wherever it came from."""

    fp16: bool = False
    fp16_io: bool = False
    keep_fp32: Sequence[str] = ()
    optimize_for: str = "portable"
    providers: Sequence[str] = ()
    skip: Sequence[str] = ()
    validate: bool = True
    min_psnr: float | None = None
    max_weight_growth: float | None = None

    def __post_init__(self) -> None:
        self.optimize_for = choice("target", self.optimize_for, TARGETS)
        self.providers = listed([choice("provider", p, PROVIDERS) for p in listed(self.providers)])
        self.skip = listed([name.lower() for name in listed(self.skip)])
        self.keep_fp32 = listed(self.keep_fp32)
        if (self.fp16_io or self.keep_fp32) and not self.fp16:
            raise InputError("--fp16-io and --keep-fp32 apply to fp16 exports only.", "Add --fp16.")
        if self.providers and not self.validate:
            raise InputError(
                "--provider says where to validate, and --no-validate turns validation off.",
                "Drop one of them. To build a graph for a provider, use --optimize-for.",
            )
        for pattern in self.keep_fp32:
            try:
                re.compile(pattern)
            except re.error as error:
                raise InputError(
                    f"--keep-fp32 '{pattern}' is not a regular expression: {error}.",
                    r"Give one such as 'mid_block\.attentions'.",
                ) from error
        if self.min_psnr is not None and not math.isfinite(self.min_psnr):
            raise InputError(f"--min-psnr is {self.min_psnr}.", "Give a number of decibels.")
        if self.max_weight_growth is not None and not self.max_weight_growth >= 1:
            raise InputError(
                f"--max-weight-growth is {self.max_weight_growth}.",
                "Give a factor of at least 1: 1 allows no growth, 1.5 allows half as much again.",
            )

    @property
    def floor(self) -> float:
        """The lowest PSNR that passes, in dB."""
        if self.min_psnr is not None:
            return self.min_psnr
        return FP16_FLOOR_DB if self.fp16 else FP32_FLOOR_DB
