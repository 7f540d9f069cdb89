"""A graph for the CoreML provider: static, and in ops that it takes, to stay in one partition."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from export_model.passes.base import Pass
from export_model.passes.cleanup.fold_constants import FoldConstants
from export_model.passes.order import clean_up
from export_model.providers.coreml.provider import set_cache_key
from export_model.targets.coreml.limit_rank import LimitRank
from export_model.targets.coreml.unsupported_ops import RewriteForCoreML
from export_model.targets.target import Target


class CoreMLTarget(Target):
    provider = "coreml"
    predicted_providers = ("coreml",)
    static_shapes = True

    def rewriting(self) -> list[Pass]:
        # Any computed constant would split the graph, so larger ones are stored.
        return [FoldConstants(largest=1 << 24), RewriteForCoreML(), LimitRank(), *clean_up()]

    def finish_file(self, model: ir.Model, weights: Path) -> None:
        set_cache_key(model, weights)
