"""How a recorded call maps onto a graph's tensors, and the file that says so.

An argument is known by its path, such as `added_cond_kwargs.time_ids` or `x.0`.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch

from export_model.errors import InputError, first_line
from export_model.exporters.nesting import leaves
from export_model.exporters.tensors import as_real
from export_model.inference import edits

FILE = "calls.json"
KEPT = "kept.safetensors"
"""The tensors that the pipeline's own code reads from its components."""
_NOT_ARGUMENTS = ("generator", "return_dict")


@dataclass
class Input:
    name: str
    shape: list[int | None]
    is_size: bool = False
    """The argument is an integer that the model uses as a size. It is this input's length."""
    ones_like: str | None = None
    """For a mask that may be left out: the path of a tensor whose first axes are the mask's."""
    batch_like: str | None = None
    """For a tensor of which one item may stand for all: the path of one with the whole batch."""


@dataclass
class Signature:
    """One way in which an entry was called, and so one graph."""

    entry: str
    inputs: dict[str, Input]
    constants: dict[str, Any]
    result: Any = None
    """As `results.describe` gives it."""
    changes: dict[str, Any] = field(default_factory=dict)
    """The same for each list or dict among the arguments that the call writes to."""
    by_item: list[str] = field(default_factory=list)
    """If the graph takes one item of a batch at a time: the arguments that hold the items."""


@dataclass
class Recording:
    graphs: dict[str, Signature] = field(default_factory=dict)
    """By folder."""
    opened: list[str] = field(default_factory=list)
    """The entries whose own Python code runs, with graphs for the modules that it calls."""
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Of the components that have no family."""
    size: dict[str, int] = field(default_factory=dict)
    """The pipeline's arguments, such as `height`, that must have these values."""

    def write(self, folder: Path) -> None:
        (folder / FILE).write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1))

    @classmethod
    def read(cls, folder: Path) -> Recording | None:
        """None if every component has a family."""
        try:
            return msgspec.json.decode((folder / FILE).read_bytes(), type=cls)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            cause = f"{folder / FILE} is damaged: {first_line(error)}"
            raise InputError(cause, "Copy or export it again.") from error


def named_arguments(
    method: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """By name. What has its default value or asks for nothing is left out.

    The method is a hollow module's, and what was changed in that module is an argument too.
    """
    parameters = inspect.signature(method).parameters
    given = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    given[edits.ARGUMENT] = edits.made_to(method.__self__)

    def says_something(name: str, value: Any) -> bool:
        default = parameters[name].default if name in parameters else None
        if value is None or (isinstance(value, dict) and not value):
            return default not in (None, inspect.Parameter.empty) or _is_required(parameters, name)
        return not (isinstance(value, int | float | str) and value == default)

    order = [*(name for name in parameters if name in given), *given]
    return {x: given[x] for x in order if x not in _NOT_ARGUMENTS and says_something(x, given[x])}


def _is_required(parameters: Mapping[str, inspect.Parameter], name: str) -> bool:
    return name in parameters and parameters[name].default is inspect.Parameter.empty


def by_path(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {".".join(map(str, path)): value for path, value in leaves(arguments) if path}


def as_constant(value: Any) -> Any:
    """What stands for a value in the file."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return repr(value) if isinstance(value, torch.dtype | torch.device) else type(value).__name__


def items_of(arguments: Mapping[str, Any], holders: list[str]) -> list[dict[str, Any]]:
    """The call, split into one for each item of its batch."""
    present = [name for name in holders if name in arguments]
    count = len(arguments[present[0]]) if present else 1
    return [
        {**arguments, **{name: arguments[name][index : index + 1] for name in present}}
        for index in range(count)
    ]


def completed(given: dict[str, Any], inputs: Mapping[str, Input]) -> dict[str, Any]:
    """A mask that was left out masks nothing, and an item that the batch shares is repeated."""
    whole = dict(given)
    for path, port in inputs.items():
        if given.get(path) is None and port.ones_like in given:
            shape = given[port.ones_like].shape[: len(port.shape)]
            whole[path] = torch.ones(shape, dtype=torch.int64)
        if port.batch_like in given and getattr(whole.get(path), "shape", ())[:1] == (1,):
            whole[path] = whole[path].repeat_interleave(len(given[port.batch_like]), 0)
    return whole


def graph_inputs(given: Mapping[str, Any], inputs: Mapping[str, Input]) -> dict[str, torch.Tensor]:
    return {
        port.name: torch.zeros(given[path]) if port.is_size else as_real(given[path])
        for path, port in inputs.items()
    }


def misfit(given: Mapping[str, Any], signature: Signature) -> str | None:
    """How the arguments differ from those that the graph was made for. None if they do not."""
    wanted = signature.inputs.keys() | signature.constants.keys()
    if edited := sorted(x for x in given.keys() ^ wanted if x.startswith(edits.ARGUMENT)):
        return f"has another '{edited[0].partition('.')[2]}' than its graph was made with"
    if extra := sorted(given.keys() - wanted):
        return f"passes '{extra[0]}', for which its graph has no input"
    if lacking := sorted(wanted - given.keys()):
        return f"leaves out '{lacking[0]}', which its graph needs"
    for path, value in signature.constants.items():
        if as_constant(given[path]) != value:
            return (
                f"passes {path}={as_constant(given[path])!r}, and its graph is fixed to {value!r}"
            )
    for path, port in signature.inputs.items():
        if not isinstance(given[path], torch.Tensor | int | float):
            return f"passes no tensor as '{path}'"
        shape = [] if port.is_size else list(torch.as_tensor(given[path]).shape)
        fixed = zip(shape, port.shape, strict=False)
        if any(size not in (None, actual) for actual, size in fixed):
            sizes = ", ".join("any" if size is None else str(size) for size in port.shape)
            return f"passes '{path}' with shape {shape}, and its graph takes [{sizes}]"
    return None
