"""Running any of our graphs on any CPU, just as it is written."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir
from onnx_ir.passes import common

from export_model.analysis import shapes
from export_model.graph import query as q
from export_model.passes.emulate_fp16 import EmulateFp16
from export_model.passes.expand_cuda_ops import ExpandCudaOps
from export_model.passes.lower_attention import LowerAttention
from export_model.passes.lower_group_norm import LowerGroupNorm
from export_model.runtime import sessions
from export_model.samples import Arrays


def typed(model: ir.Model) -> ir.Model:
    """A copy in which every tensor's type is known, whoever wrote the graph."""
    copy = model.clone()
    if copy.functions:
        common.InlinePass()(copy)
    if any(value.type is None and value.name for value in q.all_values(copy)):
        shapes.infer(copy)
    return copy


def in_standard_ops(model: ir.Model, emulation: EmulateFp16 | None = None) -> ir.Model:
    """A copy for the CPU provider. Rounding comes first, since a fused kernel rounds only once."""
    copy = typed(model)
    for step in (emulation, ExpandCudaOps(), LowerAttention(), LowerGroupNorm()):
        if step is not None:
            step(copy)
    return copy


def fitted(inputs: Arrays, model: ir.Model) -> Arrays:
    """The inputs in the graph's own types, which differ from the reference's with --fp16-io."""
    types = {value.name: value.dtype.numpy() for value in model.graph.inputs if value.dtype}
    return {
        name: array.astype(types.get(name, array.dtype), copy=False)
        for name, array in inputs.items()
    }


def evaluate(model: ir.Model, samples: Iterable[Arrays]) -> list[Arrays]:
    """Run a graph that is in standard ops, and whose large weights are in a file."""
    session = sessions.open_session(model, as_written=True)
    return [sessions.run(session, fitted(inputs, model)) for inputs in samples]
