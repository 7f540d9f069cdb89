"""Refusing a checkpoint with remote code, which a library would replace with its own."""

from __future__ import annotations

from pathlib import Path

from export_model.errors import InputError
from export_model.models.checkpoints.hub import CUSTOM_GENERATE, read_json

_CONFIGS = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def _error(who: str, evidence: str, marker: str) -> InputError:
    return InputError(
        f"{who} has code of its own ({evidence}). Remote code is never run, and the library's own "
        "code may compute something else.",
        "Load the model yourself, in FILE.py:FACTORY. If you know that the library's code is the "
        f"same, export a copy of the folder without {marker}.",
    )


def refuse_remote_code(who: str, folder: Path) -> None:
    for path in filter(Path.is_file, map(folder.joinpath, _CONFIGS)):
        key = next(filter(read_json(path).get, ("auto_map", "custom_pipelines")), None)
        if key is not None:
            raise _error(who, f"{key} in {path.name}", f'"{key}"')
    if (folder / CUSTOM_GENERATE).is_file():
        raise _error(who, CUSTOM_GENERATE, "that file")
