"""The order of the passes."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from export_model.analysis.shapes import Shapes
from export_model.errors import InputError, unknown
from export_model.graph.whole_ops import GROUP_NORM
from export_model.options import TARGETS
from export_model.passes.base import Pass
from export_model.passes.cleanup.deduplicate import Deduplicate
from export_model.passes.cleanup.fold_batch_norm import FoldBatchNorm
from export_model.passes.cleanup.fold_constants import FoldConstants
from export_model.passes.cleanup.fold_weights import FoldWeights
from export_model.passes.cleanup.no_ops import RemoveNoOps
from export_model.passes.cleanup.reshapes import SimplifyReshapes
from export_model.passes.layout.transposes import CancelTransposes
from export_model.passes.lowering.attention import LowerAttention
from export_model.passes.lowering.group_norm import LowerGroupNorm
from export_model.passes.raising.attention import RaiseAttention
from export_model.passes.raising.gelu import RaiseGelu
from export_model.passes.raising.group_norm import RaiseGroupNorm
from export_model.passes.raising.layer_norm import RaiseLayerNorm
from export_model.passes.raising.split import RaiseSplit
from export_model.targets.coreml.limit_rank import LimitRank
from export_model.targets.coreml.respell import RespellForCoreML
from export_model.targets.cpu.banded_group_norm import BandGroupNorms
from export_model.targets.cpu.fast_conv import FastConvolutions
from export_model.targets.cpu.fused_attention import FuseCpuAttention
from export_model.targets.cpu.split_projection import SplitProjection
from export_model.targets.cuda.attention import FuseCudaAttention
from export_model.targets.cuda.channels_last import ChannelsLast
from export_model.targets.cuda.geglu import FuseGeglu
from export_model.targets.cuda.group_norm import FuseGroupNorm
from export_model.targets.cuda.skip_layer_norm import FuseSkipLayerNorm


def _clean_up() -> list[Pass]:
    # Folding comes first, since it also fills in the shapes that the others read.
    return [FoldConstants(), RemoveNoOps(), Deduplicate(), SimplifyReshapes()]


def simplifying() -> list[Pass]:
    """What every graph gets, before its precision is chosen."""
    raising = [RaiseGroupNorm(), RaiseLayerNorm(), RaiseGelu(), RaiseSplit(), RaiseAttention()]
    return [
        *_clean_up(),
        *raising,
        *_clean_up(),
        FoldBatchNorm(),
        CancelTransposes(),
        *_clean_up(),
        FoldWeights(),
    ]


def lowering(target: str, natural: Shapes, max_weight_growth: float | None = None) -> list[Pass]:
    """What a target gets, after precision is chosen."""
    fusing: list[Pass] = []
    respelling: list[Pass] = []
    if target == "cpu":
        fusing = [
            FastConvolutions(natural, max_weight_growth),
            FoldConstants(),
            CancelTransposes(channels_last=(GROUP_NORM, "Conv")),
            BandGroupNorms(natural),  # only now is it known which norms are channels-last
            FuseCpuAttention(),
            SplitProjection(),
        ]
    elif target == "cuda":
        fusing = [
            ChannelsLast(),
            CancelTransposes(channels_last=("Resize",)),
            *_clean_up(),  # the fusions need their ops next to each other
            FuseGroupNorm(),
            FuseCudaAttention(),
            FuseGeglu(),
            FuseSkipLayerNorm(),
        ]
    elif target == "coreml":
        # Any computed constant would split the graph, so larger ones are stored.
        respelling = [FoldConstants(largest=1 << 24), RespellForCoreML(), LimitRank(), *_clean_up()]
    lowered = [LowerAttention(), LowerGroupNorm(), *_clean_up(), CancelTransposes(), *_clean_up()]
    return [*fusing, *lowered, *respelling, FoldWeights()]


_ALL = [*simplifying(), *(step for target in TARGETS for step in lowering(target, {}))]
SKIPPABLE = sorted({step.name for step in _ALL if not step.required})


def check_skips(names: Collection[str]) -> None:
    for name in names:
        if name in {step.name for step in _ALL if step.required}:
            raise InputError(
                f"Pass '{name}' cannot be skipped: the graph would not load.", "Drop that --skip."
            )
        if name not in SKIPPABLE:
            raise unknown("pass", name, SKIPPABLE)


def without(passes: Sequence[Pass], skipped: Collection[str]) -> list[Pass]:
    return [step for step in passes if step.name not in skipped]
