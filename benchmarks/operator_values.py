"""Special values in place of a sample's own, and how the sample's saved file fares on them.

One export serves every kind of value. Nothing is judged where PyTorch raises, or where it leaves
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
    """About this share of the items, and one at least, each become one of the values."""
    draws = torch.rand(x.shape)
    chosen = draws <= max(share, draws.min().item())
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


def _special_inputs(call: samples.Call, dtype: torch.dtype) -> Iterator[tuple[str, list[Tensor]]]:
    """Each kind of value in the first input of this type, and then in all of them."""
    example = call.example()
    places = [place for place, x in enumerate(example) if x.dtype == dtype and x.numel()]
    for kind, change in (FLOATS if dtype.is_floating_point else INTEGERS).items():
        for count in sorted({1, len(places)}) if places else []:
            torch.manual_seed(count)
            changed = {place: change(example[place]).to(dtype) for place in places[:count]}
            yield kind, [changed.get(place, x) for place, x in enumerate(example)]


def _is_judged(name: str, kind: str, inputs: list[Tensor]) -> bool:
    if name in _TO_INTEGERS and inputs[0].is_floating_point():
        limits = torch.iinfo(getattr(inputs[0], name)().dtype)
        return bool(((inputs[0] >= limits.min) & (inputs[0] <= limits.max)).all())
    return not (name in _COUNTING and kind.startswith("beyond"))


def result_of(name: str, call: samples.Call, dtype: torch.dtype, path: Path) -> samples.Result:
    """The worst outcome of the file, in plain onnxruntime. One that fails to run has refused."""
    session = samples.session_of(path)
    found: dict[str, dict[str, str]] = {samples.WRONG: {}, samples.REFUSED: {}}
    for kind, inputs in _special_inputs(call, dtype):
        if not _is_judged(name, kind, inputs):
            continue
        try:
            expected = call.expected(inputs)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            continue
        try:
            outputs = samples.run(session, inputs)
        except (Fail, InvalidArgument) as error:
            found[samples.REFUSED][kind] = str(error)
            continue
        if name in _ANY_OF_EQUALS:
            outputs, expected = _without_indices(name, inputs[0], outputs, expected)
        try:
            samples.compare(outputs, expected)
        except AssertionError as error:
            found[samples.WRONG][kind] = str(error)
    for outcome, errors in found.items():
        if errors:
            first = " ".join(next(iter(errors.values())).split())
            return samples.Result(outcome, f"{', '.join(errors)}: {first[:300]}")
    return samples.Result(samples.MATCHES)


def _without_indices(
    name: str, x: Tensor, outputs: list[Tensor], expected: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The values alone, if some items are equal."""
    if x.nan_to_num().unique().numel() == x.numel():
        return outputs, expected
    kept = 0 if name == "argsort" else 1
    return outputs[:kept], expected[:kept]
