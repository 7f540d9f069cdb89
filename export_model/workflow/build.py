"""One model's way from its original to a validated folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from export_model.analysis.flops import count_macs
from export_model.analysis.stats import describe_graph
from export_model.folder import layout
from export_model.folder.cases import Case, write_cases
from export_model.folder.reports import write_report
from export_model.folder.staging import require_space
from export_model.graph.files import serialize, spill
from export_model.graph.inference import restore_outputs
from export_model.precision.lookup import emulation_for
from export_model.precision.plan import pinned_by
from export_model.precision.search import PrecisionSearch
from export_model.progress import Progress
from export_model.report import Diagnosis, Report, Validation
from export_model.sessions.reference_cpu import in_standard_ops
from export_model.targets.lookup import all_providers
from export_model.validation.checks import validate_file
from export_model.validation.verdict import failing_case, failing_check
from export_model.workflow import diagnosis, references, reporting
from export_model.workflow.original import Original
from export_model.workflow.recipe import Plan, Recipe


class Build:
    """`run` fills `folder`. It returns the report whether or not validation passed."""

    _captured: ir.Model
    _simplified: ir.Model
    """What plans are made for. Each round of repair starts again from here."""

    def __init__(
        self,
        original: Original,
        recipe: Recipe,
        folder: Path,
        scratch: Path,
        progress: Progress,
        allow_unmatched_pins: bool = False,
    ) -> None:
        """In a bundle, a --keep-fp32 pattern that matches nothing may be meant for another part."""
        self._original, self._recipe, self._progress = original, recipe, progress
        self._folder, self._scratch = folder, scratch
        self._allow_unmatched_pins = allow_unmatched_pins
        self._report = reporting.new_report(original.name, original.kind, recipe)
        self._simplifying = recipe.simplifying_passes()
        self._spilled = False

    def run(self) -> Report:
        original, recipe, options = self._original, self._recipe, self._recipe.options
        require_space(self._folder, recipe.disk_needed(original.weight_bytes()))
        self._captured = original.capture(self._progress)
        self._progress("Running the reference")
        if options.validate:
            cases = references.all_cases(original, self._captured)
        else:
            cases = references.smallest_case(original)
        self._simplify()
        forms = recipe.target.choose_forms(
            self._simplified, original.natural_shapes, options.max_weight_growth
        )
        search = self._choose_precision()
        while True:
            plan = Plan(forms, None if search is None else search.plan)
            self._write_model(plan, search)
            if not options.validate or (validation := self._validate(cases)).passed:
                break
            case = failing_case(failing_check(validation), cases)
            validation.diagnosis = self._diagnose(plan, validation, case, cases)
            if search is None or not self._repair(search, validation, case):
                break
        return self._write_the_rest(cases)

    def _simplify(self) -> None:
        self._progress("Simplifying")
        self._simplified = self._captured.clone()
        for step in self._simplifying:
            step(self._simplified)
        count = count_macs(self._simplified, self._original.natural_shapes)
        self._report.before = describe_graph(in_standard_ops(self._captured), count)

    def _choose_precision(self) -> PrecisionSearch | None:
        model, scheme, target = self._simplified, self._recipe.scheme, self._recipe.target
        if scheme is None:
            return None
        pins = self._recipe.options.keep_fp32
        if self._allow_unmatched_pins:
            pins = [pattern for pattern in pins if pinned_by(pattern, model.graph.all_nodes())]
        calibration = []
        if scheme.needs_calibration(target):
            self._progress("Calibrating")
            self._spill()
            calibration = [sample.inputs for sample in self._original.calibration]
        return PrecisionSearch(model, scheme, target, pins, calibration)

    def _spill(self) -> None:
        """Move the fp32 weights to a file, so that a session never shares memory with PyTorch."""
        if not self._spilled:
            spill(self._simplified, self._scratch / "fp32")
            self._original.release()
            self._spilled = True

    def _write_model(self, plan: Plan, search: PrecisionSearch | None) -> None:
        recipe, weights = self._recipe, self._folder / layout.WEIGHTS
        self._progress(f"Building the {recipe.target.name} graph")
        final = self._simplified.clone()
        passes = recipe.precision_passes(plan) + recipe.target_passes(plan)
        for step in passes:
            step(final)
        restore_outputs(final, [value.shape for value in self._captured.graph.outputs])
        count = count_macs(final, self._original.natural_shapes)
        reporting.record_graph(self._report, final, count, self._simplifying + passes, recipe)
        self._report.precision = None if search is None else search.summary(count.fp16_share)
        self._progress("Saving")
        spill(final, weights)
        self._original.release()
        for provider in all_providers():
            provider.refresh_metadata(final, weights)
        recipe.target.finish_file(final, weights)
        (self._folder / layout.MODEL).write_bytes(serialize(final))

    def _validate(self, cases: Sequence[Case]) -> Validation:
        path, recipe = self._folder / layout.MODEL, self._recipe
        self._report.validation = validate_file(
            path, cases, recipe.criteria, recipe.providers, emulation_for, self._progress
        )
        return self._report.validation

    def _diagnose(
        self, plan: Plan, validation: Validation, case: Case, cases: Sequence[Case]
    ) -> Diagnosis:
        self._progress("Diagnosing")
        original, recipe, path = self._original, self._recipe, self._folder / layout.MODEL
        found = diagnosis.diagnose(original, self._captured, recipe, plan, case, self._scratch)
        original.release()
        return found or diagnosis.diagnose_saved(path, validation, cases, recipe.criteria)

    def _repair(self, search: PrecisionSearch, validation: Validation, case: Case) -> bool:
        """If precision is at fault, promote more tensors. Says whether to try again."""
        if validation.diagnosis is None or validation.diagnosis.stage != "precision":
            return False
        if search.rounds_left:
            self._progress("Repairing precision")
            self._spill()
            if search.repair(case.sample.inputs, self._recipe.criteria, validation.psnr):
                return True
        validation.diagnosis.message += f" {search.what_was_tried()}"
        return False

    def _write_the_rest(self, cases: Sequence[Case]) -> Report:
        write_cases(self._folder, cases)
        for name, text in self._original.files.items():
            (self._folder / name).write_text(text, encoding="utf-8")
        reporting.record_original(self._report, self._original, cases, self._recipe)
        write_report(self._folder, self._report)
        return self._report
