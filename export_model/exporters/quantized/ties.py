"""Running a quantized module with each rounding tie broken as a graph broke it.

Two correct programs sum in different orders, so a value that lies halfway between two integers may
go either way. That changes it by a whole step, and the next layers' roundings with it, until the
outputs differ by as much as quantization itself changes them. No threshold could then tell a
correct graph from one with a wrong scale.

So a quantized tensor is replaced by one of the graph's, if every integer in that is a rounding of
PyTorch's own value. A wrong scale, zero point or weight gives no such tensor.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from export_model.exporters.quantized import kernels
from export_model.exporters.torch_internals import DispatchMode
from export_model.exporters.translations.nn import quantization
from export_model.exporters.translations.nn.quantization import Quantizer
from export_model.passes.quantized.queries import TIE_TOLERANCE
from export_model.providers.processors import kernels_saturate
from export_model.report.notes import add_note

logger = logging.getLogger(__name__)
_FAKE_QUANTIZERS = quantization.FAKE_QUANTIZERS | quantization.FAKE_QUANTIZERS_WITH_MASK
_DYNAMIC_SNR, _RECURRENT_SNR = 40, 20
"""How near our float form must be to a kernel that hides its integers, to be used in its place."""
_FIRST_COMPARED = 256
_CLAMPS = ("clamp", "hardtanh", "relu6")


class SameRounding(DispatchMode):
    """`quantized` has a graph's quantized tensors, less their zero points, in any order."""

    def __init__(self, quantized: Sequence[Tensor]) -> None:
        super().__init__()
        self._quantized = quantized

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.__name__.partition(".")[0]
        if op in _FAKE_QUANTIZERS:
            result = op(*args, **kwargs)
            values = result if isinstance(result, Tensor) else result[0]
            self._fake_quantized(args[0], _FAKE_QUANTIZERS[op](*args[1:]), values)
        elif op in quantization.QUANTIZERS:
            result, quantizer = op(*args), quantization.QUANTIZERS[op](*args[1:-1])
            result.copy_(self._chosen(args[0], quantizer, result))
        elif name in kernels.DYNAMIC:
            result = self._dynamic(op, name, args, kwargs)
        elif name in kernels.RECURRENT and _has_quantized_weights(args):
            result = _recurrent(op, name, args, kwargs)
        elif op.is_view or not (name == "quantize_per_tensor" or _has_quantized(args)):
            result = op(*args, **kwargs)
        else:
            result = self._static(op, name, args, kwargs)
        return result

    def _chosen(self, x: Tensor, quantizer: Quantizer, own: Tensor) -> Tensor:
        """Return the graph's integers for `x` if it has such, and otherwise PyTorch's `own`."""
        exact, zero_point = _unrounded(x, quantizer), quantizer.broadcast(x.ndim)[1]
        # A fractional zero point is added before rounding, in the graph too.
        offset = zero_point * (not zero_point.is_floating_point())
        offset, flat = offset.expand(x.shape).flatten(), exact.flatten()
        few = slice(None, None, max(1, x.numel() // _FIRST_COMPARED))
        for theirs in (each.flatten() for each in self._quantized if each.numel() == x.numel()):
            candidates = ((theirs[at] + offset[at]).clamp(*quantizer[3:]) for at in (few, ...))
            if _rounds(next(candidates), flat[few]) and _rounds(whole := next(candidates), flat):
                return whole.reshape(x.shape).to(own.dtype)
        return own

    def _fake_quantized(self, x: Tensor, quantizer: Quantizer, result: Tensor) -> None:
        own = _unrounded(result, quantizer).round()
        chosen = self._chosen(x, quantizer, own)
        result.copy_(torch.where(chosen == own, result, quantizer.dequantize_in_arithmetic(chosen)))

    def _static(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        floats = _in_floats(list(args), name)  # before the op, which may write to an operand
        result = _in_right_order(op, name, args, kwargs)
        if not _has_quantized(result) or not isinstance(result, Tensor):
            return result
        x = _before_rounding(op, name, args, floats, kwargs)
        if x is None or x.shape != result.shape or result.qscheme() != torch.per_tensor_affine:
            return result
        quantizer, own = kernels.quantizer_of(result), result.int_repr()
        if not _rounds(own, _unrounded(x, quantizer)):
            if not _has_saturated(op, name, args, kwargs):
                logger.debug("PyTorch's %s does not round as our float form of it does", op)
                return result
            own = quantizer.quantize(x)
        return result.copy_(_like(result, self._chosen(x, quantizer, own)))

    def _dynamic(self, op: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        result, (x, layer, *settings) = op(*args, **kwargs), _in_floats(list(args), name)
        if not x.numel():
            return result
        quantizer = kernels.dynamic_quantizer(x, *settings, **kwargs)
        own = quantizer.quantize(x)
        if not _is_near(
            kernels.DYNAMIC[name](quantizer.dequantize(own), layer), result, _DYNAMIC_SNR
        ):
            return result
        return kernels.DYNAMIC[name](quantizer.dequantize(self._chosen(x, quantizer, own)), layer)


def _unrounded(x: Tensor, quantizer: Quantizer) -> Tensor:
    scale, zero_point = quantizer.broadcast(x.ndim)
    return (x.double() / scale + zero_point).clamp(quantizer.low, quantizer.high)


def _rounds(integers: Tensor, exact: Tensor) -> bool:
    return bool(((integers - exact).abs() <= 0.5 + TIE_TOLERANCE).all())


def _is_near(actual: Tensor, expected: Tensor, snr: float) -> bool:
    return bool((actual - expected).norm() <= expected.norm() * 10 ** (-snr / 20))


def _has_quantized(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_quantized, value))
    return isinstance(value, Tensor) and value.is_quantized


def _has_quantized_weights(args: Any) -> bool:
    """A recurrent layer's may be in fp16 instead."""
    values = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
    layers = (kernels.unpack(x) for x in values if isinstance(x, torch.ScriptObject))
    return any(layer is not None and layer.weight.is_quantized for layer in layers)


def _like(x: Tensor, integers: Tensor) -> Tensor:
    """Make a quantized tensor with the scale and the zero point of `x`."""
    values = (integers.float() - x.q_zero_point()) * x.q_scale()
    return torch.quantize_per_tensor(values, x.q_scale(), x.q_zero_point(), x.dtype)


def _in_floats(value: Any, name: str) -> Any:
    """Dequantize with PyTorch's own op, so that a mistake in our reading of the scales shows."""
    if isinstance(value, list):
        return [_in_floats(item, name) for item in value]
    if isinstance(value, torch.ScriptObject) and (layer := kernels.unpack(value)):
        return kernels.as_stored(layer.with_weights(Tensor.dequantize), name)
    return value.dequantize() if isinstance(value, Tensor) and value.is_quantized else value


def _before_rounding(op: Any, name: str, args: Any, floats: list[Any], kwargs: Any) -> Any:
    """Return what a kernel computes before it rounds, or None if that is not known."""
    if name == "quantize_per_tensor":
        return args[0]
    if op.namespace != "quantized":
        try:
            return op(*floats, **kwargs)
        except RuntimeError as error:
            logger.debug("%s has no float form: %s", op, error)
            return None
    if name in kernels.KEEPING_SCALE:
        return kernels.KEEPING_SCALE[name](*floats, **kwargs)
    if kernels.takes_a_number(name, args, kwargs):
        x, number = args if isinstance(args[0], Tensor) else reversed(args)
        return kernels.with_number(name, x.dequantize(), kernels.quantizer_of(x), number)[0]
    if name not in kernels.STATIC:
        return None
    return kernels.STATIC[name](*kernels.split_arguments(name, floats, kwargs)[0])


def _in_right_order(op: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Run a kernel. QNNPACK's clamp labels its result as contiguous, whatever order it has."""
    if name.rstrip("_") not in _CLAMPS or args[0].is_contiguous():
        return op(*args, **kwargs)
    right = op(args[0].contiguous(), *args[1:], **kwargs)
    result = op(*args, **kwargs)
    if not torch.equal(result.int_repr(), right.int_repr()):
        add_note(
            f"PyTorch's quantized {name.rstrip('_')} puts a channels-last tensor's values in the "
            "wrong places on this engine, so the module's own outputs are wrong. The export does "
            "not, and is compared with that kernel on contiguous tensors."
        )
        result.copy_(right)
    return result


def _has_saturated(op: Any, name: str, args: Any, kwargs: Any) -> bool:
    """Tell whether a kernel is off only because this CPU adds pairs of products in 16 bits.

    Those cannot overflow on inputs of 7 bits, where the kernel must agree with our float form.
    """
    if not name.startswith(("conv", "linear")) or not kernels_saturate():
        return False
    args = [_like(args[0], args[0].int_repr().clamp(max=127)), *args[1:]]
    result, x = (
        op(*args, **kwargs),
        _before_rounding(op, name, args, _in_floats(args, name), kwargs),
    )
    if x is None or not _rounds(result.int_repr(), _unrounded(x, kernels.quantizer_of(result))):
        return False
    add_note(
        "This CPU has no VNNI, so PyTorch's quantized kernels overflow on some inputs. The export "
        "does not, and is compared with their exact sums."
    )
    return True


def _recurrent(op: Any, name: str, args: Any, kwargs: Any) -> Any:
    result = op(*args, **kwargs)
    ours = kernels.RECURRENT[name](*_in_floats(list(args), name), **kwargs)
    pairs = [(ours, result)] if isinstance(result, Tensor) else zip(ours, result, strict=True)
    if not all(_is_near(a, b, _RECURRENT_SNR) for a, b in pairs):
        return result
    add_note(
        "The recurrent layers keep their quantized weights, and compute in fp32. PyTorch also "
        "rounds their inputs and states to 7 bits, and the comparison leaves that out."
    )
    return ours
