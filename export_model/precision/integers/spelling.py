"""Each form in standard ops, but for those in blocks, which opset 20 cannot compute on.

No input of an integer form is ever clipped: its scale is found at run time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.ops import MICROSOFT
from export_model.precision.integers.blocks import BLOCK
from export_model.precision.integers.forms import Form
from export_model.precision.integers.layers import Kind, Layer, Site, Weight
from export_model.precision.integers.packing import unpacked
from export_model.precision.integers.weights import WeightStore, rotation

_TINY = 1e-30
_LOWEST_SILU = -0.2785
_HEADROOM = 1.4
"""How far past calibration's largest a convolution's 8-bit result may go."""
_T = TypeVar("_T")


class _Rows(NamedTuple):
    """The input of a product, as its form needs it."""

    values: Sequence[ir.Value]
    """The levels, their step and their zero. For blocks, one tensor in fp32."""
    heights: ir.Value | None
    """Each row's own scale."""
    side: ir.Value | None
    """The side channels, and a 1 for the bias."""


def replaced_by(site: Site, form: Form) -> Sequence[ir.Value]:
    """The values that `Speller.spell` gives new ones for."""
    return [site.result] if form.replaces_product else site.node.outputs


class Speller:
    """For one form of one layer, in one graph. Its sites share what they can, so go in order."""

    def __init__(self, layer: Layer, form: Form, store: WeightStore) -> None:
        self._layer, self._form, self._store = layer, form, store
        self._made: dict[Hashable, Any] = {}

    def spell(self, b: Builder, site: Site) -> Sequence[ir.Value]:
        if site.kind == Kind.TABLE:
            made = [self._lookup(b, site)]
        elif self._form.replaces_product:
            made = [(self._product if site.kind == Kind.PRODUCT else self._convolution)(b, site)]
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
        if weight.outputs_last and (table := self._layer.tied_table) and table.key == weight.key:
            return b.Transpose(self._widened(b, table), perm=(1, 0))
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
        form, levels, axes = self._form, self._levels(b, weight), q.rank(site.result) or 0
        if form.blocks:
            table, steps = b.Reshape(levels[0], [weight.outputs, -1]), levels[1]
            layout = {"bits": form.bits, "block_size": BLOCK, "quantize_axis": 1}
            rows = b.contrib("GatherBlockQuantized", table, ids, steps, like=site.result, **layout)
        else:
            if form.integer:  # the product has them as [inputs, outputs]
                stored = [b.Transpose(b.Gather(levels[0], ids, axis=1), perm=(*range(1, axes), 0))]
            else:
                stored = [b.Gather(each, ids) for each in levels]
            each_row = _along(self._store.rounded(self._layer, weight, form).steps, 0, rank)
            rows = unpacked(b, stored, form.bits, 1 - rank)
            rows = b.Mul(rows, b.Gather(self._once(weight.key, lambda: b.const(each_row)), ids))
        if form.rotated:
            rows = self._rotated(b, typed_like(rows, site.result), rotation(self._layer.block).T)
        factors = self._store.factors(self._layer, form)
        return rows if factors is None else b.Mul(rows, _along(1 / factors, 0, rank - 1))

    def _rotated(self, b: Builder, x: ir.Value, matrix: np.ndarray) -> ir.Value:
        kept, width = [0] * ((q.rank(x) or 0) - 1), self._layer.sites[0].weight.inputs
        blocks = b.Reshape(x, [*kept, width // len(matrix), len(matrix)])
        return typed_like(b.Reshape(b.MatMul(blocks, matrix.copy()), [*kept, width]), x)

    def _product(self, b: Builder, site: Site) -> ir.Value:
        rank, is_conv = q.rank(site.source) or 0, site.node.op_type == "Conv"
        if is_conv:
            b.metadata[q.ROLE] = "conv"

        def prepare() -> _Rows:
            last = (0, *range(2, rank), 1)
            return self._rows(b, b.Transpose(site.source, perm=last) if is_conv else site.source)

        rows = self._once((site.source, is_conv), prepare)
        y = (self._in_blocks if self._form.blocks else self._on_integers)(b, site, rows)
        return b.Transpose(y, perm=(0, rank - 1, *range(1, rank - 1))) if is_conv else y

    def _in_blocks(self, b: Builder, site: Site, rows: _Rows) -> ir.Value:
        """The op rounds each block of its input to 8 bits itself.

        The steps must be plain constants. Behind a Cast that is not folded, it gives zeros.
        """
        (x,), weight, bias = rows.values, site.weight, site.bias()
        levels, steps = self._levels(b, weight)
        y = b.MatMulNBits(
            *(x, levels, steps, None, None, bias if bias.any() else None),
            domain=MICROSOFT,
            K=weight.inputs,
            N=weight.outputs,
            bits=self._form.bits,
            block_size=BLOCK,
            accuracy_level=4,
        )
        return typed_like(y, x, [*(q.dims(x) or [])[:-1], weight.outputs])

    def _on_integers(self, b: Builder, site: Site, rows: _Rows) -> ir.Value:
        """onnxruntime fuses the ops from DynamicQuantizeLinear to the bias into one."""
        form, weight, ((levels, step, zero), heights, side) = self._form, site.weight, rows
        _, steps, drift = self._store.rounded(self._layer, weight, form)
        sums = b.MatMulInteger(levels, *self._levels(b, weight), zero)
        y = b.Mul(b.cast(sums, q.FLOAT), b.Mul(step, steps))
        y, bias = y if heights is None else b.Mul(y, heights), site.bias() + drift
        if side is None:
            # After a row's scale, the sum is an op of its own, which the drift is not worth.
            return b.Add(y, bias) if heights is None or site.bias().any() else y
        exact = weight.matrix()[:, self._store.side_channels(self._layer, form)].T
        return b.Add(y, b.MatMul(side, np.vstack([exact, bias])))

    def _rows(self, b: Builder, x: ir.Value) -> _Rows:
        layer, form, rank = self._layer, self._form, q.rank(x) or 0
        heights = side = None
        if form.side:
            side = b.Gather(x, self._store.side_channels(layer, form), axis=-1)
            side = b.Pad(side, [0] * (2 * rank - 1) + [1], 1.0)
        if form.balanced:
            x = b.Mul(x, self._store.input_scales(layer, form))
        if form.rotated:
            x = self._rotated(b, x, rotation(layer.block))
        if form.blocks:
            return _Rows([x], None, None)
        if form.by_row:
            heights = b.Max(b.ReduceMax(b.Abs(x), [rank - 1]), _TINY)
            x = b.Mul(x, b.Reciprocal(heights))
        return _Rows(b.node("DynamicQuantizeLinear", x, outputs=3).outputs, heights, side)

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
