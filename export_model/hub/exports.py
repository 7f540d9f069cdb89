"""Opening the exports that are to be packaged, and refusing those that do not belong together."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from export_model.errors import InputError
from export_model.folder.checksums import changed_files
from export_model.folder.layout import ENCODER, GENAI_PREFIX, MODEL, VISION
from export_model.folder.reports import read_report, refuse_failed, require_files
from export_model.kinds import TRANSFORMERS
from export_model.report import Report, Source
from export_model.runtime.text.sentence_config import SentenceConfig
from export_model.tasks import TEXT_FEATURES, TEXT_GENERATION

FP32, CONFIG = "fp32", "config.json"
PRECISIONS = {
    FP32: ("fp32", ""),
    "fp16": ("fp16", "_fp16"),
    "int8": ("q8", "_quantized"),
    "int4": ("q4", "_q4"),
}
"""Highest first: each one's `dtype` in transformers.js, and its file names' suffix."""
QWEN_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
"""The vision-language models that transformers.js runs with its classes for Qwen2-VL."""
_ONE_MODEL = "A repository holds one model. Package each in a folder of its own."


@dataclass(frozen=True)
class Export:
    """An export of a transformers model that passed its validation."""

    folder: Path
    report: Report
    source: Source
    task: str

    @property
    def precision(self) -> str:
        return self.report.scheme or FP32

    @property
    def dtype(self) -> str:
        return PRECISIONS[self.precision][0]

    @property
    def has_encoder(self) -> bool:
        return ENCODER in self.report.components

    @property
    def has_vision(self) -> bool:
        return VISION in self.report.components

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The config for the clients. A multimodal checkpoint's text model gets its own.

        transformers.js knows Qwen's text models by the whole model's type. It then looks for
        several graphs if the config names the whole model's class.
        """
        config: dict[str, Any] = self.read_json(CONFIG)
        if config.get("model_type") == "qwen2_vl":  # it reads this one's sizes from the top level
            config = config.get("text_config", {}) | config
        if self.task != TEXT_GENERATION or self.has_encoder or "text_config" not in config:
            return config
        config = config if config.get("model_type") in QWEN_TYPES else config["text_config"]
        return {key: value for key, value in config.items() if key != "architectures"}

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def sentence_config(self) -> SentenceConfig:
        return SentenceConfig(self.folder)

    @property
    def is_sentence_model(self) -> bool:
        return self.task == TEXT_FEATURES and self.sentence_config.has_head

    @property
    def is_reranker(self) -> bool:
        labels = self.read_json(CONFIG).get("id2label", ())
        is_cross_encoder = len(labels) == 1 or bool(self.sentence_config.modules)
        return self.task == "text-classification" and is_cross_encoder

    @property
    def graph_files(self) -> list[str]:
        """The names of its graphs in a repository's onnx/ folder, with a decoder last."""
        stems = ["encoder_model", "decoder_model_merged"] if self.has_encoder else ["model"]
        if self.has_vision:
            stems = ["vision_encoder", "embed_tokens", "decoder_model_merged"]
        return [f"{stem}{PRECISIONS[self.precision][1]}.onnx" for stem in stems]

    def read_json(self, name: str) -> Any:
        """Return a JSON file's contents, or an empty dict if the export has no such file."""
        return json.loads((self.folder / name).read_bytes()) if name in self.report.files else {}


def open_exports(folders: Sequence[Path]) -> list[Export]:
    """Open exports of one model, and sort them with the highest precision first."""
    if not folders:
        raise InputError("There is nothing to package.", "Give the folder of at least one export.")
    exports = sorted(map(_open, folders), key=lambda x: list(PRECISIONS).index(x.precision))
    for previous, export in itertools.pairwise(exports):
        pair = f"{previous.folder} and {export.folder}"
        if (difference := _difference(previous, export)) is not None:
            raise InputError(f"{pair} are not exports of one model: {difference}.", _ONE_MODEL)
        if previous.precision == export.precision:
            raise InputError(
                f"{pair} are both {export.precision}, and a repository has one file name for each "
                "precision.",
                "Leave one out.",
            )
        if export.source.revision is None and not all(
            each.report.source_sha256 for each in (previous, export)
        ):
            raise InputError(
                f"{pair} may not be exports of one model: an earlier release did not record which "
                "weights it read.",
                "Export both again.",
            )
    return exports


def _open(folder: Path) -> Export:
    report = read_report(folder)
    if report.kind != TRANSFORMERS:
        raise InputError(
            f"{folder} is an export of the kind {report.kind}. Only those of the kind "
            f"{TRANSFORMERS} can be packaged.",
            "Upload the folder as it is.",
        )
    if report.task is None or report.source is None:
        raise InputError(
            f"{folder} does not record a task and a source model.",
            "If it is an encoder's subfolder, give the folder above it. Otherwise export again, "
            "with --task.",
        )
    if report.source.has_remote_code:
        raise InputError(
            f"{folder} was made from a checkpoint with code of its own, and the clients would use "
            "their own code in its place.",
            "Upload the folder as it is.",
        )
    refuse_failed(folder, report)
    if report.passed is None:
        raise InputError(f"{folder} was not validated.", "Export again without --no-validate.")
    export = Export(folder, report, report.source, report.task)
    if export.precision not in PRECISIONS:
        raise InputError(
            f"{folder} is {export.precision}, for which transformers.js has no file name.",
            f"Package exports in {', '.join(PRECISIONS)}.",
        )
    require_files(folder, report)
    for part in (folder, *(folder / name for name in report.components)):
        if changed := changed_files(part, read_report(part)):
            raise InputError(
                f"These files in {part} are missing, or have changed since they were validated: "
                f"{', '.join(changed)}.",
                "Copy the whole folder, or export again.",
            )
    return export


def _difference(a: Export, b: Export) -> str | None:
    """Say how two exports' models differ, as far as their reports and configs show."""
    if a.source.name != b.source.name:
        return f"one is of {a.source.name}, and the other of {b.source.name}"
    if dataclasses.replace(a.source, license=b.source.license) != b.source:
        return "their revision, subfolder, variant or adapters differ"
    if len({a.report.source_sha256, b.report.source_sha256} - {None}) > 1:
        return "the checkpoint's weights changed between them"
    if a.task != b.task:
        return f"one is for {a.task}, and the other for {b.task}"
    for name in sorted({*shared_files(a), *shared_files(b)}):
        if name.endswith((".json", ".jinja")) and _settings(a, name) != _settings(b, name):
            return f"their {name} differs"
    return None


def shared_files(export: Export) -> list[str]:
    """List the tokenizer, the configs and whatever else is the same in every precision.

    The reports and the reference samples are not among them: they may hold the user's own data.
    """
    own: tuple[str, ...] = (MODEL, "report.", "reference/", GENAI_PREFIX)
    own += tuple(f"{name}/" for name in export.report.components)
    return [name for name in export.report.files if not name.startswith(own)]


def _settings(export: Export, name: str) -> object:
    """Return a config or a template, without what says only how and when it was saved."""
    if name not in export.report.files:
        return None
    if not name.endswith(".json"):
        return (export.folder / name).read_text("utf-8")
    saved = export.read_json(name)
    ignored = ("transformers_version", "is_local", "local_files_only")
    return saved | dict.fromkeys(ignored) if isinstance(saved, dict) else saved
