"""Tracing a quantized module, which torch.export cannot, as the fake quantization that equals it.

A quantized tensor is traced as the floats that it stands for, and its quantizer is kept beside it.
Each op on it runs in floats, and the result is rounded as the quantized kernel would round it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.ao.nn.quantized import dynamic
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from export_model.errors import InputError
from export_model.exporters.patches.builtin_functions import Patch, patched
from export_model.exporters.quantized import kernels
from export_model.exporters.quantized.kernels import PackedLayer
from export_model.exporters.translations.nn import packed
from export_model.exporters.translations.nn.quantization import Quantizer
from export_model.inference.pytree import leaves

_TYPES = {(0, 255): torch.quint8, (-128, 127): torch.qint8, (-(2**31), 2**31 - 1): torch.qint32}
_FIXED_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}
"""The functions whose kernels choose their result's quantizer, with the floats that it covers."""
_FLAGS = ("observer_enabled", "fake_quant_enabled")


class _Weight(NamedTuple):
    """A quantized tensor in plain ones. Without a quantizer, its values are fp16."""

    values: Tensor
    quantizer: Quantizer | None

    @classmethod
    def of(cls, weight: Tensor) -> _Weight:
        if not weight.is_quantized:
            return cls(weight.half(), None)
        return cls(weight.int_repr().contiguous(), kernels.quantizer_of(weight))

    def squeeze(self, axis: int) -> _Weight:
        return self._replace(values=self.values.squeeze(axis))

    def dequantize(self, at_load: bool = False) -> Tensor:
        if self.quantizer is None:
            return self.values.float()
        if at_load:
            return self.quantizer.dequantize_in_arithmetic(self.values)
        return self.quantizer.dequantize(self.values)


class _Unpacked:
    """Stands in a module for an attribute that torch.export cannot read."""

    def __init__(self, name: str, contents: PackedLayer | _Weight) -> None:
        self._name, self.contents = name, contents

    def __repr__(self) -> str:
        return self._name


def _in_floats(value: Any, kernel: str, at_load: bool) -> Any:
    """Dequantize the weights among a kernel's arguments."""
    if isinstance(value, list):
        return [_in_floats(item, kernel, at_load) for item in value]
    if not isinstance(value, _Unpacked):
        return value
    if isinstance(value.contents, _Weight):
        return value.contents.dequantize()
    layer = kernels.as_stored(value.contents, kernel)
    return layer.with_weights(lambda weight: weight.dequantize(at_load))


def _forward_packed(layer: Any, input: PackedSequence, hx: Any = None) -> Any:
    """A recurrent layer's own method reads the batch size from a tensor's values."""
    stored = [each.param for each in layer._all_weight_values]
    layers = _in_floats(stored, f"quantized_{layer.mode.lower()}", at_load=True)
    return packed.run_packed(layer, kernels.flat_weights(layers), input, hx)


def _learned_forward(layer: Any, is_enabled: bool, x: Tensor) -> Tensor:
    """Do what a learnable fake quantizer does, without its writes to its own parameters."""
    if not is_enabled:
        return x
    parameters, limits = (layer.scale, layer.zero_point), (layer.quant_min, layer.quant_max)
    if layer.qscheme in (torch.per_channel_symmetric, torch.per_channel_affine):
        return torch._fake_quantize_learnable_per_channel_affine(
            x, *parameters, layer.ch_axis, *limits
        )
    return torch._fake_quantize_learnable_per_tensor_affine(x, *parameters, *limits)


def _patches(path: str, layer: Any) -> Iterator[Patch]:
    attributes = vars(layer)
    for name, value in attributes.items():
        if isinstance(value, torch.ScriptObject) and (unpacked := kernels.unpack(value)):
            yield attributes, name, _Unpacked(f"{path}.{name}", unpacked.with_weights(_Weight.of))
        elif isinstance(value, Tensor) and value.is_quantized:
            yield attributes, name, _Unpacked(f"{path}.{name}", _Weight.of(value))
    # These layers turn a buffer into a Python number, which a trace cannot follow.
    if isinstance(layer, torch.ao.nn.quantized.Quantize):
        yield from ((attributes, x, getattr(layer, x).item()) for x in ("scale", "zero_point"))
    elif isinstance(layer, dynamic.LSTM | dynamic.GRU):
        yield attributes, "forward_packed", functools.partial(_forward_packed, layer)
    elif hasattr(layer, "fake_quant_enabled") and hasattr(layer, "static_enabled"):
        is_enabled = bool(layer.fake_quant_enabled)
        yield attributes, "forward", functools.partial(_learned_forward, layer, is_enabled)
    elif hasattr(layer, "is_per_channel") and not hasattr(layer, "is_symmetric_quant"):
        flags = (name for name in _FLAGS if isinstance(getattr(layer, name, None), Tensor))
        yield from ((attributes, name, getattr(layer, name).tolist()) for name in flags)


