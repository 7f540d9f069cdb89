"""The thresholds that an output must meet, to count as the same as its reference."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.decisions import is_operand_key
from export_model.graph.analysis.detectors import detection_outputs, detector_keys
from export_model.report import Comparison
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.decoder import LOGITS, PRESENT, DecoderSpec
from export_model.validation.metrics.detections import Figures, pair_detections, worst_value_psnr
from export_model.validation.metrics.measures import HAS_NAN
from export_model.validation.metrics.metric import Metric
from export_model.validation.metrics.output_kinds import OutputKind, output_kinds
from export_model.validation.metrics.padding import masks_for
from export_model.validation.metrics.profiles import Profile, profile_of
from export_model.validation.metrics.snr import FP32_PSNR, FP32_SNR, USUAL_SNR, SnrMetric
from export_model.validation.metrics.tokens import DEFAULT_LIMITS, KlMetric, TokenLimits

_PSNR_ABOVE_SNR_DB = 5
_OPERAND = Profile(spread=math.inf)
"""A decision's operand may be two close scores, so its signal is its size and not its spread."""


@dataclass(frozen=True)
class Criteria:
    """Thresholds in dB, and what is known of each output. The defaults suit an fp32 graph."""

    min_psnr: float = FP32_PSNR
    min_snr: float | None = FP32_SNR
    """With None, floats are judged by PSNR alone."""
    kinds: Mapping[str, OutputKind] = field(default_factory=dict)
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    tokens: TokenLimits | None = None
    """The limits on a decoder's predictions, which replace the thresholds in dB."""
    min_channel_snr: float = USUAL_SNR
    """For each group of channels. It is no higher in fp32, as a spectrum's weak bins are noisy."""
    judges_padding: bool = False
    """Whether padded positions are read, as those of a diffusion pipeline's text encoder are."""
    judges_replies: bool = False
    """Whether the sample is of chats, in which only the predictions of the replies count."""
    allowances_db: Mapping[str, float] = field(default_factory=dict)
    """How much lower the thresholds are for some outputs, by name."""
    detections: Sequence[Sequence[str]] = ()
    """In a detector, the outputs of each selection of boxes. Their rows are compared as a set."""

    @property
    def metric(self) -> Metric:
        """The model's main metric. A decoder's outputs beside its logits and cache have SNR."""
        return self._snr if self.tokens is None else KlMetric(self.tokens, self.judges_replies)

    @property
    def _snr(self) -> SnrMetric:
        thresholds = self.min_psnr, self.min_snr, self.min_channel_snr
        return SnrMetric(*thresholds, self.kinds, self.profiles, self.allowances_db)

    @property
    def has_tiny_outputs(self) -> bool:
        return any(profile.tiny is not None for profile in self.profiles.values())

    def overridden(
        self,
        min_psnr: float | None,
        min_snr: float | None,
        max_kl: float | None = None,
        min_agreement: float | None = None,
    ) -> Criteria:
        """Apply the user's limits. A threshold in dB holds for every output, a decoder's too."""
        criteria = self._with_thresholds(min_psnr, min_snr)
        if max_kl is None and min_agreement is None:
            return criteria
        default = self.tokens or DEFAULT_LIMITS
        max_kl = default.max_kl if max_kl is None else max_kl
        if min_agreement is None:  # loosen it with the KL, or it would fail first
            looser = default.with_margin(min(0, 10 * math.log10(default.max_kl / max_kl)))
            min_agreement = round(max(looser.min_agreement, 0), 3)
        return dataclasses.replace(criteria, tokens=TokenLimits(max_kl, min_agreement))

    def _with_thresholds(self, min_psnr: float | None, min_snr: float | None) -> Criteria:
        if min_psnr is None:
            if min_snr is None:
                return self
            min_psnr = min(self.min_psnr, min_snr + _PSNR_ABOVE_SNR_DB)  # or PSNR would fail first
        channels = self.min_channel_snr
        if min_snr is not None:
            channels = min(channels, min_snr) if self._snr.is_for_fp32 else min_snr
        return dataclasses.replace(
            self,
            min_psnr=min_psnr,
            min_snr=min_snr,
            min_channel_snr=channels,
            tokens=None,
            allowances_db={},
        )

    def with_thresholds_of(self, other: Criteria) -> Criteria:
        """Keep the metric and what is known of the outputs, and take the limits of `other`."""
        return dataclasses.replace(
            self,
            min_psnr=other.min_psnr,
            min_snr=other.min_snr,
            min_channel_snr=other.min_channel_snr,
            tokens=self.tokens and other.tokens,
        )

    def with_margin(self, margin_db: float) -> Criteria:
        """Make every limit stricter by a margin, or looser by a negative one."""
        return dataclasses.replace(
            self,
            min_psnr=self.min_psnr + margin_db,
            min_snr=None if self.min_snr is None else self.min_snr + margin_db,
            min_channel_snr=self.min_channel_snr + margin_db,
            tokens=self.tokens.with_margin(margin_db) if self.tokens and margin_db else self.tokens,
        )

    def for_model(self, kind: str, decoder: DecoderSpec | None) -> Criteria:
        """Adapt the criteria to a model. Diffusion models read their texts' padding."""
        limits = None if decoder is None else self.tokens
        return dataclasses.replace(self, judges_padding=kind.startswith("diffusers"), tokens=limits)

    def for_sample(self, sample: Sample) -> Criteria:
        """Adapt the criteria to one sample."""
        return dataclasses.replace(self, judges_replies=sample.ends_in_replies)

    def for_logits(self, outputs: Iterable[str]) -> Criteria:
        """Treat these outputs as the logits of each step of a generated text."""
        kind = OutputKind.LOGITS if self.tokens is None else OutputKind.DECODER
        return dataclasses.replace(self, kinds=dict.fromkeys(outputs, kind))

    def for_outputs(
        self, model: ir.Model, references: Sequence[Arrays], inputs: Sequence[Arrays] = ()
    ) -> Criteria:
        """Add the kind of each of the model's outputs, and a profile if it has none yet.

        `references` are the outputs on real samples, and `inputs` are those samples. Probes and
        resized copies must be left out, since they say nothing about how much an output varies.
        """
        kinds, profiles = output_kinds(model), dict(self.profiles)
        is_decoder = self.tokens is not None and DecoderSpec.of(model.graph) is not None
        samples = list(zip(references, inputs or [{}] * len(references), strict=True))
        for output in model.graph.outputs:
            name = q.name_of(output)
            if is_decoder and (name == LOGITS or name.startswith(PRESENT)):
                kinds[name] = OutputKind.DECODER
            elif name not in profiles:
                masks = () if self.judges_padding else masks_for(output, model.graph.inputs)
                values = [(outputs[name], sample) for outputs, sample in samples if name in outputs]
                profiles[name] = profile_of(output, kinds[name], masks, values)
        profiles |= dict.fromkeys(detector_keys(model.graph), _OPERAND)
        detections = detection_outputs(model.graph)
        return dataclasses.replace(self, kinds=kinds, profiles=profiles, detections=detections)

    def compare(
        self,
        actual: np.ndarray,
        expected: np.ndarray,
        sample: str = "",
        output: str = "",
        inputs: Arrays | None = None,
    ) -> Comparison:
        """Measure one output, and judge it. `inputs` tell which positions are padding."""
        result = Comparison(sample, output, None, None, False)
        metric = self.metric if self.kinds.get(output) == OutputKind.DECODER else self._snr
        metric.measure(result, np.asarray(actual), expected, inputs or {})
        return self._judged(result)

    def _judged(self, result: Comparison) -> Comparison:
        metric = self.metric if self.kinds.get(result.output) == OutputKind.DECODER else self._snr
        faults = (text for ratio, text in metric.error_ratios(result) if not ratio <= 1)
        result.shortfall = result.problem or next(faults, "") or result.shortfall
        result.passed = not result.shortfall
        return result

    def compare_all(
        self, actual: Arrays, expected: Arrays, sample: str = "", inputs: Arrays | None = None
    ) -> list[Comparison]:
        actual, figures = pair_detections(self.detections, actual, expected)
        results = []
        for name, reference in expected.items():
            if name not in actual:
                result = Comparison(sample, name, None, None, False, "is missing", "is missing")
            elif is_operand_key(name):
                result = self._compare_operand(actual[name], reference, sample, name)
            else:
                result = self.compare(actual[name], reference, sample, name, inputs)
            if name in figures:
                has_nan = np.isnan(actual[name]).any() and not np.isnan(reference).any()
                result = self._with_figures(result, figures[name], bool(has_nan))
            results.append(result)
        return results

    def _compare_operand(
        self, actual: np.ndarray, expected: np.ndarray, sample: str, key: str
    ) -> Comparison:
        """Limit each value's error too, so that only a near tie can be decided differently."""
        if actual.shape != expected.shape:
            return self.compare(actual, expected, sample, key)
        criteria = dataclasses.replace(self, profiles={key: _OPERAND})
        result = criteria.compare(actual.ravel(), expected.ravel(), sample, key)
        result.worst_psnr = worst_value_psnr(actual, expected)
        return self._judged(result)

    def _with_figures(self, result: Comparison, figures: Figures, has_nan: bool) -> Comparison:
        problem, result.worst_psnr, result.detections, result.unpaired = figures
        result.problem = HAS_NAN if has_nan else problem or result.problem
        return self._judged(result)

    def judge_count(self, result: Comparison) -> Comparison:
        """Judge an output of boxes only by how many detections it loses or adds."""
        count = Comparison(result.sample, result.output, None, None, False, near_ties=True)
        count.detections, count.unpaired = result.detections, result.unpaired
        return self._judged(count)

    def error_ratio(self, comparisons: Sequence[Comparison]) -> float:
        """Return the worst error's power as a multiple of its limit. Independent errors add up."""
        if any(result.problem for result in comparisons):
            return math.inf
        ratios = [0.0 if all(result.passed for result in comparisons) else 1.0]
        for result in comparisons:
            metric = self.metric if result.by_tokens else self._snr
            ratios += [ratio for ratio, _ in metric.error_ratios(result)]
        return max(ratios)
