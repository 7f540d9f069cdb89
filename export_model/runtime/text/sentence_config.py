"""The settings that sentence-transformers saves, and what they do to a text."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from export_model.errors import InputError
from export_model.folder.checksums import has_changed
from export_model.folder.layout import read_config
from export_model.report import Report

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""The first that exists is used."""
SIZE_OPTIONS = ("padding", "truncation", "max_length")
_POSITIONS_NAMES = (
    "max_position_embeddings",
    *("n_positions", "max_seq_len", "context_length", "model_max_length"),
)
_UNLIMITED = 1 << 31
"""transformers saves a huge `model_max_length` for a tokenizer that has none."""
_FLAT_CHATS = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")
_STRUCTURED_CHAT = ("content[0]", ".type", "'type'", '"type"', "message.content[")
"""What sentence-transformers takes as a sign that a template reads a list of typed parts."""


@dataclass
class SentenceConfig:
    """The settings that sentence-transformers has saved in a checkpoint or an export."""

    folder: Path

    @functools.cached_property
    def modules(self) -> list[tuple[str, str]]:
        """Each module's full class name and subfolder."""
        path = self.folder / MODULES
        try:
            listed = json.loads(path.read_bytes()) if path.is_file() else []
            return [(str(module["type"]), str(module["path"])) for module in listed]
        except (ValueError, KeyError, TypeError) as error:
            cause = f"{path} is not a list of sentence-transformers' modules."
            raise InputError(cause, "Download it again.") from error

    @property
    def has_head(self) -> bool:
        """Whether there are modules beyond the transformer. A plain cross-encoder has none."""
        return any(not name.endswith(".Transformer") for name, _ in self.modules)

    @property
    def pools_prompt(self) -> bool:
        poolings = (self.folder / path for name, path in self.modules if name.endswith(".Pooling"))
        return all(
            read_config(path / "config.json").get("include_prompt", True) for path in poolings
        )

    @functools.cached_property
    def model_config(self) -> dict[str, Any]:
        return read_config(self.folder / MODEL_SETTINGS)

    @functools.cached_property
    def transformer_config(self) -> dict[str, Any]:
        return next(
            filter(None, (read_config(self.folder / name) for name in TRANSFORMER_SETTINGS)), {}
        )

    def arguments(self, name: str, older_name: str) -> dict[str, Any]:
        """Return the saved arguments for loading the tokenizer, the config or the model."""
        saved = self.transformer_config.get(older_name) or self.transformer_config.get(name) or {}
        return {key: value for key, value in saved.items() if key != "trust_remote_code"}

    @property
    def tokenizer_arguments(self) -> dict[str, Any]:
        return self.arguments("processor_kwargs", "tokenizer_args")

    @property
    def size_options(self) -> dict[str, Any]:
        """The keywords for padding and truncation. A chat template's override the tokenizer's."""
        options = self.call_options | (self.template_options if self.uses_chat_template else {})
        return {name: options[name] for name in SIZE_OPTIONS if name in options}

    @property
    def max_length(self) -> int | None:
        """The length limit that the checkpoint sets in place of its tokenizer's, if any."""
        return (
            self.size_options.get("max_length")
            or self.tokenizer_arguments.get("model_max_length")
            or self.transformer_config.get("max_seq_length")
        )

    @property
    def positions(self) -> int | None:
        """The model's `max_position_embeddings`, under whichever name its config has for that."""
        config = read_config(self.folder / "config.json")
        return next((config[name] for name in _POSITIONS_NAMES if name in config), None)

    @property
    def uses_chat_template(self) -> bool:
        return "message" in self.transformer_config.get("modality_config", {})

    def prompt(self, name: str | None = None) -> str:
        """Return the prompt of this name, or the default one."""
        prompts = {"query": "", "document": ""} | (self.model_config.get("prompts") or {})
        name = name or self.model_config.get("default_prompt_name")
        if name is not None and name not in prompts:
            raise InputError(
                f"The model has no prompt named '{name}'.", f"It has: {', '.join(prompts)}."
            )
        return prompts.get(name) or ""

    @property
    def call_options(self) -> dict[str, Any]:
        """The keywords with which the tokenizer is called."""
        saved = self.transformer_config.get("processing_kwargs") or {}
        options = {
            "truncation": "longest_first",
            **saved.get("text", {}),
            **saved.get("common", {}),
        }
        options.pop("return_tensors", None)
        return options

    @property
    def template_options(self) -> dict[str, Any]:
        """The keywords with which the chat template is applied."""
        saved = self.transformer_config.get("processing_kwargs") or {}
        return dict(saved.get("chat_template", {}))

    def require_exported_prompt(self, report: Report) -> None:
        """Refuse an export whose prompts were edited, if its pooling leaves the prompt out."""
        if has_changed(self.folder, report, MODEL_SETTINGS) and not self.pools_prompt:
            raise InputError(
                f"{self.folder / MODEL_SETTINGS} has changed since the export, and the graph's "
                "pooling has the length of the default prompt built in.",
                "Edit the checkpoint's copy instead, and export again.",
            )

    def require_pooled_like_default(self, prompt: str, count: Callable[[str], int]) -> None:
        """Refuse a prompt that the graph would not leave out. `count` gives a prompt's tokens."""
        if not self.pools_prompt and (length := count(prompt)) != (fixed := count(self.prompt())):
            raise InputError(
                f"This model's pooling leaves out the prompt. The graph leaves out {fixed} "
                f"tokens, as for the default prompt, and this one has {length}.",
                f"Make it the default_prompt_name in {MODEL_SETTINGS}, and export again.",
            )

    def messages(self, text: str, prompt: str, template: object) -> list[dict[str, object]]:
        """Return a text and its prompt as the conversation that the chat `template` gets."""
        turns = {"system": prompt, "user": text} if prompt else {"user": text}
        is_flat = self._has_flat_chats(template)
        return [
            {"role": role, "content": turn if is_flat else [{"type": "text", "text": turn}]}
            for role, turn in turns.items()
        ]

    def _has_flat_chats(self, template: object) -> bool:
        """Tell whether the template takes a message as a string, and not as a list of parts."""
        stated = self.transformer_config["modality_config"]["message"].get("format", "auto")
        if stated != "auto":
            return bool(stated == "flat")
        if read_config(self.folder / "config.json").get("model_type") in _FLAT_CHATS:
            return True
        return isinstance(template, str) and not any(sign in template for sign in _STRUCTURED_CHAT)


