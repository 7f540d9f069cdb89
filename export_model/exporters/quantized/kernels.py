"""What each of PyTorch's quantized kernels computes before it rounds, in float ops.

The functions take a kernel's own arguments, with each quantized tensor dequantized, and a
`PackedLayer` for each object of packed weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from export_model.exporters import torch_internals
from export_model.exporters.translations.nn.quantization import Quantizer, choose_from_range

Function = Callable[..., Any]
_SMALLEST_DYNAMIC_SCALE = 6.1e-5


class PackedLayer(NamedTuple):
    """The contents of an object of packed weights."""

    weight: Any
    bias: Tensor | None = None
    settings: dict[str, Any] | None = None
    """A convolution's stride, padding and so on."""
    recurrent: PackedLayer | None = None
    """The weights on a recurrent layer's hidden state."""

    def with_weights(self, convert: Function) -> PackedLayer:
        recurrent = self.recurrent and self.recurrent.with_weights(convert)
        return self._replace(weight=convert(self.weight), recurrent=recurrent)


def unpack(packed: Any) -> PackedLayer | None:
    """Return the quantized tensors in a script object, or None if it is of another kind."""
    kind = torch_internals.script_class_name(packed)
    if kind == "LinearPackedParamsBase":
        return PackedLayer(*packed.unpack())
    if kind in ("Conv2dPackedParamsBase", "Conv3dPackedParamsBase"):
        names = ["stride", "padding", "dilation", "groups"]
        if packed.transpose():
            names.append("output_padding")
        return PackedLayer(*packed.unpack(), {name: getattr(packed, name)() for name in names})  # type: ignore[call-arg]
    if kind == "EmbeddingPackedParamsBase":
        return PackedLayer(_embedding_table(packed))
    if kind == "CellParamsBase":
        first, second = (PackedLayer(*x.unpack()) for x in packed.__getstate__()[0][4])
        return first._replace(recurrent=second)
    return None


def _embedding_table(packed: Any) -> Tensor:
    table = torch.ops.quantized.embedding_bag_unpack(packed)
    if table.dtype != torch.quint4x2:
        return table
    # The kernel has a 4-bit table's scales and offsets in fp16, and unpacking does not.
    ids, scale = torch.arange(len(table)), table.q_per_channel_scales().half().float()
    rows = torch.ops.quantized.embedding_bag_4bit(packed, ids, ids)
    zero_point = (quantizer_of(table).quantize(table.dequantize()) - rows / scale[:, None]).mean(1)
    return torch.quantize_per_channel(rows, scale, zero_point, 0, torch.quint8)


def integer_range(dtype: torch.dtype) -> tuple[int, int]:
    limits = torch.iinfo(dtype)
    return limits.min, limits.max


def quantizer_of(x: Tensor) -> Quantizer:
    if x.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return Quantizer.per_tensor(x.q_scale(), x.q_zero_point(), *integer_range(x.dtype))
    scale, zero_point = x.q_per_channel_scales().float(), x.q_per_channel_zero_points()
    return Quantizer(scale, zero_point, x.q_per_channel_axis(), *integer_range(x.dtype))


def dynamic_quantizer(x: Tensor, reduce_range: bool = False) -> Quantizer:
    """Choose the scale and the zero point from the tensor's range, as the dynamic kernels do."""
    steps = 127 if reduce_range else 255
    scale, zero_point = choose_from_range(x, 0, steps, _SMALLEST_DYNAMIC_SCALE, 1e-37)
    # The kernels clamp only to 255, and rounding can take the largest value one step past 127.
    return Quantizer.per_tensor(scale, zero_point, 0, min(steps + 1, 255))


def _convolve(function: Function, rank: int, x: Tensor, layer: PackedLayer) -> Tensor:
    settings = dict(layer.settings or {})
    if rank == 1:  # which is packed as two-dimensional, with a height of 1
        settings = {name: x if name == "groups" else x[1:] for name, x in settings.items()}
    return function(x, layer.weight, layer.bias, **settings)


def as_stored(layer: PackedLayer, name: str) -> PackedLayer:
    """Drop the unit axis that packing gives the weight of a one-dimensional convolution."""
    return layer.with_weights(lambda w: w.squeeze(2)) if "1d" in name else layer


_LAYERS: dict[str, Function] = {
    "linear": lambda x, layer: functional.linear(x, layer.weight, layer.bias),
    **{
        name: functools.partial(_convolve, getattr(functional, name), rank)
        for rank in (1, 2, 3)
        for name in (f"conv{rank}d", f"conv_transpose{rank}d")
    },
}


def _then(activation: Function, function: Function) -> Function:
    return lambda *args, **kwargs: activation(function(*args, **kwargs))


def _with_relu(table: dict[str, Function]) -> dict[str, Function]:
    return table | {f"{name}_relu": _then(torch.relu, function) for name, function in table.items()}


