"""Writing prompts in the form that a model's chat template takes, with or without images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from PIL import Image
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from export_model.runtime.text.chats import Chat, Turn, as_chat, in_parts


def messages(tokenizer: PreTrainedTokenizerBase, turns: Sequence[Turn]) -> Chat:
    return as_chat(turns, lambda chat: tokenizer.apply_chat_template(chat, tokenize=False))


def image_prompt(processor: ProcessorMixin, turns: Sequence[Turn], image_count: int) -> str:
    """Return the text that asks for a reply to the last turn, which starts with the images."""
    if not processor.chat_template:
        return with_image_tokens(processor, turns[-1][1], image_count)
    chat = in_parts(turns)
    chat[-1]["content"][:0] = [{"type": "image"} for _ in range(image_count)]
    return str(processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))


def with_image_tokens(processor: ProcessorMixin, text: str, image_count: int) -> str:
    """Start a text with a token for each image, unless it already says where they go."""
    token = str(getattr(processor, "image_token", ""))
    return text if token in text else token * image_count + text


def text_settings(processor: ProcessorMixin, text: str) -> dict[str, bool]:
    """Keep the processor from repeating a first token that the template wrote."""
    first = processor.tokenizer.bos_token
    return {"add_special_tokens": False} if first and text.startswith(first) else {}


def prompt_inputs(
    processor: ProcessorMixin,
    text: str,
    images: Sequence[Image.Image],
    settings: Mapping[str, object] = {},
) -> BatchFeature:
    """Return a model's inputs for one prompt."""
    settings = {**text_settings(processor, text), **settings, "return_tensors": "pt"}
    return processor(text=[text], images=[list(images)] if images else None, **settings)
