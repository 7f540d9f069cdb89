"""The files of an export."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from export_model.errors import InputError

MODEL = "model.onnx"
WEIGHTS = "model.onnx.data"
REPORT = "report.json"
PAGE = "report.html"
GENAI_PREFIX = "genai_"
"""How the names start of the files that only onnxruntime-genai reads."""
GENAI_CONFIG = f"{GENAI_PREFIX}config.json"
PACKAGE_MANIFEST = "export_model.json"
"""Marks a hub repository that `package` wrote, which is no export."""
REFERENCES = "reference"
ENCODER = "encoder"
"""The subfolder of an encoder-decoder model's encoder."""
VISION, EMBEDDING = "vision", "embedding"
"""The subfolders of the graphs that come before a vision-language model's decoder."""


def list_files(folder: Path) -> set[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in files}


def read_config(path: Path) -> dict[str, Any]:
    """Read a JSON object. A file that does not exist counts as empty."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        cause = f"{path} does not hold a JSON object."
        raise InputError(cause, "Fix it, or download it again.") from error


def portable_json(config: str | bytes | dict[str, Any]) -> str:
    """Return a config, parsed or not, as JSON without the local path that it was loaded from."""

    def without_paths(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if not key.endswith("name_or_path")}

    text = json.dumps(config) if isinstance(config, dict) else config
    return json.dumps(json.loads(text, object_hook=without_paths), indent=2, sort_keys=True) + "\n"
