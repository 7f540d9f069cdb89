"""Pipelines for the models that write text from an encoder, for which transformers has none."""

from __future__ import annotations

from typing import Any

import transformers
from transformers.image_utils import load_image
from transformers.pipelines.text_generation import ReturnType


class TextToText(transformers.TextGenerationPipeline):  # type: ignore[misc]
    """The usual one takes the prompt to be the start of the answer, and would cut that off."""

    # The usual one samples by default, which would give another translation at each call.
    _default_generation_config = transformers.GenerationConfig(max_new_tokens=256)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        side = kwargs["tokenizer"].padding_side
        super().__init__(*args, **kwargs)
        self.tokenizer.padding_side = side

    def check_model_type(self, supported_models: Any) -> None:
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

    def preprocess(self, picture: Any) -> Any:
        return self.image_processor(load_image(picture), return_tensors="pt")

    def _forward(self, inputs: Any, **kwargs: Any) -> Any:
        tokens = self.model.generate(**inputs, **kwargs)
        return {"tokens": tokens.reshape(len(inputs["pixel_values"]), -1, tokens.shape[-1])}

    def postprocess(self, outputs: Any) -> Any:
        texts = self.tokenizer.batch_decode(outputs["tokens"][0], skip_special_tokens=True)
        return [{"generated_text": text} for text in texts]
