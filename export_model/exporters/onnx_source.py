"""An ONNX file from any exporter, as a job's original. The untouched file is the reference."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from export_model.data.cases import Case
from export_model.data.corpus import Corpus, separate
from export_model.data.dataset import Dataset
from export_model.data.from_graph import guess_dataset
from export_model.errors import InputError, OriginalError
from export_model.execution.isolation import IsolatedSession
from export_model.exporters.declared_shapes import checked_claims
from export_model.folder.layout import portable_json
from export_model.folder.reports import locate
from export_model.graph import query as q
from export_model.graph.analysis import shapes
from export_model.graph.files import load_graph, weight_bytes
from export_model.passes.assertions import StoredDomain, take_domain
from export_model.passes.normalizing import derive_shapes, normalize
from export_model.precision.lookup import emulated_scheme
from export_model.providers import sessions
from export_model.providers.kernels import Kernels
from export_model.report import ValueRange
from export_model.report.notes import add_note, collecting_notes
from export_model.runtime.weights import require_own_weights
from export_model.shapes import input_checks
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.axes import dynamic_axes, sizes_of
from export_model.shapes.decoder import ALL_LOGITS
from export_model.shapes.expressions import Expression, Sizes
from export_model.shapes.input_checks import AxisRules
from export_model.shapes.value_ranges import check_ranges
from export_model.validation.source import CapturedGraph

logger = logging.getLogger(__name__)


def model_name(path: Path) -> str:
    """The file's name, or for a model.onnx, that of the nearest folder that says more."""
    if path.stem != "model":
        return path.stem
    folders = path.parent.resolve().joinpath(path.name).parents
    if cached := next((each.name for each in folders if each.name.startswith("models--")), None):
        return cached.rpartition("--")[2]
    return next((each.name for each in folders if each.name not in ("onnx", "")), path.stem)


