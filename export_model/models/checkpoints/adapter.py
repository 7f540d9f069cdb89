"""A PEFT adapter of a transformers model: its files, its base model, and what it makes of that."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from export_model.errors import InputError
from export_model.models.checkpoints.hub import (
    Repository,
    open_hub_model,
    open_repository,
    read_json,
)
from export_model.report.notes import add_note

if TYPE_CHECKING:
    import torch

CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
"""What peft puts before the name of each of the model's tensors."""
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MERGEABLE = ("LORA", "IA3", "LOHA", "LOKR", "TRAINABLE_TOKENS")
_ADDS_TOKENS = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT")
_UNMERGEABLE_SETTINGS = {
    "alora_invocation_tokens": "is an aLoRA, which applies only after certain tokens",
    "arrow_config": "routes each token to other LoRAs",
    "layer_replication": "repeats layers of its base model",
    "megatron_config": "was made for Megatron's parallel layers",
    "use_qalora": "is a QA-LoRA, which pools its input",
}
_FROM_BASE_WEIGHTS = ("olora", "pissa")
_REPEATABLE_INITIALIZATIONS = (
    None,
    True,
    False,
    "gaussian",
    "eva",
    "orthogonal",
    *_FROM_BASE_WEIGHTS,
)
"""These leave the base model as it is, or change it in a way that peft repeats on loading."""
_TASKS = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "feature-extraction",
}
_LAST_LAYER_OF_HEAD = re.compile(r"(classifier(\.out_proj|\.\d+)?|score)\.weight")
RUN_UNMERGED = "Load it with peft in FILE.py:FACTORY, which exports it without merging."


@dataclass
class PeftAdapter:
    """An adapter, and the scale at which the user wants it merged."""

    repository: Repository
    subfolder: str = ""
    scale: float = 1.0

    def __post_init__(self) -> None:
        kind, reason = self.settings.get("peft_type"), None
        if kind in _ADDS_TOKENS:
            reason = f"is of the type {kind}, which adds to the input and changes no weight"
        elif kind not in _MERGEABLE:
            reason = f"is of the type {kind}, and not {', '.join(_MERGEABLE)}"
        found = (text for key, text in _UNMERGEABLE_SETTINGS.items() if self.settings.get(key))
        if reason := reason or next(found, None):
            raise InputError(f"{self.title} cannot be merged: it {reason}.", RUN_UNMERGED)
        initialization = self.settings.get("init_lora_weights")
        if initialization not in _REPEATABLE_INITIALIZATIONS:
            raise InputError(
                f"{self.title} was initialized with {initialization}, which may have changed its "
                "base model in a way that cannot be repeated.",
                "Save it with peft's path_initial_model_for_weight_conversion, or merged.",
            )
        if self.scale != 1 and kind != "LORA":
            raise InputError(f"{self.title} is of the type {kind}, which has no scale.", "Drop it.")
        if self.scale != 1:
            self.require_independent("at another scale")

    def require_independent(self, use: str) -> None:
        """Refuse an adapter that stands in for a part of its base model's weights."""
        if (initialization := self.settings.get("init_lora_weights")) in _FROM_BASE_WEIGHTS:
            raise InputError(
                f"{self.title} was initialized with {initialization}, so it holds a part of its "
                f"base model's weights, and cannot be merged {use}.",
                "Save it with peft's path_initial_model_for_weight_conversion.",
            )

    @property
    def title(self) -> str:
        return f"The adapter {self.repository.name}"

    @property
    def folder(self) -> Path:
        return self.repository.root / self.subfolder

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return read_json(self.folder / CONFIG)

    @functools.cached_property
    def path(self) -> Path:
        """The file of its weights."""
        for name in _FILES:
            self.repository.fetch([Path(self.subfolder, name).as_posix()])
            if (self.folder / name).is_file():
                return self.folder / name
        raise InputError(f"{self.title} has no {_FILES[0]}.", "Download or save it again.")

    @property
    def task(self) -> str | None:
        """The task that it was trained for, if that needs another head than the base model's."""
        return _TASKS.get(str(self.settings.get("task_type")))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return its tensors, by their names within the model."""
        from export_model.models.checkpoints import unused_weights, weight_files

        tensors = weight_files.read_tensors(self.path)
        unused_weights.refuse_quantized_tensors(self.title, weight_files.type_names(tensors))
        return {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}

    @property
    def is_beside_its_base(self) -> bool:
        """Whether its folder has a model, and its config names that one or none."""
        name = str(self.settings.get("base_model_name_or_path") or "")
        is_here = Path(name).expanduser().resolve() == self.folder.resolve()
        has_model = (self.folder / "config.json").is_file()
        return has_model and (is_here or name in ("", self.repository.hub_id))

    def open_base(self, hub_only: bool, commit: str | None) -> Repository:
        """Open the model that its config names. That of a hub adapter is never a local folder."""
        name = self.settings.get("base_model_name_or_path")
        revision = commit or self.settings.get("revision")
        remedy = f"Give the base model as --model, and {self.repository.name} as --lora."
        if (
            any(self.folder.glob("*model*.index.json"))
            or (self.folder / "model.safetensors").exists()
        ):
            remedy += " If the weights beside it have it merged, export a copy without its files."
        if not isinstance(name, str) or not name:
            raise InputError(f"{self.title} does not name its base model.", remedy)
        try:
            if hub_only or self.repository.hub_id is not None:
                return open_hub_model(name, revision)
            return open_repository(name, None if Path(name).expanduser().exists() else revision)
        except InputError as error:
            cause = f"The base model of {self.repository.name} cannot be opened. {error.cause}"
            raise InputError(cause, remedy) from error

    def adapted_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the config of the model that it was trained on, given that of its base model."""
        trained_class = (self.settings.get("auto_mapping") or {}).get("base_model_class")
        if isinstance(trained_class, str) and self.settings.get("task_type") is None:
            config = config | {"architectures": [trained_class]}
        tensors = self.tensors()
        head = max(filter(_LAST_LAYER_OF_HEAD.fullmatch, tensors), default=None)
        if head is None:
            return config
        count = len(tensors[head])
        if count != len(config.get("id2label") or ()):
            labels = {str(index): f"LABEL_{index}" for index in range(count)}
            stale = ("label2id", "num_labels", "_num_labels")
            config = {key: x for key, x in config.items() if key not in stale} | {
                "id2label": labels
            }
        if not (self.folder / "config.json").is_file():
            add_note(
                f"{self.title} has its own head, but no names for its labels. To name them, save "
                "the model's config.json beside it."
            )
        return config


def open_adapter(path: Path, scale: float) -> PeftAdapter:
    """Open what --lora names: an adapter's folder, its file of weights, or its hub id."""
    if path.is_file():
        repository = open_repository(str(path.parent))
    elif path.suffix in (".safetensors", ".bin") and not path.exists():
        raise InputError(f"There is no file {path}.", "Check the path.")
    else:
        repository = open_repository(path.as_posix())
    if not (repository.root / CONFIG).is_file() or (path.is_file() and path.name not in _FILES):
        raise InputError(
            f"{path} is not a PEFT adapter: a transformers model needs {_FILES[0]} with {CONFIG}.",
            "Give --lora the folder that peft's save_pretrained() wrote.",
        )
    return PeftAdapter(repository, scale=scale)
