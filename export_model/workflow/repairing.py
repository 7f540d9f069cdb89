"""Validate, and while that fails, mend what can be mended: the precision plan, or the domain."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from export_model.folder.cases import Case
from export_model.precision.search import Search
from export_model.report import Diagnosis, Validation
from export_model.validation.checks import Outcome
from export_model.validation.criteria import Criteria
from export_model.workflow.judging import Judge
from export_model.workflow.trials import Trial, Trials

_NEAR_MISS = 100
"""Noise up to 20 dB above what is allowed may be rounding, even where the emulation passes."""


@dataclass
class RepairLoop:
    trials: Trials
    judge: Judge
    search: Search | None
    write_model: Callable[[], None]
    check: Callable[[], Outcome]
    diagnose: Callable[[Validation, Case, Criteria], Diagnosis]
    before_repair: Callable[[], None]

    def run(self) -> Validation:
        diagnoses: dict[Trial, Diagnosis] = {}
        outcome, rebuilt = self.check(), False

        def diagnosis_of(trial: Trial) -> Diagnosis:
            if trial not in diagnoses:
                diagnoses[trial] = self._diagnosis(validation, trial, outcome)
            return diagnoses[trial]

        while not (validation := self._verdict(outcome)).passed:
            index = self.judge.worst(outcome)
            trial, noise = self.trials.all[index], outcome.noise(index)
            if self.search is not None:
                self.search.record(noise)
            near_miss = 1 <= noise < _NEAR_MISS
            rounding = near_miss and self.search is not None and self.search.aims_at_the_floor
            if not rounding and trial.case.rollout is None:
                stage = diagnosis_of(trial).stage
                rounding = stage == "precision" or (stage == "provider" and near_miss)
            rounding |= trial.case.rollout is not None
            if rounding and self._repair(trial, outcome.criteria_of(index), validation.psnr, noise):
                self.write_model()
                outcome, rebuilt = self.check(), True
            elif not self.judge.narrow(trial, outcome):
                validation.diagnosis = diagnosis_of(trial)
                return self._settle_for_best(outcome) if rebuilt else validation
        return validation

    def _verdict(self, outcome: Outcome) -> Validation:
        """A probe has floors of its own, so its figures are shown only if it fails."""
        counted = self.judge.samples()
        failed = [index for index in self.judge.counted() if not outcome.passes(index)]
        validation = outcome.validation(sorted({*counted, *failed}))
        seen = self.search is not None and self.search.has_seen_samples
        samples = (self.trials.all[index].case.sample for index in counted)
        validation.held_out = sum(sample.held_out or not seen for sample in samples)
        return validation

    def _diagnosis(self, validation: Validation, trial: Trial, outcome: Outcome) -> Diagnosis:
        if trial.case.rollout is not None:
            return Diagnosis("precision", "Rounding adds up over the steps.")
        criteria = outcome.criteria_of(self.trials.all.index(trial))
        return self.diagnose(validation, trial.case, criteria)

    def _repair(self, trial: Trial, criteria: Criteria, psnr: float | None, noise: float) -> bool:
        if self.search is None:
            return False
        self.before_repair()
        if not self.search.repair(trial.case.sample.inputs, criteria, psnr, noise):
            return False
        if trial.case.sample.held_out:
            self.trials.replace(trial)
        return True

    def _settle_for_best(self, outcome: Outcome) -> Validation:
        """Repair has failed. The files that are kept for study are those of its best plan."""
        assert self.search is not None
        if self.search.return_to_best():
            self.write_model()
            outcome = self.check()
        validation = self._verdict(outcome)
        if not validation.passed:
            worst = self.trials.all[self.judge.worst(outcome)]
            validation.diagnosis = self._diagnosis(validation, worst, outcome)
            validation.diagnosis.message += f" {self.search.what_was_tried()}"
        return validation
