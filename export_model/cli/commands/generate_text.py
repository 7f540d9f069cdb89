"""`generate`, on an export that generates text. With onnxruntime-genai it imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from export_model.cli.output_file import replacing
from export_model.errors import InputError
from export_model.options import flag_of
from export_model.report import Report
from export_model.tasks import IMAGE_TEXT_TO_TEXT, IMAGE_TO_TEXT, TEXT_GENERATION

_COMMON_OPTIONS = ("max_tokens", "temperature", "beams", "trust_remote_code")
_OPTIONS = {
    TEXT_GENERATION: ("prompt", "raw", "system"),
    "automatic-speech-recognition": ("audio", "language", "translate", "timestamps"),
    IMAGE_TO_TEXT: ("image",),
    IMAGE_TEXT_TO_TEXT: ("prompt", "image", "raw", "system"),
}
"""For each task, its further options. It needs the first."""
_NOT_FOR_THE_GENERATOR = ("prompt", "image", "audio", "trust_remote_code")


def generate_text(
    folder: Path,
    report: Report,
    output: Path | None,
    provider: str | None,
    seed: int,
    options: Mapping[str, Any],
    show: Callable[[str], None],
    uses_genai: bool,
) -> dict[str, object]:
    """Generate one text with the user's `options`, and stream it to `show`. Returns its JSON."""
    _check_options(folder, report.task, options)
    settings = {
        name: value for name, value in options.items() if name not in _NOT_FOR_THE_GENERATOR
    }
    result: dict[str, object]
    if uses_genai:
        from export_model.runtime.text.export import TextExport
        from export_model.runtime.text.generator import GenaiGenerator

        generator = GenaiGenerator(TextExport.at(folder), provider, seed, **settings)
        text = generator.complete(options["prompt"], show)
        result = {"text": text, "engine": "onnxruntime-genai"}
    else:
        result = _with_transformers(folder, report, provider, seed, options, settings, show)
    if output is not None:
        with replacing(output) as partial:
            partial.write_text(f"{result['text']}\n", encoding="utf-8")
    return result


def _check_options(folder: Path, task: str | None, options: Mapping[str, Any]) -> None:
    if task not in _OPTIONS:
        its_task = f": its task is {task}" if task else ""
        raise InputError(
            f"{folder} does not generate text{its_task}.",
            "Export a model that does with --task, or use export_model.load_pipeline().",
        )
    needed = _OPTIONS[task][0]
    if unknown := options.keys() - {*_OPTIONS[task], *_COMMON_OPTIONS}:
        cause = f"{flag_of(min(unknown))} does not apply to {task}."
        raise InputError(cause, f"Start from --{needed}.")
    if not str(options.get(needed, "")).strip():
        raise InputError(f"{task} needs something to start from.", f"Add --{needed}.")


def _with_transformers(
    folder: Path,
    report: Report,
    provider: str | None,
    seed: int,
    options: Mapping[str, Any],
    settings: Mapping[str, Any],
    show: Callable[[str], None],
) -> dict[str, object]:
    from export_model.data.media import read_image, read_sound
    from export_model.inference.transformers.generation import TextGenerator
    from export_model.inference.transformers.loading import load_pipeline

    paths = [options["image"]] if report.task == IMAGE_TO_TEXT else options.get("image", ())
    images = list(map(read_image, paths))
    audio = read_sound(options["audio"]) if "audio" in options else None
    pipeline = load_pipeline(folder, provider, None, None, "trust_remote_code" in options)
    generator = TextGenerator(pipeline, show, seed, report.context_length, **settings)
    if audio is not None:
        text = generator.transcribe(*audio)
    elif report.task == IMAGE_TO_TEXT:
        text = generator.caption(*images)
    elif report.task == IMAGE_TEXT_TO_TEXT:
        text = generator.answer(options["prompt"], images)
    else:
        text = generator.complete(options["prompt"])
    if generator.segments is None:
        return {"text": text}
    return {"text": text, "segments": [segment._asdict() for segment in generator.segments]}
