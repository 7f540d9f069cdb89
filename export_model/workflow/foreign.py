"""An ONNX file from any exporter, as a job's original. The untouched file is the reference."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from export_model import sessions
from export_model.analysis import shapes
from export_model.errors import InputError
from export_model.folder.layout import portable_json
from export_model.graph import query as q
from export_model.graph.files import load_graph, weight_bytes
from export_model.precision.lookup import emulated_scheme
from export_model.progress import Progress
from export_model.samples import conforming
from export_model.samples.arrays import Arrays, Sample
from export_model.samples.conforming import AxisRules
from export_model.workflow.guessing import guess_samples
from export_model.workflow.normalizing import derive_shapes, normalize


def model_name(path: Path) -> str:
    """The file's name, or for a model.onnx, that of the nearest folder that says more."""
    if path.stem != "model":
        return path.stem
    folders = path.parent.resolve().joinpath(path.name).parents
    if cached := next((each.name for each in folders if each.name.startswith("models--")), None):
        return cached.rpartition("--")[2]
    return next((each.name for each in folders if each.name not in ("onnx", "")), path.stem)


class OnnxOriginal:
    kind = "onnx"

    def __init__(
        self,
        path: Path,
        sizes: Mapping[str, int],
        static: bool,
        given: Sequence[Any],
        needs_samples: bool,
    ) -> None:
        """`sizes` fixes some axes, and `static` all the rest. `given` are the user's samples."""
        self._path, self._model = path, load_graph(path)
        self._session: sessions.Session = None
        self.name, self.notes = model_name(path), normalize(self._model, path.name)
        self.axis_rules: AxisRules = {}
        self.files: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):  # most ONNX files have no config
            self.files["config.json"] = portable_json(path.with_name("config.json").read_bytes())
        inputs = shapes.ports(self._model.graph.inputs)
        own = conforming.gather(given, inputs)
        natural = {name: array.shape for name, array in own[0].inputs.items()} if own else None
        self.natural_shapes = shapes.input_shapes(inputs, sizes, natural, guess=not needs_samples)
        self._fix_axes(sizes, static)
        derive_shapes(self._model)
        for sample in own:  # they must fit the axes that are now fixed
            conforming.conform(sample.inputs, shapes.ports(self._model.graph.inputs), sample.label)
        self.samples = self.calibration = own
        if not own:
            self._guess_samples(needs_samples)

    def _fix_axes(self, sizes: Mapping[str, int], static: bool) -> None:
        for value in self._model.graph.inputs:
            dims = q.dims(value) or []
            for axis, dim in enumerate(dims):
                if static or dim in sizes or shapes.axis_role(dim) in sizes:
                    dims[axis] = self.natural_shapes[q.name_of(value)][axis]
                    value.shape = ir.Shape(dims)

    def _guess_samples(self, needed: bool) -> None:
        """Where none is needed, one that works is still kept, so that `validate` works later."""
        place = self._model, self.natural_shapes, self._path.parent
        if needed:
            self.samples, self.calibration, note = guess_samples(*place)
            self.notes.append(note)
            return
        with contextlib.suppress(InputError):
            first = guess_samples(*place)[0][0]
            self.reference(first)
            self.samples = [first]

    @property
    def rounding(self) -> str | None:
        """How the original rounds its activations, which makes it no exact reference."""
        if any(node.op_type.endswith("QuantizeLinear") for node in self._model.graph.all_nodes()):
            return "quantized"
        scheme = emulated_scheme(self._model)
        return None if scheme is None else scheme.name

    def weight_bytes(self) -> int:
        return weight_bytes(self._model)

    def capture(self, progress: Progress) -> ir.Model:
        return self._model

    def reference(self, sample: Sample) -> Arrays:
        try:
            self._session = self._session or sessions.open_session(self._path, as_written=True)
        except sessions.SessionError as error:
            raise InputError(
                f"{self._path.name} cannot be its own reference. {error.cause}",
                "If it has custom ops, pass --no-validate and leave out --fp16. Unknown ops are "
                "left as they are.",
            ) from error
        try:
            outputs = sessions.run(self._session, sample.inputs)
        except sessions.SessionError as error:
            raise InputError(
                f"{self._path.name} itself fails on {sample.label}. {error.cause}",
                "Give samples that it takes, with --inputs FILE.npz.",
            ) from error
        for name, output in outputs.items():
            if not isinstance(output, np.ndarray):
                raise InputError(
                    f"Output '{name}' of {self._path.name} is no tensor, and cannot be compared.",
                    "Pass --no-validate.",
                )
        return outputs

    def excerpts(self, sample: Sample, names: Collection[str]) -> Arrays:
        return {}

    def release(self) -> None:
        self._session = None
