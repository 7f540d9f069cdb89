"""From a call to a transformers model to its graph's inputs, and back to its outputs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from transformers.utils import ModelOutput

from export_model.errors import InputError
from export_model.report import Port
from export_model.shapes.arrays import Arrays

_NOT_IN_A_GRAPH = ("output_attentions", "output_hidden_states", "interpolate_pos_encoding")
_NO_EFFECT = ("return_dict", "use_cache", "tokenizer", "assistant_tokenizer")
"""They choose the result's form, or are `generate`'s own, which it passes on."""
_MASKS = ("attention_mask", "encoder_attention_mask", "decoder_attention_mask", "pixel_mask")


class Graph(Protocol):
    inputs: list[Port]

    def __call__(self, inputs: Mapping[str, Any], /) -> Arrays: ...


def arguments(
    method: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ports: Sequence[Port]
) -> dict[str, Any]:
    """By name, without those that ask for nothing. `method` is the model's own."""
    parameters = inspect.signature(method).parameters
    given = dict(zip(parameters, args, strict=False)) | kwargs
    for name in filter(given.get, _NOT_IN_A_GRAPH):
        raise InputError(
            f"An export cannot follow {name}=True: its graph is fixed.",
            "Leave that option out (Whisper's word timestamps set it).",
        )
    if "token_type_ids" in parameters:
        _check_token_types(method.__self__.config, given.get("token_type_ids"), ports)

    def asks_for_nothing(name: str, value: Any) -> bool:
        if value is None or name in _NO_EFFECT:
            return True
        if value is False and (name in _NOT_IN_A_GRAPH or name.startswith(("output_", "return_"))):
            return True
        is_plain = isinstance(value, int | float | str) and name in parameters
        return is_plain and value == parameters[name].default

    return {name: value for name, value in given.items() if not asks_for_nothing(name, value)}


def _check_token_types(config: Any, given: Any, ports: Sequence[Port]) -> None:
    """In GPT-2 and its like, token types are tokens, so that zeros are not the same as none."""
    is_input = any(port.name == "token_type_ids" for port in ports)
    are_types = hasattr(config, "type_vocab_size") or hasattr(config, "vision_config")
    if not are_types and is_input != (given is not None):
        raise InputError(
            f"This export's graph was made {'with' if is_input else 'without'} token_type_ids.",
            "Pass them." if is_input else "Leave them out.",
        )


def _usual_value(name: str) -> int | None:
    """What a model assumes throughout an input that it is not given."""
    return 1 if name in _MASKS else 0 if name == "token_type_ids" else None


def _is_usual(name: str, value: Any) -> bool:
    """A mask with four axes takes the place of the model's own, such as the causal one."""
    usual = _usual_value(name)
    is_tensor = isinstance(value, torch.Tensor) and value.ndim < 4
    return usual is not None and is_tensor and bool((value == usual).all())


def feeds(given: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    """An input at its usual value may be left out by the caller, or be missing from the graph."""
    names = [port.name for port in ports]
    for name, value in given.items():
        if name not in names and not _is_usual(name, value):
            raise InputError(
                f"The call passes '{name}', and the graph has no such input.",
                "Pass images or sounds of different sizes one at a time."
                if name in _MASKS
                else f"Pass only: {', '.join(names)}.",
            )
    found = {name: given[name] for name in names if name in given}
    tokens = next((x for x in found.values() if x.ndim == 2), None)
    for name in names:
        if name not in found and tokens is not None and (value := _usual_value(name)) is not None:
            found[name] = torch.full(tokens.shape, value)
    return found


def run(graph: Graph, given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return as_tensors(graph(feeds(given, graph.inputs)))


def as_tensors(outputs: Arrays) -> dict[str, torch.Tensor]:
    tensors = {name: torch.from_numpy(array) for name, array in outputs.items()}
    return {name: x.float() if x.dtype == torch.float16 else x for name, x in tensors.items()}


def result(outputs: Mapping[str, Any], kwargs: Mapping[str, Any]) -> Any:
    found = ModelOutput(**outputs)
    return found.to_tuple() if kwargs.get("return_dict") is False else found
