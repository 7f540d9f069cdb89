"""calls.json: how the calls that were recorded map onto the graphs' inputs and outputs.

An argument is known by its dotted path, such as `added_cond_kwargs.time_ids` or `x.0`.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from export_model.errors import InputError, first_line
from export_model.inference.diffusers import edits
from export_model.inference.pytree import leaves
from export_model.inference.tensors import as_real

FILE = "calls.json"
KEPT_TENSORS = "kept.safetensors"
"""The weights and buffers that the pipeline's own code reads from its components."""


class SignatureInput(msgspec.Struct):
    """The graph input that one argument feeds."""

    name: str
    shape: list[int | None]
    is_size: bool = False
    """The argument is an integer that the model uses as a size. It is this input's length."""
    ones_like: str | None = None
    """For a mask that may be left out: the path of a tensor whose first axes are the mask's."""
    batch_like: str | None = None
    """For a tensor that may have a batch size of 1: the path of one with the whole batch."""


class Signature(msgspec.Struct):
    """The calls to an entry point that one graph can run."""

    entry: str
    inputs: dict[str, SignatureInput]
    constants: dict[str, Any]
    result: Any = None
    """The result's structure, as `results.describe` gives it."""
    changes: dict[str, Any] = msgspec.field(default_factory=dict)
    """The same for each list or dict among the arguments that the call mutates."""
    by_item: list[str] = msgspec.field(default_factory=list)
    """If the graph takes one item of a batch at a time: the arguments that hold the items."""

    def graph_inputs(self, values: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Return the graph's inputs, from the arguments by path."""
        return {
            port.name: torch.zeros(values[path]) if port.is_size else as_real(values[path])
            for path, port in self.inputs.items()
        }

    def complete(self, values: dict[str, Any]) -> dict[str, Any]:
        """Add ones for a mask that was left out, and repeat an item that the batch shares."""
        complete = dict(values)
        for path, port in self.inputs.items():
            if values.get(path) is None and port.ones_like in values:
                shape = values[port.ones_like].shape[: len(port.shape)]
                complete[path] = torch.ones(shape, dtype=torch.int64)
            if port.batch_like in values and getattr(complete.get(path), "shape", ())[:1] == (1,):
                complete[path] = complete[path].repeat_interleave(len(values[port.batch_like]), 0)
        return complete

    def mismatch(self, values: Mapping[str, object]) -> str | None:
        """Describe how the arguments differ from those that the graph was made for, if they do."""
        expected = self.inputs.keys() | self.constants.keys()
        if edited := [path for path in values.keys() ^ expected if path.startswith(edits.ARGUMENT)]:
            return f"has another '{min(edited).partition('.')[2]}' than its graph was made with"
        if extra := values.keys() - expected:
            return f"passes '{min(extra)}', for which its graph has no input"
        if missing := expected - values.keys():
            return f"leaves out '{min(missing)}', which its graph needs"
        for path, constant in self.constants.items():
            if (passed := as_constant(values[path])) != constant:
                return f"passes {path}={passed!r}, and its graph is fixed to {constant!r}"
        for path, port in self.inputs.items():
            if not isinstance(values[path], torch.Tensor | int | float):
                return f"passes no tensor as '{path}'"
            shape = [] if port.is_size else list(torch.as_tensor(values[path]).shape)
            if any(dim not in (None, size) for size, dim in zip(shape, port.shape, strict=False)):
                dims = ", ".join("any" if dim is None else str(dim) for dim in port.shape)
                return f"passes '{path}' with shape {shape}, and its graph takes [{dims}]"
        return None


class Recording(msgspec.Struct):
    """The content of calls.json. A pipeline whose components all have a family has no such file."""

    graphs: dict[str, Signature] = msgspec.field(default_factory=dict)
    """By subfolder. An entry point's first graph has its name, and the next ends in "-2"."""
    split_entries: list[str] = msgspec.field(default_factory=list, name="opened")
    """The entry points that were split into submodules, so that their own Python code runs."""
    configs: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)
    """The config of each component that has no family."""
    size: dict[str, int] = msgspec.field(default_factory=dict)
    """The pipeline's arguments, such as `height`, that must have these values."""

    def write(self, folder: Path) -> None:
        (folder / FILE).write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1))

    @classmethod
    def read(cls, folder: Path) -> Recording:
        if not (folder / FILE).exists():
            return cls()
        try:
            return msgspec.json.decode((folder / FILE).read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            cause = f"{folder / FILE} is damaged: {first_line(error)}"
            raise InputError(cause, "Copy or export it again.") from error

    def match(self, entry: str, arguments: dict[str, Any]) -> tuple[str, dict[str, torch.Tensor]]:
        """Return the subfolder of the first graph that can run the call, and its inputs."""
        values, mismatches = by_path(arguments), []
        for name, signature in self.graphs.items():
            if signature.entry == entry:
                complete = signature.complete(values)
                mismatches.append(signature.mismatch(complete))
                if mismatches[-1] is None:
                    return name, signature.graph_inputs(complete)
        raise InputError(
            f"In its call to {entry}, the pipeline {mismatches[0]}.",
            "Leave out the option that changes this, or use the size that was exported.",
        )


def named_arguments(
    method: Any, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Return the arguments that differ from their defaults, and the proxy module's edits."""
    parameters = inspect.signature(method).parameters
    passed = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    passed[edits.ARGUMENT] = edits.since_snapshot(method.__self__)

    def matters(name: str, value: object) -> bool:
        default = parameters[name].default if name in parameters else None
        if name in ("generator", "return_dict"):
            return False
        if value is None or (isinstance(value, dict) and not value):
            return default is not None
        return not (isinstance(value, int | float | str) and value == default)

    in_order = [name for name in (*parameters, *passed) if name in passed]
    return {name: passed[name] for name in in_order if matters(name, passed[name])}


def by_path(arguments: Mapping[str, object]) -> dict[str, Any]:
    return {".".join(map(str, path)): value for path, value in leaves(arguments) if path}


def as_constant(value: object) -> object:
    """Return the value as calls.json holds it. Of any other object, only the class is kept."""
    if isinstance(value, int | float | str | None):
        return value
    return repr(value) if isinstance(value, torch.dtype | torch.device) else type(value).__name__


def split_batch(arguments: Mapping[str, Any], batched: list[str]) -> list[dict[str, Any]]:
    """Return one call for each item of the batch, which the `batched` arguments hold."""
    present = [name for name in batched if name in arguments]
    count = len(arguments[present[0]]) if present else 1
    return [
        {**arguments, **{name: arguments[name][index : index + 1] for name in present}}
        for index in range(count)
    ]
