"""Measuring a decoder's tokens per second, for the prompt and for generation."""

from __future__ import annotations

import statistics
import time

import numpy as np

from export_model.runtime.model import Model
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import DecoderSpec
from export_model.shapes.expressions import Sizes

_PROMPT_TOKENS, _NEW_TOKENS = 128, 64


def token_rates(
    model: Model, sample: Arrays, sizes: Sizes, max_length: int | None, runs: int | None
) -> dict[str, float]:
    """Time the generation of a text. `sample` gives the tokens, and an encoder's cache if any."""
    decoder = DecoderSpec.of(model)
    assert decoder is not None
    max_length, batch = max_length or 1 << 30, sizes.get("batch", 1)
    prompt = sizes.get("sequence", min(_PROMPT_TOKENS, max_length // 2))
    new = max(1, min(_NEW_TOKENS, max_length - prompt))
    initial = {name: np.repeat(array[:1], batch, 0) for name, array in sample.items()}
    initial |= {name: initial[name].take([], decoder.growing_axis) for name in decoder.state}

    def step(inputs: Arrays, past: int, length: int) -> Arrays:
        tokens = {
            "input_ids": np.resize(sample["input_ids"], (batch, length)),
            "attention_mask": np.ones((batch, past + length), np.int64),
            "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
        }
        outputs = model.step({name: tokens.get(name, array) for name, array in inputs.items()})
        return inputs | {name: outputs[present] for name, present in decoder.state.items()}

    step(initial, 0, prompt)  # a warm-up
    prefill_times, decode_times = [], []
    for _ in range(runs or 3):
        start = time.perf_counter()
        inputs = step(initial, 0, prompt)
        middle = time.perf_counter()
        for past in range(prompt, prompt + new):
            inputs = step(inputs, past, 1)
        decode_times.append(time.perf_counter() - middle)
        prefill_times.append(middle - start)
    return {
        "prompt_tokens": prompt,
        "generated_tokens": new,
        "prompt_tokens_per_second": batch * prompt / statistics.median(prefill_times),
        "generation_tokens_per_second": batch * new / statistics.median(decode_times),
    }
