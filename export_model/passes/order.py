"""The order of the passes that all targets share."""

from __future__ import annotations

from collections.abc import Sequence

from export_model.graph.analysis.prequantized import PrequantizedWeights
from export_model.passes.base import Pass
from export_model.passes.cleanup.deduplicate import Deduplicate
from export_model.passes.cleanup.fold_batch_norm import FoldBatchNorm
from export_model.passes.cleanup.fold_constants import FoldConstants
from export_model.passes.cleanup.fold_weights import FoldWeights
from export_model.passes.cleanup.merge_projections import MergeProjections
from export_model.passes.cleanup.no_ops import RemoveNoOps
from export_model.passes.cleanup.reshapes import SimplifyReshapes
from export_model.passes.layout.transposes import CancelTransposes
from export_model.passes.lowering.attention import LowerAttention
from export_model.passes.lowering.experts import LowerExperts
from export_model.passes.lowering.group_norm import LowerGroupNorm
from export_model.passes.lowering.mixers import LowerMixers
from export_model.passes.lowering.rms_norm import FuseRmsNorm
from export_model.passes.quantized.layers import CompleteQuantizedLayers
from export_model.passes.quantized.pairs import SimplifyPairs
from export_model.passes.quantized.unsigned import UnsignedIntegers
from export_model.passes.raising.attention import RaiseAttention
from export_model.passes.raising.gelu import RaiseGelu
from export_model.passes.raising.group_norm import RaiseGroupNorm
from export_model.passes.raising.hard_swish import RaiseHardSwish
from export_model.passes.raising.layer_norm import RaiseLayerNorm
from export_model.passes.raising.split import RaiseSplit
from export_model.passes.workarounds import AvoidRuntimeFaults


def clean_up() -> list[Pass]:
    # Folding comes first, since it also fills in the shapes that the others read.
    return [FoldConstants(), RemoveNoOps(), Deduplicate(), SimplifyReshapes()]


def for_quantized_module() -> list[Pass]:
    """Return the passes that come first, for a module that was quantized in PyTorch."""
    folding = [*clean_up(), FoldWeights()]
    return [*folding, CompleteQuantizedLayers(), SimplifyPairs(), FoldWeights(), UnsignedIntegers()]


def simplifying(prequantized: PrequantizedWeights | None = None) -> list[Pass]:
    """Return the passes that every graph gets, before its precision is chosen."""
    raising = [RaiseGroupNorm(), RaiseLayerNorm(), RaiseGelu(), RaiseHardSwish()]
    raising += [RaiseSplit(), RaiseAttention()]
    return [
        *clean_up(),
        *raising,
        *clean_up(),
        FoldBatchNorm(),
        CancelTransposes(),
        *clean_up(),
        FoldWeights(),
        MergeProjections(prequantized),
        FoldWeights(),
    ]


def lowering_composite_ops() -> list[Pass]:
    return [LowerAttention(), LowerGroupNorm(), LowerMixers(), LowerExperts()]


def finishing(fusing: Sequence[Pass] = (), rewriting: Sequence[Pass] = ()) -> list[Pass]:
    """Return the passes that follow the change of precision. The arguments are a target's own."""
    lowering = [*lowering_composite_ops(), *clean_up(), CancelTransposes(), *clean_up()]
    return [*fusing, *lowering, FuseRmsNorm(), *rewriting, AvoidRuntimeFaults(), FoldWeights()]
