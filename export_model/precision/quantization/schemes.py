"""The int8 and int4 schemes. Each layer gets the cheapest config that the criteria allow."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping

from export_model.catalog import QUANTIZATION_BACKENDS
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.layers import Layer
from export_model.precision.quantization.layers.reach import PARTLY_REACHED, UNREACHED
from export_model.precision.quantization.search import QuantizationSearch
from export_model.precision.quantization.search_space import SearchPolicy
from export_model.precision.scheme import Scheme
from export_model.precision.search import Search, SearchContext
from export_model.providers.lookup import provider_named
from export_model.providers.provider import Provider
from export_model.report import Precision, Report
from export_model.report.precision import Cause
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.tokens import DEFAULT_LIMITS, TokenLimits

_CAUSES = {
    Cause.ACCURACY: "would lose too much accuracy",
    Cause.NO_KERNEL: "has no such kernel",
    Cause.NOT_FASTER: "is as fast in fp32 at this size",
    Cause.ATTENTION: "is attention, which stays in fp32",
    Cause.PINNED: "is pinned by --keep-fp32",
    Cause.ALREADY_QUANTIZED: "has weights that were already quantized",
    Cause.NOT_REACHED: "needs samples that take another branch",
    Cause.EXACT: "computes angles, indices, lengths, masks or routing",
    Cause.NO_WEIGHTS: "has no constant weights",
    Cause.NOT_FINITE: "has inputs that are not always finite",
    Cause.NOT_FP32: "was not in fp32",
}
_WORTH_A_LOOSER_THRESHOLD = 0.05


class Int8(Scheme, SearchPolicy):
    """Dynamic int8 quantization where it is faster, and weight-only quantization elsewhere."""

    criteria = Criteria(min_psnr=35.0, min_snr=30.0, tokens=DEFAULT_LIMITS)
    smallest_size = 1 / 4
    min_expert_snr = 20
    trades_accuracy = True

    def search(self, context: SearchContext) -> Search:
        backend = pkgutil.resolve_name(QUANTIZATION_BACKENDS[context.target.quantization_backend])
        return QuantizationSearch(self.name, self, backend(context.scratch), context)

    def why_not_on(self, provider: Provider) -> str | None:
        return provider.why_no_int8

    def allows(self, layer: Layer, config: QuantizationConfig, context: SearchContext) -> bool:
        """A portable graph has standard ops only, and the kernel for a whole LSTM is not one."""
        if layer.is_recurrent and context.target.runs_anywhere and not config.per_token:
            return False
        return super().allows(layer, config, context)

    def plans_for(self, processor: str) -> bool:
        return True

    def notes(self, report: Report) -> list[str]:
        precision, notes = report.precision, []
        if precision is not None and precision.shortfall:
            note = f"{self._describe_share(precision)}: {_describe_causes(precision.shortfall)}."
            if precision.shortfall.get(Cause.ACCURACY, 0) >= _WORTH_A_LOOSER_THRESHOLD:
                looser = "A lower --min-snr" if report.max_kl is None else "A higher --max-kl"
                note += f" {looser} may allow more."
            notes.append(note)
        elif precision is None or not precision.layers:
            more = " more" if precision is not None and precision.int8_share else ""
            return [f"Nothing{more} is {self.name}: the model has no layers with fp32 weights."]
        if any(layer.reason in (UNREACHED.text, PARTLY_REACHED) for layer in precision.layers):
            notes.append(
                "Layers in a branch or loop that too few samples reach keep 32 bits, or 16 if they "
                "share weights with others. Give --inputs several samples for each branch."
            )
        return notes

    def _describe_share(self, precision: Precision) -> str:
        return f"Only {precision.int8_share or 0:.0%} of the arithmetic is int8"


def _describe_causes(shares: Mapping[str, float]) -> str:
    shown = [cause for cause in shares if shares[cause] >= 0.005]
    return ", ".join(f"{shares[cause]:.0%} {_CAUSES[Cause(cause)]}" for cause in shown)


class Int4(Int8):
    """Adds per-group configs to int8's. Those with 4 bits are quantized by GPTQ."""

    criteria = Criteria(min_psnr=35.0, min_snr=30.0, tokens=TokenLimits(0.1, 0.75))
    smallest_size = 1 / 8
    min_expert_snr = 10
    fewest_bits = 4
    keeps_prequantized = True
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

    def notes(self, report: Report) -> list[str]:
        precision = report.precision
        if precision is None or not precision.prequantized_matrices:
            return super().notes(report)
        kept, count = precision.kept_matrices, precision.prequantized_matrices
        note = (
            f"{kept} of the checkpoint's {count} matrices of up to 4 bits keep their integers, "
            "scales and zero points."
        )
        if kept < count:
            note += (
                " The others are not in this graph, were changed by an adapter, stay in fp32, or "
                "have groups that no kernel takes."
            )
        return [note, *super().notes(report)]

    def uses_gptq(self, config: QuantizationConfig) -> bool:
        return config.per_group and config.bits == 4

    def _describe_share(self, precision: Precision) -> str:
        return f"Only {precision.int4_share or 0:.0%} of the weights have 4 bits"
