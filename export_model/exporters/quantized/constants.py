"""Quantizing a traced program's weights in PyTorch, so that the graph holds PyTorch's integers.

A weight may be computed first, as when a batch norm is folded into it, and it is often exactly on a
tie. Any other arithmetic could round it the other way.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch.export import ExportedProgram
from torch.fx import Node

from export_model.exporters.translations.nn.quantization import DEQUANTIZE, QUANTIZE
from export_model.exporters.translations.tables import aten, translates


@dataclasses.dataclass(eq=False, repr=False)
class _Integers:
    values: torch.Tensor


def stored_integers(integers: _Integers) -> torch.Tensor:
    return integers.values


@translates(stored_integers)
def _translate(integers: _Integers) -> ir.Value:
    return op.Constant(value=ir.tensor(integers.values.contiguous().numpy()))


def fold_quantizers(program: ExportedProgram) -> None:
    """Evaluate each `quantize` that depends on no input, and each switch of a fake quantizer."""
    graph, held = program.graph, {**program.state_dict, **program.constants}
    if not graph.find_nodes(op="call_function", target=QUANTIZE):
        return
    specs = program.graph_signature.input_specs
    weights = {spec.arg.name: held[spec.target] for spec in specs if spec.target in held}
    constants: set[Node] = set()

    def value(node: Any) -> Any:
        if node.op == "placeholder":
            return weights[node.name]
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
        return node.target(*args, **kwargs)

    for node in list(graph.nodes):
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node.op == "placeholder" and node.name in weights:
            constants.add(node)
        elif node.op == "call_function" and not is_random:
            if constants.issuperset(node.all_input_nodes):
                constants.add(node)
            if node.target is QUANTIZE and node in constants:
                with torch.no_grad():
                    node.target, node.args = stored_integers, (_Integers(value(node)),)
            elif _is_switch(node) and node.args[0] in constants:
                node.target, node.args = (
                    aten.alias.default,
                    (node.args[2 - bool(value(node.args[0]))],),
                )


def _is_switch(node: Any) -> bool:
    """Tell whether the node is the `where` with which a fused fake quantizer is decomposed."""
    if node.target != aten.where.self or node.args[0].meta["val"].ndim:
        return False
    result, x = node.args[1:]
    is_quantized = result.target is DEQUANTIZE and result.args[0].target in (
        QUANTIZE,
        stored_integers,
    )
    return is_quantized and str(result.meta["val"].shape) == str(x.meta["val"].shape)
