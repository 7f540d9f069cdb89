"""PyTorch's own samples for each of its operators, as modules, and exporting and checking one.

The samples are in a private module of torch, and this is its one use.
"""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import onnxruntime as ort
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import export_model

NAMESPACES_LEFT_OUT = ("linalg.", "masked.", "signal.", "sparse.", "special.")
RANDOM_OR_UNINITIALIZED = {
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like", "uniform"),
    *("pca_lowrank", "svd_lowrank", "nn.functional.rrelu", "nn.functional.alpha_dropout"),
    *("nn.functional.dropout", "nn.functional.dropout2d", "nn.functional.dropout3d"),
    *("nn.functional.feature_alpha_dropout", "nn.functional.fractional_max_pool2d"),
    *("nn.functional.fractional_max_pool3d", "native_dropout_backward"),
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
}
MATCHES, REFUSED, WRONG, TRACEBACK = "matches", "refused", "wrong", "traceback"
"""An exporter's four outcomes. A file that does not load or run is wrong."""


class OperatorCall(torch.nn.Module):
    """One sample of an operator. Each tensor among its arguments is an input."""

    def __init__(self, operator: Any, sample: Any) -> None:
        super().__init__()
        self.operator, self.arguments = operator, lambda: (sample.input, sample.args, sample.kwargs)

    def example(self) -> tuple[torch.Tensor, ...]:
        tensors = (x for x in tree_leaves(self.arguments()) if isinstance(x, torch.Tensor))
        return tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in tensors)

    def forward(self, *inputs: torch.Tensor) -> Any:
        rest = iter(inputs)
        first, args, kwargs = tree_map(
            lambda x: next(rest) if isinstance(x, torch.Tensor) else x,
            self.arguments(),
            is_leaf=lambda x: isinstance(x, torch.Size | slice),
        )
        return self.operator(first, *args, **kwargs)

    def expected(self, inputs: Sequence[torch.Tensor] | None = None) -> list[torch.Tensor]:
        """Return PyTorch's results. A graph has these outputs first, then any input written to."""
        copies = self.example() if inputs is None else [x.clone() for x in inputs]
        return [torch.as_tensor(x) for x in tree_leaves(self(*copies)) if x is not None]


@dataclass(frozen=True)
class OperatorResult:
    outcome: str
    detail: str = ""


@functools.cache
def operators(dtype: torch.dtype) -> dict[str, Any]:
    """Return the operators that take this type on the CPU, except those left out above."""
    return {
        operator.full_name: operator
        for operator in op_db
        if dtype in operator.supported_dtypes("cpu")
        and not operator.name.startswith(NAMESPACES_LEFT_OUT)
        and not operator.name.startswith("jiterator")  # which compiles for CUDA alone
        and operator.name not in RANDOM_OR_UNINITIALIZED
    }


def calls_of(name: str, dtype: torch.dtype, count: int, seed: int = 0) -> list[OperatorCall]:
    """Return a seeded choice of samples. It is empty if their values are sparse or complex."""
    operator = operators(dtype)[name]
    torch.manual_seed(seed)
    calls = [OperatorCall(operator.op, x) for x in operator.sample_inputs("cpu", dtype)]
    random.Random(f"{name} {seed}").shuffle(calls)
    return list(itertools.islice(filter(_is_comparable, calls), count))


def _is_comparable(call: OperatorCall) -> bool:
    """Tell whether a sample shows anything. An empty, all-NaN or random output does not."""
    arguments = [x for x in tree_leaves(call.arguments()) if isinstance(x, torch.Tensor)]
    if any(x.is_complex() or x.layout != torch.strided for x in arguments):
        return False
    try:
        with mock.patch("torch.manual_seed"):  # by which some samples hide their dropout
            first, _, second = call.expected(), torch.rand(1), call.expected()
    except RuntimeError:  # it reads the storage around its input, which a copy lacks
        return False
    if any(x.is_complex() or x.layout != torch.strided for x in first):
        return False
    return (
        any(x.numel() for x in first)
        and not any(x.numel() and x.isnan().all() for x in first)
        and all(map(functools.partial(torch.allclose, equal_nan=True), first, second))
    )


def run_ours(call: OperatorCall, folder: Path, dynamic: bool = False) -> OperatorResult:
    def export() -> Path:
        shapes = _all_axes(call) if dynamic else None
        report = export_model.export(call, call.example(), folder, dynamic_shapes=shapes)
        fixed = (x for port in report.inputs for x in port.shape or () if isinstance(x, int))
        if dynamic and (sizes := [size for size in fixed if size > 1]):
            remarks.append(f"Axes were fixed at {sizes}.")
        return folder / "model.onnx"

    remarks: list[str] = []
    result = _result(call, export, export_model.ExportError)
    return OperatorResult(result.outcome, result.detail or " ".join(remarks))


def run_stock(call: OperatorCall, folder: Path, dynamic: bool = False) -> OperatorResult:
    def export() -> Path:
        shapes = (_all_axes(call),) if dynamic and call.example() else None
        path = folder / "model.onnx"
        torch.onnx.export(call.eval(), call.example(), path, dynamic_shapes=shapes, verbose=False)
        return path

    return _result(call, export, torch.onnx.OnnxExporterError)


def _all_axes(call: OperatorCall) -> tuple[dict[int, Any], ...]:
    return tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in call.example())


def _result(
    call: OperatorCall, export: Callable[[], Path], refusal: type[Exception]
) -> OperatorResult:
    try:
        path = export()
    except Exception as error:
        text = " ".join(str(error).split())
        return OperatorResult(REFUSED if isinstance(error, refusal) else TRACEBACK, text[:400])
    try:
        compare(run(session_of(path), call.example()), call.expected())
    except Exception as error:
        return OperatorResult(WRONG, " ".join(str(error).split())[:400])
    return OperatorResult(MATCHES)


def session_of(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run(session: ort.InferenceSession, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    names = [port.name for port in session.get_inputs()]
    outputs = session.run(None, dict(zip(names, (x.numpy() for x in inputs), strict=True)))
    return [torch.as_tensor(array) for array in outputs]


def compare(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    """Assert that the outputs match, by torch's own comparison and not by our criteria."""
    for output, wanted in zip(outputs[: len(expected)], expected, strict=True):
        peak = wanted.double().nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        exact = not wanted.is_floating_point()
        torch.testing.assert_close(
            output,
            wanted,
            rtol=0 if exact else 1e-4,
            atol=0 if exact else 1e-5 * max(peak, 1),
            equal_nan=True,
            check_dtype=False,
        )
