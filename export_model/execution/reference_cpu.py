"""Running any of our graphs on the CPU provider, as a rule without onnxruntime's optimizations."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from export_model.execution.blocks import BlockRunner
from export_model.graph import query as q
from export_model.graph.inference import with_known_types
from export_model.graph.ops import OPSET
from export_model.passes.base import Pass, run_passes
from export_model.passes.opsets.converting import to_working_opset
from export_model.passes.order import lowering_composite_ops
from export_model.passes.workarounds import AvoidRuntimeFaults
from export_model.providers.lookup import all_providers
from export_model.shapes.arrays import Arrays


def in_standard_ops(model: ir.Model, emulation: Pass | None = None) -> ir.Model:
    """Return a copy that the CPU runs. `emulation` goes first, since a fused op rounds once."""
    return _lowered(with_known_types(model), emulation)


def standard_ops_to_count(model: ir.Model) -> ir.Model:
    """Return the nodes of `in_standard_ops`, but infer no types if the fused ops have theirs."""
    fused = (node for node in q.all_nodes(model.graph) if not onnx.defs.has(q.kind(node)))
    values = (value for node in fused for value in (*q.operands(node), *node.outputs))
    is_typed = all(value.type is not None and value.shape is not None for value in values)
    if is_typed and not model.functions and model.opset_imports.get("") == OPSET:
        return _lowered(model.clone())
    return in_standard_ops(model)


def _lowered(copy: ir.Model, emulation: Pass | None = None) -> ir.Model:
    to_working_opset(copy)
    expansions = [step for provider in all_providers() for step in provider.expansions()]
    if emulation is not None:
        emulation(copy)
    run_passes(copy, [*expansions, *lowering_composite_ops()])
    return copy


def evaluate(model: ir.Model, samples: Sequence[Arrays], counted: bool = False) -> list[Arrays]:
    """Run a graph on each sample. It must be in standard ops, with its large weights in a file.

    With `counted`, the current progress stage advances by one step for each sample.
    """
    with BlockRunner(model, samples, counted=counted) as runner:
        return list(runner.outputs())


def optimized_runner(
    model: ir.Model, samples: Sequence[Arrays], counted: bool = True
) -> BlockRunner:
    """Return a runner for many samples, which widens and packs each block's weights only once.

    It edits `model`, which must be in standard ops. No verdict may rest on its results.
    """
    AvoidRuntimeFaults()(model)
    return BlockRunner(model, samples, counted=counted, as_written=False)
