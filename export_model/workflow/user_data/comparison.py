"""Running every item through the source model and the export, and judging each by itself."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.data.cases import Case
from export_model.data.items import Item, Modality, read_items
from export_model.errors import InputError
from export_model.graph.analysis.detectors import detector_keys
from export_model.graph.files import load_graph, save_external_data
from export_model.graph.inference import with_known_types
from export_model.report import Check, Comparison, ItemResult, Report, Validation
from export_model.report.notes import add_note, collecting_notes
from export_model.report.validation import OUTSIDE_DOMAIN, metric_values
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.decoder import LOGITS, PRESENT
from export_model.validation.checks import (
    Observer,
    Outcome,
    ProvidersToCheck,
    run_checks,
    with_output_profiles,
)
from export_model.validation.criteria import Criteria
from export_model.validation.detections import NOTHING_DETECTED
from export_model.validation.forced_decisions import add_operands
from export_model.validation.quantized import round_as_in
from export_model.validation.reference import ReferenceModel
from export_model.validation.verdict import merge, verdict
from export_model.workflow.user_data.graphs import ExportedGraph, read_graphs
from export_model.workflow.user_data.labels import Labels, match_labels
from export_model.workflow.user_data.samples import (
    ItemSampler,
    cross_attention_inputs,
    require_modalities,
    with_derived_inputs,
)
from export_model.workflow.user_data.source import SourceLocation, open_source

_ROUND_BYTES = 1 << 30
"""Reference outputs are collected up to this size, and then the export is run on them."""
_CASES_WITH_OPERANDS = 16
_PROFILED_CASES, _PROFILED_BYTES = 64, 1 << 26


def compare_on_items(
    folder: Path,
    saved: Report,
    samples: object,
    location: SourceLocation,
    criteria: Criteria,
    to_check: ProvidersToCheck,
) -> Validation:
    """Validate an export on the user's `samples`. It passes only if every item does."""
    graphs, items = read_graphs(folder, saved), read_items(samples)
    if not items:
        raise InputError("samples is empty.", "Give at least one, or leave the argument out.")
    require_modalities(graphs[0], items)
    labels = match_labels(graphs[-1], items)
    with contextlib.ExitStack() as undo:
        reference = open_source(graphs, location, undo)
        checkers = [_GraphChecker(graph, criteria, to_check) for graph in graphs]
        sampler = ItemSampler(graphs[0], folder, reference.processor_folder)
        if reference.add_quantizer_operands is not None:
            checkers[-1].add_quantizer_operands = reference.add_quantizer_operands
        if graphs[-1].saved_cases[0].decision_operands:
            checkers[-1].detector = _fp32_graph(reference, undo)
        comparison = _ItemComparison(checkers, reference, sampler, labels)
        comparison.run(items)
    validation = comparison.validation()
    counts = metric_values((x for y in validation.checks for x in y.comparisons), "detections")
    if validation.passed and counts and not any(counts):
        raise InputError(NOTHING_DETECTED, "Give an item in which it finds something.")
    return validation


def _fp32_graph(reference: ReferenceModel, undo: contextlib.ExitStack) -> ir.Model | None:
    if reference.capture is None:
        return None
    with collecting_notes():  # the export's report has them
        model = reference.capture()
    save_external_data(model, Path(undo.enter_context(tempfile.TemporaryDirectory()), "weights"))
    return with_known_types(model)


def _nbytes(case: Case) -> int:
    return sum(x.nbytes for arrays in (case.sample.inputs, case.expected) for x in arrays.values())


