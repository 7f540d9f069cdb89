"""Generating one seeded image with a pipeline, and images to give to it."""

import numpy as np
import torch
from helpers import psnr
from PIL import Image

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8))
MASK = Image.fromarray(np.tril(np.full((32, 32), 255, np.uint8)))


def generate(pipeline, **options):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(7)
    return pipeline(
        "a red fox", num_inference_steps=4, generator=generator, output_type="np", **options
    ).images


def image_psnr(first, second, **options):
    return psnr(generate(first, **options), generate(second, **options))
