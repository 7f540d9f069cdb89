"""Each form in standard ops, but for those in blocks, which opset 20 cannot compute on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.ops import MICROSOFT
from export_model.precision.quantization.backends.onnxruntime import activations
from export_model.precision.quantization.backends.onnxruntime.activations import (
    Bounds,
    Quantized,
    is_normalized,
)
from export_model.precision.quantization.backends.onnxruntime.im2col import windows
from export_model.precision.quantization.backends.onnxruntime.packing import unpacked
from export_model.precision.quantization.blocks import BLOCK
from export_model.precision.quantization.config import Form
from export_model.precision.quantization.layers import Kind, Layer, Site, Weight
from export_model.precision.quantization.weights import WeightStore, rotation

_T = TypeVar("_T")


class _Rows(NamedTuple):
    """The input of a product, as its form needs it."""

    values: Quantized | ir.Value
    """For blocks, one tensor in fp32."""
    side: ir.Value | None = None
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
            made = [self._product(b, site)]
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

        if site.kind == Kind.CONVOLUTION:
            rows = self._windows(b, site)
        else:
            rows = self._once((site.source, is_conv), lambda: self._rows(b, site.source, is_conv))
        if isinstance(rows.values, Quantized):
            y = self._on_integers(b, site, rows.values, rows.side)
        else:
            y = self._in_blocks(b, site, rows.values)
        return b.Transpose(y, perm=(0, rank - 1, *range(1, rank - 1))) if is_conv else y

    def _in_blocks(self, b: Builder, site: Site, x: ir.Value) -> ir.Value:
        """The op rounds its input to 8 bits itself, and no two rows share a step.

        The steps must be plain constants. Behind a Cast that is not folded, it gives zeros.
        """
        weight, bias = site.weight, site.bias()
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
        typed_like(y, x, [*(q.dims(x) or [])[:-1], weight.outputs])
        if not self._layer.keeps_nan:
            return y
        mean = b.ReduceMean(x, [(q.rank(x) or 0) - 1])  # the op rounds a NaN to a number
        return b.Add(y, b.Mul(mean, 0.0))

    def _on_integers(self, b: Builder, site: Site, x: Quantized, side: ir.Value | None) -> ir.Value:
        """onnxruntime fuses the product and its steps into one op, and a bias that follows them."""
        form, weight = self._form, site.weight
        _, steps, drift = self._store.rounded(self._layer, weight, form)
        sums = b.MatMulInteger(x.levels, *self._levels(b, weight), x.zero)
        y = b.Mul(b.cast(sums, q.FLOAT), b.Mul(x.step, steps * np.float32(x.gain)))
        y, bias = y if x.scales is None else b.Mul(y, x.scales), site.bias() + drift
        if side is None:
            # After a row's scale, the sum is an op of its own, which the drift is not worth.
            return b.Add(y, bias) if x.scales is None or site.bias().any() else y
        exact = weight.matrix()[:, self._store.side_channels(self._layer, form)].T
        return b.Add(y, b.MatMul(side, np.vstack([exact, bias])))

    def _rows(self, b: Builder, source: ir.Value, is_conv: bool) -> _Rows:
        layer, form, rank = self._layer, self._form, q.rank(source) or 0
        x, side = _channels_last(b, source) if is_conv else source, None
        if form.side:
            side = b.Gather(x, self._store.side_channels(layer, form), axis=-1)
            side = b.Pad(side, [0] * (2 * rank - 1) + [1], 1.0)
        if form.balanced:
            x = b.Mul(x, self._store.input_scales(layer, form))
        if form.rotated:
            x = self._rotated(b, x, rotation(layer.block))
        if form.blocks:
            return _Rows(x)
        if layer.one_item and not form.by_row:
            return _Rows(activations.with_one_scale(b, x), side)
        if form.by_row:
            return _Rows(activations.by_row(b, x, self._bounds(source)), side)
        assert is_conv, "only a convolution is known to have its batch on axis 0"
        return _Rows(
            activations.by_item(b, x, self._bounds(source), channels_last=True, one=False), side
        )

    def _windows(self, b: Builder, site: Site) -> _Rows:
        layer, rank = self._layer, len(site.weight.shape)
        upsampling = _nearest_resize(site.source)
        x = site.source if upsampling is None else q.operand(upsampling, 0)
        bounds = self._bounds(x)
        if self._form.balanced:
            x = b.Mul(x, _along(self._store.input_scales(layer, self._form), 0, rank - 1))
        found = activations.by_item(b, x, bounds, channels_last=False, one=layer.one_item)
        levels = found.levels
        if upsampling is not None:
            levels = b.Resize(levels, *upsampling.inputs[1:], **q.attrs(upsampling))
        levels.shape = site.source.shape
        rows = windows(b, _channels_last(b, levels), found.zero, site.node, site.weight.shape)
        return _Rows(found._replace(levels=rows))  # the scales are the same in either layout

    def _bounds(self, source: ir.Value) -> Bounds:
        layer, form, found = self._layer, self._form, Bounds()
        if not form.rotated:
            factors = self._store.input_scales(layer, form)
            found = activations.bounds_of(source, factors, self._store.statistics[layer])
        # After a norm, a NaN fills its row.
        fills = form.by_row and layer.sites[0].node.op_type != "Conv" and is_normalized(source)
        return found._replace(hidden_nan=layer.keeps_nan and not fills)


def _channels_last(b: Builder, x: ir.Value) -> ir.Value:
    return b.Transpose(x, perm=(0, *range(2, q.rank(x) or 0), 1))


def _along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return np.expand_dims(vector, [each for each in range(rank) if each != axis])


def _nearest_resize(value: ir.Value) -> ir.Node | None:
    """One that only repeats values within a channel, and so can as well repeat their levels."""
    node = q.made_by(value, "Resize")
    if node is None or q.only_reader(value) is None or q.attr(node, "mode", "nearest") != "nearest":
        return None
    leading = [(q.dims(each) or [])[:2] for each in (value, q.operand(node, 0))]
    scales = q.constant(q.optional(node, 2)) if q.attr(node, "axes") is None else None
    within = q.same_dims(*leading) or (scales is not None and list(scales[:2]) == [1, 1])
    crops = q.attr(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return node if within and not crops else None
