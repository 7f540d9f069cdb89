"""Dividing what a vision-language model's processor gives among calls of the vision graph.

That graph takes one image, or one tile of an image. The models loop over images in Python, which
no graph could follow, and attention on many tiles at once can take gigabytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch

from export_model.errors import InputError
from export_model.shapes.vision_language import GRID, PIXELS


def single_images(inputs: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Divide a batch into images or tiles, each with the axes of the whole."""
    pixels = inputs[PIXELS]
    if pixels.ndim == 5 and all(x.shape[:2] == pixels.shape[:2] for x in inputs.values()):
        # [texts, tiles, ...], where a text with fewer tiles is padded with tiles of zeros
        for text, tile in pixels.flatten(2).any(2).nonzero().tolist():
            yield {name: x[text : text + 1, tile : tile + 1] for name, x in inputs.items()}
        return
    parts = {name: x.split(1) for name, x in inputs.items()}
    if GRID in inputs and pixels.ndim == 2:  # the patches of all images follow one another
        parts[PIXELS] = pixels.split(inputs[GRID].prod(1).tolist())
    if len(set(map(len, parts.values()))) > 1:
        shapes = ", ".join(f"{name} is {list(x.shape)}" for name, x in inputs.items())
        raise InputError(
            f"These inputs cannot be divided into single images: {shapes}.",
            "Pass them as the processor gave them.",
        )
    for tensors in zip(*parts.values(), strict=True):
        yield dict(zip(parts, tensors, strict=True))
