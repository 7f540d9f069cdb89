"""A diffusers pipeline whose components are hollow: each call goes to a function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import diffusers
import transformers

from export_model.errors import InputError
from export_model.pipelines.hollow import hollow, refuse_edits

Handler = Callable[[str, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the component's folder name, the original method, and the call's arguments."""
LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
VAE_METHODS = {"vae_decoder": "decode", "vae_encoder": "encode"}


def shell(name: str, cls: Any, config: dict[str, Any], handler: Handler) -> Any:
    def build() -> Any:
        if hasattr(cls, "config_class"):
            return cls(cls.config_class.from_dict(config))
        return cls.from_config(config)

    methods = VAE_METHODS if name == "vae" else {name: "forward"}
    return hollow(build, {x: functools.partial(handler, folder) for folder, x in methods.items()})


def library_class(library: str, name: str) -> Any:
    found = None
    with contextlib.suppress(ImportError, RuntimeError):
        found = getattr(LIBRARIES.get(library), name, None)
    if not isinstance(found, type):
        raise InputError(
            f"The pipeline needs {library}.{name}, which is not a class of diffusers or "
            "transformers here.",
            "Remote code is never run. Upgrade those libraries, or export each component alone.",
        )
    return found


def parts_of(index: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The components that model_index.json names, with their library and class."""
    return {
        name: (entry[0], entry[1])
        for name, entry in index.items()
        if isinstance(entry, list) and len(entry) == 2 and entry[0]
    }


def assemble(folder: Path, configs: Mapping[str, dict[str, Any]], handler: Handler) -> Any:
    """The pipeline of the folder's model_index.json, with a shell for each model in `configs`."""
    index = json.loads((folder / "model_index.json").read_bytes())
    cls = library_class("diffusers", index["_class_name"])
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    given: dict[str, Any] = {p.name: None for p in parameters if p.default is p.empty}
    given |= {
        p.name: index[p.name] for p in parameters if not isinstance(index.get(p.name, []), list)
    }
    for name, entry in parts_of(index).items():
        part = library_class(*entry)
        given[name] = (
            shell(name, part, configs[name], handler)
            if name in configs
            else part.from_pretrained(folder / name)
        )
    return refuse_edits(cls(**given))
