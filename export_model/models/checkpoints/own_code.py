"""Finding the code that a checkpoint has of its own, and refusing it unless it is trusted."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from export_model.errors import InputError
from export_model.models.checkpoints.hub import CUSTOM_GENERATE, read_json


def _with_parts(config: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """A processor's config holds that of each of its parts, which may have code of its own."""
    parts = config.values() if name == "processor_config.json" else ()
    return [config, *(part for part in parts if isinstance(part, dict))]


def _code_references(folder: Path) -> list[tuple[str, object]]:
    """Return each setting that names remote code, after a description of where it is."""
    parts = ("", "tokenizer_", "preprocessor_", "processor_", "video_preprocessor_")
    paths = filter(Path.is_file, (folder / f"{part}config.json" for part in parts))
    return [
        (f"{key} in {path.name}", value)
        for path in paths
        for settings in _with_parts(read_json(path), path.name)
        for key in ("auto_map", "custom_pipelines")
        if (value := settings.get(key))
    ]


def remote_code_in(folder: Path) -> str | None:
    """Say what shows that a checkpoint has code of its own, or return None."""
    generating = CUSTOM_GENERATE if (folder / CUSTOM_GENERATE).is_file() else None
    return next((where for where, _ in _code_references(folder)), generating)


def remote_code_files(folder: Path) -> dict[str, bytes]:
    """Return the modules that the configs name, and those that they import. No other is needed."""
    from transformers.dynamic_module_utils import get_relative_import_files

    names = re.findall(r'"([\w-]+)\.\w+"', json.dumps(_code_references(folder)))
    named = list(filter(Path.is_file, (folder / f"{name}.py" for name in names)))
    imported = (Path(file) for path in named for file in get_relative_import_files(path))
    return {path.name: path.read_bytes() for path in (*named, *imported)}


def refuse_remote_code(who: str, folder: Path, can_be_trusted: bool = False) -> None:
    """Refuse a checkpoint with remote code, which a library would replace with its own."""
    evidence = remote_code_in(folder)
    if evidence is None:
        return
    run = (
        "If you trust that code, add --trust-remote-code"
        if can_be_trusted
        else "Load the model yourself, in FILE.py:FACTORY"
    )
    raise InputError(
        f"{who} has code of its own ({evidence}). That is not run unasked, and the library's own "
        "code may compute something else.",
        f"{run}. If you know that the library's code is the same, export a copy of the folder "
        f"without {evidence.partition(' ')[0]}.",
    )
