"""Models that have their real class and config, and no weights.

Pipelines check classes and read attributes deep inside their models. A hollow model answers all of
that, and hands each actual call to a function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from accelerate import init_empty_weights

from export_model.errors import InputError

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the original method, and the call's arguments."""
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


class _Hollow:
    @property
    def device(self) -> torch.device:
        """Where the pipeline keeps its tensors between calls."""
        return torch.device("cpu")

    def to(self, *_: Any, **__: Any) -> Any:
        return self


def _has_no_weights(module: Any, inputs: Any) -> None:
    if not isinstance(module, _Hollow):
        raise inner_call_error(module)


def inner_call_error(module: Any) -> InputError:
    return InputError(
        f"That calls a {type(module).__name__} inside a component, for which there is no graph.",
        "Leave that option out (clip_skip and VAE tiling do this).",
    )


def _refusing(method: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"{method}() changes a component's weights or layers, which an export has fixed.",
            "Leave it out. For a LoRA, export again with --lora.",
        )

    return refuse


def refuse_edits(pipeline: Any) -> Any:
    """Otherwise they would change only the hollow models, and be ignored."""
    for method in _EDITS:
        if hasattr(pipeline, method):
            vars(pipeline)[method] = _refusing(method)
    return pipeline


def proxy_module(
    build: Callable[[], Any],
    handlers: Mapping[str, Handler],
    inner: Callable[[str], Handler] | None = None,
    with_tables: bool = False,
) -> Any:
    """The model that `build` makes, with a handler in place of each named method that it has.

    `inner` gives the handler for a call straight to the module at a path. Without it, one fails.
    `with_tables`, what the model computes when it is built is real, such as its rotary angles.
    """
    with init_empty_weights(include_buffers=False) if with_tables else torch.device("meta"):
        model = build()
    for path, child in list(model.named_modules())[1:]:
        if inner is None:
            child.register_forward_pre_hook(_has_no_weights)
        elif not with_tables or next(child.parameters(), None) is not None:
            child.forward = functools.partial(_handed, inner(path), child.forward)
    handlers = {name: handler for name, handler in handlers.items() if hasattr(model, name)}
    return hand_over(model, handlers).eval()


def _handed(handler: Handler, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An empty list, as of images that were not given, needs no weights and no graph."""
    if args and isinstance(args[0], list) and not args[0]:
        return method(*args, **kwargs)
    return handler(method, args, kwargs)


def hand_over(model: Any, handlers: Mapping[str, Handler]) -> Any:
    """The methods keep their signatures, from which `generate` learns what it may pass."""
    cls = type(model)

    def replacement(name: str, handler: Handler) -> Any:
        method = getattr(model, name)
        return functools.wraps(getattr(cls, name))(
            lambda _, *args, **kwargs: handler(method, args, kwargs)
        )

    members = {name: replacement(name, handler) for name, handler in handlers.items()}
    members |= {method: _refusing(method) for method in _EDITS if hasattr(model, method)}
    model.__class__ = type(cls.__name__, (_Hollow, cls), {"__module__": cls.__module__, **members})
    return model
