"""Reading a sentence-transformers checkpoint: its modules, and the files that describe them."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import PreTrainedModel

from export_model.errors import InputError, first_line
from export_model.exporters.spec import LazyModule, Tensors
from export_model.folder.layout import REFERENCES
from export_model.inference.transformers.sentence_preprocessor import SentencePreprocessor
from export_model.models.checkpoint import Checkpoint
from export_model.models.checkpoints import unused_weights, weight_files
from export_model.models.checkpoints.hub import read_json
from export_model.models.family import Family
from export_model.models.transformers import preprocessing
from export_model.models.transformers import sentence_modules as modules
from export_model.models.transformers.sentence_modules import POOLING_MODES, SENTENCE, TOKENS
from export_model.report.notes import add_note
from export_model.runtime.text.sentence_config import (
    MODEL_SETTINGS,
    MODULES,
    TRANSFORMER_SETTINGS,
    SentenceConfig,
)

_REMEDY = "Download it again."
_LOADING_ONLY = {"dtype", "torch_dtype", "attn_implementation", "use_cache", "add_pooling_layer"}
"""Arguments of `from_pretrained` that leave the token embeddings as they are."""


def unsupported(checkpoint: Checkpoint, reason: str) -> InputError:
    return InputError(
        f"The embeddings of {checkpoint.repository.name} cannot be made to equal "
        f"sentence-transformers' own: {reason}.",
        "Wrap the SentenceTransformer in FILE.py:FACTORY. For its transformer alone, export a copy "
        f"of the folder without {MODULES}.",
    )


def is_sentence_model(checkpoint: Checkpoint) -> bool:
    return bool(_modules(checkpoint)) and SentenceConfig(checkpoint.folder).has_head


def _modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Return each module's class name and subfolder, and refuse those that are unsafe."""
    listed = SentenceConfig(checkpoint.folder).modules
    for kind, subdir in listed:
        if not kind.startswith("sentence_transformers."):
            raise unsupported(
                checkpoint, f"its module {kind} is remote code, which cannot be exported"
            )
        if not re.fullmatch(r"(\w[\w.-]*)?", subdir) or subdir == REFERENCES:
            raise unsupported(checkpoint, f"a module cannot be kept in the folder '{subdir}'")
    return [(kind.rpartition(".")[2], subdir) for kind, subdir in listed]


def with_sentence_embedding(family: Family) -> Family:
    """Add the checkpoint's pooling and later modules to its transformer's family."""
    head = _load_head(family.checkpoint)

    def load() -> PreTrainedModel:
        model = family.module.get()
        family.module.release()
        model.sentence_head = head
        return model

    def call(model: PreTrainedModel, inputs: Tensors) -> Tensors:
        outputs = family.call(model, inputs)
        states = next(iter(outputs.values()))
        mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
        return outputs | {SENTENCE: model.sentence_head(states, mask)}

    return dataclasses.replace(family, module=LazyModule(load), call=call, variant=repr(head))


def _load_head(checkpoint: Checkpoint) -> modules.SentenceHead:
    first, *others = _modules(checkpoint)
    if first != ("Transformer", ""):
        raise unsupported(checkpoint, f"it starts with the {first[0]} in '{first[1]}'")
    settings = SentencePreprocessor(checkpoint.folder)
    _refuse_other_settings(checkpoint, settings)
    layers, features = list[torch.nn.Module](), {TOKENS}
    for kind, subdir in others:
        if kind == "Pooling":
            layers.append(_pooling(checkpoint, subdir, settings))
            features.add(SENTENCE)
        elif kind != "Dropout":
            step = _on_feature(checkpoint, kind, subdir)
            if step.source in features:
                layers.append(step)
                features.add(step.target)
            elif kind != "Normalize":  # which skips a feature that is not there
                raise unsupported(
                    checkpoint, f"{subdir} reads '{step.source}', which nothing gives"
                )
    if not any(isinstance(layer, modules.Pooling) for layer in layers):
        raise unsupported(checkpoint, "it has no pooling")
    return modules.SentenceHead(layers, settings.model_config.get("truncate_dim")).eval()


def _refuse_other_settings(checkpoint: Checkpoint, settings: SentenceConfig) -> None:
    """Refuse settings that would pool anything but the last hidden state of the config's model."""
    saved = settings.transformer_config
    required = {"transformer_task": "feature-extraction", "module_output_name": TOKENS}
    for name, value in (required | {"tokenizer_name_or_path": None}).items():
        if saved.get(name, value) != value:
            raise unsupported(checkpoint, f"its {name} is '{saved[name]}'")
    if (kind := settings.model_config.get("model_type")) not in (None, "SentenceTransformer"):
        raise unsupported(checkpoint, f"it is a {kind}")
    for name, entry in saved.get("modality_config", {}).items():
        method, output = entry.get("method"), entry.get("method_output_name")
        if name not in ("text", "message"):
            raise unsupported(checkpoint, f"it takes '{name}' as well as text")
        if method != "forward" or output not in ("last_hidden_state", ["last_hidden_state"]):
            raise unsupported(checkpoint, f"it pools the {output} of {method}()")
    for part in ("model", "config"):
        if names := settings.arguments(f"{part}_kwargs", f"{part}_args").keys() - _LOADING_ONLY:
            raise unsupported(checkpoint, f"it loads its {part} with another '{min(names)}'")


