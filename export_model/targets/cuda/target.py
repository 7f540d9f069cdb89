"""A graph for the CUDA provider: channels-last, in its fused kernels."""

from __future__ import annotations

from export_model.passes.base import Pass
from export_model.passes.layout.transposes import CancelTransposes
from export_model.passes.order import clean_up
from export_model.targets.cuda.attention import FuseCudaAttention
from export_model.targets.cuda.channels_last import ChannelsLast
from export_model.targets.cuda.geglu import FuseGeglu
from export_model.targets.cuda.group_norm import FuseGroupNorm
from export_model.targets.cuda.skip_layer_norm import FuseSkipLayerNorm
from export_model.targets.target import Forms, Target


class CudaTarget(Target):
    provider = "cuda"
    predicted_providers = ("cuda",)

    def fusing(self, forms: Forms) -> list[Pass]:
        return [
            ChannelsLast(),
            CancelTransposes(channels_last=("Resize",)),
            *clean_up(),  # the fusions need their ops next to each other
            FuseGroupNorm(),
            FuseCudaAttention(),
            FuseGeglu(),
            FuseSkipLayerNorm(),
        ]
