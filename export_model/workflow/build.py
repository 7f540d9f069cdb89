"""One model's way from its original to a validated folder."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from export_model.analysis.flops import count_macs
from export_model.analysis.probes import Gauge
from export_model.analysis.stats import describe_graph
from export_model.folder import layout
from export_model.folder.cases import Case, write_cases
from export_model.folder.reports import write_report
from export_model.folder.staging import require_space
from export_model.graph.decoder import is_decoder
from export_model.graph.files import embed, require_fits_one_file, serialize, spill, weight_bytes
from export_model.graph.fingerprint import record_fingerprint
from export_model.graph.inference import restore_outputs
from export_model.kinds import TRANSFORMERS
from export_model.precision.calibration import read_gauges
from export_model.precision.growth import growth
from export_model.precision.plan import pinned_by
from export_model.precision.search import Brief, Search
from export_model.progress import Progress
from export_model.report import Diagnosis, Report, Validation
from export_model.samples.arrays import Arrays
from export_model.sessions.reference_cpu import in_standard_ops
from export_model.sessions.stopwatch import CachedStopwatch
from export_model.targets.lookup import all_providers
from export_model.targets.processors import processor_named
from export_model.targets.target import Forms
from export_model.validation.checks import Outcome, profiled, run_checks
from export_model.validation.criteria import Criteria
from export_model.workflow import diagnosis, references, reporting
from export_model.workflow.enforcing import enforce_in_file
from export_model.workflow.forecasting import forecast
from export_model.workflow.judging import Judge
from export_model.workflow.original import Original
from export_model.workflow.practice import Practice
from export_model.workflow.recipe import Plan, Recipe
from export_model.workflow.repairing import RepairLoop
from export_model.workflow.texts import long_text
from export_model.workflow.trials import Trials
from export_model.workflow.value_trials import ValueTrials

_LARGEST_EXTRA_CASE = 1 << 22
"""In bytes. A larger case of our own choosing is validated, but not saved."""


class Build:
    """`run` fills `folder`. It returns the report whether or not validation passed."""

    _captured: ir.Model
    _simplified: ir.Model
    """What plans are made for. Each round of repair starts again from here."""
    _trials: Trials
    _judge: Judge
    _forms: Forms
    _search: Search | None
    _cautions: list[str]
    _files: dict[str, str | bytes]

    def __init__(
        self,
        original: Original,
        recipe: Recipe,
        folder: Path,
        scratch: Path,
        progress: Progress,
        allow_unmatched_pins: bool = False,
        lender: Path | None = None,
    ) -> None:
        """In a bundle, a --keep-fp32 pattern that matches nothing may be meant for another part.

        `lender` is such a part's graph, whose weights this one may share.
        """
        recipe = dataclasses.replace(recipe, criteria=recipe.criteria.for_kind(original.kind))
        self._original, self._recipe, self._progress = original, recipe, progress
        self._folder, self._scratch = folder, scratch
        self._allow_unmatched_pins, self._lender = allow_unmatched_pins, lender
        self._report = reporting.new_report(original.name, original.kind, recipe)
        self._simplifying = recipe.simplifying_passes()
        self._spilled = False
        self._stopwatch = CachedStopwatch(original.notes) if recipe.options.tune else None
        self._report.tuned_on = self._stopwatch.processor if self._stopwatch else None

    def run(self) -> Report:
        original, recipe, options = self._original, self._recipe, self._recipe.options
        require_space(self._folder, recipe.disk_needed(original.weight_bytes()))
        self._captured = original.capture(self._progress)
        if options.single_file:
            require_fits_one_file(recipe.least_weight_bytes(weight_bytes(self._captured)))
        self._settle_criteria()
        self._progress("Running the reference")
        self._trials, self._judge = self._run_reference()
        self._simplify()
        self._forms = self._choose_forms()
        self._search = self._choose_precision()
        self._write_model()
        if options.validate:
            self._report.validation = RepairLoop(
                self._trials,
                self._judge,
                self._search,
                self._write_model,
                self._check,
                self._diagnose,
                self._prepare_repair,
            ).run()
            self._forecast(self._report.validation)
        elif self._trials.witnesses:
            self._check()  # only to learn which conditions can be dropped
        return self._write_the_rest()

    @property
    def _writes_text(self) -> bool:
        """Only a checkpoint has the tokenizer that real text needs."""
        return self._original.kind == TRANSFORMERS and is_decoder(self._captured)

    def _settle_criteria(self) -> None:
        recipe = self._recipe
        if not self._writes_text:
            if not self._allow_unmatched_pins:
                recipe.options.refuse_token_limits()
            self._recipe = replace(recipe, criteria=replace(recipe.criteria, tokens=None))
        elif recipe.criteria.tokens is not None:
            self._report.max_kl, self._report.min_agreement = recipe.criteria.tokens

    def _run_reference(self) -> tuple[Trials, Judge]:
        original, trials = self._original, Trials(self._original, self._captured)
        values = ValueTrials(original, trials, is_rounded=self._recipe.scheme is not None)
        vouched_for = [trials.sizes_of(sample) for sample in original.samples]
        if self._recipe.options.validate:
            references.refuse_random(self._captured)
            trials.add_samples(original.samples)
            references.refuse_hollow(trials.cases)
            trials.add_both_sides()
            trials.add_telling_sizes()
            if self._report.max_kl is not None:
                trials.add_text(long_text(self._captured, original.axis_rules))
                vouched_for.append(trials.all[-1].sizes)
            values.add(self._captured)
        else:  # one small case is enough for `validate` to work later
            by_size = sorted(original.samples, key=lambda x: sum(a.size for a in x.inputs.values()))
            trials.add_samples(by_size[:1])
            if original.is_users_code:
                vouched_for = []
                trials.add_both_sides()
        return trials, Judge(original, trials, values, vouched_for)

    def _simplify(self) -> None:
        self._progress("Simplifying")
        self._simplified = self._captured.clone()
        for step in self._simplifying:
            step(self._simplified)
        count = count_macs(self._simplified, self._original.natural_shapes)
        self._report.before = describe_graph(in_standard_ops(self._captured), count)

    def _choose_forms(self) -> Forms:
        model, original, target = self._simplified, self._original, self._recipe.target

        def measure(gauge: Gauge) -> dict[str, float]:
            if not original.calibration:
                return {}
            self._progress("Measuring layers")
            if self._recipe.scheme is None:  # the first estimate left no room for calibration
                require_space(self._folder, 2 * original.weight_bytes())
            self._spill()
            return read_gauges(model, gauge, [x.inputs for x in original.calibration])

        growth = self._recipe.options.max_weight_growth
        natural = original.natural_shapes
        if self._stopwatch is None:
            chosen = target.choose_forms(model, natural, original.axis_rules, growth)
        else:
            self._progress("Timing layers")
            chosen = target.tune_forms(model, natural, growth, self._stopwatch)
        return {**chosen, **target.measure_forms(model, measure)}

    def _choose_precision(self) -> Search | None:
        model, scheme, target = self._simplified, self._recipe.scheme, self._recipe.target
        if scheme is None:
            return None
        pins = self._recipe.options.keep_fp32
        if self._allow_unmatched_pins:
            pins = [pattern for pattern in pins if pinned_by(pattern, model.graph.all_nodes())]
        original, recipe = self._original, self._recipe
        assert self._report.before is not None
        practice = Practice(original, self._trials, self._report.before)
        calibration: list[Arrays] = []
        steering: list[Arrays] = []
        if scheme.needs_calibration(target):
            self._progress("Calibrating")
            calibration = [sample.inputs for sample in original.calibration]
            if scheme.trades_accuracy:
                calibration, steering = practice.samples()
            if scheme.trades_accuracy and self._writes_text:
                calibration, steering = practice.with_texts(
                    calibration, steering, long_text(model, original.axis_rules), scheme.text_length
                )
            self._spill()
        return scheme.search(
            Brief(
                model,
                target,
                self._scratch,
                original.natural_shapes,
                profiled(recipe.criteria.raised(recipe.spare_db), model, self._trials.cases),
                calibration,
                steering,
                practice.effort,
                pins,
                growth(model, original.axis_rules, list(map(practice.sizes_of, calibration))),
                self._forms,
                functools.partial(processor_named, recipe.options.processor),
                self._stopwatch,
                self._progress,
                self._writes_text,
            )
        )

    def _spill(self) -> None:
        """Move the fp32 weights to a file, so that a session never shares memory with PyTorch."""
        if not self._spilled:
            spill(self._simplified, self._scratch / "fp32")
            self._original.release()
            self._spilled = True

    @property
    def _plan(self) -> Plan:
        return Plan(self._forms, None if self._search is None else self._search.plan)

    def _write_model(self) -> None:
        recipe, weights = self._recipe, self._folder / layout.WEIGHTS
        plan, search = self._plan, self._search
        self._progress(f"Building the {recipe.target.name} graph")
        final = self._simplified.clone()
        passes = recipe.precision_passes(plan) + recipe.target_passes(plan)
        for step in passes:
            step(final)
        restore_outputs(final, self._original.output_shapes(self._captured, self._trials.cases))
        count = count_macs(final, self._original.natural_shapes)
        reporting.record_graph(self._report, final, count, self._simplifying + passes)
        self._cautions = recipe.target.cautions(final, self._original.natural_shapes)
        self._files = self._original.files_for(final)
        self._report.precision = None if search is None else search.summary(count)
        self._progress("Saving")
        spill(final, weights, None if recipe.options.single_file else self._lender)
        self._original.release()
        for provider in all_providers():
            provider.refresh_metadata(final, weights)
        recipe.target.finish_file(final, weights)
        if recipe.options.single_file:
            embed(final, weights)
        record_fingerprint(final, self._folder)
        (self._folder / layout.MODEL).write_bytes(serialize(final))

    def _check(self) -> Outcome:
        recipe, path = self._recipe, self._folder / layout.MODEL
        cases = self._trials.cases
        outcome = run_checks(path, cases, recipe.criteria, recipe.venues, self._progress)
        self._judge.weigh(outcome)
        return outcome

    def _forecast(self, validation: Validation) -> None:
        if validation.passed and self._recipe.target.runs_anywhere:
            cases = [self._trials.cases[index] for index in self._judge.samples()]
            self._report.forecasts = forecast(
                self._folder / layout.MODEL, self._report, cases, self._recipe, self._progress
            )

    def _diagnose(self, validation: Validation, case: Case, criteria: Criteria) -> Diagnosis:
        self._progress("Diagnosing")
        original, path = self._original, self._folder / layout.MODEL
        found = diagnosis.diagnose(
            original, self._captured, self._recipe, self._plan, case, criteria, self._scratch
        )
        original.release()
        return found or diagnosis.diagnose_saved(
            path, validation, case, criteria, self._recipe.emulated.kernels
        )

    def _prepare_repair(self) -> None:
        self._progress("Repairing precision")
        self._spill()

    def _write_the_rest(self) -> Report:
        report, trials = self._report, self._trials
        counted = [trials.all[index] for index in self._judge.samples()]
        kept = [x for x in trials.all if x.required and x.case.sample.always_saved]
        kept += [x for x in counted if x not in kept and _bytes(x.case) <= _LARGEST_EXTRA_CASE]
        cases = [x.case for x in kept or trials.all[:1]]
        write_cases(self._folder, cases)
        for name, content in self._files.items():
            (path := self._folder / name).parent.mkdir(exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        report.axis_rules, report.domain = self._judge.statement(report.validation is not None)
        path, accepted = self._folder / layout.MODEL, [x.case.sample.inputs for x in counted]
        enforce_in_file(path, report, self._original, self._recipe.target, accepted)
        reporting.record_original(report, self._original, cases, self._recipe)
        report.notes += self._cautions
        write_report(self._folder, report)
        return report


def _bytes(case: Case) -> int:
    return sum(x.nbytes for x in (*case.sample.inputs.values(), *case.expected.values()))
