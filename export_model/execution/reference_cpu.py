"""Running any of our graphs on any CPU, just as it is written."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from export_model.execution.isolation import IsolatedSession
from export_model.graph.inference import with_known_types
from export_model.passes.base import Pass
from export_model.passes.lowering.attention import LowerAttention
from export_model.passes.lowering.group_norm import LowerGroupNorm
from export_model.passes.opsets.converting import to_working_opset
from export_model.providers.lookup import all_providers
from export_model.shapes.arrays import Arrays


def in_standard_ops(model: ir.Model, emulation: Pass | None = None) -> ir.Model:
    """A copy for the CPU provider. Rounding comes first, since a fused kernel rounds only once."""
    copy = with_known_types(model)
    to_working_opset(copy)
    expansions = [step for provider in all_providers() for step in provider.expansions()]
    for step in (emulation, *expansions, LowerAttention(), LowerGroupNorm()):
        if step is not None:
            step(copy)
    return copy


def as_input_types(inputs: Arrays, model: ir.Model) -> Arrays:
    """The inputs in the graph's own types, which differ from the reference's with --fp16-io."""
    types = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype}
    return {
        name: array.astype(types.get(name, array.dtype), copy=False)
        for name, array in inputs.items()
    }


def evaluate(model: ir.Model, samples: Iterable[Arrays]) -> list[Arrays]:
    """Run a graph that is in standard ops, and whose large weights are in a file."""
    with IsolatedSession(model, as_written=True) as session:
        return [session.run(as_input_types(inputs, model)) for inputs in samples]
