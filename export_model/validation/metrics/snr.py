"""The default metric: PSNR and SNR, with further checks for classes, embeddings and integers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from export_model.report import Comparison
from export_model.shapes.arrays import Arrays
from export_model.validation.metrics.comparator import ROW_ALLOWANCE_DB, Comparator
from export_model.validation.metrics.measures import decibels
from export_model.validation.metrics.metric import ErrorVectors, Metric
from export_model.validation.metrics.output_kinds import CLASSIFYING, OutputKind
from export_model.validation.metrics.profiles import Profile

FP32_PSNR, FP32_SNR = 80.0, 60.0
USUAL_SNR = 30.0
"""The next three limits hold at this threshold and above it. Below it, they loosen with it."""
_MOST_KL = 0.01
_LEAST_COSINE = 0.99
_CLEAR_MARGIN = 0.1
"""A top class that leads by this fraction of the signal's RMS must not change."""
_IGNORED_IN_FP32 = 2.0**-18, 2.0**-18
_IGNORED_OTHERWISE = 2.0**-22, 2.0**-20
"""Errors that fp32's own rounding explains, in the whole and in channels, relative to the RMS.

A lower precision gets less, since its search would spend all that is allowed.
"""
_USUAL_PEAK_DB = 10
_UNPAIRED_SHARE, _UNPAIRED_ALWAYS = 0.1, 2
"""Near ties may lose or add this share of a sample's detections, and so many more."""


@dataclass(frozen=True)
class SnrMetric(Metric):
    """Its fields are those of `Criteria`."""

    min_psnr: float
    min_snr: float | None
    min_channel_snr: float
    kinds: Mapping[str, OutputKind]
    profiles: Mapping[str, Profile]
    allowances_db: Mapping[str, float]

    is_in_decibels = True

    @property
    def limit(self) -> float:
        snr = self.min_psnr - _USUAL_PEAK_DB if self.min_snr is None else self.min_snr
        return 10 ** (-snr / 10)

    @property
    def is_for_fp32(self) -> bool:
        """Only fp32's threshold on channels is under its threshold on the whole output."""
        return (self.min_snr or 0) > self.min_channel_snr

    @property
    def _looseness(self) -> float:
        return 10 ** (max(0, USUAL_SNR - (self.min_snr or 0)) / 10)

    def measure(
        self, result: Comparison, actual: np.ndarray, expected: np.ndarray, inputs: Arrays
    ) -> None:
        result.allowance_db = self.allowances_db.get(result.output, 0)
        self._comparator(result.output).measure(result, actual, expected, inputs)

    def error_vectors(
        self, expected: np.ndarray, tensor: str, inputs: Arrays, rounded: np.ndarray | None = None
    ) -> ErrorVectors:
        """Give a vector for the whole tensor, for each channel group, and for the worst rows."""
        vectors = self._comparator(tensor).error_vectors(expected, inputs, rounded)
        weight = 10 ** (-self.allowances_db.get(tensor, 0) / 20)
        return lambda actual: [weight * vector for vector in vectors(actual)]

    def as_snr_and_kl(self, error_power: float) -> tuple[float, None]:
        return round(decibels(1, error_power**0.5), 1), None

    def _comparator(self, output: str) -> Comparator:
        clear_margin = math.inf if self.min_snr is None else _CLEAR_MARGIN * self._looseness**0.5
        ignored, ignored_in_channels = _IGNORED_IN_FP32 if self.is_for_fp32 else _IGNORED_OTHERWISE
        # Capped, so that a threshold above the default really is stricter.
        least = ignored * 10 ** (min(self.min_snr or 0, FP32_SNR) / 20)
        least_in_channels = ignored_in_channels * 10 ** (min(self.min_channel_snr, USUAL_SNR) / 20)
        kind = self.kinds.get(output, OutputKind.VALUES)
        profile = self.profiles.get(output, Profile())
        return Comparator(kind, profile, clear_margin, least, least_in_channels)

    def error_ratios(self, result: Comparison) -> Iterator[tuple[float, str]]:
        lowered = dataclasses.replace(
            self,
            min_psnr=self.min_psnr - result.allowance_db,
            min_snr=None if self.min_snr is None else self.min_snr - result.allowance_db,
            min_channel_snr=self.min_channel_snr - result.allowance_db,
        )
        return lowered._error_ratios(result)

    def _error_ratios(self, result: Comparison) -> Iterator[tuple[float, str]]:
        if result.near_ties:
            unpaired, detections = result.unpaired or 0, result.detections or 0
            most = _UNPAIRED_SHARE * detections + _UNPAIRED_ALWAYS
            yield (unpaired / most) ** 2, f"loses or adds {unpaired} of {detections} detections"
        if result.worst_psnr is not None:
            threshold = self.min_psnr - ROW_ALLOWANCE_DB
            fault = f"has {result.worst_psnr:.1f} dB at its worst, under {threshold:g} dB"
            yield 10 ** ((threshold - result.worst_psnr) / 10), fault
        kind, agreeing, compared = self.kinds.get(result.output), result.agreeing, result.compared
        if compared and agreeing is not None and kind not in CLASSIFYING:
            least = 0.999 if self.is_for_fp32 or self.min_psnr >= FP32_PSNR else 0.99
            ratio = (1 - agreeing / compared) / (1 - least)
            if kind == OutputKind.LABELS or (ratio <= 1 and (result.max_error or 0) <= 1):
                yield ratio, f"agrees in {agreeing} of {compared} values, under {least:.1%}"
                return
        checks = [("{:.1f} dB", result.psnr, self.min_psnr)]
        if self.min_snr is not None:
            in_rows = self.min_snr - ROW_ALLOWANCE_DB
            in_channels = min(self.min_snr, self.min_channel_snr)
            checks += [
                ("an SNR of {:.1f} dB", result.snr, self.min_snr),
                ("a row with an SNR of {:.1f} dB", result.row_snr, in_rows),
                (f"an SNR of {{:.1f}} dB in {result.channels}", result.channel_snr, in_channels),
            ]
        largest = f"(largest error {result.max_error or 0:g})"
        for text, figure, threshold in checks:
            if figure is not None:
                fault = f"has {text.format(figure)}, under the threshold of {threshold:g} dB"
                yield 10 ** ((threshold - figure) / 10), f"{fault} {largest}"
        if self.min_snr is not None and result.kl is not None:
            limit = _MOST_KL * self._looseness
            yield result.kl / limit, f"has a KL divergence of {result.kl:g}, above {limit:.2g}"
        if self.min_snr is not None and result.cosine is not None:
            limit = (1 - _LEAST_COSINE) * self._looseness
            fault = f"has a row with a cosine of {result.cosine:g}, under {1 - limit:.4g}"
            yield (1 - result.cosine) / limit, fault