def patched_quantized_layers(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Replace what the layers hold that cannot be traced. Call the model in `QuantizedAsFloats`."""
    return patched([x for path, layer in model.named_modules() for x in _patches(path, layer)])


class QuantizedAsFloats(torch.overrides.TorchFunctionMode):
    """Runs each op that makes or takes a quantized tensor in floats."""

    def __init__(self) -> None:
        super().__init__()
        self._quantizers = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # torch.cond compiles its branches
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in kernels.RECURRENT or str(func).startswith("quantized."):
            return self._kernel(name, args, kwargs)
        if func in (torch.quantize_per_tensor, torch.quantize_per_channel):
            return self._quantize(
                *args, **kwargs, is_per_channel=func is torch.quantize_per_channel
            )
        quantizer = self._first_quantizer((args, kwargs)) if self._quantizers else None
        if quantizer is None:
            return func(*args, **kwargs)
        if name == "__get__":
            answers = {"is_quantized": True, "dtype": _TYPES[quantizer.low, quantizer.high]}
            if (attribute := func.__self__.__name__) in answers:  # type: ignore[attr-defined]
                return answers[attribute]
        return self._on_quantized(name, func, quantizer, args, kwargs)

    def _first_quantizer(self, operands: object) -> Quantizer | None:
        tensors = (leaf for _, leaf in leaves(operands) if isinstance(leaf, Tensor))
        return next(filter(None, map(self._quantizers.get, tensors)), None)

    def _rounded(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        result = quantizer.fake_quantize(x)
        self._quantizers[result] = quantizer
        return result

    def _quantize(self, x: Tensor, *args: Any, is_per_channel: bool, **kwargs: Any) -> Tensor:
        dtype = kwargs.pop("dtype", None)
        *settings, dtype = (*args, *kwargs.values(), *filter(None, [dtype]))
        make: Any = Quantizer if is_per_channel else Quantizer.per_tensor
        return self._rounded(x, make(*settings, *kernels.integer_range(dtype)))

    def _on_quantized(self, name: str, func: Any, own: Quantizer, args: Any, kwargs: Any) -> object:
        """Run one of PyTorch's ordinary ops. Nearly all keep their operand's quantizer."""
        if name == "dequantize":
            return args[0].clone()
        if name == "int_repr":
            return own.quantize(args[0])
        if name in ("q_scale", "q_zero_point"):
            return own.scale if name == "q_scale" else own.zero_point
        quantizer = own
        if name in _FIXED_RANGES:
            least, most = _FIXED_RANGES[name]
            scale = (most - least) / 256
            quantizer = Quantizer.per_tensor(scale, own.low - int(least / scale), own.low, own.high)

        def rounded(x: Any) -> Any:
            if not isinstance(x, Tensor) or not x.is_floating_point():
                return x
            if x not in self._quantizers:
                return self._rounded(x, quantizer)
            self._quantizers[x] = quantizer
            is_written = name.endswith("_") or kwargs.get("inplace")
            is_exact = name.rstrip("_") in ("relu", "dropout")
            return x.copy_(quantizer.fake_quantize(x)) if is_written and not is_exact else x

        result = func(*args, **kwargs)
        is_many = isinstance(result, tuple | list) and not isinstance(result, torch.Size)
        return type(result)(list(map(rounded, result))) if is_many else rounded(result)

    def _kernel(self, name: str, args: Any, kwargs: Any) -> object:
        at_load = name in kernels.RECURRENT or name in kernels.WEIGHT_ONLY
        own, args = self._first_quantizer((args, kwargs)), _in_floats(list(args), name, at_load)
        if at_load:
            return (kernels.RECURRENT | kernels.WEIGHT_ONLY)[name](*args, **kwargs)
        if name in kernels.DYNAMIC:
            x, layer, *settings = args
            x = kernels.dynamic_quantizer(x, *settings, **kwargs).fake_quantize(x)
            return kernels.DYNAMIC[name](x, layer)
        if own is not None and name in kernels.KEEPING_SCALE:
            return self._rounded(kernels.KEEPING_SCALE[name](*args, **kwargs), own)
        if own is not None and kernels.takes_a_number(name, args, kwargs):
            x, number = args if isinstance(args[0], Tensor) else reversed(args)
            return self._rounded(*kernels.with_number(name, x, own, number))
        if own is None or name not in kernels.STATIC:
            raise InputError(
                f"The module is quantized, and its kernel quantized::{name} has no translation.",
                "Export the module as it was before convert(), or leave that layer in floats.",
            )
        operands, scale, zero_point = kernels.split_arguments(name, args, kwargs)
        if scale is not None:
            own = Quantizer.per_tensor(scale, zero_point, own.low, own.high)
        return self._rounded(kernels.STATIC[name](*operands), own)
