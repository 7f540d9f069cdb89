"""The files that go beside a transformers model's graph, so that the folder can be shipped."""

from __future__ import annotations

import copy
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from export_model.folder.layout import portable_json
from export_model.graph.decoder import updates_in_place
from export_model.kinds import PAST, PRESENT
from export_model.models.hub import read_json
from export_model.pipelines.transformers_backend import PROCESSOR_FILES
from export_model.samples.arrays import Arrays

_TEMPLATES = ("chat_template.json", "chat_template.jinja", "config_sentence_transformers.json")


def preprocessing_files(source: Path, tokenizer: Any) -> dict[str, str | bytes]:
    """The tokenizer is saved anew, which gives even an old checkpoint a tokenizer.json."""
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
    return files


def generation_config(model: Any) -> str:
    settings = copy.deepcopy(model.generation_config)
    settings.use_cache, settings.cache_implementation = True, None  # the graph has one kind
    return portable_json(settings.to_json_string())


def genai_settings(model: Any, example: Arrays, most_tokens: int | None) -> dict[str, Any] | None:
    """What onnxruntime-genai needs. None if the layers' caches differ, which it cannot describe."""
    shapes = [(x.shape[1], x.shape[3]) for name, x in example.items() if name.startswith(PAST)]
    if len(set(shapes)) > 1:
        return None
    config, settings = model.config.get_text_config(decoder=True), model.generation_config
    ends = settings.eos_token_id if settings.eos_token_id is not None else config.vocab_size - 1
    first_end = ends[0] if isinstance(ends, list) else ends
    length = most_tokens or 4096

    def cache_names(word: str, prefix: str) -> Mapping[str, str]:
        return {f"{word}_{part}_names": f"{prefix}.%d.{part}" for part in ("key", "value")}

    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_hidden_layers": len(shapes) // 2,
        "num_key_value_heads": shapes[0][0],
        "head_size": shapes[0][1],
        "inputs": {
            **{name: name for name in example if not name.startswith(PAST)},
            **cache_names("past", PAST),
        },
        "outputs": {"logits": "logits", **cache_names("present", PRESENT)},
    }
    chosen = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
    search = {name: x for name in chosen if (x := getattr(settings, name)) is not None}
    described = {
        "type": "decoder",
        "vocab_size": config.vocab_size,
        "context_length": length,
        "bos_token_id": first_end if settings.bos_token_id is None else settings.bos_token_id,
        "eos_token_id": ends,
        "pad_token_id": first_end if settings.pad_token_id is None else settings.pad_token_id,
        "decoder": decoder,
    }
    return {"model": described, "search": search | {"max_length": length}}


def genai_config(settings: dict[str, Any], final: ir.Model) -> dict[str, str]:
    search = settings["search"] | {"past_present_share_buffer": updates_in_place(final)}
    return {"genai_config.json": json.dumps(settings | {"search": search}, indent=2) + "\n"}
