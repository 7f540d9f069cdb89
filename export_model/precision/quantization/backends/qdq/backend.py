"""The configs that OpenVINO's integer convolutions can run, and their predicted times."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from export_model.precision.quantization.backends import base
from export_model.precision.quantization.backends.lowering import fold_smoothing
from export_model.precision.quantization.backends.qdq.lowering import ConvFormat, QdqLowering
from export_model.precision.quantization.config import (
    OUTLIER_CHANNELS,
    WEIGHT_ONLY_INT8,
    QuantizationConfig,
)
from export_model.precision.quantization.layers import Layer
from export_model.precision.search import SearchContext
from export_model.providers.processors import Processor
from export_model.shapes.axes import Shapes

_OP_SECONDS = 4e-6
_OPS = 8
"""About how many kernels run around an integer layer."""


class QdqBackend(base.QuantizationBackend):
    weight_format = ConvFormat()

    def candidates(self, layer: Layer) -> list[QuantizationConfig]:
        # An integer layer needs a Div, which OpenVINO does not keep exact in a branch or a loop.
        # Nor can its convolutions take the empty input of an expert that no token chose.
        configs = [] if layer.is_nested or layer.has_experts else base.integer_configs(layer)
        if any(member.is_conv for member in layer.computing):
            configs = [config for config in configs if not config.hadamard]
        else:  # a scale for each row costs no more than one for all
            configs = [config for config in configs if config.per_token]
        # OpenVINO would unpack 10 or 12 bits on every run, and its BitShift rounds.
        return [*configs, WEIGHT_ONLY_INT8, QuantizationConfig(16)]

    def emitter(self, layer: Layer, config: QuantizationConfig) -> base.Emitter:
        return QdqLowering(layer, config, self.store).emit

    def cost_model(self, context: SearchContext, shapes: Shapes) -> base.CostModel:
        def seconds(
            layer: Layer, configs: Sequence[QuantizationConfig]
        ) -> dict[QuantizationConfig, float]:
            # A decoder's time goes into single tokens, where reading the weights is all that
            # counts. OpenVINO reads weight-only int8 as it is stored, so that is as fast.
            sizes = shapes if context.decoder is None else None
            return {x: _seconds(layer, x, sizes, context.processor()) for x in configs}

        return seconds

    def finish(self, model: ir.Model, configs: Mapping[Layer, QuantizationConfig]) -> None:
        fold_smoothing(model)


def _seconds(
    layer: Layer, config: QuantizationConfig, shapes: Shapes | None, rates: Processor
) -> float:
    """Predict a layer's time at these shapes, or without them for one token."""
    if shapes is None:
        return layer.size / rates.memory_bandwidth + config.integer * _OPS * _OP_SECONDS
    macs = sum(member.macs(shapes) for member in layer.computing)
    weights = sum(member.weight.tensor.size for member in layer.computing)
    if not config.integer:
        return macs / rates.fp32_mac_rate + 4 * weights / rates.weight_bandwidth
    input_values = layer.input_size(shapes)
    output_values = sum(member.rows(shapes) * member.weight.outputs for member in layer.computing)
    # These count elementwise passes over the input, and over the output.
    before = 2 + 0.5 * (config.smooth + config.outliers + layer.keeps_nan) + 2 * config.hadamard
    passes = (before + config.dynamic_bias) * input_values + (1 + config.outliers) * output_values
    in_fp32 = config.outliers * OUTLIER_CHANNELS * output_values / rates.fp32_mac_rate
    arithmetic = macs / rates.int8_mac_rate + weights / rates.weight_bandwidth + in_fp32
    arithmetic += config.dynamic_bias * layer.channel_pairs / rates.memory_bandwidth
    return arithmetic + passes / rates.elementwise_rate + _OPS * _OP_SECONDS
