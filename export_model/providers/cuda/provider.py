"""onnxruntime's CUDA provider."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import onnx_ir as ir
import onnxruntime as ort

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.decoder import has_group_query_attention
from export_model.providers.cuda.tf32 import CudaKernels, allows_tf32
from export_model.providers.provider import Provider, ProviderList

if TYPE_CHECKING:
    from export_model.passes.base import Pass


_CUDA_ONLY = ops.contrib("BiasAdd BiasSplitGelu GroupNorm NhwcConv SkipGroupNorm")
_ATTENTION_KERNELS = 1 | 2 | 16
"""Flash, memory-efficient and unfused. TensorRT's are left out: they may sum in fp16."""
_CUDNN_ATTENTION = 8
"""It builds a plan for each shape, and a cache that is copied has a new one at every token."""


class CudaProvider(Provider):
    title = "CUDA"
    onnxruntime_name = "CUDAExecutionProvider"
    needs = "the onnxruntime-gpu package, CUDA 13 and an NVIDIA GPU"
    remedy = (
        "On a machine with an NVIDIA GPU, run: pip uninstall onnxruntime && "
        "pip install 'onnxruntime-gpu[cuda,cudnn]'"
    )
    device = "cuda"
    kernels = CudaKernels()
    why_no_int8 = (
        "it has no integer convolution, and no kernel that finds an input's scale at run time"
    )

    def settings(self, model: ir.Model) -> dict[str, str]:
        from export_model.graph.inference import with_known_types

        tf32 = {} if allows_tf32(with_known_types(model)) else {"use_tf32": "0"}
        cudnn = 0 if has_group_query_attention(model) else _CUDNN_ATTENTION
        return tf32 | {"sdpa_kernel": str(_ATTENTION_KERNELS | cudnn)}

    def attach(self, options: ort.SessionOptions, settings: dict[str, str]) -> ProviderList | None:
        _load_libraries()
        return super().attach(options, settings)

    def is_exclusive_op(self, node: ir.Node) -> bool:
        if q.kind(node) == f"{ops.MICROSOFT}.MultiHeadAttention":
            return q.optional(node, 2) is None  # its inputs are packed
        return q.kind(node) in _CUDA_ONLY

    def expansions(self) -> list[Pass]:
        from export_model.passes.lowering.fused_ops import ExpandFusedOps

        return [ExpandFusedOps(self.is_exclusive_op)]

    def obstacles(self, model: ir.Model) -> Iterable[tuple[ir.Node, str]]:
        from export_model.providers import kernel_table

        return kernel_table.obstacles(model, __package__, self.title)


@functools.cache
def _load_libraries() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        ort.preload_dlls()
