"""What an output must meet, to count as the same as its reference."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.report import Comparison, Report
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import LOGITS, PRESENT, DecoderSpec
from export_model.validation.metrics import tokens
from export_model.validation.metrics.comparator import Comparator
from export_model.validation.metrics.measures import Signal
from export_model.validation.metrics.output_kinds import CLASSIFYING, OutputKind, output_kinds
from export_model.validation.metrics.padding import masks_for
from export_model.validation.metrics.profiles import TINY as TINY
from export_model.validation.metrics.profiles import Profile, profile_of
from export_model.validation.metrics.tokens import TokenLimits

_BY_TOKENS = (OutputKind.NEXT_TOKENS, OutputKind.CACHE)
_IGNORED_IN_FP32 = 2.0**-18, 2.0**-18
_IGNORED_OTHERWISE = 2.0**-22, 2.0**-20
"""Errors that fp32's own rounding explains, in the whole and in channels, as a part of the RMS.

A lower precision gets less, since its search would spend all that is allowed.
"""
_ROW_ALLOWANCE_DB = 12
_PSNR_LEAD_DB = 5
_FP32_SNR = 60.0
_USUAL_SNR = 30.0
"""The limits below hold at this threshold and above it. Below it, they loosen with it."""
_MOST_KL = 0.01
_LEAST_COSINE = 0.99
_CLEAR_LEAD = 0.1
"""A top class that leads by this part of the signal's RMS must not change."""