class OnnxSource:
    kind = "onnx"
    is_users_code = False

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
        if any(value.name == ALL_LOGITS for value in self._model.graph.outputs):
            raise InputError(
                f"{path.name} is a decoder that was built for the CPU already.",
                "Export its checkpoint again, with the options that you want.",
            )
        _, report = locate(path)
        require_own_weights(self._model, path, report)
        self._session: IsolatedSession | None = None
        self._claims = [value.shape for value in self._model.graph.outputs]
        stored = take_domain(self._model)
        if report is not None:
            stored = StoredDomain(report.axis_rules, report.conditions, report.value_ranges)
        self.name, self.provenance = model_name(path), None if report is None else report.source
        self.axis_rules: AxisRules = {}
        self.inherited_guards: Sequence[str] = []
        self.inherited_ranges: Mapping[str, ValueRange] = {} if stored is None else stored.values
        add_note(*normalize(self._model, path.name))
        inputs = self._declared_inputs = shapes.ports(self._model.graph.inputs)
        given, corpus = separate(given)
        if given and corpus:
            raise InputError(
                "--inputs has both tensors and sentences or images.", "Give one or the other."
            )
        own = input_checks.gather(given, inputs)
        natural = (
            {name: array.shape for name, array in own[0].inputs.items()}
            if own
            else (report.natural_shapes if report else None)
        )
        self._natural_shapes = shapes.input_shapes(inputs, sizes, natural, guess=not needs_samples)
        self._fix_axes(sizes, static)
        if stored is not None:
            self._inherit_domain(stored)
        derive_shapes(self._model)
        for sample in own:  # they must fit the axes that are now fixed
            input_checks.conform(
                sample.inputs,
                shapes.ports(self._model.graph.inputs),
                sample.label,
                self.axis_rules or None,
                self.inherited_guards,
            )
        if own:
            self.dataset = Dataset(own, input_checks.for_calibration(own), self._natural_shapes)
        else:
            self.dataset = self._guess(corpus) if needs_samples else self._guess_one(corpus)

    def _fix_axes(self, sizes: Mapping[str, int], static: bool) -> None:
        axes = list(dynamic_axes(shapes.ports(self._model.graph.inputs)))
        labels, values = [x for *_, x in axes], {x.name: x for x in self._model.graph.inputs}
        for name, axis, label in axes:
            if static or shapes.meant_by(label, sizes, labels):
                dims = q.dims(values[name]) or []
                dims[axis] = self._natural_shapes[name][axis]
                values[name].shape = ir.Shape(dims)

    def _inherit_domain(self, stored: StoredDomain) -> None:
        """One of our exports is no reference outside the sizes at which it holds."""
        ports, rules = self._declared_inputs, stored.axis_rules
        input_checks.check_domain(self._natural_shapes, ports, rules, stored.conditions, "The job")
        sizes = sizes_of(self._natural_shapes, ports)
        left = sizes_of(self._natural_shapes, shapes.ports(self._model.graph.inputs))
        fixed = {axis: str(size) for axis, size in sizes.items() if axis not in left}
        self.axis_rules = {axis: rule for axis, rule in rules.items() if axis in left}
        texts = (re.sub(r"\w+", lambda x: fixed.get(x[0], x[0]), t) for t in stored.conditions)
        self.inherited_guards = [guard.text for guard in map(Expression, texts) if guard.axes]

    def _guess(self, corpus: Corpus) -> Dataset:
        dataset = guess_dataset(self._model, self._path.parent, self._natural_shapes, corpus)
        dataset.test, dataset.calibration = map(self._accepted, (dataset.test, dataset.calibration))
        return dataset

    def _guess_one(self, corpus: Corpus) -> Dataset:
        """Where no sample is needed, keep one that works, so that `validate` can be run later."""
        try:
            with collecting_notes():
                dataset = self._guess(corpus)
            self.reference(dataset.test[0])
        except InputError as error:
            logger.debug("No sample is saved: %s", error.cause)
            return Dataset([], [], self._natural_shapes)
        return dataclasses.replace(dataset, test=dataset.test[:1], calibration=[])

    def _accepted(self, samples: list[Sample]) -> list[Sample]:
        """The first is at the natural size. The others may be outside an inherited domain."""
        ports, kept = shapes.ports(self._model.graph.inputs), samples[:1]
        for sample in samples[1:]:
            with contextlib.suppress(InputError):
                rules, conditions = self.axis_rules, self.inherited_guards
                input_checks.conform(sample.inputs, ports, sample.label, rules, conditions)
                check_ranges(sample.inputs, self.inherited_ranges, sample.label)
                kept.append(sample)
        return kept

    @property
    def rounding(self) -> str | None:
        """How the original rounds its activations, which makes it no exact reference."""
        nodes = list(self._model.graph.all_nodes())
        if any(node.op_type.endswith(("QuantizeLinear", "MatMulNBits")) for node in nodes):
            return "quantized"
        scheme = emulated_scheme(self._model, Kernels())
        return None if scheme is None else scheme.name

    def weight_bytes(self) -> int:
        return weight_bytes(self._model)

    def capture(self) -> CapturedGraph:
        return CapturedGraph(self._model, self._natural_shapes)

    def reference(self, sample: Sample) -> Arrays:
        try:
            self._session = self._session or IsolatedSession(self._path, as_written=True)
        except sessions.SessionError as error:
            raise InputError(
                f"{self._path.name} cannot be its own reference. {error.cause}",
                "If it has custom ops, pass --no-validate and leave out --fp16. Unknown ops are "
                "left as they are.",
            ) from error
        try:
            outputs = self._session.run(sample.inputs)
        except sessions.SessionError as error:
            raise OriginalError(
                f"{self._path.name} itself fails on {sample.label}. {error.cause}",
                "Give samples that it takes, with --inputs FILE.npz.",
            ) from error
        for name in (value.name for value in self._model.graph.outputs):
            if name not in outputs:
                raise InputError(
                    f"Output '{name}' of {self._path.name} is no tensor, and cannot be compared.",
                    "Pass --no-validate.",
                )
        return outputs

    def references(self) -> contextlib.AbstractContextManager[Callable[[Sample], Arrays]]:
        return contextlib.nullcontext(self.reference)

    def guards_at(self, sample: Sample) -> list[str]:
        return []

    def runs_traced_ops(self, sample: Sample, sizes: Sizes) -> bool:
        return True

    def companion_files(self, final: ir.Model) -> dict[str, str | bytes]:
        try:
            config = self._path.with_name("config.json").read_bytes()
            return {"config.json": portable_json(config)}
        except (OSError, ValueError) as error:  # most ONNX files have no config
            logger.debug("No config.json is copied: %s", error)
            return {}

    def output_shapes(self, captured: ir.Model, cases: Sequence[Case]) -> list[ir.Shape | None]:
        found, notes = checked_claims(captured, self._claims, self._declared_inputs, cases)
        add_note(*notes)
        return found

    def tensor_samples(self, sample: Sample, names: Collection[str]) -> Arrays:
        return {}

    def release(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = None
