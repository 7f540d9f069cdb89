"""The files that go beside a transformers model's graph, so that the folder can be shipped."""

from __future__ import annotations

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

from export_model.folder.layout import portable_json
from export_model.inference.transformers.loading import PROCESSOR_FILES
from export_model.models.checkpoints.hub import read_json

_TEMPLATES = ("chat_template.json", "chat_template.jinja")


def preprocessing_files(source: Path, tokenizer: Any, is_edited: bool) -> dict[str, str | bytes]:
    """The tokenizer is saved anew, which gives even an old checkpoint a tokenizer.json.

    One that `is_edited` is saved under the generic class, since a model's own class would build
    its normalizer again on loading.
    """
    files: dict[str, str | bytes] = {}
    for path in filter(Path.is_file, map(source.joinpath, (*PROCESSOR_FILES, *_TEMPLATES))):
        is_json = path.suffix == ".json"
        files[path.name] = (
            portable_json(json.dumps(read_json(path))) if is_json else path.read_bytes()
        )
    if tokenizer is not None:
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer.save_pretrained(scratch)
            for path in filter(Path.is_file, Path(scratch).rglob("*")):
                name, data = path.relative_to(scratch).as_posix(), path.read_bytes()
                files[name] = portable_json(data) if name == "tokenizer_config.json" else data
        if is_edited and tokenizer.is_fast:
            generic = {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "model_input_names": tokenizer.model_input_names,
                "padding_side": tokenizer.padding_side,
            }
            config = json.loads(files["tokenizer_config.json"]) | generic
            files["tokenizer_config.json"] = portable_json(json.dumps(config))
    return files


def generation_config(model: Any) -> str:
    settings = copy.deepcopy(model.generation_config)
    settings.use_cache, settings.cache_implementation = True, None  # the graph has one kind
    return portable_json(settings.to_json_string())
