"""What a component returns, as plain data, and the same again around a graph's outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from export_model.errors import InputError

Path = tuple[Any, ...]
_SEQUENCES = {"list": list, "tuple": tuple}


class Result(dict[str, Any]):
    """Like the libraries' result classes: fields by name, or by place among those that are set."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(value for value in self.values() if value is not None)


class Unused:
    """Holds the place of a value that the pipeline never read, and that no graph computes."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "That reads a component's output which the pipeline does not use by default, and "
            "which was not exported.",
            "Leave out the option that chooses it, such as clip_skip.",
        )

    __torch_function__ = __getitem__ = _refuse


def describe(value: Any, name_of: Callable[[Path, torch.Tensor], str | None], path: Path) -> Any:
    """Nested [kind, content] pairs. `name_of` gives each tensor's output, or None to drop it."""
    if isinstance(value, torch.Tensor):
        name = name_of(path, value)
        kind = "complex" if value.is_complex() else "tensor"
        return ["unused", None] if name is None else [kind, name]
    if isinstance(value, DiagonalGaussianDistribution):
        return ["gaussian", describe(value.parameters, name_of, (*path, "parameters"))]
    if isinstance(value, list | tuple):
        parts = [describe(x, name_of, (*path, index)) for index, x in enumerate(value)]
        return ["list" if isinstance(value, list) else "tuple", parts]
    if dataclasses.is_dataclass(value):
        fields = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
        return ["result", describe(fields, name_of, path)[1]]
    if isinstance(value, Mapping):
        return ["dict", [[key, describe(x, name_of, (*path, key))] for key, x in value.items()]]
    is_plain = value is None or isinstance(value, bool | int | float | str)
    return ["constant", value] if is_plain else ["unused", None]


def tensors_in(value: Any, path: Path = ()) -> dict[Path, torch.Tensor]:
    found: dict[Path, torch.Tensor] = {}
    describe(value, found.__setitem__, path)
    return found


def rebuild(description: Any, runs: list[Mapping[str, torch.Tensor]]) -> Any:
    """`runs` has the outputs for each item of a batch, or for the whole batch at once."""
    kind, content = description
    if kind == "tensor":
        return runs[0][content] if len(runs) == 1 else torch.cat([run[content] for run in runs])
    if kind == "complex":
        return torch.view_as_complex(rebuild(["tensor", content], runs))
    if kind == "gaussian":
        parameters = rebuild(content, runs)
        is_unused = isinstance(parameters, Unused)
        return parameters if is_unused else DiagonalGaussianDistribution(parameters)
    if kind == "list" and len(content) == 1:  # a list of the batch's items
        return [rebuild(content[0], [run]) for run in runs]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](rebuild(part, runs) for part in content)
    if kind in ("result", "dict"):
        return (Result if kind == "result" else dict)((k, rebuild(x, runs)) for k, x in content)
    return content if kind == "constant" else Unused()


def as_asked(result: Any, kwargs: Mapping[str, Any]) -> Any:
    wants_tuple = kwargs.get("return_dict") is False and hasattr(type(result), "to_tuple")
    return result.to_tuple() if wants_tuple else result
