"""The configs that onnxruntime's kernels can run, and the clean-up after they are emitted."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from export_model.passes.cleanup.deduplicate import Deduplicate
from export_model.precision.quantization.backends import base, packing
from export_model.precision.quantization.backends.lowering import fold_smoothing
from export_model.precision.quantization.backends.onnxruntime import recurrent
from export_model.precision.quantization.backends.onnxruntime.cost_model import CpuCostModel
from export_model.precision.quantization.backends.onnxruntime.lowering import OrtFormat, OrtLowering
from export_model.precision.quantization.config import (
    GROUP_SIZE,
    INT4_GROUPS,
    INT4_GROUPS_HADAMARD,
    INT8_GROUPS,
    PLAIN_INT8_GROUPS,
    PREQUANTIZED,
    PREQUANTIZED_INT8_INPUT,
    QuantizationConfig,
)
from export_model.precision.quantization.layers import Layer, LayerKind, is_normalized
from export_model.precision.search import SearchContext
from export_model.shapes.axes import Shapes

_WEIGHT_ONLY_BITS = (8, 10, 12, 16)


class OrtBackend(base.QuantizationBackend):
    weight_format = OrtFormat()

    def candidates(self, layer: Layer) -> list[QuantizationConfig]:
        if layer.is_prequantized:
            return [PREQUANTIZED, PREQUANTIZED_INT8_INPUT] if layer.computing else [PREQUANTIZED]
        configs = (recurrent if layer.is_recurrent else base).integer_configs(layer)
        is_table = layer.kind == LayerKind.EMBEDDING and len(layer.members[0].weight.shape) == 2
        if (layer.kind == LayerKind.LINEAR or is_table) and layer.inputs % GROUP_SIZE == 0:
            is_free = is_table or is_normalized(layer.members[0].input)  # smoothing adds no op
            if not is_free and not layer.has_channels_per_expert:
                configs.append(PLAIN_INT8_GROUPS)
            configs.append(INT8_GROUPS)
            if is_table:  # a linear layer would need a second run of GPTQ, for the worse config
                configs.append(INT4_GROUPS)
            configs.append(INT4_GROUPS_HADAMARD)
        shapes = [weight.shape for member in layer.members for weight in member.weights]
        for bits in _WEIGHT_ONLY_BITS:
            if all(packing.can_pack(shape, bits) for shape in shapes):
                configs.append(QuantizationConfig(bits))
        return configs

    def emitter(self, layer: Layer, config: QuantizationConfig) -> base.Emitter:
        if layer.is_recurrent and config.integer:
            return recurrent.RecurrentLowering(layer, config, self.store).emit
        return OrtLowering(layer, config, self.store).emit

    def cost_model(self, context: SearchContext, shapes: Shapes) -> base.CostModel:
        return CpuCostModel(context, shapes, self.store, context.processor()).seconds

    def finish(self, model: ir.Model, configs: Mapping[Layer, QuantizationConfig]) -> None:
        fold_smoothing(model)
        if any(layer.kind == LayerKind.CONVOLUTION and configs[layer].integer for layer in configs):
            Deduplicate()(model)  # convolutions share im2col indices, before those are folded
