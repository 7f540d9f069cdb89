"""Work through a large channels-last group norm, and the SiLU after it, a few rows at a time.

Written as whole-tensor ops, it passes through memory seven times. In bands that stay in cache, it
reads the tensor twice and writes it once. Between two integer convolutions it reads and writes only
8-bit levels. It does not fire on tensors that fit in cache anyway.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.targets.cpu.bands import Bands
from export_model.targets.cpu.norm_choice import NormForm, channels_last_form
from export_model.targets.cpu.norm_source import NormSource, by_channel
from export_model.targets.target import FormsPass


class _Rounding(NamedTuple):
    """How an integer convolution takes its input."""

    scales: ir.Value | None
    peak: ir.Node
    """It finds each row's largest value, from which the step follows."""
    quantize: ir.Node


class BandGroupNorms(FormsPass):
    name = "banded-group-norm"

    def rewrite(self, node: ir.Node) -> bool:
        if channels_last_form(self._forms, node) != NormForm.BANDED:
            return False
        _band(node)
        return True


def _band(node: ir.Node) -> None:
    b, source, silu = Builder(node), NormSource.of(node), q.silu_of(node.outputs[0])
    result = silu or node.outputs[0]
    bands, rounding = Bands(b, source.raw), _rounding_of(result)

    def measure(b: Builder, band: ir.Value) -> list[ir.Value]:
        x = source.widened(b, band)
        ends = [b.Concat(b.ReduceMax(x, [-2]), b.ReduceMin(x, [-2]), axis=-2)] if rounding else []
        return [*source.row_statistics(b, x), *ends]

    def apply(b: Builder, band: ir.Value, scale: ir.Value, shift: ir.Value) -> list[ir.Value]:
        y = b.Add(b.Mul(source.widened(b, band), scale), shift)
        y = y if silu is None else b.Mul(y, b.Sigmoid(y))
        if rounding is None or rounding.scales is None:
            return [y]
        return [b.Mul(y, b.Reshape(rounding.scales, [-1]))]

    means, variances, *ends = bands.run(b, measure, [source.raw])
    factors = source.factors(b, means, variances)
    if rounding is None:
        replace(result, bands.run(b, apply, [source.raw], factors)[0])
        return
    # SiLU falls and then rises, so a row's largest result comes from one of its two extremes.
    rounding.peak.replace_input_with(0, apply(b, *ends, *factors)[0])
    step_and_zero = rounding.quantize.inputs[1:]

    def quantize(b: Builder, *inputs: ir.Value) -> list[ir.Value]:
        return [b.QuantizeLinear(*apply(b, *inputs), *step_and_zero)]

    (levels,) = bands.run(Builder(rounding.quantize), quantize, [source.raw], factors)
    replace(rounding.quantize.outputs[0], levels)


def _rounding_of(value: ir.Value) -> _Rounding | None:
    scales, product = None, q.only_reader(value, "Mul")
    if product is not None and (operands := by_channel(product)):
        data = q.per_channel(operands[1])
        if data is None or data.shape[-1:] != (data.size,) or (data < 0).any():
            return None
        scales, value = operands[1], product.outputs[0]
    readers = {q.kind(node): node for node in q.readers(value) if node.graph is value.graph}
    if value.is_graph_output() or len(q.readers(value)) != 2:
        return None
    peak, quantize = readers.get("ReduceMax"), readers.get("QuantizeLinear")
    if peak is None or quantize is None or q.dims(q.operand(quantize, 1)) != []:
        return None
    along_width = {2, -2} & set(q.integers(q.optional(peak, 1)) or ())
    return _Rounding(scales, peak, quantize) if along_width else None
