"""The interface of a decoder: a graph that runs one step of text generation."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

PAST, PRESENT = "past_key_values", "present"
"""How the names of the key-value cache start, among the inputs and among the outputs."""
LOGITS = "logits"
EMBEDS = "inputs_embeds"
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


def is_state(input_name: str) -> bool:
    """Tell whether an input is part of a decoder's state, which may be empty."""
    return input_name.startswith(PAST)


@dataclass(frozen=True)
class DecoderSpec:
    """A decoder's state tensors and logits."""

    state: Mapping[str, str]
    """For each input that grows with the text, the output that gives its next value.

    Both are [batch, heads, tokens, size].
    """
    has_last_token_logits: bool = False
    """Whether `logits` has only the last token, and `ALL_LOGITS` has all of them on request."""
    logits: str = LOGITS

    @classmethod
    def of(cls, interface: _Interface) -> DecoderSpec | None:
        """Recognize a decoder by its tensors' names. Returns None for any other model."""
        outputs = {each.name for each in interface.outputs}
        inputs = (each.name or "" for each in interface.inputs)
        candidates = {name: name.replace(PAST, PRESENT) for name in inputs if is_state(name)}
        state = {name: output for name, output in candidates.items() if output in outputs}
        return cls(state, ALL_LOGITS in outputs) if state and LOGITS in outputs else None
