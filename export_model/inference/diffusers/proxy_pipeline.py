"""Building a diffusers pipeline whose models are proxy modules, so each call goes to a handler.

An entry point, or `entry`, is whatever the pipeline calls: a component (`unet`), its `encode` or
`decode` method (`vae_decoder`), or one of its submodules (`vae.post_quant_conv`).
"""

from __future__ import annotations

import functools
import inspect
import json
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from export_model.errors import InputError
from export_model.inference.diffusers import edits
from export_model.inference.proxy import MethodHandler, proxy_module, refuse_edits

logger = logging.getLogger(__name__)
EntryHandler = Callable[[str, Any, tuple[Any, ...], dict[str, Any]], object]
"""Takes the entry point's name, and then the arguments of a `MethodHandler`."""
AUTOENCODER_METHODS = ("decode", "encode")
FILTERS = ("safety_checker", "watermarker")
"""The components that filter or mark the finished images. They stay PyTorch models."""
ABSENT = [None, None]
"""In model_index.json, a component that the pipeline does without."""
_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
_SUFFIXES = {"forward": "", "decode": "_decoder", "encode": "_encoder"}


def locate(entry: str, components: Collection[str]) -> tuple[str, str, str]:
    """Return the entry point's component, its submodule's path or "", and its method's name."""
    owner, _, submodule = entry.partition(".")
    if submodule:
        return owner, submodule, "forward"
    named = ((entry.removesuffix(suffix), "", method) for method, suffix in _SUFFIXES.items())
    return next(location for location in named if location[0] in components)


def proxy_component(
    name: str, cls: Any, config: dict[str, Any], handler: EntryHandler, can_split: bool
) -> torch.nn.Module:
    """Build one component. With `can_split`, its own Python code can run, as its buffers exist."""

    def build() -> torch.nn.Module:
        if not hasattr(cls, "config_class"):
            return cls.from_config(config)
        # A standalone encoder may be saved with the config of its whole model.
        encoder_config = config.get("encoder") if cls.__name__.endswith("Encoder") else None
        return cls(cls.config_class.from_dict(encoder_config or config))

    def handler_for(suffix: str) -> MethodHandler:
        return functools.partial(handler, name + suffix)

    handlers = {method: handler_for(suffix) for method, suffix in _SUFFIXES.items()}
    model = proxy_module(build, handlers, lambda path: handler_for(f".{path}"), can_split)
    edits.take_snapshot(model)
    return model


def library_class(library: str, name: str) -> Any:
    """Return the class that model_index.json names, from diffusers or transformers alone."""
    name = "CLIPImageProcessor" if name == "CLIPFeatureExtractor" else name  # as diffusers does
    try:
        # A model that serves one pipeline alone is named by that pipeline's package.
        package = _LIBRARIES.get(library) or getattr(diffusers.pipelines, library, None)
        cls = getattr(package, name, None)
    except (ImportError, RuntimeError) as error:
        logger.debug("Cannot import %s.%s: %s", library, name, error)
        cls = None
    if not isinstance(cls, type):
        raise InputError(
            f"The pipeline needs {library}.{name}, which is not a class of diffusers or "
            "transformers here.",
            "Remote code is never run. Upgrade those libraries, or export each component alone.",
        )
    return cls


def components_in(index: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Return the library and class name of each component in model_index.json."""
    return {
        name: (value[0], value[1])
        for name, value in index.items()
        if isinstance(value, list) and list(map(type, value)) == [str, str]
    }


def assemble(
    folder: Path,
    configs: Mapping[str, dict[str, Any]],
    handler: EntryHandler,
    splittable: Collection[str],
    filters: bool = False,
) -> diffusers.DiffusionPipeline:
    """Build the folder's pipeline, with a proxy module for each model in `configs`.

    The Python code of the `splittable` ones can run, around its calls to submodules with weights.
    Without `filters`, the pipeline has no safety checker and no watermarker.
    """
    index = json.loads((folder / "model_index.json").read_bytes())
    pipeline_class, arguments = library_class("diffusers", index["_class_name"]), {}
    for name, parameter in list(inspect.signature(pipeline_class.__init__).parameters.items())[1:]:
        if index.get(name, ABSENT) != ABSENT:
            arguments[name] = index[name]
        elif parameter.default is parameter.empty:
            arguments[name] = None
    for name, (library, class_name) in components_in(index).items():
        cls = library_class(library, class_name)
        if name in configs:
            arguments[name] = proxy_component(name, cls, configs[name], handler, name in splittable)
        elif name not in FILTERS:
            arguments[name] = cls.from_pretrained(folder / name)
        elif filters:
            dtype = {"dtype" if hasattr(cls, "config_class") else "torch_dtype": torch.float32}
            arguments[name] = cls.from_pretrained(folder / name, use_safetensors=True, **dtype)
        else:
            arguments[name] = None
    return refuse_edits(pipeline_class(**arguments))
