"""Proxy modules: models with their real class and config, whose weights are on the meta device.

Pipelines check classes and read attributes deep inside their models. A proxy module supports all
of that, and redirects each actual call to a handler.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar

import torch
from accelerate import init_empty_weights

from export_model.errors import InputError

_T = TypeVar("_T")
_Model = TypeVar("_Model", bound=torch.nn.Module)
MethodHandler = Callable[[Any, tuple[Any, ...], dict[str, Any]], object]
"""Takes the bound method that was replaced, and the call's `args` and `kwargs`."""
_EDITING_METHODS = (
    *("add_adapter", "load_adapter", "set_adapters", "load_ip_adapter", "load_attn_procs"),
    *("fuse_lora", "load_lora_adapter", "load_lora_weights", "load_textual_inversion"),
    *("enable_freeu", "load_state_dict", "resize_token_embeddings"),
)


class _ProxyMixin:
    @property
    def device(self) -> torch.device:
        """Where the pipeline keeps its tensors between calls."""
        return torch.device("cpu")

    def to(self, *_: object, **__: object) -> Self:
        return self


def proxy_module(
    build: Callable[[], _Model],
    handlers: Mapping[str, MethodHandler],
    submodule_handler: Callable[[str], MethodHandler] | None = None,
    real_buffers: bool = False,
) -> _Model:
    """Build a model without weights, and redirect those of the named methods that it has.

    `submodule_handler` gives the handler for direct calls to the submodule at a path. Without it,
    such a call fails. With `real_buffers`, tensors that the constructor computes (such as rotary
    angles) have values, and submodules without parameters run as usual.
    """
    with init_empty_weights(include_buffers=False) if real_buffers else torch.device("meta"):
        model = build()
    for path, child in list(model.named_modules())[1:]:
        if submodule_handler is None:
            child.register_forward_pre_hook(_refuse_submodule_call)
        elif not real_buffers or next(child.parameters(), None) is not None:
            child.forward = functools.partial(_redirect, submodule_handler(path), child.forward)
    handlers = {name: handler for name, handler in handlers.items() if hasattr(model, name)}
    return redirect_methods(model, handlers).eval()


def _redirect(handler: MethodHandler, method: Any, /, *args: object, **kwargs: object) -> object:
    # An empty list, as of images that were not given, needs no weights and no graph.
    if args and isinstance(args[0], list) and not args[0]:
        return method(*args, **kwargs)
    return handler(method, args, kwargs)


def redirect_methods(model: _Model, handlers: Mapping[str, MethodHandler]) -> _Model:
    """Redirect the named methods. They keep their signatures, which `generate` inspects."""
    cls = type(model)

    def replacement(name: str, handler: MethodHandler) -> Callable[..., object]:
        method = getattr(model, name)
        return functools.wraps(getattr(cls, name))(
            lambda _, *args, **kwargs: handler(method, args, kwargs)
        )

    members = {name: replacement(name, handler) for name, handler in handlers.items()}
    members |= {name: _refusing(name) for name in _EDITING_METHODS if hasattr(model, name)}
    namespace = {"__module__": cls.__module__, **members}
    model.__class__ = type(cls.__name__, (_ProxyMixin, cls), namespace)
    return model


def _refuse_submodule_call(module: torch.nn.Module, inputs: object) -> None:
    if not isinstance(module, _ProxyMixin):
        raise submodule_call_error(module)


def submodule_call_error(module: torch.nn.Module) -> InputError:
    return InputError(
        f"That calls a {type(module).__name__} inside a component, for which there is no graph.",
        "Leave that option out (clip_skip and VAE tiling do this).",
    )


def refuse_edits(pipeline: _T) -> _T:
    """Make the methods that change weights or layers fail, since no graph would follow them."""
    for name in _EDITING_METHODS:
        if hasattr(pipeline, name):
            vars(pipeline)[name] = _refusing(name)
    return pipeline


def _refusing(method: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise InputError(
            f"{method}() changes a component's weights or layers, which an export has fixed.",
            "Leave it out. For a LoRA, export again with --lora.",
        )

    return refuse
