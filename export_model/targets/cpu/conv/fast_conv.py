"""Give each 3x3 convolution the algorithm that `choice` chose for it.

    Conv(x)                   ->  Winograd's algorithm (see `tiled_conv`)
    Conv(Resize(x, 2 times))  ->  the same on x itself, with 4 or 5.76 times fewer multiplications

It does not fire where a precision scheme has since changed the layer's type or its input.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import AlgorithmPass
from export_model.targets.cpu.conv.choice import ConvChoice, has_fp32_weights
from export_model.targets.cpu.conv.cost_model import ConvAlgorithm
from export_model.targets.cpu.conv.tiled_conv import tiled_conv

_SUBJECT = "3x3 convolutions"


class FastConvolutions(AlgorithmPass):
    name = "fast-conv"

    def run(self, model: ir.Model) -> bool:
        convs = {node.name: node for node in model.graph.all_nodes() if q.kind(node) == "Conv"}
        return sum(self.rewrite(convs[name]) for name in self._algorithms if name in convs) > 0

    def rewrite(self, node: ir.Node) -> bool:
        choice: ConvChoice = self._algorithms[q.name_of(node)]
        algorithm, source = ConvAlgorithm.named(choice["algorithm"]), node.inputs[0]
        if algorithm.transform is None:
            return self.declined(_SUBJECT, node, choice["reason"])
        if algorithm.transform.upsamples:
            resize = q.made_by(source, "Resize")
            source = None if resize is None else resize.inputs[0]
        if source is None or not has_fp32_weights(node):
            return self.declined(_SUBJECT, node, "its precision rules out the chosen algorithm")
        self.chose(_SUBJECT, node, algorithm.name, choice["reason"])
        replace(node.outputs[0], tiled_conv(Builder(node), node, source, algorithm))
        return True
