"""Components that have their real class and config, and no weights.

diffusers' pipelines check classes and read attributes deep inside their components. A shell answers
all of that, and hands each actual call to a function.
"""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import diffusers
import torch
import transformers

from export_model.errors import InputError

Handler = Callable[[str, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the component's folder name, the original method, and the call's arguments."""
LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
VAE_METHODS = {"vae_decoder": "decode", "vae_encoder": "encode"}
_EDITS = (
    "add_adapter",
    "enable_freeu",
    "fuse_lora",
    "load_adapter",
    "load_attn_procs",
    "load_ip_adapter",
    "load_lora_adapter",
    "load_lora_weights",
    "load_state_dict",
    "load_textual_inversion",
    "resize_token_embeddings",
    "set_adapters",
)


class _Shell:
    @property
    def device(self) -> torch.device:
        """Where the pipeline keeps its tensors between calls."""
        return torch.device("cpu")

    def to(self, *_: Any, **__: Any) -> Any:
        return self


def _has_no_weights(module: Any, inputs: Any) -> None:
    raise InputError(
        f"That option calls a {type(module).__name__} inside a component, and an export runs only "
        "whole components.",
        "Leave the option out (clip_skip and VAE tiling do this).",
    )


def _refusing(method: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"{method}() changes a component's weights or layers, which an export has fixed.",
            "Leave it out. For a LoRA, export again with --lora.",
        )

    return refuse


def refuse_edits(pipeline: Any) -> Any:
    """Otherwise they would change only the shells, and be ignored."""
    for method in _EDITS:
        if hasattr(pipeline, method):
            vars(pipeline)[method] = _refusing(method)
    return pipeline


def shell(name: str, cls: Any, config: dict[str, Any], handler: Handler) -> Any:
    with torch.device("meta"):
        model = (
            cls(cls.config_class.from_dict(config))
            if hasattr(cls, "config_class")
            else cls.from_config(config)
        )
    for child in list(model.modules())[1:]:
        child.register_forward_pre_hook(_has_no_weights)

    def handing_over(folder: str, method: Any) -> Any:
        return lambda _, *args, **kwargs: handler(folder, method, args, kwargs)

    methods = VAE_METHODS if name == "vae" else {name: "forward"}
    members = {
        method: handing_over(folder, getattr(model, method)) for folder, method in methods.items()
    }
    members |= {method: _refusing(method) for method in _EDITS if hasattr(model, method)}
    model.__class__ = type(cls.__name__, (_Shell, cls), {"__module__": cls.__module__, **members})
    return model.eval()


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
