"""Finding the model that an export was made from, and refusing any other.

A report may come from anyone. So it can name only a hub model at one commit, which is loaded as any
checkpoint is: as plain tensors, and with no remote code. Only the user names code to run.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from export_model import progress
from export_model.errors import InputError, OriginalError, needing_all_packages
from export_model.exporters.onnx_files.original import add_quantizer_operands, open_original
from export_model.folder import layout
from export_model.folder.checksums import checksum
from export_model.graph import query as q
from export_model.graph.analysis.randomness import random_nodes
from export_model.graph.files import load_graph
from export_model.graph.fingerprint import source_checksum
from export_model.graph.inference import with_known_types
from export_model.kinds import FACTORY, FAMILIES, PROGRAM, TRANSFORMERS, Request
from export_model.passes.normalizing import normalize
from export_model.providers.sessions import SessionError
from export_model.report import Report, Source
from export_model.report.notes import add_note, collecting_notes
from export_model.shapes.arrays import Arrays, Sample
from export_model.tasks import task_named
from export_model.validation.checks import with_output_profiles
from export_model.validation.criteria import Criteria
from export_model.validation.quantized import references_with_ties
from export_model.validation.reference import ReferenceModel
from export_model.workflow.user_data.graphs import ExportedGraph

_ONNX = "onnx"
_USERS_KINDS = ("module", FACTORY, PROGRAM)
_NAME = r"\w[\w.-]*"
_CASES_WITH_SAME_WEIGHTS = 3
"""With the same weights, the saved samples have only a different config left to reveal."""


@dataclasses.dataclass(frozen=True)
class SourceLocation:
    """What the user says about the source model. `export_model.validate` describes the fields."""

    model: object = None
    loras: Sequence[tuple[Path, float]] = ()
    config: str | None = None

    @property
    def path(self) -> str | None:
        return os.fspath(self.model) if isinstance(self.model, str | os.PathLike) else None


def open_source(
    graphs: Sequence[ExportedGraph], location: SourceLocation, undo: contextlib.ExitStack
) -> ReferenceModel:
    """Load the source model, and check that it is the one that was exported."""
    progress.stage("Loading the source model")
    top, kind = graphs[-1], graphs[-1].report.kind
    if kind in (_ONNX, *_USERS_KINDS) and (location.loras or location.config):
        raise InputError("--lora and --config apply to a checkpoint.", "Drop them.")
    with collecting_notes():  # the export's report has the notes about loading
        if kind == _ONNX:
            reference = _open_onnx(top, location)
        elif kind in _USERS_KINDS:
            reference = _open_users_model(top, location, undo)
        elif kind in FAMILIES:
            reference = _open_checkpoint(top, location)
        else:
            raise InputError(
                f"{top.folder} is a {kind}, whose inputs are mapped to its source model only by "
                "the pipeline's run during an export.",
                "Give --inputs to the export, or validate it without --inputs.",
            )
    undo.callback(reference.release)
    _require_same_model(graphs, reference, location.path or "The source model")
    return reference


def _not_named(top: ExportedGraph, what: str, remedy: str) -> InputError:
    return InputError(f"{top.folder} was made from {what}, and does not say where that is.", remedy)


def _open_onnx(top: ExportedGraph, location: SourceLocation) -> ReferenceModel:
    if location.path is None:
        raise _not_named(top, "an ONNX file", "Give that file with --model.")
    file = Path(location.path).expanduser()
    file = file / layout.MODEL if file.is_dir() else file
    model = load_graph(file)
    sha256 = source_checksum(file, model)
    if file.resolve() == top.file.resolve():
        raise InputError(f"{file} is the export itself.", "Give --model the file it was made from.")
    opened = contextlib.ExitStack()  # unlike a session, it may be closed twice
    session = opened.enter_context(open_original(file, model))

    def run(sample: Sample) -> Arrays:
        try:
            return session.run(sample.inputs)
        except SessionError as error:
            cause = f"{file.name} itself fails on {sample.label}. {error.cause}"
            raise OriginalError(cause, "Correct that item, or leave it out.") from error

    def capture() -> ir.Model:
        normalize(normalized := load_graph(file))
        return normalized

    # optimum saves the tokenizer beside the file, or beside its onnx/ folder.
    folder = file.absolute().parent
    folder = folder.parent if folder.name == _ONNX else folder
    reference = ReferenceModel({"": run}, opened.close, sha256, folder, capture=capture)
    if any(q.kind(node) == "DynamicQuantizeLinear" for node in model.graph):
        reference.add_quantizer_operands = functools.partial(add_quantizer_operands, file)
    return reference


def _open_users_model(
    top: ExportedGraph, location: SourceLocation, undo: contextlib.ExitStack
) -> ReferenceModel:
    model, path = location.model, location.path
    remedy = f"Give --model {FACTORY} or {PROGRAM}. In Python, pass the module as model=."
    if model is None:
        raise _not_named(top, "your own module", remedy)
    if path is not None:
        is_factory = path.rpartition(":")[0].lower().endswith(".py")
        if not is_factory and not path.lower().endswith(".pt2"):
            raise InputError(f"{top.folder} was made from your own module, not {path}.", remedy)
        model = Request(FACTORY if is_factory else PROGRAM, path)
    with needing_all_packages():
        from export_model.models.reopening import reopen_users_model

    outputs, is_random = top.saved_cases[0].expected, bool(random_nodes(load_graph(top.file)))
    return reopen_users_model(model, top.saved_inputs, outputs, is_random, undo)


def _open_checkpoint(top: ExportedGraph, location: SourceLocation) -> ReferenceModel:
    request = _request(top, location)
    try:
        with needing_all_packages():
            from export_model.models.reopening import reopen_checkpoint

            return reopen_checkpoint(request, top.saved_inputs)
    except InputError as error:
        cause = f"{request.model} cannot be loaded as the source of {top.folder}. {error.cause}"
        raise InputError(cause, error.remedy) from error


def _request(top: ExportedGraph, location: SourceLocation) -> Request:
    """Ask for the checkpoint as the export did."""
    saved, model = top.report, location.path
    source = saved.source or Source(saved.model)
    _require_plain_names(top, source)
    if model is None and location.model is not None:
        raise InputError(
            f"{top.folder} was made from a checkpoint, and model= is an object.",
            "Give the checkpoint's folder or hub id.",
        )
    if model is None and source.revision is None:
        remedy = "Give its folder, file or hub id with --model."
        raise _not_named(top, f"the checkpoint '{source.name}'", remedy)
    hub_only = model is None  # a report must not lead to a local path
    model = source.name if model is None else model
    path = Path(model).expanduser()
    is_local = not hub_only and path.exists()
    is_own_folder = is_local and path.is_dir() and not (path / (source.subfolder or "")).is_dir()
    _require_same_loras(top, source, location.loras)
    base_commit = re.search(r"(?<=@)[0-9a-f]{40}$", source.base_model or "")
    return Request(
        saved.kind,
        model,
        subfolder=None if is_own_folder else source.subfolder,
        revision=source.revision if model == source.name and not is_local else None,
        base_revision=base_commit[0] if base_commit else None,
        hub_only=hub_only,
        variant=source.variant,
        config=location.config,
        loras=location.loras,
        task=saved.task and task_named(saved.task),
    )


def _require_plain_names(top: ExportedGraph, source: Source) -> None:
    """Refuse a report that would lead anywhere but into a hub model or the user's own folder."""
    is_plain = not any(
        re.search(r"^[/\\~]|\.\.|:", x or "") for x in (source.subfolder, source.variant)
    )
    if source.revision is not None:
        is_plain &= bool(
            re.fullmatch(rf"{_NAME}(/{_NAME})?@[0-9a-f]{{40}}", f"{source.name}@{source.revision}")
        )
    if not is_plain:
        cause = f"The source in {top.folder / layout.REPORT} was not written by export-model."
        raise InputError(cause, "Export again.")


