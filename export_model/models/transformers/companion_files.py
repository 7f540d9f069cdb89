"""The files that are saved beside a transformers graph: its tokenizer, processor and configs."""

from __future__ import annotations

import copy
import json
import tempfile
from pathlib import Path

import onnx_ir as ir
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from export_model.exporters.spec import CaptureSpec
from export_model.folder.layout import portable_json
from export_model.graph.decoder import has_group_query_attention
from export_model.inference.transformers.decoder_step import POSITION_RULE_KEY
from export_model.inference.transformers.loading import PROCESSOR_FILES
from export_model.inference.transformers.sentence_preprocessor import SentencePreprocessor
from export_model.models.checkpoints.hub import read_json
from export_model.models.checkpoints.own_code import remote_code_files
from export_model.models.transformers import (
    decoder,
    genai,
    preprocessing,
    sentence,
    tokenizer_parity,
)
from export_model.models.transformers.selection import Selection
from export_model.providers.provider import Provider
from export_model.report.notes import add_note

_TEMPLATES = ("chat_template.json", "chat_template.jinja")


def add_to(spec: CaptureSpec, selection: Selection, provider: Provider) -> None:
    """Add all that makes the folder usable on its own to the spec of the top-level graph."""
    checkpoint, model, genai_config = selection.family.checkpoint, spec.module.get(), None
    tokenizer, is_edited = preprocessing.saved_tokenizer(checkpoint.folder), False
    if tokenizer is None and "input_ids" in spec.example:
        add_note("The checkpoint has no tokenizer, so the folder has none. Copy yours in.")
    if tokenizer is not None and selection.is_sentence_model:
        settings = SentencePreprocessor(checkpoint.folder)
        tokenizer = settings.tokenizer()
        is_edited = bool(settings.transformer_config.get("do_lower_case"))
        sentence.note_prompt(settings)
    spec.files |= _processor_files(checkpoint.folder) | checkpoint.license_files()
    if checkpoint.has_remote_code:
        spec.files |= remote_code_files(checkpoint.folder)
        add_note(
            "The folder has a copy of the checkpoint's code. The graph needs none of it, but "
            "generate and load_pipeline do, and so need --trust-remote-code again."
        )
    if tokenizer is not None:
        is_decoder_only = selection.generates_text and selection.encoder is None
        spec.files |= tokenizer_files(tokenizer, is_edited, is_decoder_only)
    if selection.is_sentence_model or selection.task == "text-classification":
        spec.files |= sentence.module_files(checkpoint)
    if selection.generates_text:
        config = copy.deepcopy(model.generation_config)
        config.use_cache, config.cache_implementation = True, None  # the graph has only one kind
        spec.files["generation_config.json"] = portable_json(config.to_json_string())
    if selection.generates_text and selection.encoder is None:
        _add_settings(spec, {**selection.settings, **_position_rule(spec, model)})
        if not selection.before_decoder:  # such a config waits for all the graphs
            genai_config = genai.config_for(model, tokenizer, spec.example)

    def graph_files(final: ir.Model) -> dict[str, str]:
        if has_group_query_attention(final):
            add_note(
                "Run this graph with onnxruntime 1.32 or later, also under onnxruntime-genai. An "
                "earlier release may refuse its GroupQueryAttention."
            )
        return {genai.FILE: genai.to_json(genai_config, final, provider)} if genai_config else {}

    spec.graph_files = graph_files


def _processor_files(folder: Path) -> dict[str, str | bytes]:
    paths = filter(Path.is_file, map(folder.joinpath, (*PROCESSOR_FILES, *_TEMPLATES)))
    return {
        path.name: portable_json(read_json(path)) if path.suffix == ".json" else path.read_bytes()
        for path in paths
    }


def tokenizer_files(
    tokenizer: PreTrainedTokenizerBase, is_edited: bool, decodes: bool
) -> dict[str, str | bytes]:
    """Save the tokenizer again, which gives even an old checkpoint a tokenizer.json.

    One that `is_edited` is saved under the generic class, since a model's own class would build
    its normalizer again on loading. `decodes` says whether the runtime turns tokens into text.
    """
    files: dict[str, str | bytes] = {}
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        tokenizer_parity.record(tokenizer, Path(scratch), decodes)
        for path in filter(Path.is_file, Path(scratch).rglob("*")):
            name, data = path.relative_to(scratch).as_posix(), path.read_bytes()
            files[name] = portable_json(data) if name == "tokenizer_config.json" else data
    if tokenizer.is_fast and (is_edited or type(tokenizer).__name__ in genai.UNKNOWN_TOKENIZERS):
        generic = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": tokenizer.model_input_names,
        }
        config = json.loads(files["tokenizer_config.json"])
        files["tokenizer_config.json"] = portable_json(config | generic)
    return files


def _position_rule(spec: CaptureSpec, model: PreTrainedModel) -> dict[str, str]:
    has_positions = {"position_ids", "attention_mask"} <= spec.example.keys()
    rule = decoder.position_rule(model) if has_positions else "index"
    return {} if rule == "index" else {POSITION_RULE_KEY: rule}


def _add_settings(spec: CaptureSpec, settings: dict[str, object]) -> None:
    if settings:
        spec.files["config.json"] = portable_json(json.loads(spec.files["config.json"]) | settings)
