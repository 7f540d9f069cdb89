"""The int8 and int4 schemes. Each layer gets the cheapest config that the criteria allow."""

from __future__ import annotations

import pkgutil

from export_model.catalog import QUANTIZATION_BACKENDS
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.layers import Layer
from export_model.precision.quantization.search import QuantizationSearch
from export_model.precision.quantization.search_space import SearchPolicy
from export_model.precision.scheme import Scheme
from export_model.precision.search import Search, SearchContext
from export_model.providers.lookup import provider_named
from export_model.providers.provider import Provider
from export_model.report import Precision, Report
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.tokens import DEFAULT_LIMITS, TokenLimits


class Int8(Scheme, SearchPolicy):
    """Dynamic int8 quantization where it is faster, and weight-only quantization elsewhere."""

    criteria = Criteria(min_psnr=35.0, min_snr=30.0, tokens=DEFAULT_LIMITS)
    smallest_size = 1 / 4
    trades_accuracy = True

    def search(self, context: SearchContext) -> Search:
        backend = pkgutil.resolve_name(QUANTIZATION_BACKENDS[context.target.quantization_backend])
        return QuantizationSearch(self.name, self, backend(context.scratch), context)

    def why_not_on(self, provider: Provider) -> str | None:
        return provider.why_no_int8

    def plans_for(self, processor: str) -> bool:
        return True

    def notes(self, report: Report) -> list[str]:
        precision = report.precision
        if precision is None or not (precision.int8_share or precision.layers):
            return [f"Nothing is {self.name}: the model has no layers with fp32 weights."]
        looser = "A lower --min-snr" if report.max_kl is None else "A higher --max-kl"
        shortfall = self._describe_low_share(precision)
        return [] if shortfall is None else [f"{shortfall} {looser} may allow more."]

    def _describe_low_share(self, precision: Precision) -> str | None:
        """Say so if less than half of the model has this scheme's precision."""
        if precision.int8_share is None or precision.int8_share >= 0.5:
            return None
        return (
            f"Only {precision.int8_share:.0%} of the arithmetic is int8: the rest is as fast in "
            "fp32, or needs its accuracy."
        )


class Int4(Int8):
    """Adds per-group configs to int8's. Those with 4 bits are quantized by GPTQ."""

    criteria = Criteria(min_psnr=35.0, min_snr=30.0, tokens=TokenLimits(0.1, 0.75))
    smallest_size = 1 / 8
    calibration_tokens = 8192

    def why_not_on(self, provider: Provider) -> str | None:
        return provider.why_no_int4

    def size_weight(self, context: SearchContext) -> float:
        """Make 4 bits the cheapest config. In a decoder they also save time."""
        return 4 if context.decoder is not None else 8

    def allows(self, layer: Layer, config: QuantizationConfig, context: SearchContext) -> bool:
        """Per-group kernels run on GPUs too, and integer ones only on the CPU."""
        has_int8 = provider_named(context.target.provider).why_no_int8 is None
        return config.per_group or (has_int8 and super().allows(layer, config, context))

    def uses_gptq(self, config: QuantizationConfig) -> bool:
        return config.per_group and config.bits == 4

    def _describe_low_share(self, precision: Precision) -> str | None:
        share = precision.int4_share or 0
        if share >= 0.5:
            return None
        return (
            f"Only {share:.0%} of the weights have 4 bits: the rest have no 4-bit kernel, or need "
            "their accuracy."
        )