def _config(checkpoint: Checkpoint, subdir: str, *required: str) -> dict[str, Any]:
    path = checkpoint.folder / subdir / "config.json"
    if not subdir or not path.is_file():
        raise InputError(f"There is no {subdir}/config.json in {checkpoint.folder}.", _REMEDY)
    config = read_json(path)
    if missing := set(required) - config.keys():
        raise InputError(f"{path} has no '{min(missing)}'.", _REMEDY)
    return config


def _pooling(
    checkpoint: Checkpoint, subdir: str, settings: SentencePreprocessor
) -> modules.Pooling:
    config = _config(checkpoint, subdir)
    flagged = [
        mode for mode, (flag, _) in POOLING_MODES.items() if config.get(f"pooling_mode_{flag}")
    ]
    saved = config.get("pooling_mode") or flagged or "mean"
    modes = [saved] if isinstance(saved, str) else list(saved)
    if not set(modes) <= POOLING_MODES.keys():
        raise unsupported(checkpoint, f"its pooling, {modes}, is unknown")
    if config.get("include_prompt", True) or not settings.prompt():
        return modules.Pooling(modes, 0)
    if preprocessing.saved_tokenizer(checkpoint.folder) is None:
        raise unsupported(checkpoint, "it has no tokenizer to count its prompt's tokens")
    return modules.Pooling(modes, settings.prompt_length(settings.tokenizer(), settings.prompt()))


def _on_feature(checkpoint: Checkpoint, kind: str, subdir: str) -> modules.OnFeature:
    layer: torch.nn.Module
    if kind == "Normalize":
        has_config = subdir and (checkpoint.folder / subdir / "config.json").is_file()
        config, layer = _config(checkpoint, subdir) if has_config else {}, modules.Normalize()
    elif kind == "LayerNorm":
        config = _config(checkpoint, subdir, "dimension")
        layer = torch.nn.LayerNorm(config["dimension"])
        _load_weights(checkpoint, subdir, torch.nn.ModuleDict({"norm": layer}))
    elif kind == "Dense":
        config = _config(checkpoint, subdir, "in_features", "out_features")
        name = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(torch.nn, name.rpartition(".")[2], None)
        if not (name.startswith("torch.nn.") and isinstance(activation, type)):
            raise unsupported(
                checkpoint, f"{name} in {subdir} is remote code, which cannot be exported"
            )
        sizes = config["in_features"], config["out_features"]
        linear = torch.nn.Linear(*sizes, config.get("bias", True))
        layer = modules.Dense(linear, activation(), bool(config.get("use_residual")))
        _load_weights(checkpoint, subdir, layer)
    else:
        raise unsupported(checkpoint, f"its {kind} module is not supported")
    source = config.get("module_input_name") or SENTENCE
    return modules.OnFeature(layer, source, config.get("module_output_name") or source)


def _weights_file(checkpoint: Checkpoint, subdir: str) -> Path | None:
    found = (checkpoint.fetch(f"{subdir}/{name}") for name in weight_files.TRANSFORMERS_FILES)
    return next(filter(None, found), None)


def _load_weights(checkpoint: Checkpoint, subdir: str, layer: torch.nn.Module) -> None:
    path = _weights_file(checkpoint, subdir)
    if path is None:
        raise InputError(f"{subdir} of {checkpoint.name} has no weights.", _REMEDY)
    tensors = weight_files.read_tensors(path)
    saved = weight_files.type_names(tensors)
    unused_weights.refuse_quantized_tensors(f"{subdir}/{path.name}", saved)
    unused_weights.refuse_integer_parameters(f"{subdir}/{path.name}", saved, layer)
    try:
        layer.load_state_dict(tensors)
    except RuntimeError as error:
        how = first_line(RuntimeError(str(error).partition("\n")[2]))
        raise InputError(f"{path} does not match its config: {how}", _REMEDY) from error


def module_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the files from which sentence-transformers builds the same model around the export."""
    names = [MODULES, MODEL_SETTINGS, *TRANSFORMER_SETTINGS]
    files = {}
    for kind, subdir in _modules(checkpoint):
        if not subdir:
            continue
        names.append(f"{subdir}/config.json")
        if kind not in ("Pooling", "Normalize") and (path := _weights_file(checkpoint, subdir)):
            saved = weight_files.read_tensors(path)
            tensors = {name: x.clone().contiguous() for name, x in saved.items()}
            files[f"{subdir}/model.safetensors"] = safetensors.torch.save(tensors, {"format": "pt"})
    paths = {name: checkpoint.folder / name for name in names}
    return files | {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def note_prompt(settings: SentenceConfig) -> None:
    """Add a note on what load_pipeline does to a text, and the saved tokenizer alone does not."""
    prompt, start = settings.prompt(), "If you tokenize without load_pipeline,"
    if settings.uses_chat_template:
        system = f", after the system message '{prompt}'" if prompt else ""
        add_note(f"{start} send each text through the chat template as a user's message{system}.")
    elif prompt:
        add_note(f"{start} start each text with '{prompt}'.")