def _require_same_loras(
    top: ExportedGraph, source: Source, loras: Sequence[tuple[Path, float]]
) -> None:
    if loras and not source.loras:
        raise InputError(f"{top.folder} was exported without a LoRA.", "Drop --lora.")
    if loras and top.report.kind == TRANSFORMERS:
        with needing_all_packages():
            from export_model.models.checkpoints.adapter import open_adapter

        loras = [(x if x.is_file() else open_adapter(x, scale).path, scale) for x, scale in loras]
    for path, _ in loras:
        if not path.is_file():
            raise InputError(f"There is no file {path}.", "Check the path.")
    given = sorted((checksum(path), scale) for path, scale in loras)
    if given == sorted((lora.sha256, lora.scale) for lora in source.loras):
        return
    flags = " ".join(f"--lora {lora.file}:{lora.scale}" for lora in source.loras)
    how = "other LoRA files or scales than these" if loras else "a LoRA merged in"
    raise InputError(f"{top.folder} was exported with {how}.", f"Give the same files: {flags}.")


def _require_same_model(
    graphs: Sequence[ExportedGraph], reference: ReferenceModel, name: str
) -> None:
    """Compare the weights by their hash, and the rest by the outputs that the export saved."""
    top = graphs[-1]
    sha256, fault = top.report.source_sha256, None
    if sha256 is None:
        add_note(
            "The export has no hash of its source's weights. The source model was recognized only "
            "by its outputs on the saved samples, which may not exercise every weight."
        )
    elif reference.sha256 != sha256:
        fault = "its weights differ"
    elif top.report.kind == _ONNX:  # the hash covers the graph too
        return
    for graph in graphs:
        fault = fault or _difference(graph, reference, _CASES_WITH_SAME_WEIGHTS if sha256 else None)
    if fault is not None:
        raise InputError(
            f"{name} is not the model that {top.folder} was made from: {fault}.",
            f"Give --model the {_described(top.report)} that was exported, or export this one.",
        )


def _described(report: Report) -> str:
    revision = report.source and report.source.revision
    return f"'{report.model}'" + (f" at commit {revision}" if revision else "")


def _difference(graph: ExportedGraph, reference: ReferenceModel, count: int | None) -> str | None:
    """Say how the model differs from the saved reference outputs, beyond fp32's rounding."""
    if graph.subfolder not in reference.graphs:
        return "it has no separate encoder"
    report, criteria = graph.report, Criteria()
    if report.scheme is None and report.floor_db < criteria.min_psnr:  # it amplifies rounding
        criteria = criteria.overridden(report.floor_db, report.min_snr)
    model = with_known_types(load_graph(graph.file))
    criteria = with_output_profiles(criteria.for_model(report.kind, None), model, graph.saved_cases)
    for case in progress.track(graph.saved_cases[:count], "Identifying the source model"):
        try:
            outputs = reference.graphs[graph.subfolder](case.sample)
            if report.follows_rounding and reference.with_rounding is not None:
                rounded = references_with_ties(model, reference.with_rounding, [case])
                outputs = dict(rounded).get(case, outputs)
        except InputError as error:
            return f"it cannot run the saved samples ({error.cause.rstrip('.')})"
        for result in criteria.compare_all(outputs, case.expected, inputs=case.sample.inputs):
            if not result.passed:
                return f"on a saved sample, its '{result.output}' {result.shortfall}"
    return None
