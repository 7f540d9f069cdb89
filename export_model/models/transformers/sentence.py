"""Reading a sentence-transformers checkpoint: its modules, and the files that describe them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from export_model.errors import InputError, first_line
from export_model.folder.layout import REFERENCES
from export_model.inference.transformers.sentence_texts import (
    MODEL_SETTINGS,
    MODULES,
    TRANSFORMER_SETTINGS,
    TextSettings,
)
from export_model.models.checkpoint import Checkpoint
from export_model.models.checkpoints import unused_weights
from export_model.models.checkpoints.hub import check_safetensors, read_json
from export_model.models.transformers import preprocessing
from export_model.models.transformers import sentence_modules as modules
from export_model.models.transformers.sentence_modules import SENTENCE, TOKENS

_WEIGHTS = "model.safetensors"
_AGAIN = "Download it again."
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
    """Whether it has modules beyond the transformer, which a plain cross-encoder has not."""
    return any(kind != "Transformer" for kind, _ in _steps(checkpoint))


def _steps(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each module's class and subfolder."""
    path = checkpoint.folder / MODULES
    if not path.is_file():
        return []
    try:
        steps = [(str(x["type"]), str(x["path"])) for x in json.loads(path.read_bytes())]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a list of sentence-transformers' modules.", _AGAIN
        ) from error
    for kind, place in steps:
        if not kind.startswith("sentence_transformers."):
            raise unsupported(checkpoint, f"its module {kind} is remote code, which is never run")
        if not re.fullmatch(r"(\w[\w.-]*)?", place) or place == REFERENCES:
            raise unsupported(checkpoint, f"a module cannot be kept in the folder '{place}'")
    return [(kind.rpartition(".")[2], place) for kind, place in steps]


def load_head(checkpoint: Checkpoint) -> modules.SentenceHead:
    first, *others = _steps(checkpoint)
    if first != ("Transformer", ""):
        raise unsupported(checkpoint, f"it starts with the {first[0]} in '{first[1]}'")
    settings = TextSettings(checkpoint.folder)
    _refuse_other_settings(checkpoint, settings)
    layers, features = list[torch.nn.Module](), {TOKENS}
    for kind, place in others:
        if kind == "Pooling":
            layers.append(_pooling(checkpoint, place, settings))
            features.add(SENTENCE)
        elif kind != "Dropout":
            step = _on_feature(checkpoint, kind, place)
            if step.source in features:
                layers.append(step)
                features.add(step.target)
            elif kind != "Normalize":  # that one passes over a feature that is not there
                raise unsupported(checkpoint, f"{place} reads '{step.source}', which nothing gives")
    if not any(kind == "Pooling" for kind, _ in others):
        raise unsupported(checkpoint, "it has no pooling")
    return modules.SentenceHead(layers, settings.of_model.get("truncate_dim")).eval()


def _refuse_other_settings(checkpoint: Checkpoint, settings: TextSettings) -> None:
    """The graph pools the last hidden state of the model that config.json describes."""
    stated = settings.of_transformer
    usual = {"transformer_task": "feature-extraction", "module_output_name": TOKENS}
    for name, value in (usual | {"tokenizer_name_or_path": None}).items():
        if stated.get(name, value) != value:
            raise unsupported(checkpoint, f"its {name} is '{stated[name]}'")
    if (kind := settings.of_model.get("model_type")) not in (None, "SentenceTransformer"):
        raise unsupported(checkpoint, f"it is a {kind}")
    for name, entry in stated.get("modality_config", {}).items():
        method, output = entry.get("method"), entry.get("method_output_name")
        if name not in ("text", "message"):
            raise unsupported(checkpoint, f"it takes '{name}' as well as text")
        if method != "forward" or output not in ("last_hidden_state", ["last_hidden_state"]):
            raise unsupported(checkpoint, f"it pools the {output} of {method}()")
    for part in ("model", "config"):
        for name in settings.arguments(f"{part}_kwargs", f"{part}_args").keys() - _LOADING_ONLY:
            raise unsupported(checkpoint, f"it loads its {part} with another '{name}'")


def _config(checkpoint: Checkpoint, place: str, *required: str) -> dict[str, Any]:
    path = checkpoint.folder / place / "config.json"
    if not place or not path.is_file():
        raise InputError(f"There is no {place}/config.json in {checkpoint.folder}.", _AGAIN)
    config = read_json(path)
    for name in set(required) - config.keys():
        raise InputError(f"{path} has no '{name}'.", _AGAIN)
    return config


