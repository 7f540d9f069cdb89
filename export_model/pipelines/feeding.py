"""From a call to a transformers model to its graph's inputs, and back to its outputs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from transformers.utils import ModelOutput

from export_model.errors import InputError
from export_model.pipelines import calls
from export_model.report import Port
from export_model.samples.arrays import Arrays

_NOT_IN_A_GRAPH = ("output_attentions", "output_hidden_states", "interpolate_pos_encoding")


class Graph(Protocol):
    inputs: list[Port]

    def __call__(self, inputs: Mapping[str, Any], /) -> Arrays: ...


def arguments(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, without those that ask for nothing."""
    for name in filter(kwargs.get, _NOT_IN_A_GRAPH):
        raise InputError(
            f"An export cannot follow {name}=True: its graph is fixed.",
            "Leave that option out (Whisper's word timestamps set it).",
        )
    return calls.flat(dict(zip(inspect.signature(method).parameters, args, strict=False)) | kwargs)


def _usual_value(name: str) -> int | None:
    """What a model assumes throughout an input that it is not given."""
    return 1 if name.endswith("_mask") else 0 if name == "token_type_ids" else None


def feeds(given: Mapping[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    """An input at its usual value may be left out by the caller, or be missing from the graph."""
    names = [port.name for port in ports]
    for name, value in given.items():
        is_extra = isinstance(value, torch.Tensor) and name not in names
        if is_extra and (_usual_value(name) is None or (value != _usual_value(name)).any()):
            raise InputError(
                f"The call passes '{name}', and the graph has no such input.",
                "Pass pictures or sounds of different sizes one at a time."
                if name.endswith("_mask")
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
