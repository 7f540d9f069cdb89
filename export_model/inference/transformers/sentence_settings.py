"""Turning a text into tokens as sentence-transformers does, from the settings that it saves."""

from __future__ import annotations

import functools
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from tokenizers import normalizers
from transformers import PreTrainedTokenizerBase as Tokenizer

from export_model.errors import InputError

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""The first that exists is used."""
_SIZE_OPTIONS = ("padding", "truncation", "max_length")
_FLAT_CHATS = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")
_STRUCTURED_CHAT = ("content[0]", ".type", "'type'", '"type"', "message.content[")
"""What sentence-transformers takes as a sign that a template reads a list of typed parts."""


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        cause = f"{path} does not hold a JSON object."
        raise InputError(cause, "Fix it, or download it again.") from error


@dataclass
class SentenceSettings:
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
        return all(_read(path / "config.json").get("include_prompt", True) for path in poolings)

    @functools.cached_property
    def model_config(self) -> dict[str, Any]:
        return _read(self.folder / MODEL_SETTINGS)

    @functools.cached_property
    def transformer_config(self) -> dict[str, Any]:
        return next(filter(None, (_read(self.folder / name) for name in TRANSFORMER_SETTINGS)), {})

    def arguments(self, name: str, older_name: str) -> dict[str, Any]:
        """Return the saved arguments for loading the tokenizer, the config or the model."""
        saved = self.transformer_config.get(older_name) or self.transformer_config.get(name) or {}
        return {key: value for key, value in saved.items() if key != "trust_remote_code"}

    @property
    def max_length(self) -> int | None:
        length = self.arguments("processor_kwargs", "tokenizer_args").get("model_max_length")
        return length or self.transformer_config.get("max_seq_length")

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

    def tokenizer(self) -> Tokenizer:
        """Load the folder's tokenizer, with the length limit and the lower-casing built in."""
        arguments = self.arguments("processor_kwargs", "tokenizer_args")
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.folder, **arguments, trust_remote_code=False
        )
        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        if self.max_length:
            tokenizer.model_max_length = self.max_length
        elif (positions := getattr(config, "max_position_embeddings", None) or 0) > 0:
            tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        if self.transformer_config.get("do_lower_case"):
            _add_lowercasing(tokenizer)
        return tokenizer

    def tokens(self, tokenizer: Tokenizer, text: str, prompt: str) -> dict[str, list[int]]:
        """Tokenize one text after its prompt, as `SentenceTransformer.encode` does."""
        saved = self.transformer_config.get("processing_kwargs") or {}
        options = {
            "truncation": "longest_first",
            **saved.get("text", {}),
            **saved.get("common", {}),
        }
        options.pop("return_tensors", None)
        if not self.uses_chat_template:
            return dict(tokenizer(prompt + text, **options))
        return self._chat_tokens(tokenizer, text, prompt, options)

    def prompt_length(self, tokenizer: Tokenizer, prompt: str) -> int:
        """Count the tokens that a pooling skips, if it does not include the prompt."""
        if not prompt or self.uses_chat_template:
            return 0
        ids = self.tokens(tokenizer, prompt, "")["input_ids"]
        return len(ids) - bool(ids and ids[-1] in tokenizer.all_special_ids)

    def _chat_tokens(
        self, tokenizer: Tokenizer, text: str, prompt: str, options: dict[str, Any]
    ) -> dict[str, list[int]]:
        """Apply the chat template. A truncated text keeps its suffix, which may be pooled."""
        saved = self.transformer_config.get("processing_kwargs") or {}
        template_options = dict(saved.get("chat_template", {}))
        restores_suffix = template_options.pop("restore_suffix", True)
        sizes: dict[str, Any] = {}
        for group in (options, template_options):
            sizes |= {name: group.pop(name) for name in _SIZE_OPTIONS if name in group}
        is_flat = self._has_flat_chats(tokenizer)

        def rendered(content: str, **sizes: object) -> dict[str, list[int]]:
            turns = {"system": prompt, "user": content} if prompt else {"user": content}
            chat = [
                {"role": role, "content": turn if is_flat else [{"type": "text", "text": turn}]}
                for role, turn in turns.items()
            ]
            kwargs = {"tokenizer_kwargs": options, **sizes, **template_options}
            return dict(tokenizer.apply_chat_template(chat, return_dict=True, **kwargs))

        tokens = rendered(text, **sizes)
        ids, limit = tokens["input_ids"], sizes.get("max_length") or tokenizer.model_max_length
        truncates = sizes["truncation"] not in (False, "do_not_truncate")
        if restores_suffix and truncates and sum(tokens["attention_mask"]) >= limit:
            short, long = (rendered(probe)["input_ids"][::-1] for probe in ("0", "1 2 3 4"))
            shared = itertools.takewhile(lambda x: x[0] == x[1], zip(short, long, strict=False))
            suffix = [token for token, _ in shared][::-1]
            if 0 < len(suffix) < min(len(short), len(long)):
                ids[-len(suffix) :] = suffix[-len(ids) :]
        return tokens

    def _has_flat_chats(self, tokenizer: Tokenizer) -> bool:
        """Tell whether the template takes a message as a string, and not as a list of parts."""
        stated = self.transformer_config["modality_config"]["message"].get("format", "auto")
        if stated != "auto":
            return bool(stated == "flat")
        if _read(self.folder / "config.json").get("model_type") in _FLAT_CHATS:
            return True
        template = tokenizer.chat_template
        return isinstance(template, str) and not any(sign in template for sign in _STRUCTURED_CHAT)


def _add_lowercasing(tokenizer: Tokenizer) -> None:
    if not tokenizer.is_fast:
        getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True
        return
    normalizer = tokenizer.backend_tokenizer.normalizer
    is_sequence = isinstance(normalizer, normalizers.Sequence)
    steps = list(normalizer) if is_sequence else [normalizer]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        steps = [normalizers.Lowercase(), *(step for step in steps if step is not None)]
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
