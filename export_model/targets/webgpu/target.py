"""A graph for the WebGPU provider: short fp16 sums, small buffers, and few dispatches."""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph.analysis.shapes import at_sizes, concrete_shapes
from export_model.graph.decoder import cache_ports
from export_model.passes.base import Pass
from export_model.passes.cleanup.fold_weights import FoldWeights
from export_model.passes.expert_trees import LimitExpertFanOut
from export_model.passes.layout.transposes import CancelTransposes
from export_model.passes.lowering.fused_mixers import FuseMixers
from export_model.passes.lowering.half_cache import KeepCacheInFp16
from export_model.passes.lowering.last_logits import KeepLastLogits
from export_model.passes.lowering.rotary import FuseRotary
from export_model.passes.lowering.skip_layer_norm import FuseSkipLayerNorm
from export_model.passes.lowering.skip_rms_norm import FuseSkipRmsNorm, rms_norm_nodes
from export_model.passes.order import clean_up
from export_model.providers import kernel_table, webgpu
from export_model.shapes.axes import Shapes
from export_model.shapes.input_checks import AxisRules
from export_model.targets.target import Algorithms, Measure, Target
from export_model.targets.webgpu import buffers
from export_model.targets.webgpu.attention import (
    CentreValues,
    FuseWebGpuCache,
    SplitHeads,
    attention_sizes,
)
from export_model.targets.webgpu.layout import ChannelsLastBias, FuseScaleAndShift, HoldTransposes
from export_model.targets.webgpu.small_tanh import SeriesNearZero, small_tanhs
from export_model.targets.webgpu.split_sums import SplitSums
from export_model.targets.webgpu.stay_on_gpu import StayOnGpu
from export_model.targets.webgpu.unsupported_ops import RewriteForWebGpu


class WebGpuTarget(Target):
    provider = "webgpu"
    can_be_packaged = True
    predicted_providers = ("webgpu",)

    def choose_algorithms(
        self, model: ir.Model, typical: Shapes, rules: AxisRules, max_weight_growth: float | None
    ) -> Algorithms:
        return attention_sizes(model, concrete_shapes(at_sizes(model, typical)), rules)

    def measure_algorithms(self, model: ir.Model, measure: Measure) -> Algorithms:
        return small_tanhs(model, measure)

    def needs_no_casts(self, model: ir.Model) -> set[ir.Node | ir.Value]:
        return {*rms_norm_nodes(model), *cache_ports(model)}

    def fusing(self, algorithms: Algorithms) -> list[Pass]:
        return [
            SeriesNearZero(algorithms),
            CancelTransposes(channels_last=("Conv",)),
            *clean_up(),
            KeepLastLogits(),
            KeepCacheInFp16(),
            FuseRotary(),
            CancelTransposes(channels_last=("Conv",)),  # those that the rotation stood between
            FuseWebGpuCache(),
            CentreValues(algorithms),
            SplitHeads(algorithms),
            FuseMixers(on_gpu=True),
            FuseSkipLayerNorm(),
            FuseSkipRmsNorm(),
        ]

    def rewriting(self) -> list[Pass]:
        return [
            LimitExpertFanOut(),
            SplitSums(),
            RewriteForWebGpu(),
            StayOnGpu(lambda node: kernel_table.has_kernel(node, webgpu.__name__)),
            *clean_up(),
            FoldWeights(),  # a scale must be a constant to be fused
            FuseScaleAndShift(),
            ChannelsLastBias(),
            HoldTransposes(),
        ]

    def cautions(self, model: ir.Model, typical: Shapes) -> list[str]:
        found = buffers.caution(model, typical)
        return [] if found is None else [found]