class _GraphChecker:
    """Checks one graph in several rounds, and keeps the figures but not the arrays."""

    def __init__(
        self, graph: ExportedGraph, criteria: Criteria, to_check: ProvidersToCheck
    ) -> None:
        self.graph, self._criteria, self._to_check = graph, criteria, to_check
        self._outcome: Outcome | None = None
        self._done: list[Case] = []
        self.pending: list[Case] = []
        self.detector: ir.Model | None = None
        """A detector's fp32 graph, which gives the operands of its decisions."""
        self.add_quantizer_operands: Callable[[Sequence[Case]], None] | None = None

    @property
    def operand_bytes(self) -> int:
        """About what a detector's operands add to each case."""
        return sum(x.nbytes for x in (self.graph.saved_cases[0].decision_operands or {}).values())

    def run_round(self, observe: Observer, prepare: Callable[[Check], None]) -> None:
        cases, self.pending = self.pending, []
        if not cases:
            return
        if self._outcome is None:
            self._criteria = self._with_profiles(cases)
        if self.detector is not None:
            add_operands(self.detector, detector_keys(self.detector.graph), cases)
        outcome = run_checks(
            self.graph.file, cases, self._criteria, self._to_check, observe, prepare
        )
        self._settle_quantizer_ties(cases, outcome)
        self._outcome = self._outcome or outcome
        for (_, kept), (_, results) in zip(self._outcome.results, outcome.results, strict=True):
            kept |= {x: r if isinstance(r, str) else self._shortened(r) for x, r in results.items()}
        for case in cases:
            case.sample.inputs, case.expected, case.decision_operands = {}, {}, None
        self._done += cases

    def _settle_quantizer_ties(self, cases: Sequence[Case], outcome: Outcome) -> None:
        """Repeat failed cases with the original's rounding. Their operands are large."""
        if self.add_quantizer_operands is None:
            return
        failed = [case for case in cases if outcome.finite_failures(case)]
        for start in range(0, len(failed), _CASES_WITH_OPERANDS):
            some = failed[start : start + _CASES_WITH_OPERANDS]
            self.add_quantizer_operands(some)
            again = run_checks(self.graph.file, some, self._criteria, self._to_check)
            for (_, kept), (_, results) in zip(outcome.results, again.results, strict=True):
                kept |= results
            for case in some:
                case.decision_operands = None

    def _with_profiles(self, cases: Sequence[Case]) -> Criteria:
        """Learn each output's usual spread as an export does, from its own and the user's data."""
        count = min(_PROFILED_CASES, 1 + _PROFILED_BYTES // max(1, *map(_nbytes, cases)))
        spread_out = cases[:: math.ceil(len(cases) / count)]
        model = with_known_types(load_graph(self.graph.file))
        return with_output_profiles(self._criteria, model, [*self.graph.saved_cases, *spread_out])

    def _shortened(self, comparisons: list[Comparison]) -> list[Comparison]:
        """Keep only the worst tensor of a KV cache, which has two for each layer."""
        cache = [x for x in comparisons if x.output.startswith(PRESENT)]
        others = [x for x in comparisons if not x.output.startswith(PRESENT)]
        return others + sorted(cache, key=lambda x: (x.passed, x.snr or 0))[:1]

    def findings(self, case: Case) -> list[tuple[float, Comparison]]:
        """Return each of a case's comparisons, after its error as a multiple of the limit."""
        assert self._outcome is not None
        found = []
        for check, results in self._outcome.results:
            result, criteria = results.get(case, []), self._criteria.with_margin(check.margin_db)
            if isinstance(result, str):
                result = [Comparison(case.sample.label, "", None, None, False, result, result)]
            found += [(criteria.error_ratio([x]), x) for x in result]
        return found

    def validation(self) -> Validation:
        if self._outcome is None:
            return verdict([], self._criteria)
        checks = self._outcome.validation(self._done).checks
        for check in checks:
            if check.status == "passed" and (fault := self._corpus_kl_failure(check)):
                check.status, check.reason = "failed", f"'{LOGITS}' {fault}, on all texts together"
        return verdict(checks, self._criteria)

    def _corpus_kl_failure(self, check: Check) -> str:
        """Judge all of a decoder's tokens as one text, since a short text has looser limits."""
        texts = [x for x in check.comparisons if x.by_tokens and x.compared and not x.in_place]
        if not texts:
            return ""
        compared = sum(x.compared or 0 for x in texts)
        kl = sum((x.kl or 0) * (x.compared or 0) for x in texts) / compared
        pooled = Comparison("", LOGITS, None, None, False, kl=float(f"{kl:.3g}"), compared=compared)
        pooled.agreeing = sum(x.agreeing or 0 for x in texts)
        ratios = self._criteria.with_margin(check.margin_db).metric.error_ratios(pooled)
        return next((fault for ratio, fault in ratios if not ratio <= 1), "")


@dataclasses.dataclass(eq=False)
class _Entry:
    """An item, and what is known of it so far."""

    item: Item
    result: ItemResult
    cases: list[tuple[_GraphChecker, Case]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class _DecoderCase:
    """A case that reads the exported encoder's outputs, so that both graphs' errors add up."""

    case: Case
    encoded: dict[tuple[str, bool], Arrays] = dataclasses.field(default_factory=dict)
    """The cross-attention's inputs from each of the encoder's checks, by provider and emulation."""

    def keep(self, check: Check, encoder_outputs: Arrays) -> None:
        self.encoded[check.provider, check.emulated] = cross_attention_inputs(encoder_outputs)

    def prepare(self, check: Check) -> None:
        """Take the same check's outputs, or the first check's if the encoder had no such one."""
        first = next(iter(self.encoded.values()), {})
        self.case.sample.inputs |= self.encoded.get((check.provider, check.emulated), first)


class _ItemComparison:
    def __init__(
        self,
        checkers: Sequence[_GraphChecker],
        reference: ReferenceModel,
        sampler: ItemSampler,
        labels: Labels | None,
    ) -> None:
        self._checkers, self._reference = checkers, reference
        self._sampler, self._labels = sampler, labels
        self._entries: list[_Entry] = []
        self._decoder_cases: dict[Case, _DecoderCase] = {}
        """For each pending case of an encoder, the case that its outputs go into."""
        self._labelled: dict[Case, Item] = {}
        """The cases that count towards accuracy."""

    def run(self, items: Sequence[Item]) -> None:
        while len(self._entries) < len(items):
            progress.stage("Running the source model", len(items) - len(self._entries))
            size = 0
            while len(self._entries) < len(items) and size < _ROUND_BYTES:
                self._entries.append(self._prepare(items[len(self._entries)]))
                size += sum(_nbytes(case) + x.operand_bytes for x, case in self._entries[-1].cases)
                progress.advance()
            if len(self._entries) == len(items):
                self._reference.release()
            for checker in self._checkers:
                prepare = functools.partial(self._prepare_check, checker.graph, checker.pending)
                checker.run_round(self._observe, prepare)
            self._decoder_cases.clear()

    def _prepare(self, item: Item) -> _Entry:
        """Run the source model on an item, unless the export would refuse it."""
        samples, truncated = self._sampler.samples(item)
        text = item.text if item.modality == Modality.TEXT else None
        result = ItemResult(item.file, item.line, text, item.text_pair, truncated=truncated)
        entry, first = _Entry(item, result), self._checkers[0]
        for sample in samples:
            case = self._add_case(entry, first, sample)
            if case is not None and len(self._checkers) > 1:
                self._add_decoder_case(entry, case)
        if self._labels is not None and item in self._labels.wanted and entry.cases:
            _, counted = entry.cases[0]
            self._labelled[counted] = item
            self._labels.record_source(item, counted.expected[LOGITS])
        return entry

    def _add_case(self, entry: _Entry, checker: _GraphChecker, sample: Sample) -> Case | None:
        graph = checker.graph
        if (reason := graph.why_outside_domain(sample.inputs)) is not None:
            entry.result.status, entry.result.reason = OUTSIDE_DOMAIN, reason
            return None
        outputs = self._reference.graphs[graph.subfolder](sample)
        names = graph.saved_cases[0].expected
        if missing := [name for name in names if name not in outputs]:
            entry.result.status = OUTSIDE_DOMAIN
            entry.result.reason = f"The source model gives no '{missing[0]}' for it."
            return None
        case = Case(sample, {name: outputs[name] for name in names})
        _require_something_to_compare(case)
        entry.cases.append((checker, case))
        checker.pending.append(case)
        return case

    def _add_decoder_case(self, entry: _Entry, encoded: Case) -> None:
        """Have the decoder read the text that the source generates, which is teacher forcing."""
        assert self._reference.generate is not None
        decoder, given = self._checkers[1], encoded.sample.inputs
        if len(next(iter(given.values()))) != 1:
            raise InputError(
                f"{encoded.sample.label} has a batch of several items.",
                "For an encoder-decoder model, give each item a file of its own.",
            )
        inputs = cross_attention_inputs(encoded.expected)
        inputs["input_ids"] = self._reference.generate(given)
        if "attention_mask" in given:
            inputs["encoder_attention_mask"] = given["attention_mask"]
        sample = Sample(encoded.sample.label, with_derived_inputs(decoder.graph, inputs))
        if (case := self._add_case(entry, decoder, sample)) is not None:
            self._decoder_cases[encoded] = _DecoderCase(case)

    def _observe(self, check: Check, case: Case, outputs: Arrays) -> None:
        if case in self._decoder_cases:
            self._decoder_cases[case].keep(check, outputs)
        if self._labels is not None and case in self._labelled and LOGITS in outputs:
            self._labels.record_export(check, self._labelled[case], outputs[LOGITS])

    def _prepare_check(self, graph: ExportedGraph, cases: Sequence[Case], check: Check) -> None:
        if graph.report.follows_rounding and self._reference.with_rounding is not None:
            round_as_in(check, graph.file, self._reference.with_rounding, cases)
        for decoder_case in self._decoder_cases.values():
            decoder_case.prepare(check)

    def validation(self) -> Validation:
        *encoder, top = (checker.validation() for checker in self._checkers)
        validation = merge({"encoder": encoder[0], "decoder": top}) if encoder else top
        ranks = {entry: self._judge(entry) for entry in self._entries}
        validation.items = [x.result for x in sorted(ranks, key=ranks.__getitem__, reverse=True)]
        if self._labels is not None:
            validation.accuracy = self._labels.accuracy({x.item: x.result for x in self._entries})
        validation.passed &= all(result.status == "passed" for result in validation.items)
        if cut := [entry.item.location for entry in self._entries if entry.result.truncated]:
            add_note(
                f"Texts that fill the source model's length limit were cut off there, on both "
                f"sides: {len(cut):,}, such as {cut[0]}."
            )
        return validation

    def _judge(self, entry: _Entry) -> tuple[int, float]:
        """Fill in an item's result from its worst comparison, and return how bad it is."""
        result = entry.result
        if result.status == OUTSIDE_DOMAIN:
            return 1, 0
        findings = [each for checker, case in entry.cases for each in checker.findings(case)]
        ratio, worst = max(findings, key=lambda each: (not each[1].passed, each[0]))
        result.status, result.worst = "passed" if worst.passed else "failed", worst
        result.reason = worst.shortfall
        return 0 if worst.passed else 2, ratio


def _require_something_to_compare(case: Case) -> None:
    """Refuse a sample on which any graph would pass."""
    label, inputs = case.sample.label, case.sample.inputs.values()
    arrays = [array for array in case.expected.values() if array.size]
    if inputs and not arrays and not next(iter(inputs)).size:
        raise InputError(f"{label} is empty.", "Give a sample with at least one item.")
    if arrays and all(array.dtype.kind == "f" and np.isnan(array).all() for array in arrays):
        raise InputError(
            f"The source model itself gives only NaN on {label}.",
            "Correct that item, or leave it out.",
        )
