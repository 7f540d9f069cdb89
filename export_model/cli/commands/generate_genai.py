"""`generate` on a decoder-only export, where PyTorch or transformers is not installed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from export_model.cli.commands.run import replacing
from export_model.errors import InputError
from export_model.options import flag_of
from export_model.report import Report
from export_model.runtime.text.export import TextExport
from export_model.runtime.text.generator import GenaiGenerator

_ACCEPTED = {"max_tokens", "temperature", "beams", "raw", "system"}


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
    settings = {name: value for name, value in options.items() if name != "prompt"}
    if unknown := settings.keys() - _ACCEPTED:
        cause = f"{flag_of(min(unknown))} does not apply to {report.task}."
        raise InputError(cause, "Start from --prompt.")
    if not options.get("prompt", "").strip():
        raise InputError(f"{report.task} needs something to start from.", "Add --prompt.")
    generator = GenaiGenerator(TextExport.at(folder), provider, seed, **settings)
    text = generator.complete(options["prompt"], show)
    if output is not None:
        with replacing(output) as partial:
            partial.write_text(text + "\n", encoding="utf-8")
    return {"text": text, "engine": "onnxruntime-genai"}
