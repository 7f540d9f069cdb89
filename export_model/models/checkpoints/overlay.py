"""A folder with a model's configs, tokenizer and processor as they are after loading.

An adapter may bring its own tokenizer and head, and a dequantized model has no quantization config.
With one folder that has all of that, nothing else needs to know where each file came from.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from export_model.folder.layout import read_config
from export_model.models.checkpoints.hub import SMALL_FILES, read_json
from export_model.models.checkpoints.unused_weights import QUANTIZATION_FILES

_PATTERNS = (*SMALL_FILES, "*.py", "*/config.json", "additional_chat_templates/*.jinja")
_LEFT_OUT = ("adapter_config.json", *QUANTIZATION_FILES)
_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.spm", "*.tiktoken", "*.tokenizer")
_TOKENIZER = (
    *(*_VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)


def copy_small_files(folders: Sequence[Path], overlay: Path) -> None:
    """Copy each folder's files over those before it. A tokenizer is replaced as a whole."""
    for folder in folders:
        if _matching(folder, _VOCABULARIES):
            for path in _matching(overlay, _TOKENIZER):
                path.unlink()
        if _matching(folder, _PROCESSOR):
            _remove_outdated_settings(folder, overlay)
        for path in _matching(folder, _PATTERNS):
            if path.name not in _LEFT_OUT:
                copy = overlay / path.relative_to(folder)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)


def with_padding_token(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Give a classifier its tokenizer's padding token, as training must have. peft saves none."""
    token = read_config(folder / "tokenizer_config.json").get("pad_token")
    added = read_config(folder / "tokenizer.json").get("added_tokens", [])
    ids = [each["id"] for each in added if each["content"] == token]
    is_missing = config.get("pad_token_id") is None and "text_config" not in config
    return config | {"pad_token_id": ids[0]} if ids and is_missing else config


def _remove_outdated_settings(folder: Path, overlay: Path) -> None:
    """Remove what a folder's processor has under another name, and transformers would prefer."""
    if (folder / "chat_template.jinja").is_file():
        (overlay / "chat_template.json").unlink(missing_ok=True)
    separate, joint = (folder / _PROCESSOR[0], overlay / _PROCESSOR[1])
    if separate.is_file() and joint.is_file():
        parts = ("image_processor", "feature_extractor", "audio_processor")
        settings = {key: x for key, x in read_json(joint).items() if key not in parts}
        joint.write_text(json.dumps(settings), "utf-8")


def _matching(folder: Path, patterns: Sequence[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
