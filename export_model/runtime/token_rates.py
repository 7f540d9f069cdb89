"""How many tokens a second a decoder reads and writes. The tokens are fixed, since any will do."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from export_model.runtime.model import Model
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import PAST, PRESENT

_PROMPT, _NEW = 128, 64


def token_rates(
    model: Model, sample: Arrays, sizes: Mapping[str, int], limit: int | None, runs: int | None
) -> dict[str, Any]:
    """`sample` is a saved input, which gives the keys and values of an encoder if there is one."""
    room, batch = limit or 1 << 30, sizes.get("batch", 1)
    prompt = sizes.get("sequence", min(_PROMPT, room // 2))
    new = max(1, min(_NEW, room - prompt))
    first = {name: np.repeat(array[:1], batch, 0) for name, array in sample.items()}
    growing = [x.name.replace(PRESENT, PAST) for x in model.outputs if x.name.startswith(PRESENT)]
    first |= {name: first[name][:, :, :0] for name in growing}

    def step(held: Arrays, past: int, length: int) -> Arrays:
        own = {
            "input_ids": np.resize(sample["input_ids"], (batch, length)),
            "attention_mask": np.ones((batch, past + length), np.int64),
            "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
        }
        outputs = model.step(held | {name: x for name, x in own.items() if name in held})
        return held | {name: outputs[name.replace(PAST, PRESENT)] for name in growing}

    def one_text() -> tuple[float, float]:
        start = time.perf_counter()
        held = step(first, 0, prompt)
        middle = time.perf_counter()
        for past in range(prompt, prompt + new):
            held = step(held, past, 1)
        return middle - start, time.perf_counter() - middle

    step(first, 0, prompt)
    reading, writing = map(
        statistics.median, zip(*(one_text() for _ in range(runs or 3)), strict=True)
    )
    return {
        "prompt_tokens": prompt,
        "generated_tokens": new,
        "prompt_tokens_per_second": batch * prompt / reading,
        "generation_tokens_per_second": batch * new / writing,
    }
