"""An ONNX file from any exporter, as a job's original. The untouched file is the reference."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from export_model import sessions
from export_model.analysis import shapes
from export_model.errors import InputError, OriginalError
from export_model.folder.cases import Case
from export_model.folder.layout import portable_json
from export_model.folder.reports import locate
from export_model.graph import query as q
from export_model.graph.files import load_graph, weight_bytes
from export_model.kinds import ALL_LOGITS
from export_model.passes.assertions import StoredDomain, take_domain
from export_model.passes.normalizing import derive_shapes, normalize
from export_model.precision.lookup import emulated_scheme
from export_model.progress import Progress
from export_model.report import Source
from export_model.runtime.weights import require_own_weights
from export_model.samples import conforming
from export_model.samples.arrays import Arrays, Sample
from export_model.samples.axes import Shapes, dynamic_axes, sizes_of
from export_model.samples.conforming import AxisRules
from export_model.samples.expressions import Expression, Sizes
from export_model.samples.material import Purpose, separate
from export_model.samples.ranges import check_ranges
from export_model.sessions.isolation import IsolatedSession
from export_model.targets.kernels import Kernels
from export_model.workflow.claims import checked_claims
from export_model.workflow.guessing import Guesser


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
    is_users_code = knows_its_inputs = False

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
        self.source: Source | None = None
        self.conditions: list[str] = []
        self.branches: list[str] = []
        self.inherited_conditions: list[str] = []
        stored = take_domain(self._model)
        self.name, self.notes = model_name(path), normalize(self._model, path.name)
        self.axis_rules: AxisRules = {}
        self.files: dict[str, str | bytes] = {}
        with contextlib.suppress(OSError, ValueError):  # most ONNX files have no config
            self.files["config.json"] = portable_json(path.with_name("config.json").read_bytes())
        inputs = self._declared_inputs = shapes.ports(self._model.graph.inputs)
        given, material = separate(given)
        if given and material:
            raise InputError(
                "--inputs has both tensors and sentences or pictures.", "Give one or the other."
            )
        self._guesser = Guesser(self._model, path.parent, material)
        own = conforming.gather(given, inputs)
        natural = (
            {name: array.shape for name, array in own[0].inputs.items()}
            if own
            else (report.natural_shapes if report else None)
        )
        self.natural_shapes = shapes.input_shapes(inputs, sizes, natural, guess=not needs_samples)
        self._fix_axes(sizes, static)
        if report is not None:
            self.source = report.source
            stored = StoredDomain(report.axis_rules, report.conditions, report.value_ranges)
        self.inherited_ranges = {} if stored is None else stored.values
        if stored is not None:
            self._inherit_domain(stored)
        self.traced_shapes: Shapes = self.natural_shapes
        derive_shapes(self._model)
        for sample in own:  # they must fit the axes that are now fixed
            conforming.conform(
                sample.inputs,
                shapes.ports(self._model.graph.inputs),
                sample.label,
                self.axis_rules or None,
                self.inherited_conditions,
            )
        self.samples, self.calibration = own, conforming.for_calibration(own)
        self._guessed = not own
        if not own:
            self._guess_samples(needs_samples)

    def _fix_axes(self, sizes: Mapping[str, int], static: bool) -> None:
        axes = list(dynamic_axes(shapes.ports(self._model.graph.inputs)))
        labels, values = [x for *_, x in axes], {x.name: x for x in self._model.graph.inputs}
        for name, axis, label in axes:
            if static or shapes.meant_by(label, sizes, labels):
                dims = q.dims(values[name]) or []
                dims[axis] = self.natural_shapes[name][axis]
                values[name].shape = ir.Shape(dims)

    def _inherit_domain(self, stored: StoredDomain) -> None:
        """One of our exports is no reference outside the sizes at which it holds."""
        ports, rules = self._declared_inputs, stored.axis_rules
        conforming.check_domain(self.natural_shapes, ports, rules, stored.conditions, "The job")
        sizes = sizes_of(self.natural_shapes, ports)
        left = sizes_of(self.natural_shapes, shapes.ports(self._model.graph.inputs))
        fixed = {axis: str(size) for axis, size in sizes.items() if axis not in left}
        self.axis_rules = {axis: rule for axis, rule in rules.items() if axis in left}
        for text in stored.conditions:
            condition = Expression(re.sub(r"\w+", lambda word: fixed.get(word[0], word[0]), text))
            self.inherited_conditions += [condition.text] if condition.axes else []

    def _guess_samples(self, needed: bool) -> None:
        """Where none is needed, one that works is still kept, so that `validate` works later."""
        if needed:
            checks, calibration, note = self._guesser.samples(self.natural_shapes)
            self.samples, self.calibration = self._accepted(checks), self._accepted(calibration)
            self.notes.append(note)
            return
        with contextlib.suppress(InputError):
            first = self._guesser.samples(self.natural_shapes)[0][0]
            self.reference(first)
            self.samples = [first]

    def _accepted(self, samples: list[Sample]) -> list[Sample]:
        """The first is at the natural size. The others may be outside an inherited domain."""
        ports, kept = shapes.ports(self._model.graph.inputs), samples[:1]
        for sample in samples[1:]:
            with contextlib.suppress(InputError):
                rules, conditions = self.axis_rules, self.inherited_conditions
                conforming.conform(sample.inputs, ports, sample.label, rules, conditions)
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

    def capture(self, progress: Progress) -> ir.Model:
        return self._model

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

    def draw(self, sizes: Sizes, shapes: Shapes, seed: int) -> Sample | None:
        return self._guesser.another(shapes, seed) if self._guessed else None

    def draw_for(
        self, purpose: Purpose, sizes: Sizes, shapes: Shapes, seed: int, noise: float
    ) -> Arrays | None:
        return self._guesser.inputs_for(purpose, shapes, seed, noise) if self._guessed else None

    def conditions_near(self, sample: Sample) -> list[str]:
        return []

    def runs_traced_ops(self, sample: Sample, sizes: Sizes) -> bool:
        return True

    def files_for(self, final: ir.Model) -> dict[str, str | bytes]:
        return self.files

    def output_shapes(self, captured: ir.Model, cases: Sequence[Case]) -> list[ir.Shape | None]:
        found, notes = checked_claims(captured, self._claims, self._declared_inputs, cases)
        self.notes += [note for note in notes if note not in self.notes]
        return found

    def excerpts(self, sample: Sample, names: Collection[str]) -> Arrays:
        return {}

    def release(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = None