@dataclass(frozen=True)
class Criteria:
    """The defaults suit a graph whose precision was not lowered. Thresholds are in dB."""

    min_psnr: float = 80.0
    min_snr: float | None = _FP32_SNR
    """With None, floats are judged by PSNR alone."""
    kinds: Mapping[str, OutputKind] = field(default_factory=dict)
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    tokens: TokenLimits | None = None
    """What a decoder is judged by, in place of the thresholds."""
    min_channel_snr: float = _USUAL_SNR
    """For each group of channels. It is no higher in fp32, where weak frequencies are noisy."""
    judges_padding: bool = False
    """Whether padded positions are read, as those of a diffusion pipeline's text encoder are."""

    def overridden(
        self,
        min_psnr: float | None,
        min_snr: float | None,
        max_kl: float | None = None,
        min_agreement: float | None = None,
    ) -> Criteria:
        """With the user's limits. Thresholds in decibels replace those on tokens too."""
        found = self._with_floors(min_psnr, min_snr)
        if max_kl is None and min_agreement is None:
            return found
        usual = self.tokens or tokens.USUAL_LIMITS
        max_kl = usual.max_kl if max_kl is None else max_kl
        if min_agreement is None:  # it follows a looser KL, or would stand in its way
            looser = usual.raised(min(0, 10 * math.log10(usual.max_kl / max_kl)))
            min_agreement = round(max(looser.min_agreement, 0), 3)
        return dataclasses.replace(found, tokens=TokenLimits(max_kl, min_agreement))

    def _with_floors(self, min_psnr: float | None, min_snr: float | None) -> Criteria:
        """PSNR's follows a lower SNR down, or would stand in its way."""
        if min_psnr is None and min_snr is None:
            return self
        if min_psnr is None and min_snr is not None:
            min_psnr = min(self.min_psnr, min_snr + _PSNR_LEAD_DB)
        assert min_psnr is not None
        channels = self.min_channel_snr
        if min_snr is not None:
            channels = min(channels, min_snr) if self._is_for_fp32 else min_snr
        return dataclasses.replace(
            self, min_psnr=min_psnr, min_snr=min_snr, min_channel_snr=channels, tokens=None
        )

    def raised(self, margin_db: float) -> Criteria:
        snr = None if self.min_snr is None else self.min_snr + margin_db
        limits = self.tokens and self.tokens.raised(margin_db) if margin_db else self.tokens
        psnr = self.min_psnr + margin_db
        channels = self.min_channel_snr + margin_db
        return dataclasses.replace(
            self, min_psnr=psnr, min_snr=snr, min_channel_snr=channels, tokens=limits
        )

    def for_model(self, kind: str, decoder: DecoderSpec | None) -> Criteria:
        """Adapt the criteria to a model. Diffusion models read their texts' padding."""
        limits = None if decoder is None else self.tokens
        return dataclasses.replace(self, judges_padding=kind.startswith("diffusers"), tokens=limits)

    def for_logits(self, outputs: Iterable[str]) -> Criteria:
        """Treat these outputs as the logits of each step of a generated text."""
        kind = OutputKind.LOGITS if self.tokens is None else OutputKind.NEXT_TOKENS
        return dataclasses.replace(self, kinds=dict.fromkeys(outputs, kind))

    def record(self, report: Report) -> None:
        """Write the token limits into a report, if they apply."""
        if self.tokens is not None:
            report.max_kl, report.min_agreement = self.tokens

    def judges_by_tokens(self, model: ir.Model) -> bool:
        return self.tokens is not None and DecoderSpec.of(model.graph) is not None

    def for_outputs(
        self, model: ir.Model, references: Sequence[Arrays], inputs: Sequence[Arrays] = ()
    ) -> Criteria:
        """These criteria, with the kind and the profile of each of the model's outputs.

        `references` are the outputs on real samples, and `inputs` are those samples. Probes and
        resized copies must be left out, since they say nothing about how much an output varies.
        An output that has a profile already keeps it.
        """
        kinds = output_kinds(model)
        if self.judges_by_tokens(model):
            kinds |= {name: OutputKind.CACHE for name in kinds if name.startswith(PRESENT)}
            kinds[LOGITS] = OutputKind.NEXT_TOKENS
        profiles = dict(self.profiles)
        samples = list(zip(references, inputs or [{}] * len(references), strict=True))
        for output in model.graph.outputs:
            name = q.name_of(output)
            if name not in profiles and kinds[name] not in _BY_TOKENS:
                masks = () if self.judges_padding else masks_for(output, model.graph.inputs)
                found = [(outputs[name], given) for outputs, given in samples if name in outputs]
                profiles[name] = profile_of(output, kinds[name], masks, found)
        return dataclasses.replace(self, kinds=kinds, profiles=profiles)

    @property
    def pooled(self) -> Mapping[str, Signal]:
        """The signal of each output that is tiny in some samples."""
        return {name: x.tiny for name, x in self.profiles.items() if x.tiny is not None}

    def error_vectors(
        self, expected: np.ndarray, output: str = "", inputs: Arrays | None = None
    ) -> Callable[[np.ndarray], list[np.ndarray]]:
        """A function from a float output to its errors, for estimating what each layer costs.

        It gives one vector for the whole output, and one for each group of channels. The squares
        of a vector add up to the power of the error over that of the signal, as SNR has them.
        """
        return self._comparator(output).error_vectors(expected, inputs or {})

    def compare(
        self,
        actual: np.ndarray,
        expected: np.ndarray,
        sample: str = "",
        output: str = "",
        inputs: Arrays | None = None,
    ) -> Comparison:
        """Measure one output, and judge it. `inputs` tell which positions are padding."""
        found = Comparison(sample, output, None, None, False)
        kind, actual = self.kinds.get(output), np.asarray(actual)
        if kind in _BY_TOKENS:
            tokens.measure(found, actual, expected, inputs or {}, kind == OutputKind.CACHE)
        else:
            self._comparator(output).measure(found, actual, expected, inputs or {})
        faults = [text for excess, text in self._excesses(found) if not excess <= 1]
        found.shortfall = found.problem or next(iter(faults), "") or found.shortfall
        found.passed = not found.shortfall
        return found

    def compare_all(
        self, actual: Arrays, expected: Arrays, sample: str = "", inputs: Arrays | None = None
    ) -> list[Comparison]:
        return [
            self.compare(actual[name], reference, sample, name, inputs)
            if name in actual
            else Comparison(sample, name, None, None, False, "is missing", "is missing")
            for name, reference in expected.items()
        ]

    def noise(self, comparisons: Sequence[Comparison]) -> float:
        """The worst error's power, as a part of what is allowed. Independent errors add up."""
        if any(each.problem for each in comparisons):
            return math.inf
        excesses = [excess for each in comparisons for excess, _ in self._excesses(each)]
        least = 0.0 if all(each.passed for each in comparisons) else 1.0
        return max([least, *excesses])

    def _comparator(self, output: str) -> Comparator:
        kind, profile = (
            self.kinds.get(output, OutputKind.VALUES),
            self.profiles.get(output, Profile()),
        )
        clear_lead = math.inf if self.min_snr is None else _CLEAR_LEAD * self._looseness**0.5
        noise, channel_noise = _IGNORED_IN_FP32 if self._is_for_fp32 else _IGNORED_OTHERWISE
        # A threshold above the default is the user's wish, and earns no more signal.
        least = noise * 10 ** (min(self.min_snr or 0, _FP32_SNR) / 20)
        least_in_channels = channel_noise * 10 ** (min(self.min_channel_snr, _USUAL_SNR) / 20)
        return Comparator(kind, profile, clear_lead, least, least_in_channels)

    @property
    def _is_for_fp32(self) -> bool:
        """Only there is the threshold on channels under the threshold on the whole."""
        return (self.min_snr or 0) > self.min_channel_snr

    @property
    def _looseness(self) -> float:
        return 10 ** (max(0, _USUAL_SNR - (self.min_snr or 0)) / 10)

    @property
    def _least_agreement(self) -> float:
        return 0.999 if self._is_for_fp32 or self.min_psnr >= Criteria.min_psnr else 0.99

    def _excesses(self, found: Comparison) -> Iterator[tuple[float, str]]:
        """Each measure as a multiple of its limit, and what to say if that is above 1."""
        if found.by_tokens and self.tokens is not None:
            yield from self.tokens.excesses(found)
            return
        kind = self.kinds.get(found.output)
        if found.compared and found.agreeing is not None and kind not in CLASSIFYING:
            excess = (1 - found.agreeing / found.compared) / (1 - self._least_agreement)
            if kind == OutputKind.LABELS or (excess <= 1 and (found.max_error or 0) <= 1):
                wanted = f"{self._least_agreement:.1%}"
                yield (
                    excess,
                    f"agrees in {found.agreeing} of {found.compared} values, under {wanted}",
                )
                return
        largest = f" (largest error {found.max_error or 0:g})"
        floors = [("{:.1f} dB", found.psnr, self.min_psnr)]
        if self.min_snr is not None:
            floors += [
                ("an SNR of {:.1f} dB", found.snr, self.min_snr),
                ("a row with an SNR of {:.1f} dB", found.row_snr, self.min_snr - _ROW_ALLOWANCE_DB),
            ]
            floor = min(self.min_snr, self.min_channel_snr)
            floors.append((f"an SNR of {{:.1f}} dB in {found.channels}", found.channel_snr, floor))
        for text, figure, floor in floors:
            if figure is not None:
                fault = f"has {text.format(figure)}, under the threshold of {floor:g} dB{largest}"
                yield 10 ** ((floor - figure) / 10), fault
        if self.min_snr is not None and found.kl is not None:
            limit = _MOST_KL * self._looseness
            yield found.kl / limit, f"has a KL divergence of {found.kl:g}, above {limit:.2g}"
        if self.min_snr is not None and found.cosine is not None:
            limit = (1 - _LEAST_COSINE) * self._looseness
            fault = f"has a row with a cosine of {found.cosine:g}, under {1 - limit:.4g}"
            yield (1 - found.cosine) / limit, fault
