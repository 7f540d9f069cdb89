"""A graph of standard ops, for OpenVINO's CPU device."""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.targets.target import Target


class OpenVinoTarget(Target):
    provider = "openvino"
    quantization_backend = "qdq"

    def why_not_computed_in(self, dtype: ir.DataType) -> str | None:
        return "OpenVINO's CPU device computes in fp32" if dtype == q.FLOAT16 else None
