"""OpenVINO as a provider. onnxruntime's own plugin for it lists no device on AMD processors."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from export_model.graph import ops
from export_model.graph import query as q
from export_model.providers.openvino import float64
from export_model.providers.provider import Provider, Session


class OpenVinoProvider(Provider):
    title = runtime = "OpenVINO"
    remedy = "Run 'pip install openvino', or choose the cpu provider."
    is_opt_in = True
    has_bf16_kernels = True
    why_no_int8 = None
    why_no_int4 = "its graphs have only standard ops, and none of those computes on 4-bit weights"

    def why_missing(self) -> str | None:
        is_installed = importlib.util.find_spec("openvino") is not None
        return None if is_installed else "the openvino package is not installed"

    def has_bf16_instructions(self) -> bool:
        from export_model.providers.openvino import bf16

        return bf16.has_bf16_instructions()

    def settings(self, model: ir.Model) -> dict[str, str]:
        return {
            # By default it rounds to bf16 or fp16, and quantizes activations, where the CPU can.
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_PRECISION_HINT": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
            "ENABLE_CPU_PINNING": "NO",  # or two processes would share the same cores
        }

    def known_fault(self, model: ir.Model) -> str | None:
        if any(value.dtype == ir.DataType.DOUBLE for value in model.graph.inputs):
            return "it would round a float64 input to fp32"
        if (inexact := float64.plan(model).inexact) is not None:
            place = q.module_of(inexact) or q.name_of(inexact)
            return f"it would compute the float64 {inexact.op_type} in '{place}' in fp32"
        return next(filter(None, map(_wrong_kernel, model.graph.all_nodes())), None)

    def open(self, model: ir.Model, path: Path | None, options: ort.SessionOptions) -> Session:
        from export_model.providers.openvino.session import OpenVinoSession

        settings = self.settings(model)
        if options.intra_op_num_threads:
            settings["INFERENCE_NUM_THREADS"] = str(options.intra_op_num_threads)
        if options.enable_profiling:
            settings["PERF_COUNT"] = "YES"
        return OpenVinoSession(model, path, settings)

    def profile(self, session: Session) -> list[tuple[str, float]]:
        from export_model.providers.openvino.session import OpenVinoSession

        assert isinstance(session, OpenVinoSession)
        return session.profile()


def _wrong_kernel(node: ir.Node) -> str | None:
    kind = q.kind(node)
    if kind == "BitShift":
        return "its BitShift rounds and saturates"
    if kind == "Mod" and q.operand(node, 0).dtype in ops.KERNEL_TYPES:
        return "its remainder of floats, which % and // use, is not exact"
    has_lengths = kind in ops.RECURRENT and q.optional(node, 4) is not None
    if has_lengths and q.static_shape(q.operand(node, 0)) is None:
        return f"its {kind} ignores the lengths of packed sequences, unless the shapes are static"
    return None
