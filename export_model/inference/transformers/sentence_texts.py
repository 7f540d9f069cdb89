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

from export_model.errors import InputError

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""The first that exists counts."""
_SIZE_OPTIONS = ("padding", "truncation", "max_length")
_FLAT_CHATS = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")
_STRUCTURED_CHAT = ("content[0]", ".type", "'type'", '"type"', "message.content[")
"""What sentence-transformers takes as a sign that a template reads a list of typed parts."""


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        cause = f"{path} does not hold a JSON object."
        raise InputError(cause, "Mend it, or download it again.") from error


def has_sentence_modules(folder: Path) -> bool:
    """Whether modules follow the transformer, which none does in a plain cross-encoder."""
    return (folder / MODULES).is_file() and len(json.loads((folder / MODULES).read_bytes())) > 1


@dataclass
class TextSettings:
    """The settings of a checkpoint or an export."""

    folder: Path

    @functools.cached_property
    def of_model(self) -> dict[str, Any]:
        return _read(self.folder / MODEL_SETTINGS)

    @functools.cached_property
    def of_transformer(self) -> dict[str, Any]:
        return next(filter(None, (_read(self.folder / x) for x in TRANSFORMER_SETTINGS)), {})

    def arguments(self, name: str, older_name: str) -> dict[str, Any]:
        """Those with which sentence-transformers loads the tokenizer, the config or the model."""
        found = self.of_transformer.get(older_name) or self.of_transformer.get(name) or {}
        return {key: value for key, value in found.items() if key != "trust_remote_code"}

    @property
    def stated_length(self) -> int | None:
        given = self.arguments("processor_kwargs", "tokenizer_args").get("model_max_length")
        return given or self.of_transformer.get("max_seq_length")

    @property
    def uses_chat_template(self) -> bool:
        return "message" in self.of_transformer.get("modality_config", {})

    def prompt(self, name: str | None = None) -> str:
        """The prompt of this name, or the default one."""
        prompts = {"query": "", "document": ""} | (self.of_model.get("prompts") or {})
        name = name or self.of_model.get("default_prompt_name")
        if name is not None and name not in prompts:
            raise InputError(
                f"The model has no prompt named '{name}'.", f"It has: {', '.join(prompts)}."
            )
        return prompts.get(name) or ""

    def tokenizer(self) -> Any:
        """The folder's tokenizer, with the length limit and the lower-casing built in."""
        given = self.arguments("processor_kwargs", "tokenizer_args")
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.folder, **given, trust_remote_code=False
        )
        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        if self.stated_length:
            tokenizer.model_max_length = self.stated_length
        elif (positions := getattr(config, "max_position_embeddings", None) or 0) > 0:
            tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        if self.of_transformer.get("do_lower_case"):
            _lower_first(tokenizer)
        return tokenizer

    def tokens(self, tokenizer: Any, text: str, prompt: str) -> dict[str, list[int]]:
        saved = self.of_transformer.get("processing_kwargs") or {}
        options = {
            "truncation": "longest_first",
            **saved.get("text", {}),
            **saved.get("common", {}),
        }
        options.pop("return_tensors", None)
        if not self.uses_chat_template:
            return dict(tokenizer(prompt + text, **options))
        return self._chat_tokens(tokenizer, text, prompt, options, saved.get("chat_template", {}))

    def prompt_length(self, tokenizer: Any, prompt: str) -> int:
        """How many tokens a pooling leaves out at the start, if it does not include the prompt."""
        if not prompt or self.uses_chat_template:
            return 0
        ids = self.tokens(tokenizer, prompt, "")["input_ids"]
        return len(ids) - bool(ids and ids[-1] in tokenizer.all_special_ids)

    def _chat_tokens(
        self, tokenizer: Any, text: str, prompt: str, options: dict[str, Any], of_template: Any
    ) -> dict[str, list[int]]:
        """A text that is cut off still ends as the template does, since that may be pooled."""
        of_template = dict(of_template)
        restores = of_template.pop("restore_suffix", True)
        sizes = {
            x: each.pop(x) for each in (options, of_template) for x in _SIZE_OPTIONS if x in each
        }
        is_flat = self._has_flat_chats(tokenizer)

        def rendered(content: str, **sizes: Any) -> dict[str, list[int]]:
            turns = [("system", prompt)] * bool(prompt) + [("user", content)]
            chat = [
                {"role": role, "content": x if is_flat else [{"type": "text", "text": x}]}
                for role, x in turns
            ]
            given = {"tokenizer_kwargs": options, **sizes, **of_template}
            return dict(tokenizer.apply_chat_template(chat, return_dict=True, **given))

        found = rendered(text, **sizes)
        ids, limit = found["input_ids"], sizes.get("max_length") or tokenizer.model_max_length
        is_cut = sizes["truncation"] not in (False, "do_not_truncate")
        if restores and is_cut and sum(found["attention_mask"]) >= limit:
            short, long = (rendered(x)["input_ids"][::-1] for x in ("0", "1 2 3 4"))
            shared = itertools.takewhile(lambda x: x[0] == x[1], zip(short, long, strict=False))
            suffix = [token for token, _ in shared][::-1]
            if 0 < len(suffix) < min(len(short), len(long)):
                ids[-len(suffix) :] = suffix[-len(ids) :]
        return found

    def _has_flat_chats(self, tokenizer: Any) -> bool:
        stated = self.of_transformer["modality_config"]["message"].get("format", "auto")
        if stated != "auto":
            return bool(stated == "flat")
        if _read(self.folder / "config.json").get("model_type") in _FLAT_CHATS:
            return True
        template = tokenizer.chat_template
        return isinstance(template, str) and not any(x in template for x in _STRUCTURED_CHAT)


def _lower_first(tokenizer: Any) -> None:
    if not tokenizer.is_fast:
        getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True
        return
    held = tokenizer.backend_tokenizer.normalizer
    is_sequence = isinstance(held, normalizers.Sequence)
    steps = list(held) if is_sequence else [held] * (held is not None)
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        steps = [normalizers.Lowercase(), *steps]
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
