"""Describing a component's result as JSON, and rebuilding it from a graph's outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from export_model.errors import InputError
from export_model.inference.pytree import KeyPath, leaves


class RebuiltOutput(dict[str, Any]):
    """Like `ModelOutput`: gives its fields by name, or by index among those that are not None."""

    def __getattr__(self, name: str) -> object:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | int | slice) -> object:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[object, ...]:
        return tuple(value for value in self.values() if value is not None)


class UnusedOutput:
    """A placeholder for a value that the pipeline never read, and that no graph computes."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def _refuse(cls, *_: object, **__: object) -> NoReturn:
        raise InputError(
            "That reads a component's output which the pipeline does not use by default, and "
            "which was not exported.",
            "Leave out the option that chooses it, such as clip_skip.",
        )

    __torch_function__ = __getitem__ = _refuse


def _children(value: Any) -> dict[Any, Any]:
    """Return the items of those containers that `rebuild` can make."""
    if isinstance(value, DiagonalGaussianDistribution):
        return {"parameters": value.parameters}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if isinstance(value, Mapping) else {}


def tensors_by_path(result: object) -> dict[KeyPath, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(result, _children) if torch.is_tensor(leaf)}


def describe(value: object, name_of: Callable[[KeyPath], str | None], path: KeyPath = ()) -> Any:
    """Return nested [kind, content] pairs. `name_of` names each tensor's output, or drops it."""
    if isinstance(value, torch.Tensor):
        name, kind = name_of(path), "complex" if value.is_complex() else "tensor"
        return ["unused", None] if name is None else [kind, name]
    items = [[key, describe(item, name_of, (*path, key))] for key, item in _children(value).items()]
    if isinstance(value, DiagonalGaussianDistribution):
        return ["gaussian", items[0][1]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [item for _, item in items]]
    if dataclasses.is_dataclass(value) or isinstance(value, Mapping):
        return ["result" if dataclasses.is_dataclass(value) else "dict", items]
    return ["constant", value] if isinstance(value, int | float | str | None) else ["unused", None]


def rebuild(structure: Any, runs: Sequence[Mapping[str, torch.Tensor]]) -> Any:
    """Invert `describe`. `runs` has the outputs for each item of a batch, or for all at once."""
    kind, content = structure
    if kind == "tensor":
        return runs[0][content] if len(runs) == 1 else torch.cat([run[content] for run in runs])
    if kind == "complex":
        return torch.view_as_complex(rebuild(["tensor", content], runs))
    if kind == "gaussian":
        parameters = rebuild(content, runs)
        is_unused = isinstance(parameters, UnusedOutput)
        return parameters if is_unused else DiagonalGaussianDistribution(parameters)
    if kind == "list" and len(content) == 1:  # a list of the batch's items
        return [rebuild(content[0], [run]) for run in runs]
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(rebuild(item, runs) for item in content)
    if kind in ("result", "dict"):
        fields = {key: rebuild(item, runs) for key, item in content}
        return RebuiltOutput(fields) if kind == "result" else fields
    return content if kind == "constant" else UnusedOutput()


def apply_return_dict(result: Any, kwargs: Mapping[str, object]) -> object:
    """Return the result as a tuple if the call had `return_dict=False`."""
    wants_tuple = kwargs.get("return_dict") is False and hasattr(type(result), "to_tuple")
    return result.to_tuple() if wants_tuple else result
