"""Each form in standard ops.

No input of an integer form is ever clipped: its scale is found at run time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.precision.int8.forms import Form
from export_model.precision.int8.layers import Kind, Layer, Site, Weight
from export_model.precision.int8.packing import unpacked
from export_model.precision.int8.weights import WeightStore, rotation

_TINY = 1e-30
_LOWEST_SILU = -0.2785
_HEADROOM = 1.4
"""How far past calibration's largest a convolution's 8-bit result may go."""
_T = TypeVar("_T")


def replaced_by(site: Site, form: Form) -> Sequence[ir.Value]:
    """The values that `Speller.spell` gives new ones for."""
    return [site.result] if form.integer else site.node.outputs


class Speller:
    """For one form of one layer, in one graph. Its sites share what they can, so go in order."""

    def __init__(self, layer: Layer, form: Form, store: WeightStore) -> None:
        self._layer, self._form, self._store = layer, form, store
        self._made: dict[Hashable, Any] = {}

    def spell(self, b: Builder, site: Site) -> Sequence[ir.Value]:
        if self._form.integer:
            made = [(self._product if site.kind == Kind.PRODUCT else self._convolution)(b, site)]
        elif site.kind == Kind.TABLE:
            made = [self._lookup(b, site)]
        else:
            node, inputs = site.node, list(site.node.inputs)
            for weight in site.weights:
                inputs[weight.index] = self._widened(b, weight)
            made = list(
                b.node(node.op_type, *inputs, outputs=len(node.outputs), **q.attrs(node)).outputs
            )
        olds = replaced_by(site, self._form)
        return [
            typed_like(new, old) if old.name else new for new, old in zip(made, olds, strict=True)
        ]

    def _once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._made:
            self._made[key] = make()
        found: _T = self._made[key]
        return found

    def _levels(self, b: Builder, weight: Weight) -> list[ir.Value]:
        levels = self._store.rounded(self._layer, weight, self._form).levels
        return self._once(id(levels), lambda: list(map(b.weight, levels)))

    def _widened(self, b: Builder, weight: Weight) -> ir.Value:
        """onnxruntime folds these ops when it loads the graph, as it would not DequantizeLinear."""
        rank, steps = len(weight.shape), self._store.rounded(self._layer, weight, self._form).steps
        outputs, inputs = (1, 0) if weight.outputs_last else (0, 1)

        def make() -> ir.Value:
            levels = unpacked(b, self._levels(b, weight), self._form.bits, 1)
            wide = b.Mul(levels, _along(steps, outputs, rank))
            factors = self._store.factors(self._layer, self._form)
            return wide if factors is None else b.Mul(wide, _along(1 / factors, inputs, rank))

        return self._once((weight.key, weight.outputs_last), make)

    def _lookup(self, b: Builder, site: Site) -> ir.Value:
        weight, ids, rank = site.weight, site.node.inputs[1], len(site.weight.shape)
        steps = _along(self._store.rounded(self._layer, weight, self._form).steps, 0, rank)
        stored = [b.Gather(each, ids) for each in self._levels(b, weight)]
        rows = unpacked(b, stored, self._form.bits, 1 - rank)
        rows = b.Mul(rows, b.Gather(self._once(weight.key, lambda: b.const(steps)), ids))
        factors = self._store.factors(self._layer, self._form)
        return rows if factors is None else b.Mul(rows, _along(1 / factors, 0, rank - 1))

    def _product(self, b: Builder, site: Site) -> ir.Value:
        """onnxruntime fuses the ops from DynamicQuantizeLinear to the bias into one."""
        form, weight, rank = self._form, site.weight, q.rank(site.source) or 0
        is_conv = site.node.op_type == "Conv"
        if is_conv:
            b.metadata[q.ROLE] = "conv"

        def prepare() -> tuple[Sequence[ir.Value], ir.Value | None, ir.Value | None]:
            last = (0, *range(2, rank), 1)
            return self._rows(b, b.Transpose(site.source, perm=last) if is_conv else site.source)

        (levels, step, zero), heights, side = self._once((site.source, is_conv), prepare)
        _, steps, drift = self._store.rounded(self._layer, weight, form)
        sums = b.MatMulInteger(levels, *self._levels(b, weight), zero)
        y = b.Mul(b.cast(sums, q.FLOAT), b.Mul(step, steps))
        y, bias = y if heights is None else b.Mul(y, heights), site.bias() + drift
        if side is None:
            y = b.Add(y, bias)
        else:
            exact = weight.matrix()[:, self._store.side_channels(self._layer, form)].T
            y = b.Add(y, b.MatMul(side, np.vstack([exact, bias])))
        return b.Transpose(y, perm=(0, rank - 1, *range(1, rank - 1))) if is_conv else y

    def _rows(
        self, b: Builder, x: ir.Value
    ) -> tuple[Sequence[ir.Value], ir.Value | None, ir.Value | None]:
        """The quantized input, each row's scale, and the side channels with a 1 for the bias."""
        layer, form, rank = self._layer, self._form, q.rank(x) or 0
        heights = side = None
        if form.side:
            side = b.Gather(x, self._store.side_channels(layer, form), axis=-1)
            side = b.Pad(side, [0] * (2 * rank - 1) + [1], 1.0)
        if form.balanced:
            x = b.Mul(x, self._store.input_scales(layer, form))
        if form.rotated:
            blocks = b.MatMul(b.Reshape(x, [-1, layer.block]), rotation(layer.block))
            x = typed_like(b.Reshape(blocks, b.Shape(x), allowzero=1), x)
        if form.by_row:
            heights = b.Max(b.ReduceMax(b.Abs(x), [rank - 1]), _TINY)
            x = b.Mul(x, b.Reciprocal(heights))
        return b.node("DynamicQuantizeLinear", x, outputs=3).outputs, heights, side

    def _convolution(self, b: Builder, site: Site) -> ir.Value:
        """Its 8-bit result needs a range beforehand. That follows the input's, outside the span
        that calibration saw.
        """
        layer, weight, rank = self._layer, site.weight, len(site.weight.shape)
        seen, scales = self._store.statistics[layer], self._store.input_scales(layer, self._form)
        upsampling = _nearest_resize(site.source)
        x = site.source if upsampling is None else q.operand(upsampling, 0)
        lowest = _lowest(x) * float(scales.max())
        x = b.Mul(x, _along(scales, 0, rank - 1)) if self._form.balanced else x
        highs, lows = (seen.high * scales).max(1).clip(0), (seen.low * scales).min(1).clip(None, 0)
        lows = lows if math.isinf(lowest) else np.full_like(lows, lowest)
        negative = np.median(-lows / np.maximum(highs - lows, _TINY))
        zero = 0 if lowest == 0 else int(np.clip(np.ceil(255 * negative), 8, 247))
        step = b.Div(_extreme(b, "ReduceMax", x, rank), 255.0 - zero)
        if math.isinf(lowest):
            step = b.Max(step, b.Div(_extreme(b, "ReduceMin", x, rank), -float(zero)), _TINY)
        else:
            step = b.Max(step, max(-lowest / max(zero, 1), _TINY))
        usual = np.maximum(np.maximum(highs / (255 - zero), -lows / max(zero, 1)), _TINY)
        stretch = b.Div(step, b.Clip(step, float(usual.min()), float(usual.max())))
        levels = b.QuantizeLinear(x, step, np.uint8(zero))
        if upsampling is not None:
            levels = b.Resize(levels, *upsampling.inputs[1:], **q.attrs(upsampling))
        _, steps, drift = self._store.rounded(layer, weight, self._form)
        result_steps, middle = _result_steps(seen.reach[weight.name], steps), np.uint8(128)
        kernel = *self._levels(b, weight), steps / result_steps, np.zeros(len(steps), np.int8)
        y = b.QLinearConv(
            levels, step, np.uint8(zero), *kernel, stretch, middle, **q.attrs(site.node)
        )
        y.shape = site.result.shape
        y = b.Mul(b.DequantizeLinear(y, stretch, middle), _along(result_steps, 0, rank - 1))
        return b.Add(y, _along(site.bias() + drift, 0, rank - 1))


