"""The configs and the tokenizer, in a form that transformers.js and transformers 4 and 5 read."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from export_model.errors import needing_all_packages
from export_model.folder.layout import portable_json
from export_model.hub import hybrids, sentence_transformers
from export_model.hub.exports import CONFIG, Export, shared_files
from export_model.hub.transformers_js_names import PROCESSORS
from export_model.runtime.text import tokenizer
from export_model.tasks import TASKS

_PROCESSOR, _MULTIMODAL_PROCESSOR = "preprocessor_config.json", "processor_config.json"
_STRATEGY, _FURTHER_TOKENS = "vision_feature_select_strategy", "num_additional_image_tokens"
_MULTIMODAL_SETTINGS = ("image_token", "image_seq_length", "patch_size", _FURTHER_TOKENS)
_GENERIC_TOKENIZER = "PreTrainedTokenizerFast"


def root_files(exports: Sequence[Export]) -> dict[str, bytes]:
    """Return the files that all precisions share, by name. The first export is the default."""
    first = exports[0]
    files = {name: (x.folder / name).read_bytes() for x in exports for name in shared_files(x)}
    settings = {
        # In a browser the default would be q8, whether or not there is such a file.
        "dtype": first.dtype,
        "use_external_data_format": {name: 1 for x in exports for name in x.graph_files},
    }
    config = hybrids.with_older_layer_types(first.config)
    edited = {CONFIG: config | {"transformers.js_config": settings}}
    if tokenizer.CONFIG in files:
        edited[tokenizer.CONFIG] = tokenizer_config(first)
    if TASKS[first.task].takes != "text":
        edited[_PROCESSOR] = processor_config(first)
    if first.has_vision:
        _describe_multimodal_processor(first, edited, files)
    edited |= sentence_transformers.version_5_configs(first)
    return files | {name: portable_json(json.dumps(x)).encode() for name, x in edited.items()}


def processor_config(export: Export) -> dict[str, Any]:
    """Return every setting of the processor. transformers.js has other defaults, or none."""
    with needing_all_packages():
        from export_model.inference.transformers.processor_settings import processor_settings

    settings = processor_settings(export.folder, TASKS[export.task].takes)
    name, known = settings.get("image_processor_type", ""), PROCESSORS.split()
    older_name = name.replace("ImageProcessor", "FeatureExtractor")
    if name not in known and older_name in known:  # transformers reads that name too
        del settings["image_processor_type"]
        settings["feature_extractor_type"] = older_name
    return settings


def _describe_multimodal_processor(
    export: Export, configs: dict[str, dict[str, Any]], files: dict[str, bytes]
) -> None:
    """Put the processor's class, template and settings where transformers.js looks for them."""
    with needing_all_packages():
        from export_model.inference.transformers.multimodal_processor import load_processor

    processor = load_processor(export.folder)
    configs[_PROCESSOR]["processor_class"] = type(processor).__name__
    if isinstance(processor.chat_template, str):
        configs[tokenizer.CONFIG]["chat_template"] = processor.chat_template
        files[tokenizer.TEMPLATE] = processor.chat_template.encode()
    settings = {x: getattr(processor, x) for x in _MULTIMODAL_SETTINGS if hasattr(processor, x)}
    if getattr(processor, _STRATEGY, None) == "default":
        # That drops an image's first token, which transformers.js would count. This counts alike.
        settings |= {_STRATEGY: "full", _FURTHER_TOKENS: settings[_FURTHER_TOKENS] - 1}
    if export.model_type in ("llava", "gemma3"):
        configs[_MULTIMODAL_PROCESSOR] = export.read_json(_MULTIMODAL_PROCESSOR) | settings


def tokenizer_config(export: Export) -> dict[str, Any]:
    """Return the tokenizer's settings, with those for which a client has another default."""
    config = export.read_json(tokenizer.CONFIG)
    for key in ("is_local", "local_files_only"):
        config.pop(key, None)
    config.setdefault("clean_up_tokenization_spaces", False)  # true by default in transformers.js
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 needs the old name
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if tokenizer.TEMPLATE in export.report.files:  # transformers.js does not read that file
        config["chat_template"] = (export.folder / tokenizer.TEMPLATE).read_text("utf-8")
    is_decoder_only = TASKS[export.task].can_generate and not export.has_encoder
    if is_decoder_only:
        config |= _added_tokens(export.read_json(tokenizer.FILE).get("post_processor"))
        config.setdefault("padding_side", "left")
    # The generic class takes tokenizer.json as it is. A model's own may build parts of it again.
    if is_decoder_only or config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = _GENERIC_TOKENIZER
    if config.get("tokenizer_class") == _GENERIC_TOKENIZER:  # transformers 4 adds token types
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return config


def _added_tokens(post_processor: dict[str, Any] | None) -> dict[str, bool]:
    """Say whether special tokens surround a text. Only if so does transformers.js add them."""
    steps = (post_processor or {}).get("processors", [post_processor or {}])
    pieces = [piece for step in steps for piece in step.get("single", [])]
    is_special = ["SpecialToken" in piece for piece in pieces] or [False]
    always = any("cls" in step for step in steps)  # BERT's and RoBERTa's have no template
    return {"add_bos_token": always or is_special[0], "add_eos_token": always or is_special[-1]}
