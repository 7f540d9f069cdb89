"""Describing a quantized plan for the report: each layer's config, and why it has that one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from export_model.graph import query as q
from export_model.graph.analysis.flops import Count
from export_model.precision import regions
from export_model.precision.plan import PrecisionPlan
from export_model.precision.quantization.allocation import Allocation
from export_model.precision.quantization.config import FP32, QuantizationConfig
from export_model.precision.quantization.layers import Layer, as_layer_node, shortfall
from export_model.precision.quantization.layers.reach import PARTLY_REACHED
from export_model.precision.quantization.search_space import SearchSpace
from export_model.report import LayerForm, Precision, Tradeoff
from export_model.report.precision import Cause
from export_model.validation.metrics.measures import decibels

_MOST_PLOTTED = 60


class PlanSummary:
    def __init__(self, space: SearchSpace, plan: PrecisionPlan, choices: tuple[int, ...]) -> None:
        """`choices` are those of the allocation that `plan` was made from."""
        self._space, self._context = space, space.context
        self._plan, self._choices, self._configs = plan, choices, space.configs(choices)

    def for_report(self, count: Count, repairs: list[str], tradeoffs: list[Tradeoff]) -> Precision:
        context = self._context
        return Precision(
            fp16_share=None,
            regions=regions.regions(context.model, self._plan),
            ranges=[],
            repairs=repairs,
            int8_share=count.share(q.INT8),
            layers=self._layers(),
            tradeoffs=tradeoffs,
            processor=None if context.timer else context.processor().name,
            int4_share=self._share_in_4_bits(),
            shortfall=self._shortfall(count),
            prequantized_matrices=len(context.prequantized.matrices),
            kept_matrices=self._count_kept_matrices(),
        )

    def tradeoffs(
        self, front: Sequence[Allocation], measured_snrs: Mapping[tuple[int, ...], float | None]
    ) -> list[Tradeoff]:
        """Return the points of the report's plot of speed against SNR."""
        if not self._context.criteria.metric.is_in_decibels:
            return []

        def point(choices: tuple[int, ...], snr: float, measured: bool) -> Tradeoff:
            speed, size = self._space.speed_and_size(choices)
            is_chosen = measured and choices == self._choices
            return Tradeoff(round(speed, 3), round(size, 3), round(snr, 1), measured, is_chosen)

        inexact = front[:-1]
        plotted = inexact[:: len(inexact) // _MOST_PLOTTED + 1]
        estimated = [point(each.choices, decibels(1, each.error**0.5), False) for each in plotted]
        tried = [point(x, snr, True) for x, snr in measured_snrs.items() if snr is not None]
        return estimated + tried

    def _count_kept_matrices(self) -> int:
        found = self._space.backend.store.prequantized
        kept = (layer for layer, config in self._configs.items() if config.prequantized)
        rows = (found[weight.key] for layer in kept for weight in layer.weights)
        return self._context.prequantized.count_covered(rows)

    def _share_in_4_bits(self) -> float | None:
        """Return the fraction of the weights that have 4 bits, or None if none could have."""
        if all(x.bits > 4 for configs in self._space.seconds.values() for x in configs):
            return None
        in_4_bits = sum(layer.size for layer, config in self._configs.items() if config.bits == 4)
        return in_4_bits / sum(layer.size for layer in self._configs)

    def _shortfall(self, count: Count) -> dict[str, float]:
        """If under half of the model has the scheme's precision, give each cause's share."""
        bits = self._space.policy.fewest_bits
        causes = {
            layer: self._why_not_quantized(layer)
            for layer, config in self._configs.items()
            if not config.replaces_op or config.bits > bits
        }
        if bits == 4 and self._configs:
            share = self._share_in_4_bits() or 0
            return shortfall.of_weights(causes, share) if share < 0.5 else {}
        share = count.share(q.INT8) or 0
        if share >= 0.5:
            return {}
        return shortfall.of_arithmetic(self._context, self._plan, causes, share)

    def _why_not_quantized(self, layer: Layer) -> Cause:
        """Say why a layer would not have a kernel of the policy's fewest bits."""
        space = self._space
        configs = [x for x in space.allowed(layer) if x.bits == space.policy.fewest_bits]
        if not configs:
            return Cause.NO_KERNEL
        if not layer.is_reached:
            return Cause.NOT_REACHED
        if space.lacks_statistics(layer):
            return Cause.NOT_FINITE
        return Cause.ACCURACY if space.seconds[layer].keys() & configs else Cause.NOT_FASTER

    def _layers(self) -> list[LayerForm]:
        """List the nodes that read weights, in graph order."""
        space, metric = self._space, self._context.criteria.metric
        reports: dict[str | None, LayerForm] = {}
        for index, (layer, config) in enumerate(self._configs.items()):
            error = space.errors[index][self._choices[index]].max()
            snr, kl = (None, None) if config.is_exact else metric.as_snr_and_kl(error)
            reason = self._reason(layer, config)
            for member in layer.members:
                name, macs = member.name, member.macs(space.shapes)
                module = q.module_of(member.node)
                reports[name] = LayerForm(module, name, config.name, reason, macs, snr, kl)
        nodes = list(self._context.model.graph.all_nodes())
        for node in nodes:
            if node.name in self._plan.fp32_nodes and as_layer_node(node) is not None:
                name, reason = node.name, self._plan.fp32_nodes[node.name].text
                reports[name] = LayerForm(q.module_of(node), name, FP32.name, reason, None, None)
        return [reports[node.name] for node in nodes if node.name in reports]

    def _reason(self, layer: Layer, config: QuantizationConfig) -> str:
        """Say why a layer has this config."""
        seconds = self._space.seconds[layer]
        if config.prequantized:
            if config.fp32_input and len(seconds) > 1:
                return "it has 4 bits already, and an int8 input costs too much accuracy"
            return "it has 4 bits already"
        if config.per_group and self._space.policy.fewest_bits == 4:
            return "it is the smallest" if config.bits == 4 else "4 bits cost too much accuracy"
        if config.replaces_op:
            is_timed = self._context.timer and not (layer.is_recurrent or layer.has_experts)
            how = "timed" if is_timed else "predicted"
            return f"{how} {seconds[FP32] / seconds[config]:.1f} times as fast as fp32"
        if not layer.is_reached:
            return PARTLY_REACHED
        if config != next(iter(seconds)):
            return "a smaller or faster config costs too much accuracy"
        if self._why_not_quantized(layer) == Cause.NOT_FINITE:
            return "its input is not always finite"
        if self._space.allowed(layer):
            return "fp32 is as fast at this size"
        return "it has no 4-bit kernel" if layer.can_be_integer else "it has no integer kernel"
