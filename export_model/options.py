"""What the user asked for, checked once."""

from __future__ import annotations

import numbers
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from export_model.catalog import DEFAULT_TARGET, PROCESSORS, PROVIDERS, SCHEMES, TARGETS
from export_model.errors import InputError, KeywordError, unknown

OPSETS = range(17, 24)
_FLAGS = {
    "num_inference_steps": "steps",
    "guidance_scale": "guidance",
    "height": "size",
    "width": "size",
    "mask_image": "mask",
    "num_frames": "frames",
    "class_labels": "label",
    "settings": "set",
}


def flag_of(keyword: str) -> str:
    """The option of `generate` that sets it."""
    return "--" + _FLAGS.get(keyword, keyword).replace("_", "-")


def choice(what: str, given: str, choices: Collection[str]) -> str:
    """`given` as it is spelt in `choices`, whatever its case."""
    if not isinstance(given, str) or given.strip().lower() not in choices:
        raise unknown(what, str(given), choices)
    return given.strip().lower()


def listed(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """A repeatable option as a tuple, without repeats."""
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable | None) else given
    items = list(items or ())
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"An option has {given!r}.", "Give a name, or a list of names.")
    return tuple(dict.fromkeys(items))


@dataclass
class Options:
    """How to build and check a graph, wherever it came from."""

    scheme: str | None = None
    """The name of a precision scheme. Without one, the graph keeps the precision that it has."""
    fp16_io: bool = False
    keep_fp32: Sequence[str] = ()
    optimize_for: str = DEFAULT_TARGET
    providers: Sequence[str] = ()
    skip: Sequence[str] = ()
    validate: bool = True
    min_psnr: float | None = None
    min_snr: float | None = None
    max_weight_growth: float | None = None
    tune: bool = False
    processor: str | None = None
    """The kind that int8, or with "arm" fp16, is planned for. Without one, this machine's."""
    max_kl: float | None = None
    min_agreement: float | None = None
    opset: int | None = None
    """Without one it is 20, or that of an ONNX file which has a later one."""
    single_file: bool = False

    @classmethod
    def keywords(cls) -> list[str]:
        """As users give them: each scheme is a keyword of its own, as in `fp16=True`."""
        return [*SCHEMES, *(field.name for field in fields(cls) if field.name != "scheme")]

    @classmethod
    def from_keywords(cls, **given: Any) -> Options:
        for name in given:
            if name not in cls.keywords():
                error = unknown("keyword", name, cls.keywords())
                raise KeywordError(error.cause, error.remedy)
        schemes = [name for name in SCHEMES if given.pop(name, False)]
        if len(schemes) > 1:
            flags = " and ".join(f"--{name}" for name in schemes)
            raise InputError(f"{flags} cannot be combined.", "Choose one precision.")
        return cls(schemes[0] if schemes else None, **given)

    @property
    def limits(self) -> tuple[float | None, ...]:
        """In the order that `Criteria.overridden` takes them."""
        return self.min_psnr, self.min_snr, self.max_kl, self.min_agreement

    def refuse_token_limits(self) -> None:
        """Call it for a model that has no decoder."""
        if self.max_kl is not None or self.min_agreement is not None:
            raise InputError(
                "--max-kl and --min-agreement apply to a model that writes text.",
                "Use --min-snr for this one.",
            )

    def __post_init__(self) -> None:
        for name in ("min_psnr", "min_snr", "max_kl", "min_agreement", "max_weight_growth"):
            if not isinstance(getattr(self, name), numbers.Real | None):
                raise InputError(f"{name} is {getattr(self, name)!r}.", "Give a number.")
        self.optimize_for = choice("target", self.optimize_for, TARGETS)
        self.providers = listed([choice("provider", p, PROVIDERS) for p in listed(self.providers)])
        self.skip = listed([name.lower() for name in listed(self.skip)])
        self.keep_fp32 = listed(self.keep_fp32)
        if self.keep_fp32 and self.scheme is None:
            raise InputError("--keep-fp32 applies to a lower precision.", "Add --fp16 or --int8.")
        if self.processor is not None:
            self.processor = choice("processor", self.processor, PROCESSORS)
        if self.providers and not self.validate:
            raise InputError(
                "--provider says where to validate, and --no-validate turns validation off.",
                "Drop one of them. To build a graph for a provider, use --optimize-for.",
            )
        if self.opset is not None and (not isinstance(self.opset, int) or self.opset not in OPSETS):
            raise InputError(f"--opset is {self.opset!r}.", f"Give {OPSETS[0]} to {OPSETS[-1]}.")
        for pattern in self.keep_fp32:
            try:
                re.compile(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise InputError(
                    f"--keep-fp32 '{pattern}' is not a regular expression: {error}.",
                    r"Give one such as 'mid_block\.attentions'.",
                ) from error
        for flag, floor in (("--min-psnr", self.min_psnr), ("--min-snr", self.min_snr)):
            if floor is not None and not abs(floor) <= 1000:
                raise InputError(f"{flag} is {floor}.", "Give a number of decibels.")
        if self.max_kl is not None and not 0 < self.max_kl <= 100:
            raise InputError(f"--max-kl is {self.max_kl}.", "Give a number above 0, such as 0.05.")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise InputError(
                f"--min-agreement is {self.min_agreement}.", "Give a part of 1, such as 0.9."
            )
        if self.max_weight_growth is not None and not self.max_weight_growth >= 1:
            raise InputError(
                f"--max-weight-growth is {self.max_weight_growth}.",
                "Give a factor of at least 1: 1 allows no growth, 1.5 allows half as much again.",
            )
