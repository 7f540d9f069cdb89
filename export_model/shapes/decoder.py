"""The interface of a decoder: a graph that runs one step of text generation."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

PAST, PRESENT = "past_key_values", "present"
"""How the names of the state start, among the inputs and among the outputs."""
CONV, RECURRENT = "conv_state", "recurrent_state"
"""The kinds of state that have a fixed size, as in `past_key_values.0.conv_state`."""
LOGITS = "logits"
EMBEDS = "inputs_embeds"
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
"""The names of an input that marks the tokens which see later ones, such as those of an image."""
ALL_POSITIONS, ALL_LOGITS = "all_positions", "all_logits"
"""An optional input and an output, in a graph whose `logits` has only the last token.

The output is empty unless the input is given as true.
"""
REPLY_TOKENS = 8
"""How many tokens of its reply each row of a chat sample ends with."""


class _Named(Protocol):
    @property
    def name(self) -> str | None: ...


class _Interface(Protocol):
    """An ONNX graph, a report or a loaded model."""

    @property
    def inputs(self) -> Sequence[_Named]: ...

    @property
    def outputs(self) -> Sequence[_Named]: ...


def token_input(inputs: Container[str | None]) -> str:
    """Name the input that gives a step's new tokens. Its first axes are [batch, sequence]."""
    return EMBEDS if EMBEDS in inputs and "input_ids" not in inputs else "input_ids"


def usual_positions(mask: np.ndarray) -> np.ndarray:
    """Return the positions that `generate` gives: for each token, the real ones before it."""
    return np.asarray((mask.cumsum(1) - 1).clip(0))


def is_state(input_name: str) -> bool:
    """Tell whether an input is part of a decoder's state, which may be empty."""
    return input_name.startswith(PAST)


def is_fixed_state(name: str) -> bool:
    """Tell whether an input or output is a convolution or recurrent state, which does not grow."""
    return name.startswith((PAST, PRESENT)) and (CONV in name or RECURRENT in name)


def shape_at_start(name: str, shape: Sequence[int | str | None], batch: int) -> tuple[int, ...]:
    """Return a state's shape at the start of a text, where it is all zeros or has no tokens."""
    sizes = [batch, *(size if isinstance(size, int) else 0 for size in shape[1:])]
    return tuple(sizes if is_fixed_state(name) else [*sizes[:2], 0, *sizes[3:]])


def at_start(name: str, like: np.ndarray, batch: int) -> np.ndarray:
    """Return a state's value at the start of a text, given any other value of it."""
    return np.zeros(shape_at_start(name, like.shape, batch), like.dtype)


def by_layer(names: Iterable[str], prefix: str = PAST, side: str = "") -> list[dict[str, str]]:
    """Return each layer's tensors' names, by their last part. A layer may have none.

    `side` is "decoder" or "encoder" in a model with both.
    """
    layers: list[dict[str, str]] = []
    for name in names:
        first, *middle, part = name.split(".") if "." in name else ("", name)
        if first == prefix and "".join(middle[1:]) == side:
            index = int(middle[0])
            layers += [{} for _ in range(index + 1 - len(layers))]
            layers[index][part] = name
    return layers


@dataclass(frozen=True)
class DecoderSpec:
    """A decoder's state tensors and logits."""

    state: Mapping[str, str]
    """For each input that a step changes, the output that gives its next value."""
    has_last_token_logits: bool = False
    """Whether `logits` has only the last token, and `ALL_LOGITS` has all of them on request."""
    logits: str = LOGITS

    @property
    def growing(self) -> dict[str, str]:
        """The keys and values, which are [batch, heads, tokens, size]. There may be none."""
        return {name: output for name, output in self.state.items() if not is_fixed_state(name)}

    @property
    def fixed(self) -> dict[str, str]:
        """The convolution and recurrent states, which are [batch, ...] and cannot be cropped."""
        return {name: output for name, output in self.state.items() if is_fixed_state(name)}

    @functools.cached_property
    def layers(self) -> dict[str, list[dict[str, str]]]:
        """`by_layer` of the state, for each side that it may have."""
        return {side: by_layer(self.state, PAST, side) for side in ("", "decoder")}

    @classmethod
    def of(cls, interface: _Interface) -> DecoderSpec | None:
        """Recognize a decoder by its tensors' names. Returns None for any other model."""
        outputs = {each.name for each in interface.outputs}
        inputs = (each.name or "" for each in interface.inputs)
        candidates = {name: name.replace(PAST, PRESENT) for name in inputs if is_state(name)}
        state = {name: output for name, output in candidates.items() if output in outputs}
        return cls(state, ALL_LOGITS in outputs) if state and LOGITS in outputs else None
