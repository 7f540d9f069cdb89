"""What the quantization algorithms need from a runtime."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import onnx_ir as ir

from export_model.graph.builder import Builder
from export_model.precision.quantization.config import (
    DYNAMIC_BIAS,
    HADAMARD,
    HADAMARD_PER_TOKEN,
    OUTLIER_CHANNELS,
    OUTLIERS,
    OUTLIERS_PER_TOKEN,
    PER_TOKEN,
    PLAIN,
    PLAIN_DYNAMIC_BIAS,
    SMOOTH,
    QuantizationConfig,
)
from export_model.precision.quantization.layers import Layer, LayerKind, LayerNode
from export_model.precision.quantization.weights import WeightFormat, WeightStore
from export_model.precision.search import SearchContext
from export_model.shapes.axes import Shapes

Emitter = Callable[[Builder, LayerNode], Sequence[ir.Value]]
"""Adds the nodes that compute one member of a layer. Returns a value for each `replaced_values`."""
CostModel = Callable[[Layer, Sequence[QuantizationConfig]], Mapping[QuantizationConfig, float]]
"""Gives a layer's seconds under each config: `FP32`, and some candidates that replace its op."""
_SMALLEST_ROTATION = 8


class QuantizationBackend(abc.ABC):
    """Gives each layer's candidate configs, emits their nodes, and predicts their cost.

    `catalog.QUANTIZATION_BACKENDS` lists the backends, and each target names one of them.
    """

    weight_format: ClassVar[WeightFormat] = WeightFormat()

    def __init__(self, scratch: Path) -> None:
        self.store = WeightStore(scratch, self.weight_format)

    @abc.abstractmethod
    def candidates(self, layer: Layer) -> list[QuantizationConfig]:
        """Return the configs that it can emit for a layer, apart from `FP32`.

        Of those that replace the op, the last has its error measured most exactly. Weight-only
        configs above 8 bits are estimated from `WEIGHT_ONLY_INT8`, which must come before them.
        """

    @abc.abstractmethod
    def emitter(self, layer: Layer, config: QuantizationConfig) -> Emitter:
        """Return an emitter for one graph. It takes the weights from `store`."""

    @abc.abstractmethod
    def cost_model(self, context: SearchContext, shapes: Shapes) -> CostModel:
        """Return a cost model. `shapes` has each tensor's shape on the typical input."""

    def finish(  # noqa: B027
        self, model: ir.Model, configs: Mapping[Layer, QuantizationConfig]
    ) -> None:
        """Tidy a graph once all its layers are quantized."""


def replaced_values(member: LayerNode, config: QuantizationConfig) -> Sequence[ir.Value]:
    """Return the values of the fp32 graph that an emitter computes anew."""
    if config.replaces_op and not member.is_recurrent:
        return [member.output]
    return member.node.outputs


def integer_configs(layer: Layer) -> list[QuantizationConfig]:
    """List the integer configs that suit a layer, as a rule with the most accurate last."""
    # A pool averages most of the error away, but not what the rounded weights do to the means.
    corrected = [PLAIN_DYNAMIC_BIAS, DYNAMIC_BIAS] if layer.precedes_global_pool else []
    if layer.kind != LayerKind.LINEAR:
        return [PLAIN, SMOOTH, *corrected] if layer.can_be_integer else []
    configs = [PLAIN, SMOOTH, PER_TOKEN]
    if layer.hadamard_size >= _SMALLEST_ROTATION:
        configs += [HADAMARD, HADAMARD_PER_TOKEN]
        if layer.inputs >= 4 * OUTLIER_CHANNELS and not (layer.tied_embedding or layer.has_experts):
            configs += [OUTLIERS, OUTLIERS_PER_TOKEN]
    are_convs = all(member.is_conv for member in layer.computing)
    if are_convs or (layer.single_item and not layer.has_experts):
        return configs + corrected
    # A MatMul's batch may be on any axis, or be folded into one. A row is always one item's.
    return [config for config in configs if config.per_token]
