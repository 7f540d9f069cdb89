"""An ONNX file from any exporter as a source model. The untouched file is the reference."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from export_model.data.cases import Case
from export_model.data.corpus import Corpus, extract_corpus
from export_model.data.dataset import Dataset
from export_model.data.from_graph import guess_dataset, guess_sample
from export_model.errors import InputError, OriginalError
from export_model.execution.isolation import IsolatedSession
from export_model.exporters.onnx_files import declared_shapes
from export_model.exporters.onnx_files.guessed_shapes import shapes_to_try
from export_model.exporters.onnx_files.inferred_shapes import check_inferred
from export_model.exporters.onnx_files.original import is_quantized, open_original
from export_model.exporters.outputs import keep_outputs
from export_model.folder.layout import portable_json
from export_model.folder.reports import locate
from export_model.graph import query as q
from export_model.graph.analysis import shapes
from export_model.graph.analysis.stats import weight_bytes
from export_model.graph.files import load_graph
from export_model.graph.fingerprint import source_checksum
from export_model.graph.ports import describe_ports
from export_model.passes.assertions import StoredDomain, take_domain
from export_model.passes.normalizing import derive_shapes, normalize
from export_model.precision.lookup import emulated_scheme
from export_model.providers import sessions
from export_model.providers.kernels import Kernels
from export_model.report import Port, Source, ValueRange
from export_model.report.notes import add_note, collecting_notes
from export_model.runtime.weights import require_own_weights
from export_model.shapes import containers, input_checks
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.axes import Shapes, dynamic_axes, sizes_of
from export_model.shapes.decoder import ALL_LOGITS
from export_model.shapes.expressions import Expression, Sizes
from export_model.shapes.input_checks import AxisRules
from export_model.shapes.value_ranges import check_ranges
from export_model.validation.source import CapturedGraph, ExpertCase

logger = logging.getLogger(__name__)


def model_name(path: Path) -> str:
    """Return the file's name or, for a model.onnx, that of the nearest folder that says more."""
    if path.stem != "model":
        return path.stem
    folders = [folder.name for folder in (path.parent.resolve() / path.name).parents]
    for folder in folders:
        if folder.startswith("models--"):  # in the Hugging Face cache
            return folder.rpartition("--")[2]
    return next((folder for folder in folders if folder not in ("onnx", "")), path.stem)


def load_onnx_source(
    path: Path,
    scratch: Path,
    sizes: Mapping[str, int],
    static: bool,
    given: Sequence[object],
    needs_samples: bool,
    outputs: Sequence[str] = (),
) -> OnnxSource:
    """Load and normalize an ONNX file, and choose its samples.

    `sizes` fixes some dynamic axes, and `static` all the rest. `given` are the user's samples.
    With `outputs`, only those are kept.
    """
    model = load_graph(path)
    if any(value.name == ALL_LOGITS for value in model.graph.outputs):
        raise InputError(
            f"{path.name} is a decoder that was built for its target already.",
            "Export its checkpoint again, with the options that you want.",
        )
    _, report = locate(path)
    require_own_weights(model, path, report)
    sha256 = source_checksum(path, model)
    output_shapes = [x.shape for x in model.graph.outputs if x.name in outputs or not outputs]
    domain = take_domain(model)
    if report is not None:
        domain = StoredDomain(report.axis_rules, report.conditions, report.value_ranges)
    add_note(*normalize(model))
    declared_shapes.add_implied_ranks(model.graph)
    source = OnnxSource(
        path,
        model,
        output_shapes,
        name=model_name(path),
        provenance=None if report is None else report.source,
        sha256=sha256,
        source_outputs=keep_outputs(model, outputs),
    )
    with contextlib.ExitStack() as opened:
        opened.callback(source.release)
        samples, corpus = _read_samples(source, given, is_ours=domain is not None)
        inputs = source.declared_inputs = describe_ports(model.graph.inputs)
        preferred: Shapes | None = report.natural_shapes if report else None
        if samples:
            preferred = {name: array.shape for name, array in samples[0].inputs.items()}
        elif preferred is None and needs_samples:
            preferred = _shapes_that_run(source, sizes)
        typical = shapes.input_shapes(inputs, sizes, preferred, guess=not needs_samples)
        if sizes and not needs_samples:
            shapes.require_fitting_sizes(model, typical)
        _fix_axes(model, typical, sizes, static)
        domain = StoredDomain() if domain is None else _restricted(domain, inputs, model, typical)
        source.axis_rules, source.inherited_guards = domain.axis_rules, domain.conditions
        source.inherited_ranges, source.dataset = domain.values, Dataset([], [], typical)
        derive_shapes(model, trusts_formulas=False)
        if samples:
            source.dataset = _users_dataset(source, samples)
        else:
            source.dataset = (_guess_dataset if needs_samples else _guess_one_sample)(
                source, corpus
            )
    check_inferred(model, next(iter(source.dataset.test), None), scratch)
    return source


