"""Stopping a module's observers, which eval mode leaves on, for the time of its export."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.ao import quantization
from torch.ao.nn.quantized.dynamic.modules.rnn import RNNBase, RNNCellBase

from export_model.errors import InputError
from export_model.exporters.state.snapshot import Snapshot
from export_model.report.notes import add_note


def is_fake_quantizer(layer: torch.nn.Module) -> bool:
    """Go by its buffers, since torchao has classes of its own, and an exported program has none."""
    return isinstance(getattr(layer, "fake_quant_enabled", None), torch.Tensor)


def has_quantized_recurrence(model: torch.nn.Module) -> bool:
    return any(isinstance(layer, RNNBase | RNNCellBase) for layer in model.modules())


def freeze_observers(model: torch.nn.Module, undo: contextlib.ExitStack) -> None:
    """Fix every scale where it is, as `convert` would. `undo` gets the steps that put all back."""
    quantizers = {path: x for path, x in model.named_modules() if is_fake_quantizer(x)}
    for path, layer in quantizers.items():
        undo.callback(Snapshot(layer, follow_code=False).restore)
        _freeze(path, layer, undo)
    inner = {x for layer in quantizers.values() for x in layer.modules()}
    for layer in filter(_is_observer, set(model.modules()) - inner):
        vars(layer)["forward"] = torch.nn.Identity()
        undo.callback(vars(layer).pop, "forward")
        add_note(
            "Some layers have only an observer, which changes no value, so they are exported in "
            "floats. To quantize them, call convert() first."
        )


def _is_observer(layer: Any) -> bool:
    """Leave out those that only mark a layer, as for dynamic quantization."""
    is_mark = isinstance(layer, quantization.NoopObserver | quantization.PlaceholderObserver)
    return isinstance(layer, quantization.ObserverBase) and not is_mark


def _freeze(path: str, layer: Any, undo: contextlib.ExitStack) -> None:
    is_learned, is_enabled = hasattr(layer, "static_enabled"), bool(layer.fake_quant_enabled)
    flag = layer.static_enabled if is_learned else getattr(layer, "observer_enabled", None)
    if flag is not None and flag.any():
        error = _why_not_frozen(path, layer) if is_enabled else None
        if error is not None:  # but many fake quantizers are never called
            undo.callback(layer.register_forward_pre_hook(functools.partial(_raise, error)).remove)
            return
        flag.zero_()
        add_note(
            "The module's observers were still on, so each call would have moved its scales. "
            "They were stopped for the export, and it is compared with that."
        )
    if is_learned:
        for parameter in (layer.scale, layer.zero_point):
            undo.callback(parameter.data.copy_, parameter.data.clone())
    # These kinds bring their scale up to date in each call, which the trace leaves out.
    if is_enabled and (is_learned or hasattr(layer, "is_symmetric_quant")) and _has_observed(layer):
        with torch.no_grad():
            layer(torch.zeros([1] * max(layer.ch_axis, 0) + [layer.scale.numel(), 1]))


def _has_observed(layer: Any) -> bool:
    least = getattr(getattr(layer, "activation_post_process", None), "min_val", None)
    return least is None or bool(least.isfinite().any() or layer.scale.ne(1).any())


def _why_not_frozen(path: str, layer: Any) -> InputError | None:
    if getattr(layer, "is_dynamic", False):
        return InputError(
            f"'{path}' is a dynamic fake quantizer, which finds its scale in Python.",
            "Convert the module to dynamic quantization, and export the result.",
        )
    if not _has_observed(layer):
        return InputError(
            f"The fake quantizer '{path}' has observed nothing yet, so it has no scale.",
            "Train the module, run it on some data, or load its state dict.",
        )
    return None


def _raise(error: InputError, *_: object) -> None:
    raise error
