"""Helpers for the sizes and ranks of traced tensors.

As in PyTorch's own decompositions, a size is annotated as `int` though it may be a `torch.SymInt`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


def known(condition: bool) -> bool:
    """Tell whether a condition holds at every size. Unlike a plain `if`, this adds no guard."""
    return statically_known_true(condition)


def is_symbolic(value: object) -> bool:
    """Tell whether the value is a number that changes with a dynamic axis."""
    return isinstance(value, torch.types.py_sym_types)


def require_equal(first: object, second: object) -> None:
    """Guard on two sizes or shapes being equal, for a kernel that would write out of bounds."""
    if first != second:
        raise ValueError(f"The sizes {first} and {second} must be equal.")


def per_axis(values: Sequence[int], count: int) -> list[int]:
    """Return one value for each spatial axis. PyTorch lets one number stand for all."""
    return list(values) * count if len(values) == 1 else list(values)


def along(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    """Reshape a vector to broadcast along one axis of a tensor."""
    return vector[(slice(None), *[None] * (rank - 1 - axis % rank))]


def at_least_1d(x: torch.Tensor) -> torch.Tensor:
    """Give a scalar an axis. PyTorch's ops along an axis take scalars, and ONNX's do not."""
    return x if x.ndim else x.unsqueeze(0)


def restore_rank(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Undo `at_least_1d(x)` on a result."""
    return result if x.ndim else result.reshape(())
