"""The pipeline of a sentence-transformers model, for which transformers has none."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from export_model.errors import InputError
from export_model.inference.transformers.sentence_texts import MODULES, TextSettings


class SentenceEmbedding(transformers.FeatureExtractionPipeline):  # type: ignore[misc]
    """Gives one embedding for each text, as `SentenceTransformer.encode` does.

    It takes that method's `prompt` and `prompt_name`, and the usual `batch_size` and
    `return_tensors`.
    """

    def __init__(self, model: Any, folder: Path) -> None:
        self._settings = TextSettings(folder)
        steps = json.loads((folder / MODULES).read_bytes())
        poolings = (folder / x["path"] for x in steps if x["type"].endswith(".Pooling"))
        configs = (json.loads((each / "config.json").read_bytes()) for each in poolings)
        self._pools_prompt = all(each.get("include_prompt", True) for each in configs)
        super().__init__(model, self._settings.tokenizer(), task="feature-extraction", device=-1)

    def _sanitize_parameters(
        self,
        prompt: str | None = None,
        prompt_name: str | None = None,
        return_tensors: bool = False,
        **others: Any,
    ) -> tuple[Any, Any, Any]:
        for name in others:
            raise InputError(
                f"A sentence embedding pipeline does not take '{name}'.",
                "It takes prompt, prompt_name, batch_size and return_tensors.",
            )
        settings, tokenizer = self._settings, self.tokenizer
        prompt = settings.prompt(prompt_name) if prompt is None else prompt
        if not self._pools_prompt:
            given, fixed = (
                settings.prompt_length(tokenizer, x) for x in (prompt, settings.prompt())
            )
            if given != fixed:
                raise InputError(
                    f"This model's pooling leaves out the prompt. The graph leaves out {fixed} "
                    f"tokens, as for the default prompt, and this one has {given}.",
                    "Make it the default_prompt_name in config_sentence_transformers.json, and "
                    "export again.",
                )
        return {"prompt": prompt}, {}, {"return_tensors": return_tensors}

    def preprocess(self, text: str, prompt: str) -> Any:
        if not isinstance(text, str):
            raise InputError(f"A {type(text).__name__} is not a text.", "Pass a str, or a list.")
        tokens = self._settings.tokens(self.tokenizer, text, prompt)
        return {name: torch.tensor([x], dtype=torch.int64) for name, x in tokens.items()}

    def _forward(self, inputs: Any) -> Any:
        return {"embedding": self.model(**inputs)["sentence_embedding"]}

    def postprocess(self, outputs: Any, return_tensors: bool) -> Any:
        (embedding,) = outputs["embedding"]
        return embedding if return_tensors else embedding.tolist()
