"""Give each layer the form that the search chose for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from export_model.graph.builder import Builder, end_edit, replace
from export_model.passes.base import Pass
from export_model.passes.cleanup.deduplicate import Deduplicate
from export_model.precision.plan import PrecisionPlan
from export_model.precision.quantization import config as forms
from export_model.precision.quantization.backends.onnxruntime.lowering import Speller, replaced_by
from export_model.precision.quantization.backends.onnxruntime.norm_scales import fold_scales
from export_model.precision.quantization.config import Form
from export_model.precision.quantization.layers import Kind, Layer, Site
from export_model.precision.quantization.weights import WeightStore


@dataclass(kw_only=True)
class IntegerPlan(PrecisionPlan):
    store: WeightStore
    forms: Mapping[Layer, Form] = field(default_factory=dict)


def sites_in(model: ir.Model, layers: Mapping[Layer, object]) -> Iterator[tuple[Layer, Site]]:
    """The layers' sites in a copy of the graph that they were found in, in graph order."""
    known = {site.name: (layer, site) for layer in layers for site in layer.sites}
    for node in list(model.graph):
        if node.name in known:
            layer, site = known[node.name]
            yield layer, Site(node, site.kind, site.weights)


class ConvertToIntegers(Pass):
    name = "int8"
    required = True

    def __init__(self, plan: IntegerPlan) -> None:
        super().__init__()
        self._forms = {layer: form for layer, form in plan.forms.items() if form != forms.EXACT}
        self._store = plan.store

    def run(self, model: ir.Model) -> bool:
        spellers = {layer: Speller(layer, form, self._store) for layer, form in self._forms.items()}
        for layer, site in sites_in(model, spellers):
            olds, name = list(replaced_by(site, self._forms[layer])), site.node.name
            news = spellers[layer].spell(Builder(site.node), site)
            twin = news[0].producer()
            for old, new in zip(olds, news, strict=True):
                if old.uses() or old.is_graph_output():
                    replace(old, new)
            if twin is not None and twin.op_type == site.node.op_type:
                twin.name = name  # it is the same layer, and the target's forms go by name
        end_edit(model)  # the old products still read the norms
        for node in list(model.graph):
            if node.graph is not None:
                fold_scales(node)
        if any(form.integer and x.kind == Kind.CONVOLUTION for x, form in self._forms.items()):
            Deduplicate()(model)  # like convolutions share their indices, before those are folded
        return bool(spellers)
