"""A graph for the CPU provider: fewer multiplications, and fewer passes through memory."""

from __future__ import annotations

import functools

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.analysis.shapes import at_sizes, concrete_shapes
from export_model.graph.composite_ops import GROUP_NORM
from export_model.passes.base import Pass
from export_model.passes.cleanup.deduplicate import Deduplicate
from export_model.passes.cleanup.fold_constants import FoldConstants
from export_model.passes.layout.transposes import CancelTransposes
from export_model.passes.lowering.fused_mixers import FuseMixers
from export_model.passes.lowering.last_logits import KeepLastLogits
from export_model.passes.lowering.rotary import FuseRotary
from export_model.providers.processors import Processor
from export_model.shapes.axes import Shapes
from export_model.shapes.input_checks import AxisRules
from export_model.targets.cpu.attention.cached_attention import (
    FuseCachedAttention,
    causal_attentions,
)
from export_model.targets.cpu.attention.fused_attention import FuseCpuAttention
from export_model.targets.cpu.attention.packed_attention import PackAttention
from export_model.targets.cpu.attention.timing import time_attentions
from export_model.targets.cpu.conv.choice import choose_convolutions, chosen_seconds, growth_budget
from export_model.targets.cpu.conv.fast_conv import FastConvolutions
from export_model.targets.cpu.conv.timing import time_algorithms
from export_model.targets.cpu.feed_forward import FeedForwardAsConvolutions, time_feed_forwards
from export_model.targets.cpu.gathered_resize import GatherResizes
from export_model.targets.cpu.group_norm.banded import BandGroupNorms
from export_model.targets.cpu.group_norm.choice import choose_norms
from export_model.targets.cpu.group_norm.folded import FoldIntoGroupNorms
from export_model.targets.cpu.split_projection import SplitProjection
from export_model.targets.cpu.unfusing import AvoidSlowFusions
from export_model.targets.target import Algorithms, LayerTimer, Measure, Target


class CpuTarget(Target):
    can_be_tuned = True
    can_be_packaged = True

    def why_not_computed_in(self, dtype: ir.DataType) -> str | None:
        return "the CPU provider computes in fp32" if dtype == q.FLOAT16 else None

    def choose_algorithms(
        self, model: ir.Model, typical: Shapes, rules: AxisRules, max_weight_growth: float | None
    ) -> Algorithms:
        if not any(q.kind(node) in ("Conv", GROUP_NORM) for node in model.graph.all_nodes()):
            return {}
        shapes = concrete_shapes(at_sizes(model, typical))
        convolutions = choose_convolutions(model, shapes, max_weight_growth)
        return {**convolutions, **choose_norms(model, shapes)}

    def tune_algorithms(
        self, model: ir.Model, typical: Shapes, max_weight_growth: float | None, timer: LayerTimer
    ) -> Algorithms:
        shapes = concrete_shapes(at_sizes(model, typical))
        conv_timer = functools.partial(time_algorithms, timer)
        return {
            **choose_convolutions(model, shapes, max_weight_growth, conv_timer),
            **choose_norms(model, shapes),
            **time_attentions(model, shapes, timer),
            **time_feed_forwards(model, shapes, timer),
        }

    def measure_algorithms(self, model: ir.Model, measure: Measure) -> Algorithms:
        return causal_attentions(model, measure)

    def algorithm_seconds(
        self, algorithms: Algorithms, node: str, processor: Processor
    ) -> float | None:
        return chosen_seconds(algorithms.get(node), processor)

    def added_bytes(self, weight_bytes: int, max_weight_growth: float | None) -> int:
        # The largest algorithm, Winograd F(4x4), stores 36 weights for each 9.
        return int(min(3 * weight_bytes, growth_budget(weight_bytes, max_weight_growth)))

    def fusing(self, algorithms: Algorithms) -> list[Pass]:
        return [
            FastConvolutions(algorithms),
            FoldConstants(),
            CancelTransposes(channels_last=(GROUP_NORM, "Conv")),
            BandGroupNorms(algorithms),  # only now is it known which norms are channels-last
            FoldIntoGroupNorms(algorithms),
            KeepLastLogits(),
            FuseRotary(),
            FuseCachedAttention(algorithms),
            FuseCpuAttention(algorithms),
            FuseMixers(),
            SplitProjection(),
            FeedForwardAsConvolutions(algorithms),
        ]

    def rewriting(self) -> list[Pass]:
        return [PackAttention(), Deduplicate(), GatherResizes(), AvoidSlowFusions()]
