"""`generate`, on an export that writes text."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from export_model.cli.commands.run import replacing
from export_model.data.media import read_image, read_sound
from export_model.errors import InputError
from export_model.inference.transformers import generation
from export_model.inference.transformers.loading import load_pipeline
from export_model.options import flag_of
from export_model.report import Report

_SOURCES = {
    "text-generation": "prompt",
    "automatic-speech-recognition": "audio",
    "image-to-text": "image",
}
"""For each task, the option that gives what it starts from."""


def write_text(
    folder: Path,
    report: Report,
    output: Path | None,
    provider: str | None,
    seed: int,
    given: Mapping[str, Any],
    show: Callable[[str], None],
) -> str:
    """`given` has the options that the user set. `show` gets the text, piece by piece."""
    if report.task not in _SOURCES:
        raise InputError(
            f"{folder} does not write text{f': its task is {report.task}' if report.task else ''}.",
            "Export a model that does with --task, or use export_model.load_pipeline().",
        )
    source = _SOURCES[report.task]
    takes = {source, "max_tokens", "temperature", "beams"}
    for name in given.keys() - takes - ({"raw", "system"} if source == "prompt" else set()):
        raise InputError(
            f"{flag_of(name)} does not apply to {report.task}.", f"Start from --{source}."
        )
    if not str(given.get(source, "")).strip():
        raise InputError(f"{report.task} needs something to start from.", f"Add --{source}.")
    picture = read_image(given[source]) if source == "image" else None
    sound = read_sound(given[source]) if source == "audio" else None
    pipeline = load_pipeline(folder, provider, None, None)
    rule = report.axis_rules.get("sequence", {})
    settings = generation.Settings(
        seed, rule.get("limit"), **{name: x for name, x in given.items() if name != source}
    )
    if sound is not None:
        text = generation.transcribe(pipeline, *sound, settings, show)
    elif picture is not None:
        text = generation.describe(pipeline, picture, settings, show)
    else:
        text = generation.answer(pipeline, given[source], settings, show)
    if output is not None:
        with replacing(output) as partial:
            partial.write_text(text + "\n", encoding="utf-8")
    return text
