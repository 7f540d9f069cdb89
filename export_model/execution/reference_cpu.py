"""Running any of our graphs on the CPU provider, without onnxruntime's optimizations."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from export_model.execution.blocks import BlockRunner
from export_model.graph.inference import with_known_types
from export_model.passes.base import Pass, run_passes
from export_model.passes.lowering.attention import LowerAttention
from export_model.passes.lowering.group_norm import LowerGroupNorm
from export_model.passes.opsets.converting import to_working_opset
from export_model.providers.lookup import all_providers
from export_model.shapes.arrays import Arrays


def in_standard_ops(model: ir.Model, emulation: Pass | None = None) -> ir.Model:
    """Return a copy that the CPU runs. `emulation` goes first, since a fused op rounds once."""
    copy = with_known_types(model)
    to_working_opset(copy)
    expansions = [step for provider in all_providers() for step in provider.expansions()]
    if emulation is not None:
        emulation(copy)
    run_passes(copy, [*expansions, LowerAttention(), LowerGroupNorm()])
    return copy


def as_input_types(inputs: Arrays, model: ir.Model) -> Arrays:
    """Cast the inputs to the graph's types, which --fp16-io makes unlike the source model's."""
    types = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype}
    return {name: x.astype(types.get(name, x.dtype), copy=False) for name, x in inputs.items()}


def evaluate(model: ir.Model, samples: Sequence[Arrays], counted: bool = False) -> list[Arrays]:
    """Run a graph on each sample. It must be in standard ops, with its large weights in a file.

    With `counted`, the current progress stage advances by one step for each sample.
    """
    with BlockRunner(model, samples, counted=counted) as runner:
        return list(runner.outputs())
