"""A graph for the CUDA provider: channels-last, in its fused kernels."""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.composite_ops import GROUP_NORM
from export_model.graph.decoder import cache_ports
from export_model.passes.base import Pass
from export_model.passes.layout.transposes import CancelTransposes
from export_model.passes.lowering.fused_mixers import FuseMixers
from export_model.passes.lowering.half_cache import KeepCacheInFp16
from export_model.passes.lowering.last_logits import KeepLastLogits
from export_model.passes.lowering.rotary import FuseRotary
from export_model.passes.lowering.skip_layer_norm import FuseSkipLayerNorm
from export_model.passes.lowering.skip_rms_norm import FuseSkipRmsNorm, rms_norm_nodes
from export_model.passes.order import clean_up
from export_model.targets.cuda.attention import FuseCudaAttention
from export_model.targets.cuda.cached_attention import FuseCudaCache
from export_model.targets.cuda.channels_last import LARGEST_OFFSET, ChannelsLast, offset
from export_model.targets.cuda.geglu import FuseGeglu
from export_model.targets.cuda.group_norm import FuseGroupNorm
from export_model.targets.target import Algorithms, Measure, Target


class CudaTarget(Target):
    provider = "cuda"
    predicted_providers = ("cuda",)

    def measure_algorithms(self, model: ir.Model, measure: Measure) -> Algorithms:
        """The group norms whose data is too far off centre for the fused kernel."""
        if not any(q.kind(node) == GROUP_NORM for node in model.graph.all_nodes()):
            return {}
        return {name: True for name, found in measure(offset).items() if found > LARGEST_OFFSET}

    def needs_no_casts(self, model: ir.Model) -> set[ir.Node | ir.Value]:
        return {*rms_norm_nodes(model), *cache_ports(model)}

    def fusing(self, algorithms: Algorithms) -> list[Pass]:
        return [
            ChannelsLast(algorithms),
            CancelTransposes(channels_last=("Resize",)),
            *clean_up(),  # the fusions need their ops next to each other
            FuseGroupNorm(algorithms),
            KeepLastLogits(),
            KeepCacheInFp16(),
            FuseRotary(),
            CancelTransposes(),  # or a branch would keep one alive, only to read its shape
            FuseCudaCache(),
            FuseCudaAttention(),
            FuseGeglu(),
            FuseMixers(on_gpu=True),
            FuseSkipLayerNorm(),
            FuseSkipRmsNorm(),
        ]
