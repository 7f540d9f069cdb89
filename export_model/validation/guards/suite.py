"""The test cases of one export, and how a case is made at a given shape."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.data import augmentation
from export_model.data.cases import RESIZED, Case
from export_model.data.corpus import Split
from export_model.data.decoder_samples import DecoderSamples
from export_model.errors import InputError, OriginalError
from export_model.graph.analysis.detectors import detector_keys
from export_model.graph.analysis.workload import Workload
from export_model.graph.ports import describe_ports
from export_model.report.notes import add_note
from export_model.shapes.array_store import ArrayStore
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.axes import format_sizes, shapes_at, sizes_of
from export_model.shapes.expressions import Expression, Sizes
from export_model.shapes.limits import check_element_count
from export_model.validation.detections import record_operands
from export_model.validation.forced_decisions import run_with_operands
from export_model.validation.guards.edge_shapes import EdgeShapes
from export_model.validation.source import CapturedGraph, SourceModel

logger = logging.getLogger(__name__)

_MOST_OPTIONAL_CASES = 64
_LARGEST_TENSOR = 1 << 33


class ValidationSuite:
    """Collects test cases. It runs the source model, so fill it before that is released."""

    def __init__(self, source: SourceModel, captured: CapturedGraph, store: ArrayStore) -> None:
        """`store` takes the large arrays of the dataset and of each case."""
        for sample in (*source.dataset.test, *source.dataset.calibration):
            store.move(sample.inputs)
        self._store = store
        self.source, self.model = source, captured.model
        self.ports, self.workload = describe_ports(self.model.graph.inputs), Workload(self.model)
        self.traced = sizes_of(captured.traced_shapes, self.ports)
        typical = sizes_of(source.dataset.typical_shapes, self.ports)
        self.shapes = EdgeShapes(source.axis_rules, self.workload, typical, self.traced)
        self.inherited_guards = [Expression(text) for text in source.inherited_guards]
        self.guards = [_parse_guard(text, self.traced) for text in dict.fromkeys(captured.guards)]
        branches = [guard for guard in self.guards if guard.text in captured.branches]
        # A library's model is traced on its general path, such as upsampling to any given size.
        # Its usual samples may take a shortcut, and such a branch is treated as any other guard.
        usual = [] if source.is_users_code else list(map(self.sizes_of, source.dataset.test))
        self._shortcuts = [branch for branch in branches if not all(map(branch.at, usual))]
        self.branches = [branch for branch in branches if branch not in self._shortcuts]
        """The guards that the model's own code tests. The others are inside PyTorch's ops."""
        self.cases: list[Case] = []
        self.refused: list[Sizes] = []
        """The shapes that the source model does not take."""
        self._seeds = itertools.count(1000)

    def sizes_of(self, sample: Sample) -> Sizes:
        return sizes_of({name: array.shape for name, array in sample.inputs.items()}, self.ports)

    def violated_branches(self, sizes: Sizes) -> list[Expression]:
        return [branch for branch in self.branches if not branch.at(sizes)]

    def add_test_split(self) -> None:
        """Add the dataset's samples. It refuses a model whose outputs cannot be a reference."""
        for sample in progress.track(self.source.dataset.test, "Running the reference"):
            self.add_required(sample)
        _refuse_empty_outputs(self.cases)

    def add_required(self, sample: Sample) -> Case:
        """Add a case that the export must support."""
        sizes = self.sizes_of(sample)
        largest = self.workload.largest_tensor(sizes)
        if largest > _LARGEST_TENSOR:
            raise InputError(
                f"On {sample.label}, one tensor inside the model would hold {largest:,} values, "
                f"and the limit is {_LARGEST_TENSOR:,}.",
                "Use smaller sizes.",
            )
        return self._add(Case(sample, self.source.reference(sample), sizes, required=True))

    @functools.cached_property
    def texts(self) -> DecoderSamples:
        """The long samples of a decoder whose inputs are known."""
        generator = self.source.dataset.generator
        assert generator is not None
        return DecoderSamples(generator, self.model, self.source.axis_rules)

    def add_texts(self) -> list[Case]:
        """Add the texts on which a decoder's predictions are compared, as required cases."""
        samples = progress.track(self.texts.judged(Split.TEST), "Running the reference, on texts")
        return [self.add_required(sample) for sample in samples]

    def add_optional(self, sample: Sample, sizes: Sizes, is_resized: bool = False) -> Case | None:
        """Add a case that validation made up, unless the source model does not take it."""
        expected, usual = self.try_reference(sample), self.cases[0].expected
        if expected is None:
            return None
        if expected.keys() != usual.keys():
            # The model returns other outputs at this shape, which the graph cannot.
            expected = {f"{name} (at this size)": array for name, array in expected.items()}
        elif _has_nan(expected) and not _has_nan(usual):
            logger.debug("Skipping %s: the source model gives NaN", sample.label)
            return None
        return self._add(Case(sample, expected, sizes, is_resized=is_resized))

    def try_reference(self, sample: Sample) -> Arrays | None:
        """Run the source model on a sample that validation made up, and that it may refuse."""
        try:
            return self.source.reference(sample)
        except OriginalError as error:
            logger.debug("Skipping %s: %s", sample.label, error.cause)
            return None

    def _add(self, case: Case) -> Case:
        if self.violated_branches(case.sizes):
            is_same = self.source.runs_traced_ops(case.sample, case.sizes)
            # Where the model takes a shortcut, that alone may explain a difference.
            if is_same or all(branch.at(case.sizes) for branch in self._shortcuts):
                case.runs_traced_ops = is_same
        return self.keep(case)

    def keep(self, case: Case) -> Case:
        """Add a finished case, and move its large arrays out of memory."""
        self._store.move(case.sample.inputs)
        self._store.move(case.expected)
        self.cases.append(case)
        return case

    def is_supported(self, sizes: Sizes) -> bool:
        """Tell whether the sizes meet what the source model declares."""
        return self.shapes.is_allowed(sizes) and all(x.at(sizes) for x in self.inherited_guards)

    def record_decisions(self, model: ir.Model) -> None:
        """Give each new case the operands of a detector's decisions, from its fp32 graph."""
        cases = [case for case in self.cases if case.decision_operands is None]
        if not cases:
            return
        progress.stage("Recording the detector's decisions", len(cases))
        runs = run_with_operands(
            model, detector_keys(model.graph), [case.sample.inputs for case in cases]
        )
        for case, run in zip(cases, runs, strict=True):
            record_operands(model, self.source, case, run)
            self._store.move(case.decision_operands or {})
            progress.advance()

    def case_at(self, sizes: Sizes) -> Case | None:
        """Find or add a case. Returns None if the shape is refused, or there are enough cases."""
        known = next((case for case in self.cases if case.sizes == sizes and not case.probe), None)
        is_full = sum(not case.required for case in self.cases) >= _MOST_OPTIONAL_CASES
        if known is not None or sizes in self.refused or is_full:
            return known
        case = self._add_at(sizes) if self.is_supported(sizes) else None
        if case is None:
            self.refused.append(sizes)
        return case

    def case_at_first(self, candidates: Iterable[Sizes]) -> Case | None:
        """Find or add a case at the first of these shapes at which that is possible."""
        return next(filter(None, map(self.case_at, candidates)), None)

    def _add_at(self, sizes: Sizes) -> Case | None:
        """Generate a sample at this shape, or else crop or repeat the first one."""
        if (sample := self._generate(sizes)) is not None:
            return self.add_optional(sample, sizes)
        first = self.cases[0].sample
        shapes = shapes_at(sizes, self.ports, {name: x.shape for name, x in first.inputs.items()})
        try:
            check_element_count(shapes.values(), "The sample")
            resized = augmentation.resized(first.inputs, shapes)
        except (InputError, IndexError) as error:  # too large, or there is nothing to repeat
            logger.debug("No sample can be resized to %s: %s", sizes, error)
            return None
        varied = augmentation.with_variation(augmentation.without_repeats(resized, first.inputs))
        label = f"{first.label}{RESIZED}{format_sizes(sizes)}"
        samples = (Sample(label, inputs, first.held_out) for inputs in (varied, resized))
        return next(filter(None, (self.add_optional(x, sizes, True) for x in samples)), None)

    def replace_held_out(self, case: Case) -> None:
        """Mark a case as seen by repair, and hold out a new one of its shape if possible."""
        case.sample.held_out = False
        if not case.sample.subset:
            sample = self._generate(case.sizes)
        elif case.required:
            sample = self.texts.second_test_sample(case.sample.subset)
        else:  # it was the second, and the subset has no more text
            sample = None
            add_note(
                f"Repair used all the test texts of the subset '{case.sample.subset}', so its "
                "figures may be too good. Judge the export on other text with --inputs FILE.txt."
            )
        if sample is not None:
            sample.label += ", drawn again"
            self.add_optional(sample, self.sizes_of(sample))

    def _generate(self, sizes: Sizes) -> Sample | None:
        """Return a new sample of exactly this shape, or None if the dataset cannot make one."""
        generator, seed = self.source.dataset.generator, next(self._seeds)
        try:
            sample = None if generator is None else generator.test_sample(sizes, seed)
        except (ValueError, IndexError) as error:  # as a tokenizer does at too few tokens
            logger.debug("No sample can be generated at %s: %s", sizes, error)
            return None
        return sample if sample is not None and self.sizes_of(sample) == sizes else None


def _parse_guard(text: str, traced: Sizes) -> Expression:
    guard = Expression(text)
    if unnamed := guard.axes - traced.keys():
        raise InputError(
            f"The graph holds only if {guard.text}, but no axis is named '{min(unnamed)}'.",
            "Name each dynamic axis with one plain word, such as 'sequence'.",
        )
    return guard


def _refuse_empty_outputs(cases: list[Case]) -> None:
    """Refuse an output that is all NaN, or outputs that are all empty: any graph would pass."""
    for name in cases[0].expected:
        arrays = [case.expected[name] for case in cases if case.expected[name].size]
        if arrays and all(array.dtype.kind == "f" and np.isnan(array).all() for array in arrays):
            raise InputError(
                f"The original model itself gives NaN in all of '{name}', on every sample.",
                "Check its weights, or give samples that it can handle.",
            )
    if not any(array.size for case in cases for array in case.expected.values()):
        raise InputError(
            "The original's outputs are empty on every sample, so there is nothing to compare.",
            "Give a sample on which it finds something.",
        )


def _has_nan(outputs: Arrays) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs.values())
