"""A whole pipeline: export each component in turn, then check the picture that they draw."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from export_model.exporters.spec import Spec
from export_model.exporters.subject import TorchSubject
from export_model.folder import layout
from export_model.folder.reports import write_report
from export_model.folder.staging import Staging, require_space
from export_model.kinds import Request
from export_model.models.pipeline import PipelineSource
from export_model.options import Options
from export_model.pipelines import drawing, onnx_backend
from export_model.report import Check, Diagnosis, Report, Validation
from export_model.report.page import PICTURES
from export_model.runtime.model import Model
from export_model.sessions.opening import SessionError
from export_model.validation.checks import merged
from export_model.validation.criteria import compare
from export_model.workflow.build import Build, disk_needed, new_report
from export_model.workflow.subject import Progress, about


def build_pipeline(
    request: Request,
    options: Options,
    specify: Callable[[Request], Spec],
    stage: Staging,
    progress: Progress,
) -> Report:
    source, folder = PipelineSource(request), stage.folder
    source.write_small_files(folder)
    reference = source.open_in_pytorch(folder)
    require_space(folder, disk_needed(source.weight_bytes, options))
    report = new_report(source.name, request.kind, options)
    report.notes += source.notes
    progress("Running the PyTorch pipeline")
    seeds = list(range(request.shape.get("batch", 1)))
    arguments = source.arguments(reference.pipeline, held_out=True)
    expected, seen = reference.record(seeds, arguments)
    calibration = seen
    if options.fp16:
        others = source.arguments(reference.pipeline, held_out=False)
        _, calibration = reference.record([seed + 1000 for seed in seeds], others)
    report.natural_shapes = {"images": list(expected.shape)}
    for name in source.components:
        announce = about(name, progress)
        announce("Loading")
        subject = TorchSubject(specify(source.request_for(name, calibration, seen)), request.cache)
        (folder / name).mkdir()
        part = Build(
            subject, options, folder / name, stage.scratch, announce, one_of_many=True
        ).run()
        shutil.rmtree(stage.scratch)
        stage.scratch.mkdir()
        report.components[name] = part
        report.notes += [f"{name}: {note}" for note in part.notes]
        if part.validation is not None and not part.validation.passed:
            report.validation = merged({name: part.validation})
            break
    if options.keep_fp32 and not any(map(_has_pins, report.components.values())):
        report.notes.append("--keep-fp32 matched nothing in any component.")
    (folder / layout.REFERENCES).mkdir()
    drawing.to_image(expected[0]).save(folder / PICTURES["PyTorch"])
    if options.validate and report.validation is None:
        report.validation = _validate_whole(report, folder, seeds, arguments, expected, progress)
    write_report(folder, report)
    return report


def _has_pins(part: Report) -> bool:
    regions = part.precision.regions if part.precision else []
    return any(region.kind == "pinned" for region in regions)


def _validate_whole(
    report: Report,
    folder: Path,
    seeds: list[int],
    arguments: dict[str, Any],
    expected: np.ndarray,
    progress: Progress,
) -> Validation:
    """The same seed through onnxruntime, in each way that the denoiser was checked."""
    denoiser = report.components.get("unet") or report.components["transformer"]
    assert denoiser.validation is not None
    checks = []
    for like in denoiser.validation.checks:
        check = Check(like.provider, like.status, like.emulated, like.expanded, like.reason)
        checks.append(check)
        if check.status == "not run":
            continue
        progress(f"Drawing on {check.label}")
        opener = functools.partial(
            Model, provider=check.provider, emulate=check.emulated or check.expanded
        )
        pipeline = onnx_backend.assemble(
            folder,
            list(report.components),
            onnx_backend.OnnxBackend(folder, opener, keep_all=False),
        )
        pipeline.set_progress_bar_config(disable=True)
        try:
            pictures = drawing.draw(pipeline, seeds, arguments)
        except SessionError as error:
            check.status, check.reason = "failed", error.cause
            continue
        label = f"seed {seeds[0]}, {arguments['num_inference_steps']} steps"
        check.comparisons = [compare(pictures, expected, report.floor_db, label, "picture")]
        check.status = "passed" if check.comparisons[0].passed else "failed"
        if all(earlier.status != "failed" for earlier in checks[:-1]):
            drawing.to_image(pictures[0]).save(folder / PICTURES["onnxruntime"])
    passed = all(check.status != "failed" for check in checks)
    cause = Diagnosis(
        "precision" if report.fp16 else "provider",
        "Each component passes alone, but their errors add up over the steps.",
    )
    return Validation(passed, report.floor_db, checks, None if passed else cause)
