"""A target that writes Relu as Max, and a provider that no machine has."""

import itertools

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import NodePass
from export_model.providers.provider import Provider
from export_model.targets.target import Target

CHOICES = itertools.count(1)


class ReluAsMax(NodePass):
    name = "relu-as-max"

    def __init__(self, algorithms):
        super().__init__()
        self._algorithms = algorithms

    def rewrite(self, node):
        if node.name not in self._algorithms:
            return False
        zeros = [0.0] * self._algorithms[node.name]
        self.chose("activations", node, f"Max of {1 + len(zeros)}")
        replace(node.outputs[0], Builder(node).Max(node.inputs[0], *zeros))
        return True


class ToyTarget(Target):
    provider = "toy"
    predicted_providers = ("toy",)
    quantization_backend = "toy"
    static_shapes = True

    def choose_algorithms(self, model, typical, rules, max_weight_growth):
        """Like a timed choice, it comes out differently each time."""
        zeros = next(CHOICES)
        return {node.name: zeros for node in model.graph if q.kind(node) == "Relu"}

    def fusing(self, algorithms):
        return [ReluAsMax(algorithms)]

    def finish_file(self, model, weights):
        model.metadata_props["toy"] = f"{weights.stat().st_size} bytes"


class ToyProvider(Provider):
    title = "Toy"
    onnxruntime_name = "ToyExecutionProvider"
    why_no_int8 = None
    needs = "a toy chip"
    remedy = "Buy a toy chip."

    def obstacles(self, model):
        return ((node, "no Relu" if q.kind(node) == "Relu" else "") for node in model.graph)
