"""Run an ONNX graph on PyTorch's CUDA kernels, to see what real fp16 hardware makes of it.

Convolutions, products, norms, Softmax and activations run on the GPU, in their tensors' own type.
ONNX's reference evaluator does the rest in numpy, whose fp16 arithmetic rounds as a GPU's does.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch.nn import functional


def _conv(x, weight, bias=None, *, pads, strides, dilations, group, **_):
    top, left, bottom, right = pads or [0] * 4
    padded = functional.pad(x, (left, right, top, bottom))
    return functional.conv2d(padded, weight, bias, strides or 1, 0, dilations or 1, group)


def _gemm(a, b, c=None, *, transA, transB, alpha, beta):
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, alpha=alpha, beta=beta)


def _layer_norm(x, scale, bias=None, *, axis, epsilon, **_):
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _instance_norm(x, scale, bias, *, epsilon):
    return functional.group_norm(x, x.shape[1], scale, bias, epsilon)


def _mean(x, axes, *, keepdims, **_):
    return x.mean(axes.tolist(), keepdim=bool(keepdims))


_KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": torch.matmul,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "ReduceMean": _mean,
    "Softmax": lambda x, *, axis: x.softmax(axis),
    "Gelu": functional.gelu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Erf": torch.erf,
}


def _operator(op_type: str, device: str) -> type[OpRun]:
    def run(self: OpRun, *inputs: np.ndarray, **attributes: Any) -> tuple[np.ndarray]:
        tensors = [torch.tensor(np.array(x), device=device) for x in inputs]
        return (_KERNELS[op_type](*tensors, **attributes).numpy(force=True),)

    return type(op_type, (OpRun,), {"op_domain": "", "_run": run})


def runner(path: Path, device: str = "cuda") -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    torch.backends.cudnn.allow_tf32 = False
    operators = [_operator(op_type, device) for op_type in _KERNELS]
    evaluator = ReferenceEvaluator(onnx.load(path), new_ops=operators)
    return lambda inputs: evaluator.run(None, inputs)
