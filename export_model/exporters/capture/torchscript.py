"""Capture of a model that is TorchScript throughout, by TorchScript's exporter.

It translates the script with its loops and branches. No Python code is traced: that would fix
whichever values and branches the example happened to give.
"""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from export_model.errors import ExportError, InputError
from export_model.exporters import torch_internals
from export_model.exporters.capture.to_onnx import detach_weights
from export_model.exporters.capture.tracing import PREFIX
from export_model.exporters.spec import CaptureSpec, label_of
from export_model.exporters.tensors import as_tensors
from export_model.exporters.translations.deferred import settle_calls
from export_model.graph import query as q
from export_model.graph.builder import begin_edit, end_edit, make_names_unique
from export_model.graph.ops import OPSET
from export_model.passes.normalizing import derive_shapes, normalize

_SCRIPT = (torch.jit.ScriptModule, torch.jit.ScriptFunction)
_FROM_PYTHON = "Export the Python module that the script was made from."


def holds_script(module: torch.nn.Module) -> bool:
    held = (x for layer in module.modules() for x in (layer, *vars(layer).values()))
    return any(isinstance(x, _SCRIPT) for x in held)


def whole_script(module: torch.nn.Module) -> Any:
    """The script, if the user gave one as the model. A function comes in a module of ours."""
    is_ours = type(module).__module__.startswith("export_model.models.")
    held = vars(module).values() if is_ours else [module]
    return next((each for each in held if isinstance(each, _SCRIPT)), None)


class _Flat(torch.jit.ScriptModule):
    """A script that calls the model on the graph's inputs, and lists the graph's outputs."""

    def __init__(self, spec: CaptureSpec, script: Any) -> None:
        super().__init__()
        self.module = torch_internals.as_submodule(script)
        inputs = as_tensors(spec.example)
        names = {id(tensor): f"x{index}" for index, tensor in enumerate(inputs.values())}
        parameters, held, calls = list(names.values()), [], []

        def text(value: Any) -> str:
            if id(value) in names:
                return names[id(value)]
            if isinstance(value, dict):
                return "{" + ", ".join(f"{text(k)}: {text(x)}" for k, x in value.items()) + "}"
            if isinstance(value, tuple | list):
                items = "".join(f"{text(each)}, " for each in value)
                return f"[{items}]" if isinstance(value, list) else f"({items})"
            if isinstance(value, torch.Tensor):
                raise InputError(
                    "The script writes to an input, or takes a complex one.", _FROM_PYTHON
                )
            held.append(value)
            setattr(self, f"constant_{len(held)}", value)
            return f"self.constant_{len(held)}"

        def call(*args: Any, **kwargs: Any) -> Any:
            calls.append([*map(text, args), *(f"{key}={text(x)}" for key, x in kwargs.items())])
            find(result := script(*args, **kwargs), "result")
            return result

        def find(value: Any, path: str) -> None:
            if isinstance(value, dict | tuple | list):
                for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                    find(each, f"{path}[{key!r}]")
            elif isinstance(value, torch.Tensor):
                names.setdefault(id(value), path)
            elif isinstance(value, int | float):
                numbers.append(f"torch.tensor({path})")

        numbers: list[str] = []
        outputs = spec.call(call, inputs)
        results = [
            numbers.pop(0) if numbers and id(x) not in names else names.get(id(x), "")
            for x in outputs.values()
        ]
        if numbers or not all(results):
            raise InputError(
                "The script returns a number beside its tensors, or a complex tensor.",
                "Return real tensors only.",
            )
        self.define(
            f"def forward(self, {', '.join(parameters)}):\n"
            f"    result = self.module({', '.join(calls[0])})\n"
            f"    return ({', '.join(results)},)\n"
        )
        self.output_names = list(outputs)


def capture(spec: CaptureSpec, script: Any) -> ir.Model:
    """The module's tensors are left as references, as by `to_onnx`."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        _export(spec, _Flat(spec, script).eval(), Path(folder, "model.onnx"))
        model = ir.load(Path(folder, "model.onnx"))
        detach_weights(model, spec)
    if lost := [name for name in spec.example if name not in map(q.name_of, model.graph.inputs)]:
        raise ExportError(f"The script's graph does not depend on the input '{lost[0]}'.")
    normalize(model, "The script's graph")
    for node in model.graph.all_nodes():
        path, node.doc_string = q.module_of(node), None
        node.metadata_props.clear()
        node.metadata_props.update({q.MODULE: path.removeprefix(PREFIX)} if PREFIX in path else {})
    derive_shapes(model)
    begin_edit(model)
    settle_calls(model)
    end_edit(model)
    make_names_unique(model)
    model.ir_version, model.producer_name, model.producer_version = 10, "export-model", None
    return model


def _refuse_mistranslated(block: Any) -> None:
    """The exporter drops a write into an alias, and unpacks a sequence to its padded length."""
    for node in block.nodes():
        for inner in node.blocks():
            _refuse_mistranslated(inner)
        if node.kind() == "aten::_pad_packed_sequence":
            raise InputError("TorchScript's exporter mistranslates packed sequences.", _FROM_PYTHON)
        if not re.match(r"[^(]+\(Tensor\(a!\)", node.schema()):
            continue
        source = node.inputsAt(0).node()
        # It does follow an assignment to a slice.
        is_assignment = node.kind() in ("aten::copy_", "aten::index_put_")
        while re.match(r"[^(]+\(Tensor\(a\)", source.schema()):
            is_followed = is_assignment and source.kind() in ("aten::select", "aten::slice")
            base = source.inputsAt(0)
            if not is_followed and any(x.user.isAfter(node) for x in base.uses()):
                raise InputError(
                    f"The script writes into a tensor through {source.kind()} and {node.kind()}, "
                    "and TorchScript's exporter would drop that write.",
                    _FROM_PYTHON,
                )
            source = base.node()


def _export(spec: CaptureSpec, module: Any, path: Path) -> None:
    _refuse_mistranslated(module.inlined_graph)
    with torch_internals.no_torchscript_dump():
        torch.onnx.export(
            module,
            tuple(as_tensors(spec.example).values()),
            path,
            dynamo=False,
            opset_version=OPSET,
            input_names=list(spec.example),
            output_names=module.output_names,
            dynamic_axes={
                name: {axis: _label(dim, name, axis) for axis, dim in axes.items()}
                for name, axes in spec.dynamic.items()
            },
            do_constant_folding=False,
        )


def _label(dim: Any, name: str, axis: int) -> str:
    return label_of(dim) or re.sub(r"\W", "_", f"{name}_{axis}")
