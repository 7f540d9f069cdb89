"""Inputs, options and the PyTorch model, for the tests of models that generate text."""

import json

import numpy as np
import pytest
import transformers
from PIL import Image

PROMPTS = ["Why?", "A longer prompt, past any window.", "One more one"]
TEXT, IMAGE = ("--task", "text-generation"), ("--task", "image-to-text")
CPU = ("--optimize-for", "cpu")
SLOW = pytest.mark.slow
OPTIONS = {"bart": TEXT, "trocr": IMAGE}


def in_pytorch(source):
    name = json.loads((source / "config.json").read_text())["architectures"][0]
    return getattr(transformers, name).from_pretrained(source)


def image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(255, size=(40, 90, 3), dtype="u1"))