def _read_samples(
    source: OnnxSource, given: Sequence[object], is_ours: bool
) -> tuple[list[Sample], Corpus]:
    """Read the user's samples. One that the file runs on overrules what it declares."""
    tensors, corpus = extract_corpus(given)
    if tensors and corpus:
        raise InputError(
            "--inputs has both tensors and sentences, images or sounds.", "Give one or the other."
        )
    inputs = describe_ports(source.model.graph.inputs)
    try:
        return input_checks.load_samples(tensors, inputs, rules={}), corpus
    except InputError as misfit:
        if is_ours:
            raise
        try:
            loose = declared_shapes.as_onnxruntime_checks(inputs)
            samples = input_checks.load_samples(tensors, loose)
            for sample in samples:
                source.reference(sample)
        except InputError:
            raise misfit from None
    declared_shapes.drop_disproved(source.model.graph, samples)
    return input_checks.load_samples(tensors, describe_ports(source.model.graph.inputs)), corpus


def _shapes_that_run(source: OnnxSource, sizes: Mapping[str, int]) -> Shapes:
    """Find input shapes at which the file runs on a guessed sample."""
    errors = []
    for shapes_tried in shapes_to_try(source.model.graph, sizes):
        try:
            source.reference(guess_sample(source.model, source.path.parent, shapes_tried))
        except OriginalError as error:
            errors.append(error.cause)
        else:
            return shapes_tried
    raise InputError(
        f"No sample that we could guess suits this model. {errors[0]}",
        "Give a real one with --inputs FILE.npz, or other sizes with --shape.",
    )


def _fix_axes(model: ir.Model, typical: Shapes, sizes: Mapping[str, int], static: bool) -> None:
    """Give the axes that `sizes` names, or all with `static`, their size in the typical shapes."""
    axes = list(dynamic_axes(describe_ports(model.graph.inputs)))
    labels = [label for *_, label in axes]
    inputs = {value.name: value for value in model.graph.inputs}
    for name, axis, label in axes:
        if static or shapes.meant_by(label, sizes, labels):
            dims = q.dims(inputs[name]) or []
            dims[axis] = typical[name][axis]
            inputs[name].shape = ir.Shape(dims)


def _restricted(
    domain: StoredDomain, declared_inputs: list[Port], model: ir.Model, typical: Shapes
) -> StoredDomain:
    """Return the domain of one of our exports, on the axes that are still dynamic.

    Such a file is no reference outside its domain, so the typical shapes must be inside.
    """
    rules, guards = domain.axis_rules, domain.conditions
    input_checks.check_domain(typical, declared_inputs, rules, guards, "The job")
    sizes = sizes_of(typical, declared_inputs)
    dynamic = sizes_of(typical, describe_ports(model.graph.inputs))
    fixed = {axis: str(size) for axis, size in sizes.items() if axis not in dynamic}
    guards = [re.sub(r"\w+", lambda word: fixed.get(word[0], word[0]), text) for text in guards]
    return StoredDomain(
        {axis: rule for axis, rule in rules.items() if axis in dynamic},
        [guard.text for guard in map(Expression, guards) if guard.axes],
        domain.values,
    )


def _users_dataset(source: OnnxSource, samples: list[Sample]) -> Dataset:
    """Check the user's samples against the axes that are now fixed, and make a dataset of them."""
    inputs, rules = describe_ports(source.model.graph.inputs), source.axis_rules or None
    for sample in samples:
        input_checks.conform(sample.inputs, inputs, sample.label, rules, source.inherited_guards)
    return Dataset(samples, input_checks.calibration_split(samples), source.dataset.typical_shapes)


def _guess_dataset(source: OnnxSource, corpus: Corpus) -> Dataset:
    """Guess samples from the graph, and keep those that the file takes."""
    inputs = describe_ports(source.model.graph.inputs)
    rules, guards = source.axis_rules, source.inherited_guards
    typical = sizes_of(source.dataset.typical_shapes, inputs)

    def is_taken(sample: Sample) -> bool:
        try:
            input_checks.conform(sample.inputs, inputs, sample.label, rules, guards)
            check_ranges(sample.inputs, source.inherited_ranges, sample.label)
            if sizes_of({name: x.shape for name, x in sample.inputs.items()}, inputs) != typical:
                source.reference(sample)  # a batch axis may be dynamic only in name
        except InputError as error:
            logger.debug("A guessed sample is left out: %s", error.cause)
            return False
        return True

    dataset = guess_dataset(source.model, source.path.parent, source.dataset.typical_shapes, corpus)
    # The first sample of each split has the typical shapes, which were checked already.
    dataset.test, dataset.calibration = (
        [*split[:1], *filter(is_taken, split[1:])] for split in (dataset.test, dataset.calibration)
    )
    return dataset