def _along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return np.expand_dims(vector, [each for each in range(rank) if each != axis])


def _extreme(b: Builder, op: str, x: ir.Value, rank: int) -> ir.Value:
    """Row by row first, since onnxruntime reduces a whole tensor on one thread."""
    return b.op(op, b.op(op, x, [1, *range(3, rank)]), keepdims=0)


def _result_steps(reach: np.ndarray, weight_steps: np.ndarray) -> np.ndarray:
    """A channel that calibration barely stirred gets the range that is usual for its weights."""
    usual = np.median(reach / weight_steps) * weight_steps
    return np.asarray(np.maximum(np.maximum(reach, usual) * _HEADROOM / 127, _TINY), np.float32)


def _nearest_resize(value: ir.Value) -> ir.Node | None:
    """One that only repeats values within a channel, and so can as well repeat their levels."""
    node = q.made_by(value, "Resize")
    if node is None or q.only_reader(value) is None or q.attr(node, "mode", "nearest") != "nearest":
        return None
    channels = [(q.dims(each) or [])[1:2] for each in (value, q.operand(node, 0))]
    crops = q.attr(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return node if q.same_dims(*channels) and not crops else None


def _lowest(value: ir.Value) -> float:
    """A bound that holds for every input, and saves looking for the smallest value."""
    value = q.behind(value, "MaxPool")
    if q.made_by(value, "Relu") is not None:
        return 0.0
    product = q.made_by(value, "Mul")
    for x in q.operands(product) if product else ():
        gate = q.made_by(q.other_operand(product, x), "Sigmoid") if product else None
        if gate is not None and gate.inputs[0] is x:
            return _LOWEST_SILU
    return -math.inf
