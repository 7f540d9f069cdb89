"""The `package` job: check the exports, write their files, validate those, and swap them in."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from export_model import progress
from export_model.errors import InputError
from export_model.folder.staging import staging
from export_model.hub import card, configs, graphs, transformers_js, vision_language
from export_model.hub.checks import check_graphs
from export_model.hub.exports import Export, open_exports
from export_model.hub.manifest import Package, PackagedExport, holds_package, write_manifest
from export_model.hub.usage import clients_of
from export_model.report import Report, validation_wording
from export_model.validation.verdict import validation_error

_GRAPHS = "onnx"
_LARGEST_IN_A_BROWSER = 2**31


def package_exports(folders: Sequence[Path], output: Path, license: str | None) -> Package:
    """Lay out exports of one model as a hub repository in `output`. The exports are only read."""
    progress.stage("Reading the exports")
    exports = open_exports(folders)
    first, edited = exports[0], []
    for export in exports:
        if output.resolve().is_relative_to(export.folder.resolve()):
            raise InputError(
                f"The output {output} is, or is inside, the export {export.folder}.",
                "Choose another folder with -o.",
            )
        transformers_js.require_model(export)
        edited.append(graphs.client_graphs(export))
        transformers_js.require_graphs(export, edited[-1])
    clients = clients_of(first)
    # An export from an earlier release does not record the licence.
    source = max((export.source for export in exports), key=lambda x: bool(x.license))
    if license:
        source = dataclasses.replace(source, license={"license": license})
    package = Package(source, first.task, [], {x.name: x.why_unsupported for x in clients})
    with staging(output, holds_package) as stage:
        (stage.folder / _GRAPHS).mkdir()
        for export, models in zip(exports, edited, strict=True):
            with progress.component(export.precision):
                package.exports.append(_write_and_validate(export, models, stage.folder))
            notes = [*package.notes, *_limits(export, models, stage.folder)]
            package.notes = list(dict.fromkeys(notes))
        text = card.render(package, exports, clients)
        for name, data in (configs.root_files(exports) | {card.CARD: text.encode()}).items():
            (stage.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (stage.folder / name).write_bytes(data)
        write_manifest(stage.folder, package)
        package.folder = stage.publish()
    return package


def _paths(export: Export, folder: Path) -> list[Path]:
    return [folder / _GRAPHS / name for name in export.graph_files]


def _write_and_validate(
    export: Export, models: Mapping[str, ir.Model], folder: Path
) -> PackagedExport:
    progress.stage("Saving")
    paths = _paths(export, folder)
    for path in paths:
        graphs.save(models[path.name], path)
    validation = check_graphs(paths, export)
    # A report of nothing but the new check, as `validate` gives.
    saved = export.report
    report = Report(saved.model, saved.kind, saved.fp16, saved.optimize_for, saved.floor_db, {})
    report.folder, report.scheme, report.validation = export.folder, saved.scheme, validation
    if not validation.passed:
        raise validation_error(
            report,
            f"Nothing was packaged. If {export.folder} passes 'export-model validate', please "
            "report this bug.",
        )
    return PackagedExport(
        precision=export.precision,
        dtype=export.dtype,
        optimize_for=saved.optimize_for,
        files=[path.relative_to(folder).as_posix() for path in paths],
        size=sum(x.stat().st_size for path in paths for x in (path, graphs.weights_file(path))),
        verdict=validation_wording.verdict(saved),
        packaged_verdict=validation_wording.verdict(report),
    )


def _limits(export: Export, models: Mapping[str, ir.Model], folder: Path) -> Iterator[str]:
    """Yield what the packaged files cannot do, or do at a cost, beyond the export's own domain."""
    if any(map(graphs.uses_group_query_attention, models.values())):
        yield (
            f"With a KV cache that is not empty, the {export.precision} decoder needs a batch size "
            "of 1, or one new token. Anything else raises an error."
        )
    if transformers_js.needs_own_truncation(export):
        yield (
            "transformers.js drops the last tokens of a text that is too long, and this model "
            "needs them. Shorten such texts first."
        )
    if export.has_vision:
        yield (
            "transformers.js resizes images with other code than transformers, so the model sees "
            "other pixels, and may give another reply."
        )
    if export.has_vision and vision_language.takes_one_image(export):
        yield "The processor of transformers.js takes only one image in a prompt for this model."
    if export.has_encoder:
        yield "The decoder has no attention mask for its own tokens, so they cannot be padded."
    for path in map(graphs.weights_file, _paths(export, folder)):
        if path.stat().st_size >= _LARGEST_IN_A_BROWSER:
            yield f"{path.name} is over 2 GB, which may be too large for a browser."
