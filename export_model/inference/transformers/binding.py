"""Input binding: from a call to a transformers model to its graph's inputs, and back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from transformers.utils import ModelOutput

from export_model.errors import InputError
from export_model.inference.tensors import output_tensors
from export_model.report import Port
from export_model.shapes.arrays import Arrays

_UNSUPPORTED = ("output_attentions", "output_hidden_states", "interpolate_pos_encoding")
_NO_EFFECT = ("return_dict", "use_cache", "tokenizer", "assistant_tokenizer")
"""Arguments that only choose the result's type, or that `generate` passes on from its own."""
_MASKS = ("attention_mask", "encoder_attention_mask", "decoder_attention_mask", "pixel_mask")
_FILL_VALUES = dict.fromkeys(_MASKS, 1) | {"token_type_ids": 0}
"""The value that a model assumes throughout an input that it is not given."""


class Runnable(Protocol):
    """A loaded graph, or the PyTorch model behind the same interface."""

    inputs: list[Port]

    def __call__(self, inputs: Mapping[str, Any], /) -> Arrays: ...


@functools.cache
def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Return a method's parameters after `self`. A decoder needs them for every token."""
    return dict(list(inspect.signature(function).parameters.items())[1:])


def bind_arguments(
    method: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ports: Sequence[Port]
) -> dict[str, Any]:
    """Return the arguments of a call to a model's method by name, without those of no effect."""
    parameters = _parameters(method.__func__)
    arguments = dict(zip(parameters, args, strict=False)) | kwargs
    for name in _UNSUPPORTED:
        if arguments.get(name):
            raise InputError(
                f"An export does not support {name}=True: its graph is fixed.",
                "Leave that option out (Whisper's word timestamps set it).",
            )
    if "token_type_ids" in parameters:
        _check_token_types(method.__self__.config, arguments.get("token_type_ids"), ports)

    def has_no_effect(name: str, value: object) -> bool:
        if value is None or name in _NO_EFFECT or (name == "mm_encoder_outputs" and not value):
            return True
        if value is False and (name in _UNSUPPORTED or name.startswith(("output_", "return_"))):
            return True
        is_plain = isinstance(value, int | float | str) and name in parameters
        return is_plain and value == parameters[name].default

    return {name: value for name, value in arguments.items() if not has_no_effect(name, value)}


def _check_token_types(config: object, token_types: object, ports: Sequence[Port]) -> None:
    """Refuse a mismatch in a model such as GPT-2, where zero token types differ from none."""
    is_input = any(port.name == "token_type_ids" for port in ports)
    has_type_embedding = hasattr(config, "type_vocab_size") or hasattr(config, "vision_config")
    if not has_type_embedding and is_input != (token_types is not None):
        raise InputError(
            f"This export's graph was made {'with' if is_input else 'without'} token_type_ids.",
            "Pass them." if is_input else "Leave them out.",
        )


def _is_default(name: str, value: object) -> bool:
    """Tell whether an input has its default. A 4D mask never has: it replaces the causal one."""
    if name not in _FILL_VALUES or not isinstance(value, torch.Tensor):
        return False
    return value.ndim < 4 and bool((value == _FILL_VALUES[name]).all())


def bind_inputs(arguments: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    """Return the graph's inputs. The call or the graph may lack an input that has its default."""
    names = [port.name for port in ports]
    for name, value in arguments.items():
        if name not in names and not _is_default(name, value):
            raise InputError(
                f"The call passes '{name}', and the graph has no such input.",
                "Pass images or audio clips of different sizes one at a time."
                if name in _MASKS
                else f"Pass only: {', '.join(names)}.",
            )
    inputs = {name: arguments[name] for name in names if name in arguments}
    tokens = next((tensor for tensor in inputs.values() if tensor.ndim == 2), None)
    for name in names:
        if name not in inputs and name in _FILL_VALUES and tokens is not None:
            inputs[name] = torch.full(tokens.shape, _FILL_VALUES[name])
    return inputs


def run(graph: Runnable, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return output_tensors(graph(bind_inputs(arguments, graph.inputs)))


def model_output(outputs: Mapping[str, object], kwargs: Mapping[str, object]) -> ModelOutput:
    """Wrap outputs as `forward` would, which is in a tuple with `return_dict=False`."""
    wrapped = ModelOutput(**outputs)
    return wrapped.to_tuple() if kwargs.get("return_dict") is False else wrapped
