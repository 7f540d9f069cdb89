"""Turning a text into tokens as sentence-transformers does, with transformers' tokenizer."""

from __future__ import annotations

from typing import Any

import transformers
from transformers import PreTrainedTokenizerBase as Tokenizer

from export_model import remote_code
from export_model.inference.transformers.remote_classes import load_config
from export_model.runtime.text.sentence_config import (
    SIZE_OPTIONS,
    SentenceConfig,
    add_lowercasing,
    length_limit,
    template_suffix,
)


class SentencePreprocessor(SentenceConfig):
    """Applies the saved config to any tokenizer that transformers can load."""

    def tokenizer(self) -> Tokenizer:
        """Load the folder's tokenizer, with the length limit and the lower-casing built in."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self.folder, **self.tokenizer_arguments, trust_remote_code=remote_code.is_trusted()
        )
        positions = getattr(load_config(self.folder), "max_position_embeddings", None)
        if length := length_limit(self.max_length, tokenizer.model_max_length, positions):
            tokenizer.model_max_length = length
        if self.transformer_config.get("do_lower_case"):
            if tokenizer.is_fast:
                add_lowercasing(tokenizer.backend_tokenizer)
            else:
                getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True
        return tokenizer

    def tokens(self, tokenizer: Tokenizer, text: str, prompt: str) -> dict[str, list[int]]:
        """Tokenize one text after its prompt, as `SentenceTransformer.encode` does."""
        if not self.uses_chat_template:
            return dict(tokenizer(prompt + text, **self.call_options))
        return self._chat_tokens(tokenizer, text, prompt)

    def prompt_length(self, tokenizer: Tokenizer, prompt: str) -> int:
        """Count the tokens that a pooling skips, if it does not include the prompt."""
        if not prompt or self.uses_chat_template:
            return 0
        ids = self.tokens(tokenizer, prompt, "")["input_ids"]
        return len(ids) - bool(ids and ids[-1] in tokenizer.all_special_ids)

    def _chat_tokens(self, tokenizer: Tokenizer, text: str, prompt: str) -> dict[str, list[int]]:
        """Apply the chat template. A truncated text keeps its suffix, which may be pooled."""
        options, template_options = self.call_options, self.template_options
        restores_suffix = template_options.pop("restore_suffix", True)
        sizes: dict[str, Any] = {}
        for group in (options, template_options):
            sizes |= {name: group.pop(name) for name in SIZE_OPTIONS if name in group}

        def rendered(content: str, **sizes: object) -> dict[str, list[int]]:
            chat = self.messages(content, prompt, tokenizer.chat_template)
            kwargs = {"tokenizer_kwargs": options, **sizes, **template_options}
            return dict(tokenizer.apply_chat_template(chat, return_dict=True, **kwargs))

        tokens = rendered(text, **sizes)
        ids, limit = tokens["input_ids"], sizes.get("max_length") or tokenizer.model_max_length
        truncates = sizes["truncation"] not in (False, "do_not_truncate")
        is_cut = truncates and sum(tokens["attention_mask"]) >= limit
        if restores_suffix and is_cut:
            suffix = template_suffix(lambda probe: rendered(probe)["input_ids"])[-len(ids) :]
            ids[len(ids) - len(suffix) :] = suffix
        return tokens
