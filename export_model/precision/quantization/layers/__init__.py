"""The layers of a graph, which are the units that the search gives a config."""

from export_model.precision.quantization.layers.finding import (
    as_layer_node,
    find_layers,
    ignored_nodes,
)
from export_model.precision.quantization.layers.layer import (
    Layer,
    LayerKind,
    LayerNode,
    Weight,
    is_normalized,
)

__all__ = [
    "Layer",
    "LayerKind",
    "LayerNode",
    "Weight",
    "as_layer_node",
    "find_layers",
    "ignored_nodes",
    "is_normalized",
]
