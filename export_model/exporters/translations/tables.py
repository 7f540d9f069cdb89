"""The decorators that add support for a PyTorch op, and the tables that they fill.

`@decomposes` registers a decomposition, which is written in PyTorch and traced in the op's place.
It returns `NotImplemented` to leave a call as it is. It must not branch on a size with a plain
`if`, which would add a guard: use `shapes.known`. `@replaces` does the same for a Python function.

`@translates` registers a translation, which is written in ONNX ops and takes the traced op's
arguments as ONNX values. `deferred.py` has a later step, for translations that need types or loops.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from onnxscript.values import Opset

from export_model.graph.composite_ops import DOMAIN
from export_model.graph.ops import names

Function = Callable[..., Any]
Table = dict[Any, Function]
_F = TypeVar("_F", bound=Function)

aten, prims = torch.ops.aten, torch.ops.prims
composite = Opset(DOMAIN, 1)
"""The opset of our own ONNX domain. A later step lowers its ops to standard ones."""

ACTIVATIONS = names("elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 silu")
"""The ops that map one tensor to a new one like it, and have a variant that works in place."""

DECOMPOSITIONS: Table = {}
COMPLEX_DECOMPOSITIONS: Table = {}
"""Decompositions for calls that have a complex operand or result."""
MAKING_COMPLEX = (aten.complex.default, aten.polar.default)
"""These give a complex result from real operands."""
TRANSLATIONS: Table = {}
COMPLEX_TRANSLATIONS: Table = {}
"""Translations for calls with a complex operand, which ONNX has as real with a last axis of 2."""
REPLACEMENTS: Table = {}
"""Decompositions of Python functions, which would fix a size before it reaches their op."""


def decorator_for(table: Table) -> Callable[..., Callable[[_F], _F]]:
    """Return a decorator that enters a function in the table, under each op that it is given."""

    def for_ops(*ops: object) -> Callable[[_F], _F]:
        def register(function: _F) -> _F:
            # A second entry for an op would make the result depend on the order of imports.
            assert table.keys().isdisjoint(ops), f"One of {ops} is registered twice."
            table.update(dict.fromkeys(ops, function))
            return function

        return register

    return for_ops


decomposes = decorator_for(DECOMPOSITIONS)
decomposes_complex = decorator_for(COMPLEX_DECOMPOSITIONS)
replaces = decorator_for(REPLACEMENTS)
translates = decorator_for(TRANSLATIONS)
translates_complex = decorator_for(COMPLEX_TRANSLATIONS)


def define_op(schema: str, eager: Function, fake: Function) -> Function:
    """Define a custom PyTorch op. `fake` returns empty results of the right shapes."""
    name, _, signature = schema.partition("(")
    torch.library.define(f"{DOMAIN}::{name}", f"({signature}")
    torch.library.impl(f"{DOMAIN}::{name}", "CompositeExplicitAutograd", eager)
    torch.library.register_fake(f"{DOMAIN}::{name}", fake)
    return getattr(getattr(torch.ops, DOMAIN), name).default
