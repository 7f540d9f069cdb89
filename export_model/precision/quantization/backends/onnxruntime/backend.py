"""The configs that onnxruntime's kernels can run, and the clean-up after they are emitted."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.cleanup.deduplicate import Deduplicate
from export_model.precision.quantization.backends import base
from export_model.precision.quantization.backends.onnxruntime import packing
from export_model.precision.quantization.backends.onnxruntime.cost_model import CpuCostModel
from export_model.precision.quantization.backends.onnxruntime.lowering import LayerLowering
from export_model.precision.quantization.config import (
    GROUP_SIZE,
    OUTLIER_CHANNELS,
    QuantizationConfig,
)
from export_model.precision.quantization.layers import Layer, LayerKind
from export_model.precision.search import SearchContext
from export_model.shapes.axes import Shapes

PLAIN = QuantizationConfig(integer=True, smooth=False)
SMOOTH = QuantizationConfig(integer=True)
PER_TOKEN = QuantizationConfig(integer=True, per_token=True)
HADAMARD = QuantizationConfig(integer=True, hadamard=True)
HADAMARD_PER_TOKEN = QuantizationConfig(integer=True, per_token=True, hadamard=True)
OUTLIERS = QuantizationConfig(integer=True, hadamard=True, outliers=True)
OUTLIERS_PER_TOKEN = QuantizationConfig(integer=True, per_token=True, hadamard=True, outliers=True)
INT8_GROUPS = QuantizationConfig(8, per_group=True)
INT4_GROUPS = QuantizationConfig(4, per_group=True)
INT4_GROUPS_HADAMARD = QuantizationConfig(4, per_group=True, hadamard=True)

_WEIGHT_ONLY_BITS = (8, 10, 12, 16)
_SMALLEST_ROTATION = 8


class OrtBackend(base.QuantizationBackend):
    weight_format = packing.PackedFormat()

    def candidates(self, layer: Layer) -> list[QuantizationConfig]:
        configs = _integer_configs(layer)
        is_table = layer.kind == LayerKind.EMBEDDING and len(layer.members[0].weight.shape) == 2
        if (layer.kind == LayerKind.LINEAR or is_table) and layer.inputs % GROUP_SIZE == 0:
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
        return LayerLowering(layer, config, self.store).emit

    def cost_model(self, context: SearchContext, shapes: Shapes) -> base.CostModel:
        return CpuCostModel(context, shapes, self.store, context.processor()).seconds

    def finish(self, model: ir.Model, configs: Mapping[Layer, QuantizationConfig]) -> None:
        for node in list(model.graph):
            if node.graph is not None:
                _fold_smoothing(node)
        if any(layer.kind == LayerKind.CONVOLUTION and configs[layer].integer for layer in configs):
            Deduplicate()(model)  # convolutions share im2col indices, before those are folded


def _integer_configs(layer: Layer) -> list[QuantizationConfig]:
    """List them with the most accurate last, as a rule."""
    if layer.kind != LayerKind.LINEAR:
        return [PLAIN, SMOOTH] if layer.can_be_integer else []
    configs = [PLAIN, SMOOTH, PER_TOKEN]
    if layer.hadamard_size >= _SMALLEST_ROTATION:
        configs += [HADAMARD, HADAMARD_PER_TOKEN]
        if layer.inputs >= 4 * OUTLIER_CHANNELS and not layer.tied_embedding:
            configs += [OUTLIERS, OUTLIERS_PER_TOKEN]
    if layer.single_item or all(member.is_conv for member in layer.computing):
        return configs
    # A MatMul's batch may be on any axis, or be folded into one. A row is always one item's.
    return [config for config in configs if config.per_token]


def _fold_smoothing(norm: ir.Node) -> None:
    """Fold SmoothQuant's factors into a layer norm that nothing else reads.

    LayerNormalization(x, gamma, beta) * s  ->  LayerNormalization(x, gamma * s, beta * s)
    """
    mul = q.only_reader(norm.outputs[0], "Mul")
    if q.kind(norm) != "LayerNormalization" or mul is None or len(norm.outputs) > 1:
        return
    factors = q.small_weight(q.other_operand(mul, norm.outputs[0]))
    affine = [q.small_weight(q.behind(value, "Cast")) for value in q.operands(norm)[1:]]
    if factors is None or any(array is None or array.shape != factors.shape for array in affine):
        return
    folded, b = (array * factors for array in affine), Builder(norm)
    replace(mul.outputs[0], b.LayerNormalization(norm.inputs[0], *folded, **q.attrs(norm)))