def _instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Unlike `functional.instance_norm`, the kernel takes an image of one pixel."""
    return torch.instance_norm(x, weight, bias, None, None, True, 0.0, eps, False)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    return functional.batch_norm(x, mean, var, weight, bias, eps=eps)


STATIC: dict[str, Function] = _with_relu(
    {
        **_LAYERS,
        **dict.fromkeys(
            ("batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"), _batch_norm
        ),
        "add": torch.add,
        "cat": torch.cat,
        "conv2d_add": lambda x, other, layer: _LAYERS["conv2d"](x, layer) + other,
        "mul": torch.mul,
    }
) | {
    "celu": functional.celu,
    "dropout": lambda x, *_: x,
    "elu": torch.ops.aten.elu,
    "group_norm": functional.group_norm,
    "hardswish": functional.hardswish,
    "instance_norm": _instance_norm,
    "layer_norm": functional.layer_norm,
    "leaky_relu": lambda x, slope, _: functional.leaky_relu(x, slope),
    "linear_leaky_relu": lambda x, layer, slope: functional.leaky_relu(
        _LAYERS["linear"](x, layer), slope
    ),
    "linear_tanh": _then(torch.tanh, _LAYERS["linear"]),
    "matmul": torch.matmul,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
}
"""The kernels that are told the scale and the zero point of their result. These take neither.

`prelu` is left out, since PyTorch 2.13's kernel gets the positive results wrong.
"""
KEEPING_SCALE: dict[str, Function] = {
    "relu6": lambda x, inplace=False: functional.relu6(x),
    "threshold": functional.threshold,
}
DYNAMIC: dict[str, Function] = {
    f"{name}_dynamic": STATIC[name] for name in ("linear", "linear_relu")
}
"""The kernels that quantize a float input by its own range. These take it after that."""


def split_arguments(
    name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], Any, Any]:
    """Return the operands of a `STATIC` kernel, and then its result's scale and zero point."""
    packet = getattr(torch.ops.quantized, name)
    names = torch_internals.argument_names(packet.new if "new" in packet else packet.default)
    values = [*args, *(kwargs[key] for key in names[len(args) :] if key in kwargs)]
    index = next(i for i, key in enumerate(names) if "zero_point" in key)
    return values[: index - 1] + values[index + 1 :], values[index - 1], values[index]


def takes_a_number(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return name.startswith(("add", "mul")) and len(args) + len(kwargs) == 2


def with_number(name: str, x: Tensor, own: Quantizer, number: float) -> tuple[Tensor, Quantizer]:
    """Add or multiply by a number, which PyTorch does by changing the scale and the zero point."""
    scale, zero_point, low, high = own.scale.double(), own.zero_point, own.low, own.high
    if name.startswith("mul"):
        result, scale = x * number, scale * abs(number) if number else torch.ones_like(scale)
        zero_point = zero_point if number > 0 else (high + low - zero_point) * (number != 0)
    else:
        steps = (number / scale).round()
        result, shifted = x + (steps * scale).float(), zero_point - steps
        width = shifted.clamp(min=high) - shifted.clamp(max=low)
        scale, zero_point = scale * width / (high - low), shifted.clamp(low, high)
    result = result.relu() if name.endswith("relu") else result
    return result, Quantizer.per_tensor(scale, zero_point, low, high)


def _sequence(function: Function, x: Tensor, *args: Any, **_: object) -> Any:
    """Take the arguments of either overload, of which one is for a packed sequence."""
    index = next(
        i for i, arg in enumerate(args) if isinstance(arg, list) and type(arg[0]) is PackedLayer
    )
    return function(x, *args[:index], flat_weights(args[index]), *args[index + 1 :])


def flat_weights(layers: list[Any]) -> list[Tensor]:
    """List the weights of recurrent layers in the order that PyTorch's float kernels take."""
    pairs = ((layer, layer.recurrent) for layer in layers)
    return [w for a, b in pairs for w in (a.weight, b.weight, a.bias, b.bias) if w is not None]


def _cell(
    function: Function, x: Tensor, state: Any, a: PackedLayer, b: PackedLayer, *_: object
) -> Any:
    return function(x, state, a.weight, b.weight, a.bias, b.bias)


RECURRENT: dict[str, Function] = {
    "quantized_lstm": functools.partial(_sequence, torch.lstm),
    "quantized_gru": functools.partial(_sequence, torch.gru),
    **{
        f"quantized_{name}_cell_dynamic": functools.partial(_cell, getattr(torch, f"{name}_cell"))
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
}
"""Their kernels also round the input and each step's state to 7 bits, and these do not."""


def _embedding_bag(
    table: PackedLayer,
    indices: Tensor,
    offsets: Tensor | None = None,
    _scale_gradient: bool = False,
    _mode: int = 0,
    _is_pruned: bool = False,
    weights: Tensor | None = None,
    mapping: Tensor | None = None,
    has_last_offset: bool = False,
) -> Tensor:
    """The kernel always sums."""
    if mapping is not None:
        raise NotImplementedError("The quantized EmbeddingBag has pruned rows.")
    options = {"per_sample_weights": weights, "include_last_offset": has_last_offset}
    return functional.embedding_bag(indices, table.weight, offsets, mode="sum", **options)  # type: ignore[arg-type]


WEIGHT_ONLY: dict[str, Function] = {
    "linear_dynamic_fp16": _LAYERS["linear"],
    "linear_relu_dynamic_fp16": STATIC["linear_relu"],
    **dict.fromkeys(("embedding_bag_byte", "embedding_bag_4bit"), _embedding_bag),
    **dict.fromkeys(
        ("embedding_byte", "embedding_4bit"),
        lambda table, indices: functional.embedding(indices, table.weight),
    ),
}
