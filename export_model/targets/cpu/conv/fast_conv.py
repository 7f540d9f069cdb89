"""Give each 3x3 convolution the form that `conv_choice` chose for it.

    Conv(x)                   ->  Winograd's algorithm (see `tiled_conv`)
    Conv(Resize(x, 2 times))  ->  the same on x itself, with 4 or 5.76 times fewer products

It does not fire where a precision scheme has since changed the layer's type or its input.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, replace
from export_model.passes.base import Pass
from export_model.targets.cpu.conv.choice import ConvChoice, has_fp32_weights
from export_model.targets.cpu.conv.tiled_conv import tiled_conv
from export_model.targets.target import Algorithms

_SUBJECT = "3x3 convolutions"


class FastConvolutions(Pass):
    name = "fast-conv"

    def __init__(self, forms: Algorithms) -> None:
        super().__init__()
        self._forms = forms

    def run(self, model: ir.Model) -> bool:
        convs = {node.name: node for node in model.graph.all_nodes() if q.kind(node) == "Conv"}
        chosen = [(convs[name], choice) for name, choice in self._forms.items() if name in convs]
        return sum(self._apply(conv, choice) for conv, choice in chosen) > 0

    def _apply(self, conv: ir.Node, choice: ConvChoice) -> bool:
        algorithm, source = choice.form.algorithm, conv.inputs[0]
        if algorithm is None:
            return self.declined(_SUBJECT, conv, choice.reason)
        if algorithm.step < algorithm.tile:  # it does the upsampling too
            resize = q.made_by(source, "Resize")
            source = None if resize is None else resize.inputs[0]
        if source is None or not has_fp32_weights(conv):
            return self.declined(_SUBJECT, conv, "its precision rules out the chosen form")
        self.chose(_SUBJECT, conv, choice.form.name, choice.reason)
        replace(conv.outputs[0], tiled_conv(Builder(conv), conv, source, choice.form))
        return True