def length_limit(saved: int | None, tokenizer: int | None, positions: int | None) -> int | None:
    """Return the length at which texts are truncated, or None if there is none.

    That is the `saved` one, which is `SentenceConfig.max_length`. Without it, it is the lesser of
    the tokenizer's `model_max_length` and the model's `max_position_embeddings`.
    """
    limits = [saved] if saved else [tokenizer, positions]
    return min((x for x in limits if x and 0 < x < _UNLIMITED), default=None)  # XLNet says -1


def template_suffix(ids_of: Callable[[str], list[int]]) -> list[int]:
    """Find the tokens that a chat template puts after any text. `ids_of` applies the template."""
    short, long = (ids_of(probe)[::-1] for probe in ("0", "1 2 3 4"))
    shared = itertools.takewhile(lambda x: x[0] == x[1], zip(short, long, strict=False))
    suffix = [token for token, _ in shared][::-1]
    return suffix if len(suffix) < min(len(short), len(long)) else []


def add_lowercasing(tokenizer: Tokenizer) -> None:
    normalizer = tokenizer.normalizer
    is_sequence = isinstance(normalizer, normalizers.Sequence)
    steps = list(normalizer) if is_sequence else [normalizer]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        steps = [normalizers.Lowercase(), *(step for step in steps if step is not None)]
        tokenizer.normalizer = normalizers.Sequence(steps)
