"""The two ways to teach capture an op, and the tables that they fill.

A decomposition is written in PyTorch, and is traced in the op's place. It must not branch on a size
with a plain `if`, which would bind the graph to one side: `known` asks without binding. It returns
`NotImplemented` to leave a call as it is.

A translation is written in ONNX ops, and takes the traced op's arguments as ONNX values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from onnxscript.values import Opset
from torch.fx.experimental.symbolic_shapes import statically_known_true

from export_model.graph.whole_ops import DOMAIN

Function = Callable[..., Any]
Table = dict[Any, Function]
_F = TypeVar("_F", bound=Function)

aten, prims = torch.ops.aten, torch.ops.prims
composite = Opset(DOMAIN, 1)
"""For ops of our own domain, which a later step replaces."""

DECOMPOSITIONS: Table = {}
COMPLEX_DECOMPOSITIONS: Table = {}
"""For calls that have a complex operand or result."""
MAKING_COMPLEX = (aten.complex.default, aten.polar.default)
"""These give a complex result from real operands."""
TRANSLATIONS: Table = {}
COMPLEX_TRANSLATIONS: Table = {}
"""For calls that have a complex operand, which is in ONNX a real one with a last axis of 2."""
REPLACEMENTS: Table = {}
"""Decompositions of Python functions, which would fix a size before it reaches their op."""


def _filling(table: Table) -> Callable[..., Callable[[_F], _F]]:
    def for_ops(*ops: Any) -> Callable[[_F], _F]:
        def register(function: _F) -> _F:
            table.update(dict.fromkeys(ops, function))
            return function

        return register

    return for_ops


decomposes, decomposes_complex = _filling(DECOMPOSITIONS), _filling(COMPLEX_DECOMPOSITIONS)
replaces = _filling(REPLACEMENTS)
translates, translates_complex = _filling(TRANSLATIONS), _filling(COMPLEX_TRANSLATIONS)


def own_op(schema: str, eager: Function, shaped: Function) -> Any:
    """A new PyTorch op, for a step that no other can stand for. `shaped` gives empty results."""
    name, _, signature = schema.partition("(")
    torch.library.define(f"{DOMAIN}::{name}", f"({signature}")
    torch.library.impl(f"{DOMAIN}::{name}", "CompositeExplicitAutograd", eager)
    torch.library.register_fake(f"{DOMAIN}::{name}", shaped)
    return getattr(getattr(torch.ops, DOMAIN), name).default


def known(fact: Any) -> bool:
    """Whether a fact about sizes holds at every size."""
    return statically_known_true(fact)


def is_from_sizes(value: Any) -> bool:
    """Whether it is a number that changes with a dynamic axis."""
    return isinstance(value, torch.types.py_sym_types)


def tie(first: Any, second: Any) -> None:
    """Bind the graph to two sizes or shapes being equal, which comparing them does.

    For ops whose PyTorch kernel does not check that, and would write out of bounds.
    """
    if first != second:
        raise ValueError(f"The sizes {first} and {second} must be equal.")


def per_axis(values: Sequence[Any], count: int) -> list[Any]:
    """PyTorch lets one number stand for all spatial axes."""
    return list(values) * count if len(values) == 1 else list(values)


def along(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    """The vector, shaped to broadcast along one axis of a tensor."""
    return vector[(slice(None), *[None] * (rank - 1 - axis % rank))]


def sum_of_taps(x: torch.Tensor, axis: int) -> torch.Tensor:
    """The sum over a filter's taps. They are few, so it stays in float32 at a dynamic count."""
    total: torch.Tensor = prims.sum.default(x, [axis % x.ndim])
    return total


def at_least_1d(x: torch.Tensor) -> torch.Tensor:
    """ONNX's ops along an axis take no scalar, and PyTorch's do."""
    return x if x.ndim else x.unsqueeze(0)


def ranked_like(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Undoes `at_least_1d`."""
    return result if x.ndim else result.reshape(())