def _guess_one_sample(source: OnnxSource, corpus: Corpus) -> Dataset:
    """Where no sample is needed, keep one that works, so that `validate` can be run later."""
    try:
        with collecting_notes():
            dataset = _guess_dataset(source, corpus)
        source.reference(dataset.test[0])
    except InputError as error:
        logger.debug("No sample is saved: %s", error.cause)
        return source.dataset
    return dataclasses.replace(dataset, test=dataset.test[:1], calibration=[])


@dataclasses.dataclass(eq=False)
class OnnxSource:
    """Implements `SourceModel` for an ONNX file. `load_onnx_source` makes one."""

    path: Path
    model: ir.Model
    """The normalized graph."""
    declared_output_shapes: list[ir.Shape | None]
    name: str
    provenance: Source | None
    sha256: str | None
    declared_inputs: Sequence[Port] = ()
    dataset: Dataset = dataclasses.field(default_factory=lambda: Dataset([], [], {}))
    axis_rules: AxisRules = dataclasses.field(default_factory=dict)
    inherited_guards: Sequence[str] = ()
    inherited_ranges: Mapping[str, ValueRange] = dataclasses.field(default_factory=dict)
    source_outputs: Sequence[str] = ()
    kind: str = "onnx"
    is_users_code: bool = False
    _session: IsolatedSession | None = None
    _compared: Sequence[str] = ()
    """The names of the arrays that the kept outputs are flattened into."""

    @property
    def rounding(self) -> str | None:
        """The precision in which the file rounds its activations. It is then no exact reference."""
        if is_quantized(self.model):
            return "quantized"
        scheme = emulated_scheme(self.model, Kernels())
        return None if scheme is None else scheme.name

    def weight_bytes(self) -> int:
        return weight_bytes(self.model)

    def stored_weight_bytes(self) -> int:
        return self.weight_bytes()

    def capture(self) -> CapturedGraph:
        return CapturedGraph(
            self.model, self.dataset.typical_shapes, source_outputs=self.source_outputs
        )

    def reference(self, sample: Sample) -> Arrays:
        try:
            self._session = self._session or open_original(self.path, self.model)
        except sessions.SessionError as error:
            raise InputError(
                f"{self.path.name} cannot be its own reference. {error.cause}",
                "If it has custom ops, pass --no-validate and leave out --fp16. Unknown ops are "
                "left as they are.",
            ) from error
        try:
            outputs = self._session.run(sample.inputs)
        except sessions.SessionError as error:
            raise OriginalError(
                f"{self.path.name} itself fails on {sample.label}. {error.cause}",
                "Give samples that it takes, with --inputs FILE.npz.",
            ) from error
        if not self._compared:
            kept = list(map(q.name_of, self.model.graph.outputs))
            outputs_of_file = self._session.output_types()
            names = (x for x in outputs if containers.output_of(x, outputs_of_file) in kept)
            self._compared = [x for x in names if not containers.is_absent_item(x, outputs)]
        return {name: outputs[name] for name in self._compared}

    def references(self) -> contextlib.AbstractContextManager[Callable[[Sample], Arrays]]:
        return contextlib.nullcontext(self.reference)

    def guards_at(self, sample: Sample) -> list[str]:
        return []

    def reference_with_rounding(self, sample: Sample, quantized: object, choices: object) -> Arrays:
        return self.reference(sample)

    def reference_with_ties(self, sample: Sample, choices: object) -> tuple[Arrays, int]:
        return self.reference(sample), 0

    def expert_cases(self, sample: Sample) -> dict[str, ExpertCase]:
        return {}

    def runs_traced_ops(self, sample: Sample, sizes: Sizes) -> bool:
        return True

    def companion_files(self, final: ir.Model) -> dict[str, str | bytes]:
        try:
            return {"config.json": portable_json(self.path.with_name("config.json").read_bytes())}
        except (OSError, ValueError) as error:  # most ONNX files have no config
            logger.debug("No config.json is copied: %s", error)
            return {}

    def output_shapes(self, captured: ir.Model, cases: Sequence[Case]) -> list[ir.Shape | None]:
        outputs = zip(captured.graph.outputs, self.declared_output_shapes, strict=True)
        return [declared_shapes.verified_shape(*x, self.declared_inputs, cases) for x in outputs]

    def tensor_samples(self, sample: Sample, names: Collection[str]) -> Arrays:
        return {}

    def release(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = None
