"""A diffusers pipeline whose components are hollow: each call goes to a function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from export_model.errors import InputError
from export_model.inference import edits
from export_model.inference.proxy import proxy_module, refuse_edits

Handler = Callable[[str, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the entry's name, the original method, and the call's arguments.

An entry is what a pipeline calls: a component (`unet`), its `encode` or `decode` (`vae_decoder`),
or a module inside it (`vae.post_quant_conv`).
"""
LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
CODING = {"decode": "_decoder", "encode": "_encoder"}
SCREENS = ("safety_checker", "watermarker")
"""The components that filter or mark the finished images. They stay PyTorch models."""
_ABSENT = [None, None]
"""In model_index.json, a component that the pipeline does without."""
_ENDINGS = {"forward": "", **CODING}


def place_of(entry: str, components: Collection[str]) -> tuple[str, str]:
    """The entry's component, and the path from there to its method."""
    owner, _, inner = entry.partition(".")
    if inner:
        return owner, f"{inner}.forward"
    named = ((entry.removesuffix(ending), method) for method, ending in _ENDINGS.items())
    return next((owner, method) for owner, method in named if owner in components)


def original_method(shell: Any, name: str) -> Any:
    """`name` is as `place_of` gives it."""
    path, _, method = name.rpartition(".")
    module = shell.get_submodule(path)
    return functools.partial(
        getattr(type(module) if path else type(shell).__bases__[-1], method), module
    )


def shell(name: str, cls: Any, config: dict[str, Any], handler: Handler, can_run: bool) -> Any:
    def build() -> Any:
        if hasattr(cls, "config_class"):
            # A lone encoder may be saved with the config of its whole model.
            own = config.get("encoder") if cls.__name__.endswith("Encoder") else None
            return cls(cls.config_class.from_dict(own or config))
        return cls.from_config(config)

    handlers = {x: functools.partial(handler, name + ending) for x, ending in _ENDINGS.items()}
    model = proxy_module(
        build, handlers, lambda x: functools.partial(handler, f"{name}.{x}"), can_run
    )
    edits.remember(model)
    return model


def library_class(library: str, name: str) -> Any:
    found = None
    name = "CLIPImageProcessor" if name == "CLIPFeatureExtractor" else name  # as diffusers does
    with contextlib.suppress(ImportError, RuntimeError):
        # A model that serves one pipeline alone is named by that pipeline's package.
        found = getattr(
            LIBRARIES.get(library) or getattr(diffusers.pipelines, library, None), name, None
        )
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
        if isinstance(entry, list) and [type(each) for each in entry] == [str, str]
    }


def assemble(
    folder: Path,
    configs: Mapping[str, dict[str, Any]],
    handler: Handler,
    opened: Collection[str],
    screens: bool = False,
) -> Any:
    """The pipeline of the folder's model_index.json, with a shell for each model in `configs`.

    The Python code of those in `opened` can run, around its calls to modules that have weights.
    Without `screens`, it has no safety checker and no watermarker.
    """
    index = json.loads((folder / "model_index.json").read_bytes())
    cls = library_class("diffusers", index["_class_name"])
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    given: dict[str, Any] = {p.name: None for p in parameters if p.default is p.empty}
    given |= {p.name: index[p.name] for p in parameters if index.get(p.name, _ABSENT) != _ABSENT}
    for name, entry in parts_of(index).items():
        part = library_class(*entry)
        if name in configs:
            given[name] = shell(name, part, configs[name], handler, name in opened)
        elif name not in SCREENS:
            given[name] = part.from_pretrained(folder / name)
        elif screens:
            as_floats = {"dtype" if hasattr(part, "config_class") else "torch_dtype": torch.float32}
            given[name] = part.from_pretrained(folder / name, use_safetensors=True, **as_floats)
        else:
            given[name] = None
    return refuse_edits(cls(**given))
