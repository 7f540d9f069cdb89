"""Running an operator's exported file on special values in place of its sample's own.

One export serves every kind of value. Nothing is compared where PyTorch raises, or where it leaves
the result open.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import operator_samples as samples
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from torch import Tensor


def _scattered(x: Tensor, *values: float, share: float) -> Tensor:
    """Replace about this share of the items, and one at least, each by one of the values."""
    uniform = torch.rand(x.shape)
    chosen = uniform <= max(share, uniform.min().item())
    return torch.where(chosen, x.new_tensor(values)[torch.randint(len(values), x.shape)], x)


FLOATS: dict[str, Callable[[Tensor], Tensor]] = {
    "zeros": lambda x: _scattered(x, 0.0, -0.0, share=0.5),
    "all zeros": torch.zeros_like,
    "ties": lambda x: torch.randint(-4, 5, x.shape).to(x.dtype) / 2,
    "x10": lambda x: x * 10,
    "x100": lambda x: x * 100,
    "tiny": lambda x: x * 1e-8,
    "NaN": lambda x: _scattered(x, math.nan, share=0.1),
    "infinities": lambda x: _scattered(x, math.inf, -math.inf, share=0.1),
}
INTEGERS: dict[str, Callable[[Tensor], Tensor]] = {
    "zeros": lambda x: _scattered(x, 0, share=0.5),
    "ties": lambda x: torch.randint(-2, 3, x.shape).to(x.dtype),
    "beyond 2^24": lambda x: x + x.sign() * (2**24 + 1),
    "beyond 2^31": lambda x: x * (2**31 + 12345) + x.sign() * 7,
}
_COUNTING = ("bincount", "nn.functional.one_hot", "repeat_interleave")
"""The size of their result grows with their input's values."""
_ANY_OF_EQUALS = ("argsort", "kthvalue", "median", "mode", "nanmedian", "sort", "topk")
"""PyTorch does not say which of several equal items their indices point to."""
_TO_INTEGERS = ("byte", "char", "int", "long", "short")
"""C++ leaves the result open for a float that the integer type cannot hold."""


def _special_inputs(
    call: samples.OperatorCall, dtype: torch.dtype
) -> Iterator[tuple[str, list[Tensor]]]:
    """Yield each kind of value in the first input of this type, and then in all of them."""
    example = call.example()
    indices = [index for index, x in enumerate(example) if x.dtype == dtype and x.numel()]
    for kind, change in (FLOATS if dtype.is_floating_point else INTEGERS).items():
        for count in sorted({1, len(indices)}) if indices else []:
            torch.manual_seed(count)
            changed = {index: change(example[index]).to(dtype) for index in indices[:count]}
            yield kind, [changed.get(index, x) for index, x in enumerate(example)]


def _is_comparable(name: str, kind: str, inputs: list[Tensor]) -> bool:
    if name in _TO_INTEGERS and inputs[0].is_floating_point():
        limits = torch.iinfo(getattr(inputs[0], name)().dtype)
        return bool(((inputs[0] >= limits.min) & (inputs[0] <= limits.max)).all())
    return not (name in _COUNTING and kind.startswith("beyond"))


def result_of(
    name: str, call: samples.OperatorCall, dtype: torch.dtype, path: Path
) -> samples.OperatorResult:
    """Return the file's worst outcome in plain onnxruntime. A run that fails counts as refused."""
    session = samples.session_of(path)
    errors_by_outcome: dict[str, dict[str, str]] = {samples.WRONG: {}, samples.REFUSED: {}}
    for kind, inputs in _special_inputs(call, dtype):
        if not _is_comparable(name, kind, inputs):
            continue
        try:
            expected = call.expected(inputs)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            continue
        try:
            outputs = samples.run(session, inputs)
        except (Fail, InvalidArgument) as error:
            errors_by_outcome[samples.REFUSED][kind] = str(error)
            continue
        if name in _ANY_OF_EQUALS:
            outputs, expected = _without_indices(name, inputs[0], outputs, expected)
        try:
            samples.compare(outputs, expected)
        except AssertionError as error:
            errors_by_outcome[samples.WRONG][kind] = str(error)
    for outcome, errors in errors_by_outcome.items():
        if errors:
            first = " ".join(next(iter(errors.values())).split())
            return samples.OperatorResult(outcome, f"{', '.join(errors)}: {first[:300]}")
    return samples.OperatorResult(samples.MATCHES)


def _without_indices(
    name: str, x: Tensor, outputs: list[Tensor], expected: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Drop the indices from the results if some items of the input are equal."""
    if x.nan_to_num().unique().numel() == x.numel():
        return outputs, expected
    kept = 0 if name == "argsort" else 1
    return outputs[:kept], expected[:kept]
