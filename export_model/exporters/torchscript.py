"""Capture by TorchScript's exporter, for script modules and for what torch.export cannot follow.

It records no assumption about sizes. So a trace counts only if the model's code never turned a
tensor or a size into a Python value, which the tracer warns of.
"""

from __future__ import annotations

import re
import tempfile
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch

from export_model.errors import ExportError
from export_model.exporters import stand_ins, torch_internals
from export_model.exporters.spec import CaptureSpec, label_of
from export_model.exporters.tensors import as_tensors
from export_model.exporters.to_onnx import detach_weights
from export_model.exporters.tracing import PREFIX, Positional
from export_model.graph import query as q
from export_model.graph.ops import OPSET
from export_model.passes.normalizing import derive_shapes, normalize

_LOSES_THE_FLOW = re.compile(r"Converting a tensor|Iterating over a tensor|Using len")
_AS_COUNT = torch.Tensor.__index__
_TORCH = Path(torch.__file__).parent


def holds_script(module: torch.nn.Module) -> bool:
    held = (x for layer in module.modules() for x in (layer, *vars(layer).values()))
    return any(isinstance(x, torch.jit.ScriptModule | torch.jit.ScriptFunction) for x in held)


class _Flat(Positional):
    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with mock.patch.object(torch.Tensor, "__index__", _warned_count):
            return tuple(self.run(inputs).values())


def _warned_count(tensor: torch.Tensor) -> int:
    """The tracer is silent when a size becomes a count, as in `range(size)`."""
    warnings.warn("Converting a tensor to a count", stacklevel=2)
    return _AS_COUNT(tensor)


def capture(spec: CaptureSpec) -> ir.Model:
    """The module's tensors are left as references, as by `to_onnx`."""
    with torch.no_grad():
        outputs = list(spec.call(spec.module.get(), as_tensors(spec.example)))
    with tempfile.TemporaryDirectory() as folder:
        _export(spec, outputs, Path(folder, "model.onnx"))
        model = ir.load(Path(folder, "model.onnx"))
        detach_weights(model, spec)
    if lost := [name for name in spec.example if name not in map(q.name_of, model.graph.inputs)]:
        raise ExportError(f"The trace does not depend on the input '{lost[0]}'.")
    normalize(model, "The trace")
    for node in model.graph.all_nodes():
        path, node.doc_string = q.module_of(node), None
        node.metadata_props.clear()
        node.metadata_props.update({q.MODULE: path.removeprefix(PREFIX)} if PREFIX in path else {})
    derive_shapes(model)
    model.ir_version, model.producer_name, model.producer_version = 10, "export-model", None
    return model


def _export(spec: CaptureSpec, outputs: list[str], path: Path) -> None:
    module: Any = _Flat(spec)
    inputs = tuple(as_tensors(spec.example).values())
    module.training = False
    with (
        torch.no_grad(),
        stand_ins.traceable_layers(module),
        torch_internals.no_torchscript_dump(),
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        if holds_script(module):  # the exporter's own tracer cannot enter one
            module = torch.jit.trace(module, inputs, check_trace=False)
        torch.onnx.export(
            module,
            inputs,
            path,
            dynamo=False,
            opset_version=OPSET,
            input_names=list(spec.example),
            output_names=outputs,
            dynamic_axes={
                name: {axis: _label(dim, name, axis) for axis, dim in axes.items()}
                for name, axes in spec.dynamic.items()
            },
            do_constant_folding=False,
        )
    for warning in said:
        in_torch = Path(warning.filename).is_relative_to(_TORCH)
        if _LOSES_THE_FLOW.match(str(warning.message)) and not in_torch:
            raise ExportError(
                "Python code reads a tensor or its size, which a trace beside TorchScript cannot "
                f"follow.\n  {warning.filename}, line {warning.lineno}",
                "Script the whole module with torch.jit.script, or none of it.",
            )


def _label(dim: Any, name: str, axis: int) -> str:
    return label_of(dim) or re.sub(r"\W", "_", f"{name}_{axis}")
