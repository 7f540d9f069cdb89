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
from export_model.exporters.capture.guards import default_label
from export_model.exporters.capture.to_onnx import detach_weights
from export_model.exporters.capture.tracing import PREFIX
from export_model.exporters.spec import CaptureSpec, label_of
from export_model.exporters.translations.deferred import lower_deferred_ops
from export_model.graph import query as q
from export_model.graph.analysis.randomness import number_random_nodes
from export_model.graph.builder import Builder, begin_edit, end_edit, make_names_unique
from export_model.graph.ops import OPSET
from export_model.inference.tensors import as_tensors
from export_model.passes.normalizing import derive_shapes, normalize

Script = torch.jit.ScriptModule | torch.jit.ScriptFunction  # type: ignore[type-arg]
_FROM_PYTHON = "Export the Python module that the script was made from."


def holds_script(module: torch.nn.Module) -> bool:
    """Tell whether any submodule, or an attribute of one, is TorchScript."""
    parts = (part for layer in module.modules() for part in (layer, *vars(layer).values()))
    return any(isinstance(part, Script) for part in parts)


def whole_script(module: torch.nn.Module) -> Script | None:
    """Return the script, if the user gave one as the model. We wrap a function in a module."""
    is_ours = type(module).__module__.startswith("export_model.models.")
    candidates = vars(module).values() if is_ours else [module]
    return next((candidate for candidate in candidates if isinstance(candidate, Script)), None)


class _FlatWrapper(torch.jit.ScriptModule):
    """A script that calls the model on the graph's inputs, and lists the graph's outputs."""

    def __init__(self, spec: CaptureSpec, script: Script) -> None:
        # `forward` is generated from one observed call, here: torch compiles after `__init__`.
        super().__init__()
        self.module = torch_internals.as_submodule(script)
        inputs = as_tensors(spec.example)
        names = {id(tensor): f"x{index}" for index, tensor in enumerate(inputs.values())}
        parameters, constants, calls = list(names.values()), [], []
        numbers: list[str] = []

        def code(value: object) -> str:
            if id(value) in names:
                return names[id(value)]
            if isinstance(value, dict):
                return "{" + ", ".join(f"{code(k)}: {code(x)}" for k, x in value.items()) + "}"
            if isinstance(value, tuple | list):
                items = "".join(f"{code(item)}, " for item in value)
                return f"[{items}]" if isinstance(value, list) else f"({items})"
            if isinstance(value, torch.Tensor):
                raise InputError(
                    "The script writes to an input, or takes a complex one.", _FROM_PYTHON
                )
            constants.append(value)
            setattr(self, f"constant_{len(constants)}", value)
            return f"self.constant_{len(constants)}"

        def call(*args: object, **kwargs: object) -> object:
            calls.append([*map(code, args), *(f"{key}={code(x)}" for key, x in kwargs.items())])
            result = script(*args, **kwargs)
            name_results(result, "result")
            return result

        def name_results(value: object, path: str) -> None:
            if isinstance(value, dict | tuple | list):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    name_results(item, f"{path}[{key!r}]")
            elif isinstance(value, torch.Tensor):
                names.setdefault(id(value), path)
            elif isinstance(value, int | float):
                numbers.append(f"torch.tensor({path})")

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


def capture(spec: CaptureSpec, script: Script) -> ir.Model:
    """Translate the script. The module's tensors are left as references, as by `to_onnx`."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        _export(spec, script, Path(folder, "model.onnx"))
        model = ir.load(Path(folder, "model.onnx"))
        detach_weights(model, spec)
    if lost := [name for name in spec.example if name not in map(q.name_of, model.graph.inputs)]:
        raise ExportError(f"The script's graph does not depend on the input '{lost[0]}'.")
    normalize(model)
    for node in model.graph.all_nodes():
        path, node.doc_string = q.module_of(node), None
        node.metadata_props.clear()
        if PREFIX in path:
            node.metadata_props[q.MODULE] = path.removeprefix(PREFIX)
    number_random_nodes(model)
    derive_shapes(model)
    begin_edit(model)
    lower_deferred_ops(model)
    _empty_swapped_boxes(model)
    end_edit(model)
    make_names_unique(model)
    model.ir_version, model.producer_name, model.producer_version = 10, "export-model", None
    return model


def _empty_swapped_boxes(model: ir.Model) -> None:
    """In torchvision's NMS, a box with swapped corners overlaps nothing. ONNX would swap them."""
    for node in [x for x in model.graph.all_nodes() if q.kind(x) == "NonMaxSuppression"]:
        b, boxes = Builder(node), q.operand(node, 0)
        node.replace_input_with(0, b.Max(boxes, b.Gather(boxes, [0, 1, 0, 1], axis=2)))


def _refuse_mistranslated(block: Any) -> None:
    """Refuse a write into an alias, which the exporter drops, and unpacking a packed sequence."""
    for node in block.nodes():
        for inner in node.blocks():
            _refuse_mistranslated(inner)
        if node.kind() == "aten::_pad_packed_sequence":  # it would keep the padded length
            raise InputError("TorchScript's exporter mistranslates packed sequences.", _FROM_PYTHON)
        if not re.match(r"[^(]+\(Tensor\(a!\)", node.schema()):
            continue
        source = node.inputsAt(0).node()
        # It does follow an assignment to a slice.
        is_assignment = node.kind() in ("aten::copy_", "aten::index_put_")
        while re.match(r"[^(]+\(Tensor\(a\)", source.schema()):
            is_followed = is_assignment and source.kind() in ("aten::select", "aten::slice")
            base = source.inputsAt(0)
            if not is_followed and any(use.user.isAfter(node) for use in base.uses()):
                raise InputError(
                    f"The script writes into a tensor through {source.kind()} and {node.kind()}, "
                    "and TorchScript's exporter would drop that write.",
                    _FROM_PYTHON,
                )
            source = base.node()


def _export(spec: CaptureSpec, script: Script, path: Path) -> None:
    wrapper: Any = _FlatWrapper(spec, script).eval()
    _refuse_mistranslated(wrapper.inlined_graph)
    with torch_internals.no_torchscript_dump():
        torch.onnx.export(
            wrapper,
            tuple(as_tensors(spec.example).values()),
            path,
            dynamo=False,
            opset_version=OPSET,
            input_names=list(spec.example),
            output_names=wrapper.output_names,
            dynamic_axes={
                name: {
                    axis: label_of(dim) or default_label(name, axis) for axis, dim in axes.items()
                }
                for name, axes in spec.dynamic.items()
            },
            do_constant_folding=False,
        )
