"""Equal code for the parts of torch and its libraries that torch.export cannot follow.

It is in place only while a model is traced, so the reference is still the model's own code.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from export_model.exporters.patches import encoders


class _LikeInt(type):
    def __call__(cls, *args: Any) -> Any:
        is_size = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
        return torch.sym_int(args[0]) if is_size else int(*args)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)


class _Int(metaclass=_LikeInt):
    pass


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


@contextlib.contextmanager
def _replaced(place: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    before = {name: place[name]} if name in place else {}
    place[name] = value
    try:
        yield
    finally:
        del place[name]
        place.update(before)


def _pairwise(extreme: Any, *args: Any, **kwargs: Any) -> Any:
    is_of_sizes = len(args) > 2 and any(isinstance(each, torch.SymInt) for each in args)
    return extreme(*([args] if is_of_sizes else args), **kwargs)


def _root(usual: Any, value: Any) -> Any:
    is_size = isinstance(value, torch.SymInt | torch.SymFloat)
    return torch.sym_sqrt(torch.sym_float(value)) if is_size else usual(value)


@contextlib.contextmanager
def arithmetic_keeps_sizes() -> Iterator[None]:
    """Within a trace. The `max` of three sizes would bind them, and `math.sqrt` would fix one."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(vars(math), "sqrt", functools.partial(_root, math.sqrt)))
        for name in ("max", "min"):
            own = functools.partial(_pairwise, getattr(builtins, name))
            stack.enter_context(_replaced(vars(builtins), name, own))
        yield


def _isinstance(value: Any, kind: Any) -> bool:
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)
    return isinstance(value, kind) or isinstance(plain, kind)


@contextlib.contextmanager
def sizes_are_ints(namespaces: list[dict[str, Any]]) -> Iterator[None]:
    """`isinstance(size, int)` would be false in a trace alone, so these files get another."""
    with contextlib.ExitStack() as stack:
        for each in namespaces:
            if "isinstance" not in each:
                stack.enter_context(_replaced(each, "isinstance", _isinstance))
        yield


def _of_transformers(model: torch.nn.Module) -> list[Any]:
    return [x for x in model.modules() if type(x).__module__.startswith("transformers.models.")]


@contextlib.contextmanager
def int_keeps_sizes(model: torch.nn.Module) -> Iterator[None]:
    """`int(size)` and `len(tensor)` would fix an axis, so the layers' files get others."""
    with contextlib.ExitStack() as stack:
        for name in {type(layer).__module__ for layer in model.modules()}:
            if name.startswith(("transformers.models.", "diffusers.models.")):
                stack.enter_context(_replaced(vars(sys.modules[name]), "int", _Int))
                stack.enter_context(_replaced(vars(sys.modules[name]), "len", _len))
        yield


def _experts_in(model: torch.nn.Module) -> list[Any]:
    """The layers of transformers' common form for a mixture of experts."""
    layers = _of_transformers(model)
    return [x for x in layers if hasattr(x, "is_transposed") and not x.has_post_expert_norm]


def _every_expert(
    layer: Any, states: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """All run on every token, and those that were not chosen get a weight of 0."""

    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        weight = getattr(layer, name)
        y = x @ (weight if layer.is_transposed else weight.transpose(1, 2))
        return y + getattr(layer, f"{name}_bias")[:, None] if layer.has_bias else y

    inner = linear(states[None], "gate_up_proj" if layer.has_gate else "up_proj")
    inner = layer._apply_gate(inner) if layer.has_gate else layer.act_fn(inner)
    is_chosen = chosen == torch.arange(layer.num_experts)[:, None, None]
    return (linear(inner, "down_proj") * (is_chosen * weights).sum(2, keepdim=True)).sum(0)


def _every_listed_expert(
    layer: Any, states: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> Any:
    """As `_every_expert`, where each is a module of its own."""
    chosen, weights = (x.reshape(-1, layer.num_activated_experts) for x in (chosen, weights))
    return sum(
        expert(states) * ((chosen == number) * weights).sum(1, keepdim=True)
        for number, expert in enumerate(layer.experts)
    )


def _mask_later_frames(
    layer: Any, frames: int, pixels: int, dtype: Any, device: Any, batch_size: int
) -> torch.Tensor:
    frame = torch.arange(frames * pixels) // pixels
    return (frame <= frame[:, None]).expand(batch_size, -1, -1)


def _norm_all_frames(layer: Any, video: torch.Tensor) -> torch.Tensor:
    frames = layer.norm_layer(video.transpose(1, 2).flatten(0, 1))
    return frames.unflatten(0, (video.shape[0], -1)).transpose(1, 2)


_WITHOUT_LOOPS: dict[str, tuple[str, Callable[..., Any]]] = {
    "HunyuanVideo15AttnBlock": ("prepare_causal_attention_mask", _mask_later_frames),
    "MochiChunkedGroupNorm3D": ("forward", _norm_all_frames),
    "MOEFeedForwardSwiGLU": ("moe_infer", _every_listed_expert),
}
"""diffusers' layers with a method that loops over frames or tokens, and its stand-in."""


def _methods_to_replace(model: torch.nn.Module) -> list[tuple[Any, str, Callable[..., Any]]]:
    return [(layer, "forward", _every_expert) for layer in _experts_in(model)] + [
        (layer, *_WITHOUT_LOOPS[type(layer).__name__])
        for layer in model.modules()
        if type(layer).__name__ in _WITHOUT_LOOPS and type(layer).__module__.startswith("diffusers")
    ]


def notes_on(model: torch.nn.Module) -> list[str]:
    used = {stand_in for _, _, stand_in in _methods_to_replace(model)}
    note = "Every expert runs on every token, so the graph does more arithmetic than PyTorch."
    return [note] if used & {_every_expert, _every_listed_expert} else []


def _rescaled_rotary(layer: Any, x: torch.Tensor, position_ids: torch.Tensor) -> Any:
    """Dynamic scaling, as the layer's next call does it, with no branch on the positions."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    length = position_ids.max() + 1
    is_short = length < layer.original_max_seq_len
    length = length.clamp(min=layer.max_seq_len_cached)
    scaled, _ = ROPE_INIT_FUNCTIONS["dynamic"](layer.config, x.device, seq_len=length)
    frequencies = torch.where(is_short, layer.original_inv_freq, scaled)
    with _replaced(layer._buffers, "inv_freq", frequencies):
        return type(layer).forward(layer, x, position_ids)


@contextlib.contextmanager
def traceable_layers(model: torch.nn.Module, is_users_code: bool) -> Iterator[None]:
    """Dynamic rotary scaling starts only past the model's positions, which a family refuses."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(encoders.traceable())
        methods = _methods_to_replace(model)
        for layer in _of_transformers(model):
            if vars(layer).get("rope_type") == "dynamic":
                stack.enter_context(_replaced(vars(layer), "rope_type", "default"))
                methods += [(layer, "forward", _rescaled_rotary)] if is_users_code else []
        for layer, method, stand_in in methods:
            stack.enter_context(_replaced(vars(layer), method, functools.partial(stand_in, layer)))
        yield
