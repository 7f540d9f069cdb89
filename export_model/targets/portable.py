"""Standard ops only, for any provider and any runtime."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from export_model.shapes.axes import Shapes
from export_model.shapes.decoder import DecoderSpec
from export_model.targets.target import Algorithms, Target

if TYPE_CHECKING:
    from export_model.passes.base import Pass


_IN_BLOCKS = ("GatherBlockQuantized", "MatMulNBits")


class PortableTarget(Target):
    provider = "cuda"
    runs_anywhere = True
    can_be_packaged = True
    predicted_providers = ("cuda", "coreml")

    def fusing(self, algorithms: Algorithms) -> list[Pass]:
        from export_model.passes.opsets import standard_ops  # not needed by `load()`

        return [
            standard_ops.StandardRotary(),
            standard_ops.StandardAttention(),
            standard_ops.StandardRmsNorm(),
        ]

    def rewriting(self) -> list[Pass]:
        from export_model.passes.expert_trees import LimitExpertFanOut

        return [LimitExpertFanOut()]

    def cautions(self, model: ir.Model, typical: Shapes) -> list[str]:
        notes = []
        if any(node.op_type in _IN_BLOCKS for node in model.graph.all_nodes()):
            notes.append(
                "No standard op computes on 4-bit weights, so this graph needs onnxruntime."
            )
        if DecoderSpec.of(model.graph) is not None:
            notes.append("On a CPU, it generates text faster when built with --optimize-for cpu.")
        return notes
