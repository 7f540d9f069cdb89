"""An ONNX file from any exporter, as the subject of a job. The untouched file is the reference."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnx_shape_inference
from onnx_ir.passes import common
from onnxscript import version_converter

from export_model import samples
from export_model.analysis import shapes
from export_model.errors import InputError, first_line
from export_model.folder import portable_json
from export_model.graph import query as q
from export_model.graph.files import load_graph, weight_bytes
from export_model.graph.ops import OPSET
from export_model.passes.emulate_fp16 import computes_in_fp16
from export_model.passes.expand_targets import SimplifyExpandTargets
from export_model.runtime import sessions
from export_model.samples import Arrays, AxisRules, Sample
from export_model.workflow.guessing import guess_samples
from export_model.workflow.subject import Progress


class OnnxSubject:
    kind = "onnx"

    def __init__(
        self,
        path: Path,
        sizes: Mapping[str, int],
        static: bool,
        given: Sequence[Any],
        needs_samples: bool,
    ) -> None:
        self._path = path
        self._session: sessions.Session = None
        self.name = (
            path.resolve().parent.name
            if path.stem == "model" and not path.is_symlink()
            else path.stem
        )
        self.axis_rules: AxisRules = {}
        self.notes: list[str] = []
        config = path.with_name("config.json")
        self.files: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):  # most ONNX files have no config
            self.files[config.name] = portable_json(config.read_bytes())
        self._model = model = self._normalized(load_graph(path))
        own = samples.gather(given, shapes.ports(model.graph.inputs))
        natural = {name: array.shape for name, array in own[0].inputs.items()} if own else None
        self.natural_shapes = shapes.input_shapes(
            shapes.ports(model.graph.inputs), sizes, natural, guess=not needs_samples
        )
        for value in model.graph.inputs:
            wanted = self.natural_shapes[q.name_of(value)]
            fixed = [
                static or dim in sizes or shapes.axis_role(dim) in sizes
                for dim in q.dims(value) or []
            ]
            if any(fixed):
                value.shape = ir.Shape(
                    [
                        n if fix else dim
                        for n, fix, dim in zip(wanted, fixed, q.dims(value) or [], strict=True)
                    ]
                )
        own = samples.gather(given, shapes.ports(model.graph.inputs))
        self._infer()
        self.samples = self.calibration = own
        if not own and needs_samples:
            self.samples, self.calibration, note = guess_samples(
                model, self.natural_shapes, path.parent
            )
            self.notes.append(note)
        elif not own:
            with contextlib.suppress(InputError):
                guessed = guess_samples(model, self.natural_shapes, path.parent)[0]
                self.reference(guessed[0])
                self.samples = guessed[:1]

    def _normalized(self, model: ir.Model) -> ir.Model:
        """Plain standard form: no functions, a recent opset, unique names, constant weights."""
        if model.functions:
            common.InlinePass()(model)
        if any(value.is_initializer() for value in model.graph.inputs):
            common.RemoveInitializersFromInputsPass()(model)
            self.notes.append("Inputs that had a stored default are now constants.")
        absent = [
            value for node in model.graph.all_nodes() for value in node.outputs if value.name == ""
        ]
        common.NameFixPass()(model)
        for value in absent:
            value.name = ""
        model.graph.sort()
        for node in model.graph.all_nodes():
            module = _module_of(node)
            node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # it holds local paths
            node.metadata_props.update({q.MODULE: module} if module else {})
        version = model.opset_imports.setdefault("", OPSET)
        if version < OPSET:
            self._upgrade(model, version)
        SimplifyExpandTargets()(model)
        return model

    def _upgrade(self, model: ir.Model, version: int) -> None:
        modules = {
            node.outputs[0].name: dict(node.metadata_props) for node in model.graph.all_nodes()
        }
        model.ir_version = max(model.ir_version, 9)
        try:
            version_converter.convert_version(model, OPSET, fallback=True)
            problem = "onnx has no converter for one of its ops"
        except Exception as error:
            problem = first_line(error)
        if model.opset_imports[""] != OPSET:
            raise InputError(
                f"{self._path.name} cannot be upgraded from opset {version}: {problem}.",
                f"Export it again at opset {OPSET}.",
            )
        for index, node in enumerate(model.graph.all_nodes()):
            node.name = node.name or f"upgraded_{index}"
            node.metadata_props.update(modules.get(node.outputs[0].name, {}))
        self.notes.append(f"The opset went from {version} to {OPSET}.")

    def _infer(self) -> None:
        """Declared shapes of inner tensors are often stale or anonymous, so derive them afresh."""
        model = self._model
        for node in model.graph.all_nodes():
            for value in node.outputs if not node.domain else ():
                value.shape = (
                    value.shape if value.is_graph_output() and value.graph is model.graph else None
                )
        promised = [value.shape for value in model.graph.outputs]
        shapes.infer(model)
        for value, shape in zip(model.graph.outputs, promised, strict=True):
            value.shape = (
                shape if shape is not None and q.static_shape(value) is None else value.shape
            )
        for value in q.all_values(model):
            value.metadata_props.pop(onnx_shape_inference.SYM_DATA_KEY, None)

    @property
    def is_half(self) -> bool:
        """Whether the original already computes in fp16, and so is no exact reference."""
        return computes_in_fp16(self._model)

    def weight_bytes(self) -> int:
        return weight_bytes(self._model)

    def capture(self, progress: Progress) -> ir.Model:
        return self._model

    def reference(self, sample: Sample) -> Arrays:
        if any(isinstance(value.type, ir.SequenceType) for value in self._model.graph.outputs):
            raise InputError(
                f"{self._path.name} gives a sequence, and only tensors can be compared.",
                "Pass --no-validate.",
            )
        try:
            self._session = self._session or sessions.open_session(self._path, as_written=True)
        except sessions.SessionError as error:
            raise InputError(
                f"{self._path.name} cannot be its own reference. {error.cause}",
                "If it has custom ops, pass --no-validate and leave out --fp16. Unknown ops are "
                "left as they are.",
            ) from error
        try:
            return sessions.run(self._session, sample.inputs)
        except sessions.SessionError as error:
            raise InputError(
                f"{self._path.name} itself fails on {sample.label}. {error.cause}",
                "Give samples that it takes, with --inputs FILE.npz.",
            ) from error

    def excerpts(self, sample: Sample, names: Collection[str]) -> Arrays:
        return {}

    def release(self) -> None:
        self._session = None


def _module_of(node: ir.Node) -> str:
    """From the metadata of dynamo's exporter, or the node names of TorchScript's."""
    with contextlib.suppress(KeyError, IndexError, ValueError, SyntaxError):
        return str(ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[-2])
    return q.module_of(node) or ".".join(q.name_of(node).split("/")[1:-1])
