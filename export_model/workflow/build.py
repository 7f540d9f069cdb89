"""One model's way from a subject to a validated folder."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

import export_model
from export_model.analysis import shapes
from export_model.analysis.flops import count_macs
from export_model.analysis.stats import describe_graph
from export_model.folder import layout
from export_model.folder.cases import Case, write_cases
from export_model.folder.reports import write_report
from export_model.folder.staging import require_space
from export_model.graph import inference
from export_model.graph.files import serialize, spill
from export_model.options import Options
from export_model.passes import order
from export_model.passes.base import Pass
from export_model.precision import regions
from export_model.precision.calibration import calibrate
from export_model.precision.fp16.conversion import ConvertToFp16
from export_model.precision.fp16.planner import Plan, Ranges, pinned_by, plan_precision
from export_model.precision.sensitivity import costliest
from export_model.report import Diagnosis, Precision, Report, Validation
from export_model.sessions.reference_cpu import in_standard_ops
from export_model.targets.cpu.fast_conv import growth_budget
from export_model.targets.fit import predict
from export_model.validation import checks as checking
from export_model.workflow import references
from export_model.workflow.diagnosis import diagnose
from export_model.workflow.subject import Progress, Subject

REPAIR_ROUNDS = 3
COREML_CACHE_KEY = "COREML_CACHE_KEY"


def new_report(name: str, kind: str, options: Options) -> Report:
    libraries = ("torch", "diffusers", "transformers", "onnx", "onnxscript", "onnxruntime")
    versions = {"export-model": export_model.__version__}
    versions |= {
        name: str(sys.modules[name].__version__) for name in libraries if name in sys.modules
    }
    return Report(name, kind, options.fp16, options.optimize_for, options.floor, versions)


def disk_needed(weight_bytes: int, options: Options) -> int:
    """The most bytes that an export holds on disk at one time."""
    if options.optimize_for != "cpu":
        # Calibration needs the fp32 weights in a file, beside the fp16 ones.
        return weight_bytes * 3 // 2 if options.fp16 else weight_bytes
    growth = min(3 * weight_bytes, growth_budget(weight_bytes, options.max_weight_growth))
    return weight_bytes // 2 if options.fp16 else weight_bytes + int(growth)


class Build:
    """`run` fills `folder`. It returns the report whether or not validation passed."""

    _captured: ir.Model
    _simplified: ir.Model
    """Before precision and target are applied. Each round of repair starts again from here."""

    def __init__(
        self,
        subject: Subject,
        options: Options,
        folder: Path,
        scratch: Path,
        progress: Progress,
        one_of_many: bool = False,
    ) -> None:
        """With `one_of_many`, a --keep-fp32 pattern may be meant for another component."""
        self._subject, self._options, self._progress = subject, options, progress
        self._folder, self._scratch, self._one_of_many = folder, scratch, one_of_many
        self._report = new_report(subject.name, subject.kind, options)
        self._simplifying = order.without(order.simplifying(), options.skip)
        self._ranges: Ranges | None = None
        self._promoted: list[str] = []
        self._repairs: list[str] = []
        self._spilled = False

    def run(self) -> Report:
        subject, options = self._subject, self._options
        require_space(self._folder, disk_needed(subject.weight_bytes(), options))
        self._captured = subject.capture(self._progress)
        self._progress("Running the reference")
        if options.validate:
            cases = references.all_cases(subject, self._captured)
        else:
            cases = references.smallest_case(subject)
        self._simplify()
        if options.fp16 and options.optimize_for != "cpu":
            self._calibrate()
        plan = self._write_model()
        while options.validate and not (validation := self._validate(cases)).passed:
            case = checking.failing_case(checking.failing_check(validation), cases)
            validation.diagnosis = self._diagnose(plan, validation, case, cases)
            if plan is None or not self._repair(plan, validation, case):
                break
            plan = self._write_model()
        return self._write_the_rest(cases)

    def _simplify(self) -> None:
        self._progress("Simplifying")
        self._simplified = self._captured.clone()
        for step in self._simplifying:
            step(self._simplified)
        count = count_macs(self._simplified, self._subject.natural_shapes)
        self._report.before = describe_graph(in_standard_ops(self._captured), count)

    def _calibrate(self) -> None:
        self._progress("Calibrating")
        self._spill()
        samples = [sample.inputs for sample in self._subject.calibration]
        self._ranges = calibrate(self._simplified, samples)

    def _spill(self) -> None:
        """Move the fp32 weights to a file, so that a session never shares memory with PyTorch."""
        if not self._spilled:
            spill(self._simplified, self._scratch / "fp32")
            self._subject.release()
            self._spilled = True

    def _plan(self) -> Plan:
        model, pins = self._simplified, self._options.keep_fp32
        if self._one_of_many:
            pins = [pattern for pattern in pins if pinned_by(pattern, model.graph.all_nodes())]
        return plan_precision(model, self._ranges, pins, set(self._promoted))

    def _finishing(self, plan: Plan | None) -> list[Pass]:
        options = self._options
        convert = [] if plan is None else [ConvertToFp16(plan, options.fp16_io)]
        lowering = order.lowering(
            options.optimize_for, self._subject.natural_shapes, options.max_weight_growth
        )
        return order.without([*convert, *lowering], options.skip)

    def _write_model(self) -> Plan | None:
        """Returns the precision plan that the saved graph follows."""
        self._progress(f"Building the {self._options.optimize_for} graph")
        plan = self._plan() if self._options.fp16 else None
        final, finishing = self._simplified.clone(), self._finishing(plan)
        for step in finishing:
            step(final)
        inference.restore_outputs(final, [value.shape for value in self._captured.graph.outputs])
        self._describe(final, plan, [*self._simplifying, *finishing])
        self._progress("Saving")
        spill(final, self._folder / layout.WEIGHTS)
        self._subject.release()
        if self._options.optimize_for == "coreml" or COREML_CACHE_KEY in final.metadata_props:
            _set_cache_key(final, self._folder / layout.WEIGHTS)
        (self._folder / layout.MODEL).write_bytes(serialize(final))
        return plan

    def _describe(self, final: ir.Model, plan: Plan | None, passes: Sequence[Pass]) -> None:
        report, count = self._report, count_macs(final, self._subject.natural_shapes)
        report.after = describe_graph(final, count)
        report.inputs = shapes.ports(final.graph.inputs)
        report.outputs = shapes.ports(final.graph.outputs)
        report.decisions = [decision for step in passes for decision in step.decisions]
        report.predicted_fit = predict(final, self._options.optimize_for)
        if plan is not None:
            report.precision = Precision(
                count.fp16_share,
                regions.regions(self._simplified, plan),
                regions.tensor_ranges(self._simplified, plan, self._ranges or Ranges()),
                self._repairs,
            )

    def _validate(self, cases: Sequence[Case]) -> Validation:
        path, options = self._folder / layout.MODEL, self._options
        self._report.validation = checking.validate_file(
            path, cases, options.floor, options.providers, self._progress
        )
        return self._report.validation

    def _diagnose(
        self, plan: Plan | None, validation: Validation, case: Case, cases: Sequence[Case]
    ) -> Diagnosis:
        self._progress("Diagnosing")
        passes = order.without(order.simplifying(), self._options.skip) + self._finishing(plan)
        floor = validation.floor_db
        found = diagnose(self._subject, self._captured, passes, case, floor, self._scratch)
        self._subject.release()
        return found or checking.diagnose_saved(self._folder / layout.MODEL, validation, cases)

    def _repair(self, plan: Plan, validation: Validation, case: Case) -> bool:
        """If precision is at fault, promote more tensors. Says whether to try again."""
        if validation.diagnosis is None or validation.diagnosis.stage != "precision":
            return False
        promoted: list[str] = []
        if len(self._repairs) < REPAIR_ROUNDS:
            self._progress("Repairing precision")
            self._spill()
            promoted = costliest(self._simplified, plan, case.sample.inputs, validation.floor_db)
        if not promoted:
            validation.diagnosis.message += (
                f" Promoting the {len(self._promoted)} costliest tensors, in "
                f"{len(self._repairs)} rounds, did not reach the floor."
            )
            return False
        before = "a non-finite result" if validation.psnr is None else f"{validation.psnr:.1f} dB"
        self._repairs.append(f"At {before}, promoted to fp32: {', '.join(promoted)}")
        self._promoted += promoted
        return True

    def _write_the_rest(self, cases: Sequence[Case]) -> Report:
        subject, report = self._subject, self._report
        write_cases(self._folder, cases)
        for name, text in subject.files.items():
            (self._folder / name).write_text(text, encoding="utf-8")
        report.samples = [case.sample.label for case in cases]
        report.natural_shapes = {name: list(x) for name, x in subject.natural_shapes.items()}
        report.axis_rules, report.notes = subject.axis_rules, list(subject.notes)
        kept = [port.name for port in report.inputs + report.outputs if port.dtype == "float32"]
        if self._options.fp16_io and kept:
            report.notes.append(f"Not safe in fp16, so still float32: {', '.join(kept)}.")
        write_report(self._folder, report)
        return report


def _set_cache_key(model: ir.Model, weights: Path) -> None:
    """CoreML's cache is keyed by path unless told otherwise, and would serve an older export."""
    model.metadata_props.pop(COREML_CACHE_KEY, None)
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(serialize(model))
    model.metadata_props[COREML_CACHE_KEY] = digest.hexdigest()[:48]
