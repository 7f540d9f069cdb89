"""One model's way from a subject to a validated folder."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

import export_model
from export_model import folder as layout
from export_model.analysis import regions
from export_model.analysis.fit import predict
from export_model.analysis.flops import count_macs
from export_model.analysis.precision import Plan, Ranges, pinned_by, plan_precision
from export_model.analysis.shapes import ports
from export_model.analysis.stats import describe_graph
from export_model.errors import InputError
from export_model.folder import Case
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.files import serialize, spill
from export_model.options import Options
from export_model.passes import order
from export_model.passes.base import Pass
from export_model.passes.cpu.fast_conv import growth_budget
from export_model.passes.fp16 import ConvertToFp16
from export_model.report import Precision, Report, Validation
from export_model.runtime import validation as checking
from export_model.runtime.calibration import calibrate
from export_model.runtime.reference_cpu import in_standard_ops
from export_model.runtime.sensitivity import costliest
from export_model.workflow.diagnosis import diagnose
from export_model.workflow.staging import require_space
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
    """Calibration needs the fp32 weights in a file, beside the fp16 ones.

    Winograd enlarges them.
    """
    if options.optimize_for != "cpu":
        return weight_bytes * 3 // 2 if options.fp16 else weight_bytes
    growth = min(3 * weight_bytes, growth_budget(weight_bytes, options.max_weight_growth))
    return weight_bytes // 2 if options.fp16 else weight_bytes + int(growth)


class Build:
    """`run` fills `folder`. It returns the report whether or not validation passed."""

    def __init__(
        self,
        subject: Subject,
        options: Options,
        folder: Path,
        scratch: Path,
        progress: Progress,
        one_of_many: bool = False,
    ) -> None:
        self._subject, self._options, self._progress = subject, options, progress
        self._folder, self._scratch = folder, scratch
        self._report = new_report(subject.name, subject.kind, options)
        self._ranges: Ranges | None = None
        self._promoted: list[str] = []
        self._repairs: list[str] = []
        self._spilled, self._one_of_many = False, one_of_many

    def run(self) -> Report:
        subject, options, report = self._subject, self._options, self._report
        require_space(self._folder, disk_needed(subject.weight_bytes(), options))
        captured = subject.capture(self._progress)
        cases = self._references(captured)
        self._progress("Simplifying")
        model = captured.clone()
        simplifying = self._apply(order.simplifying(), model)
        report.before = describe_graph(
            in_standard_ops(captured), count_macs(model, subject.natural_shapes)
        )
        if options.fp16 and options.optimize_for != "cpu":
            self._progress("Calibrating")
            self._spill(model)
            self._ranges = calibrate(model, [sample.inputs for sample in subject.calibration])
        while True:
            plan = self._plan(model)
            self._write(model, plan, captured, simplifying)
            if not options.validate:
                break
            path = self._folder / layout.MODEL
            report.validation = checking.validate_file(
                path, cases, options.floor, options.providers, self._progress
            )
            if report.validation.passed or self._diagnose_or_repair(
                captured, model, plan, report.validation, cases
            ):
                break
        layout.write_cases(self._folder, cases)
        for name, text in subject.files.items():
            (self._folder / name).write_text(text, encoding="utf-8")
        report.samples = [case.sample.label for case in cases]
        report.natural_shapes = {
            name: list(shape) for name, shape in subject.natural_shapes.items()
        }
        report.axis_rules, report.notes = subject.axis_rules, subject.notes + report.notes
        layout.write_report(self._folder, report)
        return report

    def _references(self, captured: ir.Model) -> list[Case]:
        """Without validation, only the smallest sample is run, so that `validate` works later."""
        samples = self._subject.samples
        if not self._options.validate:
            samples = sorted(samples, key=lambda s: sum(x.size for x in s.inputs.values()))[:1]
        elif random := [node for node in captured.graph.all_nodes() if _is_random(node)]:
            raise InputError(
                f"The model itself is random ({random[0].op_type} in "
                f"{q.module_of(random[0]) or 'its forward'}), "
                "so no output can be checked against it.",
                "Make the noise an input, or pass --no-validate.",
            )
        self._progress("Running the reference")
        cases = [Case(sample, self._subject.reference(sample)) for sample in samples]
        for case in cases if self._options.validate else ():
            for name, array in case.expected.items():
                if array.dtype.kind == "f" and np.isnan(array).any():
                    raise InputError(
                        f"The original model itself gives NaN in '{name}', on {case.sample.label}.",
                        "Check its weights, or give samples that it can handle.",
                    )
        return cases

    def _apply(self, passes: Sequence[Pass], model: ir.Model) -> Sequence[Pass]:
        for step in order.without(passes, self._options.skip):
            step(model)
        return passes

    def _spill(self, model: ir.Model) -> None:
        """Move the fp32 weights to a file, so that a session never shares memory with PyTorch."""
        if not self._spilled:
            spill(model, self._scratch / "fp32")
            self._subject.release()
            self._spilled = True

    def _plan(self, model: ir.Model) -> Plan | None:
        if not self._options.fp16:
            return None
        # In a pipeline, a pattern may be meant for another component.
        pins = [
            p
            for p in self._options.keep_fp32
            if not self._one_of_many or pinned_by(p, model.graph.all_nodes())
        ]
        return plan_precision(model, self._ranges, pins, set(self._promoted))

    def _finishing(self, plan: Plan | None) -> list[Pass]:
        options = self._options
        convert: list[Pass] = [] if plan is None else [ConvertToFp16(plan, options.fp16_io)]
        return convert + order.lowering(
            options.optimize_for, self._subject.natural_shapes, options.max_weight_growth
        )

    def _write(
        self, model: ir.Model, plan: Plan | None, captured: ir.Model, earlier: Sequence[Pass]
    ) -> None:
        options, report = self._options, self._report
        self._progress(f"Building the {options.optimize_for} graph")
        final = model.clone()
        passes = [*earlier, *self._apply(self._finishing(plan), final)]
        for value, promised in zip(final.graph.outputs, captured.graph.outputs, strict=True):
            value.shape = (
                promised.shape
                if promised.shape is not None and q.static_shape(value) is None
                else value.shape
            )
        count = count_macs(final, self._subject.natural_shapes)
        report.after = describe_graph(final, count)
        report.inputs, report.outputs = ports(final.graph.inputs), ports(final.graph.outputs)
        report.decisions = [decision for step in passes for decision in step.decisions]
        report.predicted_fit = predict(final, options.optimize_for)
        if plan is not None:
            ranges = regions.tensor_ranges(model, plan, self._ranges or Ranges())
            share = count.in_fp16 / count.total if count.total else None
            report.precision = Precision(share, regions.regions(model, plan), ranges, self._repairs)
            kept = [port.name for port in report.inputs + report.outputs if port.dtype == "float32"]
            report.notes = [f"Not safe in fp16, so still float32: {', '.join(kept)}."] * bool(
                options.fp16_io and kept
            )
        self._progress("Saving")
        spill(final, self._folder / layout.WEIGHTS)
        self._subject.release()
        if options.optimize_for == "coreml" or COREML_CACHE_KEY in final.metadata_props:
            _set_cache_key(final, self._folder / layout.WEIGHTS)
        (self._folder / layout.MODEL).write_bytes(serialize(final))

    def _diagnose_or_repair(
        self,
        captured: ir.Model,
        model: ir.Model,
        plan: Plan | None,
        validation: Validation,
        cases: Sequence[Case],
    ) -> bool:
        """Find the stage at fault. Returns False if more tensors were promoted, for another try."""
        self._progress("Diagnosing")
        check = checking.failing_check(validation)
        case, floor = checking.failing_case(check, cases), validation.floor_db
        passes = order.without([*order.simplifying(), *self._finishing(plan)], self._options.skip)
        found = diagnose(self._subject, captured, passes, case, floor, self._scratch)
        self._subject.release()
        validation.diagnosis = found or checking.diagnose_saved(
            self._folder / layout.MODEL, validation, cases
        )
        if plan is None or validation.diagnosis.stage != "precision":
            return True
        if len(self._repairs) < REPAIR_ROUNDS:
            self._progress("Repairing precision")
            self._spill(model)
            promoted = costliest(model, plan, case.sample.inputs, floor)
            if promoted:
                self._promoted += promoted
                before = (
                    "a non-finite result"
                    if validation.psnr is None
                    else f"{validation.psnr:.1f} dB"
                )
                self._repairs.append(f"At {before}, promoted to fp32: {', '.join(promoted)}")
                return False
        validation.diagnosis.message += (
            f" Promoting the {len(self._promoted)} costliest tensors, in {len(self._repairs)} "
            "rounds,"
            " did not reach the floor."
        )
        return True


def _is_random(node: ir.Node) -> bool:
    training = (
        q.kind(node) == "Dropout"
        and q.scalar(q.optional(node, 2))
        and q.scalar(q.optional(node, 1))
    )
    return q.kind(node) in ops.RANDOM or bool(training)


def _set_cache_key(model: ir.Model, weights: Path) -> None:
    """CoreML's cache is keyed by path unless told otherwise, and would serve an older export."""
    model.metadata_props.pop(COREML_CACHE_KEY, None)
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(serialize(model))
    model.metadata_props[COREML_CACHE_KEY] = digest.hexdigest()[:48]