def _pooling(checkpoint: Checkpoint, place: str, settings: TextSettings) -> modules.Pooling:
    config = _config(checkpoint, place)
    flagged = [x for x, (flag, _) in modules.POOLS.items() if config.get(f"pooling_mode_{flag}")]
    stated = config.get("pooling_mode") or flagged or "mean"
    modes = [stated] if isinstance(stated, str) else list(stated)
    if not set(modes) <= modules.POOLS.keys():
        raise unsupported(checkpoint, f"its pooling, {modes}, is unknown")
    if config.get("include_prompt", True) or not settings.prompt():
        return modules.Pooling(modes, 0)
    if preprocessing.saved_tokenizer(checkpoint.folder) is None:
        raise unsupported(checkpoint, "it has no tokenizer to count its prompt's tokens")
    return modules.Pooling(modes, settings.prompt_length(settings.tokenizer(), settings.prompt()))


def _on_feature(checkpoint: Checkpoint, kind: str, place: str) -> modules.OnFeature:
    layer: torch.nn.Module
    if kind == "Normalize":
        has_config = place and (checkpoint.folder / place / "config.json").is_file()
        config, layer = _config(checkpoint, place) if has_config else {}, modules.Normalize()
    elif kind == "LayerNorm":
        config = _config(checkpoint, place, "dimension")
        layer = torch.nn.LayerNorm(config["dimension"])
        _load(checkpoint, place, torch.nn.ModuleDict({"norm": layer}))
    elif kind == "Dense":
        config = _config(checkpoint, place, "in_features", "out_features")
        name = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(torch.nn, name.rpartition(".")[2], None)
        if not (name.startswith("torch.nn.") and isinstance(activation, type)):
            raise unsupported(checkpoint, f"{name} in {place} is remote code, which is never run")
        sizes = config["in_features"], config["out_features"]
        linear = torch.nn.Linear(*sizes, config.get("bias", True))
        layer = modules.Dense(linear, activation(), bool(config.get("use_residual")))
        _load(checkpoint, place, layer)
    else:
        raise unsupported(checkpoint, f"its {kind} module has no counterpart here")
    source = config.get("module_input_name") or SENTENCE
    return modules.OnFeature(layer, source, config.get("module_output_name") or source)


def _load(checkpoint: Checkpoint, place: str, layer: torch.nn.Module) -> None:
    path = checkpoint.folder / place / _WEIGHTS
    checkpoint.repository.fetch([path.relative_to(checkpoint.repository.root).as_posix()])
    if not path.is_file():
        raise InputError(
            f"{place} of {checkpoint.repository.name} has no {_WEIGHTS}, and pickled weights are "
            "never loaded.",
            "If you trust it, load it with SentenceTransformer, save() it, and export that folder.",
        )
    saved = check_safetensors(path)
    unused_weights.refuse_quantized_tensors(f"{place}/{_WEIGHTS}", saved)
    unused_weights.refuse_integer_parameters(f"{place}/{_WEIGHTS}", saved, layer)
    try:
        layer.load_state_dict(safetensors.torch.load_file(path))
    except RuntimeError as error:
        how = first_line(RuntimeError(str(error).partition("\n")[2]))
        raise InputError(f"{path} does not match its config: {how}", _AGAIN) from error


def module_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The files from which sentence-transformers builds the same model around the export."""
    names = [MODULES, MODEL_SETTINGS, *TRANSFORMER_SETTINGS]
    names += [
        f"{x}/{name}" for _, x in _steps(checkpoint) if x for name in ("config.json", _WEIGHTS)
    ]
    paths: dict[str, Path] = {name: checkpoint.folder / name for name in names}
    return {name: path.read_bytes() for name, path in paths.items() if path.is_file()}


def notes_on_texts(settings: TextSettings) -> list[str]:
    """What load_pipeline does to a text, and the saved tokenizer alone does not."""
    prompt, start = settings.prompt(), "If you tokenize without load_pipeline,"
    if settings.uses_chat_template:
        system = f", after the system message '{prompt}'" if prompt else ""
        return [f"{start} send each text through the chat template as a user's message{system}."]
    return [f"{start} start each text with '{prompt}'."] if prompt else []
