"""Replace each layer with the nodes that the backend emits for its config."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir

from export_model.graph.builder import Builder, end_edit, replace
from export_model.passes.base import Pass
from export_model.precision.quantization.backends.base import QuantizationBackend, replaced_values
from export_model.precision.quantization.config import FP32, QuantizationConfig
from export_model.precision.quantization.layers import Layer, LayerNode


def members_in(model: ir.Model, layers: Iterable[Layer]) -> Iterator[tuple[Layer, LayerNode]]:
    """Find the layers' members in a copy of the graph that they came from, in graph order."""
    by_name = {member.name: (layer, member) for layer in layers for member in layer.members}
    for node in list(model.graph):
        if node.name in by_name:
            layer, member = by_name[node.name]
            yield layer, LayerNode(node, member.kind, member.weights)


class QuantizeLayers(Pass):
    name = "quantize"
    required = True

    def __init__(
        self, backend: QuantizationBackend, configs: Mapping[Layer, QuantizationConfig]
    ) -> None:
        super().__init__()
        self._backend = backend
        self._configs = {layer: config for layer, config in configs.items() if config != FP32}

    def run(self, model: ir.Model) -> bool:
        configs = self._configs
        emitters = {layer: self._backend.emitter(layer, configs[layer]) for layer in configs}
        for layer, member in members_in(model, configs):
            old_values, name = list(replaced_values(member, configs[layer])), member.node.name
            new_values = emitters[layer](Builder(member.node), member)
            producer = new_values[0].producer()
            for old, new in zip(old_values, new_values, strict=True):
                if old.uses() or old.is_graph_output():
                    replace(old, new)
            if producer is not None and producer.op_type == member.node.op_type:
                producer.name = name  # the target's algorithms go by node name
        end_edit(model)  # removes the old nodes, which still read the layers' inputs
        self._backend.finish(model, configs)
        return bool(configs)
