"""Replace each layer with the nodes that the backend emits for its config."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, end_edit, replace
from export_model.passes.base import Pass
from export_model.precision.quantization.backends.base import (
    Emitter,
    QuantizationBackend,
    replaced_values,
)
from export_model.precision.quantization.config import FP32, QuantizationConfig
from export_model.precision.quantization.layers import Layer, LayerNode


def members_in(model: ir.Model, layers: Iterable[Layer]) -> Iterator[tuple[Layer, LayerNode]]:
    """Find the layers' members in a copy of the graph that they came from, in graph order."""
    by_name = {member.name: (layer, member) for layer in layers for member in layer.members}
    for node in list(q.all_nodes(model.graph)):
        if node.name in by_name:
            layer, member = by_name[node.name]
            yield layer, LayerNode(node, member.kind, member.weights)


def emitter_for_any_graph(
    backend: QuantizationBackend, layer: Layer, config: QuantizationConfig
) -> Emitter:
    """Use one emitter for each subgraph, since one branch cannot read another's nodes."""
    emitters: dict[ir.Graph, Emitter] = defaultdict(lambda: backend.emitter(layer, config))
    return lambda b, member: emitters[b.graph](b, member)


def _store_once(model: ir.Model, old_values: Container[ir.Value]) -> None:
    """Move each new weight that was emitted more than once to the main graph."""
    by_tensor: dict[int, list[ir.Value]] = defaultdict(list)
    for graph in q.all_graphs(model):
        for value in graph.initializers.values():
            if value not in old_values:
                by_tensor[id(value.const_value)].append(value)
    for values in by_tensor.values():
        tensor = values[0].const_value
        if len(values) > 1 and tensor is not None:
            shared = Builder.at_start(model.graph, q.name_of(values[0])).weight(tensor)
            for value in values:
                value.replace_all_uses_with(shared)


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
        configs, values_before = self._configs, set(q.all_values(model))
        emitters = {x: emitter_for_any_graph(self._backend, x, configs[x]) for x in configs}
        for layer, member in members_in(model, configs):
            old_values, name = list(replaced_values(member, configs[layer])), member.node.name
            new_values = emitters[layer](Builder(member.node), member)
            producer = new_values[0].producer()
            for old, new in zip(old_values, new_values, strict=True):
                if old.uses() or old.is_graph_output():
                    replace(old, new)
            if producer is not None and producer.op_type == member.node.op_type:
                producer.name = name  # the target's algorithms go by node name
        _store_once(model, values_before)
        end_edit(model)  # removes the old nodes, which still read the layers' inputs
        self._backend.finish(model, configs)
        return bool(configs)
