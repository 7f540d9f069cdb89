"""The search of bf16, alone or for the layers that quantization leaves in floats."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Collection

from export_model.graph.analysis.bf16 import BFLOAT16
from export_model.graph.analysis.flops import Count
from export_model.passes.base import Pass
from export_model.precision import regions
from export_model.precision.mixed.bf16_conversion import RoundToBf16, bf16_nodes
from export_model.precision.mixed.search import MixedPrecisionScheme, MixedPrecisionSearch
from export_model.precision.mixed.sensitivity import most_sensitive_tensors
from export_model.precision.plan import PrecisionPlan, Reason
from export_model.precision.scheme import Scheme
from export_model.precision.search import SearchContext
from export_model.providers.processors import VNNI
from export_model.report import Precision
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria

logger = logging.getLogger(__name__)

_PROCESSOR = dataclasses.replace(VNNI, fp32_mac_rate=2 * VNNI.fp32_mac_rate)
"""What int8 competes with. A processor with bf16 has VNNI, and multiplies twice as many floats."""
_BF16_ERROR = 1 / 8
"""The fraction of the allowed error power that bf16 alone may take on a tuning sample.

Quantization aims at least 1 dB below the limit, which leaves a fifth.
"""
_QUANTIZED = Reason("quantized", "has a kernel for its quantized weights")


class Bf16Search(MixedPrecisionSearch):
    repairs_near_misses = True

    def summary(self, count: Count) -> Precision:
        return dataclasses.replace(super().summary(count), bf16_share=count.share(BFLOAT16) or 0)


class Bf16AfterQuantization(Bf16Search):
    """Each kind of error is measured alone, since bf16 also changes which way int8 rounds."""

    aims_at_threshold = True

    def __init__(self, bf16: MixedPrecisionScheme, first: Scheme, context: SearchContext) -> None:
        super().__init__(bf16, dataclasses.replace(context, calibration=()))
        self._quantization = first.search(
            dataclasses.replace(context, processor=lambda: _PROCESSOR)
        )

    def run(self) -> None:
        self._quantization.run()
        super().run()
        for sample in self.context.tuning[:1]:
            self._limit_bf16_error(sample.inputs, self.context.criteria.for_sample(sample))

    def _make_plan(self) -> PrecisionPlan:
        plan = super()._make_plan()
        plan.configs = self._quantization.plan.configs
        excluded = self._quantization.nodes_excluded_from_bf16()
        plan.fp32_nodes |= dict.fromkeys(sorted(excluded), _QUANTIZED)
        return plan

    def _limit_bf16_error(self, inputs: Arrays, criteria: Criteria) -> list[str]:
        """Promote tensors until bf16 takes no more than its share of the error, and name them."""
        names = most_sensitive_tensors(
            self._model, self._scheme, self.plan, inputs, criteria, _BF16_ERROR
        )
        if names:
            logger.debug("Keeping %d tensors out of bf16", len(names))
            self._promote(names)
        return names

    @property
    def has_seen_samples(self) -> bool:
        return bool(self.context.tuning) or super().has_seen_samples

    def repair(
        self, inputs: Arrays, criteria: Criteria, psnr: float | None, error_ratio: float
    ) -> bool:
        if names := self._limit_bf16_error(inputs, criteria):
            miss = criteria.metric.describe_miss(psnr, error_ratio)
            self.add_repair(f"At {miss}, promoted to fp32: {', '.join(names)}")
        elif self._quantization.repair(inputs, criteria, psnr, error_ratio):
            self.repairs.append(self._quantization.repairs[-1])
            self.plan = self._make_plan()
        else:
            return super().repair(inputs, criteria, psnr, error_ratio)
        return True

    def repair_modules(self, modules: Collection[str]) -> bool:
        if not self._quantization.repair_modules(modules):
            return super().repair_modules(modules)
        self.plan = self._make_plan()
        return True

    def return_to_best(self) -> bool:
        """Quantization cannot go back, and its last plan is its most accurate."""
        return False

    def what_was_tried(self) -> str:
        return self._quantization.what_was_tried()

    def conversion(self, plan: PrecisionPlan, convert_io: bool) -> Pass:
        return RoundToBf16(plan, self._quantization.conversion(plan, convert_io))

    def summary(self, count: Count) -> Precision:
        summary = self._quantization.summary(count)
        in_bf16 = {node.name for node in bf16_nodes(self._model, self.plan)}
        for layer in summary.layers:
            if layer.node in in_bf16:
                layer.form = layer.form.replace("fp32", "bf16")
        kept = {name: why for name, why in self.plan.fp32_nodes.items() if why != _QUANTIZED}
        kept |= self._quantization.plan.fp32_nodes
        summary.regions = regions.regions(self._model, PrecisionPlan(kept))
        summary.repairs = list(self.repairs)
        summary.bf16_share = super().summary(count).bf16_share
        if (summary.int8_share or 0) + (summary.bf16_share or 0) >= 0.5:
            summary.shortfall = {}  # it explains why little was gained
        return summary
