"""A quantization backend that writes a MatMul's weights behind DequantizeLinear."""

import dataclasses

from export_model.precision.quantization.backends.base import QuantizationBackend
from export_model.precision.quantization.config import QuantizationConfig


@dataclasses.dataclass(frozen=True)
class ToyConfig(QuantizationConfig):
    name = "int8 for toy chips"


class ToyBackend(QuantizationBackend):
    def candidates(self, layer):
        is_matmul = all(member.node.op_type == "MatMul" for member in layer.members)
        return [ToyConfig(integer=True, smooth=False)] if is_matmul else []

    def emitter(self, layer, config):
        def emit(b, member):
            (values,), scales, *_ = self.store.quantized(layer, member.weight, config)
            weight = b.DequantizeLinear(b.weight(values), scales, axis=1)
            return [b.Add(b.MatMul(member.input, weight), member.bias())]

        return emit

    def cost_model(self, context, shapes):
        return lambda layer, configs: {config: 1 if config.integer else 4 for config in configs}
