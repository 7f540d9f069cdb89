"""The options of a job, validated once for both the command line and the Python functions."""

from __future__ import annotations

import numbers
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from export_model.catalog import DEFAULT_TARGET, PROCESSORS, PROVIDERS, SCHEMES, TARGETS
from export_model.errors import InputError, KeywordError, unknown

OPSETS = range(17, 24)
DEFAULT_MAX_TOKENS = 256
"""The most new tokens that `generate` gives without --max-tokens."""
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
    """Return the flag of `generate` that sets this argument of a pipeline."""
    return "--" + _FLAGS.get(keyword, keyword).replace("_", "-")


def choice(what: str, given: str, choices: Collection[str]) -> str:
    """Return the one of `choices` that `given` names, in any letter case."""
    if not isinstance(given, str) or given.strip().lower() not in choices:
        raise unknown(what, str(given), choices)
    return given.strip().lower()


def _as_names(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return the values of a repeatable option as a tuple, without duplicates."""
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable | None) else value
    items = list(items or ())
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"An option has {value!r}.", "Give a name, or a list of names.")
    return tuple(dict.fromkeys(items))


@dataclass
class Options:
    """How to build and validate a graph. `export_model.export` describes the fields."""

    scheme: str | None = None
    """The name of a precision scheme. Without one, the graph keeps the precision that it has."""
    fp16_io: bool = False
    keep_fp32: Sequence[str] = ()
    outputs: Sequence[str] = ()
    """The outputs to keep. By default, all."""
    optimize_for: str = DEFAULT_TARGET
    providers: Sequence[str] = ()
    skip: Sequence[str] = ()
    validate: bool = True
    min_psnr: float | None = None
    min_snr: float | None = None
    max_weight_growth: float | None = None
    tune: bool = False
    processor: str | None = None
    max_kl: float | None = None
    min_agreement: float | None = None
    opset: int | None = None
    """By default 20, or that of a source ONNX file if it has a later one."""
    single_file: bool = False
    cache: bool = True
    with_bf16: bool = False
    """Whether the layers that int8 leaves in floats are to be bf16."""

    @classmethod
    def keywords(cls) -> list[str]:
        """List the keywords that users may give. Each scheme is one, as in `fp16=True`."""
        others = (field.name for field in fields(cls) if field.name not in ("scheme", "with_bf16"))
        return [*SCHEMES, *others]

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Options:
        for name in keywords:
            if name not in cls.keywords():
                error = unknown("keyword", name, cls.keywords())
                raise KeywordError(error.cause, error.remedy)
        schemes = [name for name in SCHEMES if keywords.pop(name, False)]
        if schemes == ["int8", "bf16"]:
            return cls("int8", with_bf16=True, **keywords)
        if len(schemes) > 1:
            flags = " and ".join(f"--{name}" for name in schemes)
            raise InputError(f"{flags} cannot be combined.", "Choose one precision.")
        return cls(schemes[0] if schemes else None, **keywords)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, object], more: Mapping[str, object]) -> Options:
        """Take the options among a function's named `arguments`, and all of its `**more`."""
        named = {name: arguments[name] for name in cls.keywords() if name in arguments}
        return cls.from_keywords(**named, **more)

    @property
    def limits(self) -> tuple[float | None, ...]:
        """The user's thresholds, in the order that `Criteria.overridden` takes them."""
        return self.min_psnr, self.min_snr, self.max_kl, self.min_agreement

    def refuse_token_limits(self) -> None:
        """Refuse --max-kl and --min-agreement. Call it for a model that is not a decoder."""
        if self.max_kl is not None or self.min_agreement is not None:
            raise InputError(
                "--max-kl and --min-agreement apply to a model that generates text.",
                "Use --min-snr for this one.",
            )

    def __post_init__(self) -> None:
        for name in ("min_psnr", "min_snr", "max_kl", "min_agreement", "max_weight_growth"):
            if not isinstance(getattr(self, name), numbers.Real | None):
                raise InputError(f"{name} is {getattr(self, name)!r}.", "Give a number.")
        self.optimize_for = choice("target", self.optimize_for, TARGETS)
        self.providers = _as_names(
            [choice("provider", p, PROVIDERS) for p in _as_names(self.providers)]
        )
        self.skip = _as_names([name.lower() for name in _as_names(self.skip)])
        self.outputs, self.keep_fp32 = _as_names(self.outputs), _as_names(self.keep_fp32)
        if self.keep_fp32 and self.scheme is None:
            flags = " or ".join(f"--{name}" for name in SCHEMES)
            raise InputError("--keep-fp32 applies to a lower precision.", f"Add {flags}.")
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
        for flag, threshold in (("--min-psnr", self.min_psnr), ("--min-snr", self.min_snr)):
            if threshold is not None and not abs(threshold) <= 1000:
                raise InputError(f"{flag} is {threshold}.", "Give a number of decibels.")
        if self.max_kl is not None and not 0 < self.max_kl <= 100:
            raise InputError(f"--max-kl is {self.max_kl}.", "Give a number above 0, such as 0.05.")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise InputError(
                f"--min-agreement is {self.min_agreement}.", "Give a fraction, such as 0.9."
            )
        if self.max_weight_growth is not None and not self.max_weight_growth >= 1:
            raise InputError(
                f"--max-weight-growth is {self.max_weight_growth}.",
                "Give a factor of at least 1: 1 allows no growth, 1.5 allows 50% more.",
            )
