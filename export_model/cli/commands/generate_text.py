"""`generate`, on an export that generates text."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from export_model.cli.commands.run import replacing
from export_model.data.media import read_image, read_sound
from export_model.errors import InputError
from export_model.inference.transformers.generation import TextGenerator
from export_model.inference.transformers.loading import load_pipeline
from export_model.options import flag_of
from export_model.report import Report

_INPUT_OPTIONS = {
    "text-generation": "prompt",
    "automatic-speech-recognition": "audio",
    "image-to-text": "image",
}
"""For each task, the option that gives its input."""


def generate_text(
    folder: Path,
    report: Report,
    output: Path | None,
    provider: str | None,
    seed: int,
    options: Mapping[str, Any],
    show: Callable[[str], None],
) -> dict[str, object]:
    """Generate one text with the user's `options`, and stream it to `show`. Returns its JSON."""
    if report.task not in _INPUT_OPTIONS:
        its_task = f": its task is {report.task}" if report.task else ""
        raise InputError(
            f"{folder} does not generate text{its_task}.",
            "Export a model that does with --task, or use export_model.load_pipeline().",
        )
    source = _INPUT_OPTIONS[report.task]
    settings = {name: value for name, value in options.items() if name != source}
    trust_remote_code = settings.pop("trust_remote_code", False)
    accepted = {"max_tokens", "temperature", "beams"}
    if source == "prompt":
        accepted |= {"raw", "system"}
    if source == "audio":
        accepted |= {"language", "translate", "timestamps"}
    if unknown := settings.keys() - accepted:
        raise InputError(
            f"{flag_of(min(unknown))} does not apply to {report.task}.", f"Start from --{source}."
        )
    if not str(options.get(source, "")).strip():
        raise InputError(f"{report.task} needs something to start from.", f"Add --{source}.")
    image = read_image(options[source]) if source == "image" else None
    audio = read_sound(options[source]) if source == "audio" else None
    pipeline = load_pipeline(folder, provider, None, None, trust_remote_code)
    context_length = report.axis_rules.get("sequence", {}).get("limit")
    generator = TextGenerator(pipeline, show, seed, context_length, **settings)
    if audio is not None:
        text = generator.transcribe(*audio)
    else:
        text = generator.complete(options[source]) if image is None else generator.caption(image)
    if output is not None:
        with replacing(output) as partial:
            partial.write_text(text + "\n", encoding="utf-8")
    if generator.segments is None:
        return {"text": text}
    return {"text": text, "segments": [segment._asdict() for segment in generator.segments]}
