"""onnxruntime's CUDA provider."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Mapping
from typing import ClassVar

import onnx_ir as ir
import onnxruntime as ort

from export_model.passes.base import Pass
from export_model.targets.cuda import fit_rules
from export_model.targets.cuda.expansion import ExpandCudaOps, needs_cuda
from export_model.targets.provider import Provider


class CudaProvider(Provider):
    title = "CUDA"
    onnxruntime_name = "CUDAExecutionProvider"
    needs = "the onnxruntime-gpu package and an NVIDIA GPU"
    remedy = (
        "On a machine with an NVIDIA GPU, run: pip uninstall onnxruntime && "
        "pip install 'onnxruntime-gpu[cuda,cudnn]'"
    )
    options: ClassVar[Mapping[str, str]] = {"use_tf32": "0"}  # TF32 has a 10-bit mantissa
    device = "cuda"

    def prepare(self) -> None:
        _load_libraries()

    def is_own_op(self, node: ir.Node) -> bool:
        return needs_cuda(node)

    def expansions(self) -> list[Pass]:
        return [ExpandCudaOps()]

    def obstacles(self, model: ir.Model) -> Iterable[tuple[ir.Node, str]]:
        return fit_rules.obstacles(model)


@functools.cache
def _load_libraries() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        ort.preload_dlls()
