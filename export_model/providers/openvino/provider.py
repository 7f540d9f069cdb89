"""OpenVINO as a provider. onnxruntime's own plugin for it lists no device on AMD processors."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from export_model.graph import query as q
from export_model.providers.provider import Provider, Session


class OpenVinoProvider(Provider):
    title = runtime = "OpenVINO"
    remedy = "Run 'pip install openvino', or choose the cpu provider."
    is_opt_in = True
    checks_indices = False
    why_no_int8 = None
    why_no_int4 = "its graphs have only standard ops, and none of those computes on 4-bit weights"

    def why_missing(self) -> str | None:
        is_installed = importlib.util.find_spec("openvino") is not None
        return None if is_installed else "the openvino package is not installed"

    def settings(self, model: ir.Model) -> dict[str, str]:
        return {
            # By default it rounds to bf16 or fp16, and quantizes activations, where the CPU can.
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_PRECISION_HINT": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
            "ENABLE_CPU_PINNING": "NO",  # or two processes would share the same cores
        }

    def known_fault(self, model: ir.Model) -> str | None:
        shifts = (node for node in model.graph.all_nodes() if q.kind(node) == "BitShift")
        is_wrong = any(q.attr(node, "direction") == "RIGHT" for node in shifts)
        return "its BitShift to the right rounds, where it should truncate" if is_wrong else None

    def open(
        self, model: Path | ir.Model, settings: dict[str, str], options: ort.SessionOptions
    ) -> Session:
        from export_model.providers.openvino.session import OpenVinoSession

        if options.intra_op_num_threads:
            settings = settings | {"INFERENCE_NUM_THREADS": str(options.intra_op_num_threads)}
        if options.enable_profiling:
            settings = settings | {"PERF_COUNT": "YES"}
        return OpenVinoSession(model, settings)

    def profile(self, session: Session) -> list[tuple[str, float]]:
        from export_model.providers.openvino.session import OpenVinoSession

        assert isinstance(session, OpenVinoSession)
        return session.profile()
