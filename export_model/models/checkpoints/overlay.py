"""A folder with a model's configs, tokenizer and processor as they are after loading.

An adapter may bring its own tokenizer and head, and a dequantized model has no quantization config.
With one folder that has all of that, nothing else needs to know where each file came from.
"""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from export_model.models.checkpoints.hub import SMALL_FILES
from export_model.models.checkpoints.unused_weights import QUANTIZATION_FILES

_PATTERNS = (*SMALL_FILES, "*.py", "*/config.json", "additional_chat_templates/*.jinja")
_LEFT_OUT = ("adapter_config.json", *QUANTIZATION_FILES)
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
        for path in _matching(folder, _PATTERNS):
            if path.name not in _LEFT_OUT:
                copy = overlay / path.relative_to(folder)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)


def _matching(folder: Path, patterns: Sequence[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
