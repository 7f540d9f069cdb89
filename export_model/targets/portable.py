"""Standard ops only, for any provider and any runtime."""

from __future__ import annotations

import onnx_ir as ir

from export_model.passes.base import Pass
from export_model.passes.opsets import standard_ops
from export_model.shapes.axes import Shapes
from export_model.shapes.decoder import DecoderSpec
from export_model.targets.target import Algorithms, Target

_IN_BLOCKS = ("GatherBlockQuantized", "MatMulNBits")


class PortableTarget(Target):
    provider = "cuda"
    runs_anywhere = True
    predicted_providers = ("cuda", "coreml")

    def fusing(self, forms: Algorithms) -> list[Pass]:
        return [
            standard_ops.StandardRotary(),
            standard_ops.StandardAttention(),
            standard_ops.StandardRmsNorm(),
        ]

    def cautions(self, model: ir.Model, natural: Shapes) -> list[str]:
        found = []
        if any(node.op_type in _IN_BLOCKS for node in model.graph.all_nodes()):
            found.append(
                "No standard op computes on 4-bit weights, so this graph needs onnxruntime."
            )
        if DecoderSpec.of(model.graph) is not None:
            found.append("On a CPU, it writes faster when built with --optimize-for cpu.")
        return found
