"""onnxruntime's CPU provider."""

from __future__ import annotations

import onnx_ir as ir

from export_model.catalog import ARM
from export_model.graph import query as q
from export_model.providers import processors
from export_model.providers.kernels import Kernels
from export_model.providers.provider import Provider

_FIRST_OPSET_WITHOUT_POOL = 19


class CpuProvider(Provider):
    title = "CPU"
    onnxruntime_name = "CPUExecutionProvider"
    is_host = True
    why_no_int8 = None

    @property
    def kernels(self) -> Kernels:
        """The kernels of this machine's processor."""
        return ArmProvider(ARM).kernels if processors.sums_in_fp16() else Kernels()


class ArmProvider(CpuProvider):
    """The CPU provider as it is on an ARM processor. Any machine can plan for it and emulate it."""

    title = "ARM CPU"

    @property
    def kernels(self) -> Kernels:
        from export_model.providers.cpu.arm_kernels import ArmKernels

        return ArmKernels()

    def known_fault(self, model: ir.Model) -> str | None:
        # onnxruntime 1.32 makes the pool channels-last, and then finds no kernel for it.
        pools = (node for node in model.graph.all_nodes() if q.kind(node) == "AveragePool")
        lacks_kernel = model.opset_imports.get("", 0) >= _FIRST_OPSET_WITHOUT_POOL
        if lacks_kernel and any(node.outputs[0].dtype == q.FLOAT16 for node in pools):
            return "onnxruntime cannot load an fp16 AveragePool on ARM"
        return None
