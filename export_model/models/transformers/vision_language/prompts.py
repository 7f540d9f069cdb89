"""Sample prompts with photographs, as a model's own processor makes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image
from transformers import BatchFeature, ProcessorMixin

from export_model.data import sample_media
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError, first_line
from export_model.inference.transformers import chat
from export_model.shapes.vision_language import PIXELS

QUESTIONS = (
    "Describe this image.",
    "What do you see?",
    "Write a caption.",
    "What is in the picture?",
    "Where might this be?",
)
IMAGE_SIZES = ((360, 500), (400, 280), (200, 560))
_TILING_SETTINGS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_MOST_PIXEL_VALUES = 1 << 20
"""A prompt with more is made without tiles, since each tile is a run of the vision tower."""


class ImagePrompt(NamedTuple):
    text: str
    images: list[Image.Image]
    settings: dict[str, bool]
    """The processor's further arguments."""

    def inputs(self, processor: ProcessorMixin) -> BatchFeature:
        try:
            return chat.prompt_inputs(processor, self.text, self.images, self.settings)
        except (TypeError, ValueError, AttributeError, KeyError, IndexError) as error:
            raise _processor_error(processor, error) from error


def photograph(context: SampleContext, size: Sequence[int]) -> Image.Image:
    pixels = sample_media.images(context, 1, 3, *size)[0].transpose(1, 2, 0)
    return Image.fromarray(np.uint8(127.5 * pixels + 128))


def question(context: SampleContext) -> str:
    return QUESTIONS[context.index % len(QUESTIONS)]


def prompt_with(
    processor: ProcessorMixin, images: list[Image.Image], question: str = QUESTIONS[0]
) -> ImagePrompt:
    try:
        text = chat.image_prompt(processor, [("user", question)], len(images))
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise _processor_error(processor, error) from error
    return ImagePrompt(text, images, {})


def sample_prompt(
    processor: ProcessorMixin, context: SampleContext, image_count: int, most_tokens: int
) -> ImagePrompt | None:
    """Ask about photographs of several sizes, which shrink until the prompt is short enough."""
    indexes = range(context.index, context.index + image_count)
    no_tiles = {x: False for x in _TILING_SETTINGS if hasattr(processor.image_processor, x)}
    for divisor in (1, 2, 4, 8):
        sizes = ([side // divisor for side in IMAGE_SIZES[i % len(IMAGE_SIZES)]] for i in indexes)
        contexts = (dataclasses.replace(context, index=index) for index in indexes)
        prompt = prompt_with(processor, list(map(photograph, contexts, sizes)), question(context))
        inputs = prompt.inputs(processor)
        if inputs[PIXELS].numel() > _MOST_PIXEL_VALUES or inputs["input_ids"].numel() > most_tokens:
            prompt = prompt._replace(settings=no_tiles)
            inputs = prompt.inputs(processor)
        if inputs["input_ids"].numel() <= most_tokens:
            return prompt
    return None


def _processor_error(processor: ProcessorMixin, error: Exception) -> InputError:
    return InputError(
        f"The checkpoint's {type(processor).__name__} fails on a prompt with an image: "
        f"{first_line(error)}",
        "Save the model's whole processor beside it, with processor.save_pretrained().",
    )
