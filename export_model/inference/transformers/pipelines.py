"""The pipelines that transformers lacks: sentence embeddings, and encoder-decoder generation."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.image_utils import load_image
from transformers.pipelines.text_generation import ReturnType

from export_model.errors import InputError
from export_model.inference.transformers.sentence_preprocessor import SentencePreprocessor
from export_model.tasks import SENTENCE_EMBEDDING


class SentenceEmbedding(transformers.FeatureExtractionPipeline):  # type: ignore[misc]
    """Gives one embedding for each text, as `SentenceTransformer.encode` does.

    It takes that method's `prompt` and `prompt_name`, and the usual `batch_size` and
    `return_tensors`.
    """

    def __init__(self, model: transformers.PreTrainedModel, folder: Path) -> None:
        self._settings = SentencePreprocessor(folder)
        super().__init__(model, self._settings.tokenizer(), task="feature-extraction", device=-1)

    def _sanitize_parameters(
        self,
        prompt: str | None = None,
        prompt_name: str | None = None,
        return_tensors: bool = False,
        **others: object,
    ) -> tuple[Any, Any, Any]:
        if others:
            raise InputError(
                f"A sentence embedding pipeline does not take '{next(iter(others))}'.",
                "It takes prompt, prompt_name, batch_size and return_tensors.",
            )
        settings, tokenizer = self._settings, self.tokenizer
        prompt = settings.prompt(prompt_name) if prompt is None else prompt
        settings.require_pooled_like_default(prompt, lambda x: settings.prompt_length(tokenizer, x))
        return {"prompt": prompt}, {}, {"return_tensors": return_tensors}

    def preprocess(self, text: str, prompt: str) -> dict[str, torch.Tensor]:
        if not isinstance(text, str):
            raise InputError(f"A {type(text).__name__} is not a text.", "Pass a str, or a list.")
        tokens = self._settings.tokens(self.tokenizer, text, prompt)
        return {name: torch.tensor([ids], dtype=torch.int64) for name, ids in tokens.items()}

    def _forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"embedding": self.model(**inputs)[SENTENCE_EMBEDDING]}

    def postprocess(self, outputs: dict[str, torch.Tensor], return_tensors: bool) -> object:
        (embedding,) = outputs["embedding"]
        return embedding if return_tensors else embedding.tolist()


class TextToText(transformers.TextGenerationPipeline):  # type: ignore[misc]
    """Returns the whole answer. The base class would cut off its start, as if it were a prompt."""

    # The base class samples by default, which would give another translation at each call.
    _default_generation_config = transformers.GenerationConfig(max_new_tokens=256)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        side = kwargs["tokenizer"].padding_side
        super().__init__(*args, **kwargs)
        self.tokenizer.padding_side = side

    def check_model_type(self, supported_models: object) -> None:
        pass

    def postprocess(self, model_outputs: Any, return_type: Any = None, **kwargs: Any) -> Any:
        wanted = return_type if return_type == ReturnType.TENSORS else ReturnType.NEW_TEXT
        return super().postprocess(model_outputs | {"input_ids": None}, wanted, **kwargs)


class ImageToText(transformers.Pipeline):  # type: ignore[misc]
    """`pipeline(image)` gives `[{"generated_text": ...}]`. Keywords go to `generate`."""

    _load_tokenizer = _load_image_processor = True
    _load_processor = _load_feature_extractor = _load_video_processor = False

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[Any, Any, Any]:
        return {}, kwargs.pop("generate_kwargs", {}) | kwargs, {}

    def preprocess(self, image: object) -> transformers.BatchFeature:
        return self.image_processor(load_image(image), return_tensors="pt")

    def _forward(self, inputs: transformers.BatchFeature, **kwargs: Any) -> dict[str, Any]:
        tokens = self.model.generate(**inputs, **kwargs)
        return {"tokens": tokens.reshape(len(inputs["pixel_values"]), -1, tokens.shape[-1])}

    def postprocess(self, outputs: dict[str, Any]) -> list[dict[str, str]]:
        texts = self.tokenizer.batch_decode(outputs["tokens"][0], skip_special_tokens=True)
        return [{"generated_text": text} for text in texts]
