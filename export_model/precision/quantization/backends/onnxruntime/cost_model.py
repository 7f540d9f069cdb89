"""How long each form of a layer takes at the natural size: predicted, or timed."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import end_edit, new_model, typed_like
from export_model.precision.quantization import config
from export_model.precision.quantization.backends.onnxruntime.lowering import Speller
from export_model.precision.quantization.config import Form
from export_model.precision.quantization.layers import Kind, Layer, Site
from export_model.precision.quantization.weights import WeightStore
from export_model.precision.search import SearchContext
from export_model.providers.processors import Processor
from export_model.shapes.axes import Shapes

_UNKNOWN_ROWS = 64
_STEPS = 64
"""A decoder's time is that of a prompt at the natural size, and of this many further tokens."""
_OP_SECONDS = 4e-6
_WINDOW_COSTS = (20, 1 / 6)
"""In values through an elementwise op: of gathering one position's channels, and of each byte."""


class Clock:
    def __init__(self, context: SearchContext, shapes: Shapes, store: WeightStore) -> None:
        """`shapes` has each tensor's shape at the natural size."""
        self._context, self._shapes, self._store = context, shapes, store
        self._processor: Processor = context.processor()

    def macs(self, site: Site) -> int:
        return 0 if site.kind == Kind.TABLE else self._rows(site) * site.weight.tensor.size

    def seconds(self, layer: Layer, rivals: list[Form]) -> dict[Form, float]:
        """Of `EXACT`, which the stored forms equal, and of each of the `rivals`."""
        rivals = [config.EXACT, *rivals]
        if not layer.products:
            return dict.fromkeys(rivals, 0)
        layer, whole = dataclasses.replace(layer, sites=tuple(layer.products)), layer
        known = all(q.name_of(x) in self._shapes for s in layer.sites for x in (s.source, s.result))
        if self._context.timer is not None and known and len(rivals) > 1:
            times = self._timed(whole, rivals)
        else:
            times = {form: self._predicted(layer, form) for form in rivals}
        steps = 0 if self._context.decoder is None else _STEPS
        return {form: time + steps * self._one_token(layer, form) for form, time in times.items()}

    def _one_token(self, layer: Layer, form: Form) -> float:
        """It is bound by reading the weights, and by the number of ops."""
        bits = form.bits + form.blocks if form.replaces_product else 32
        count = form.balanced + 3 * form.rotated + 8 * form.by_row + 2 * form.side
        count += len(layer.sites) * (1 + form.by_row + form.side)
        slowing = 1.1 if form.blocks else 1
        return slowing * layer.size * bits / 8 / self._processor.memory_bytes + count * _OP_SECONDS

    def _rows(self, site: Site) -> int:
        """How often each weight is used."""
        shape = self._shapes.get(q.name_of(site.node.outputs[0]))
        return _UNKNOWN_ROWS if shape is None else math.prod(shape) // site.weight.outputs

    def _in_target_form(self, site: Site) -> float | None:
        return self._context.target.algorithm_seconds(
            self._context.algorithms, site.name, self._processor
        )

    def _predicted(self, layer: Layer, form: Form) -> float:
        rates = self._processor
        if not form.replaces_product:
            return sum(self._in_target_form(site) or self._in_fp32(site) for site in layer.sites)
        # Counted in elementwise passes over the input, and over the result.
        scaled = not form.blocks and (form.by_row or not layer.one_item)
        before = 1.5 + form.balanced + form.by_row + 2 * form.rotated + 0.5 * form.side
        before += 0.5 * layer.keeps_nan
        after = 2 * scaled + form.side + (form.blocks and layer.keeps_nan)
        inputs = {
            site.source: math.prod(self._shapes.get(q.name_of(site.source), ()))
            for site in layer.sites
        }
        total = before * sum(inputs.values()) / rates.values
        for site in layer.sites:
            results = self._rows(site) * site.weight.outputs
            rate = rates.block_macs[form.bits == 8] if form.blocks else rates.int8_product_macs
            if layer.kind == Kind.CONVOLUTION:
                copies = self._rows(site) * math.prod(site.weight.shape[2:])
                total += (
                    copies
                    * (_WINDOW_COSTS[0] + _WINDOW_COSTS[1] * site.weight.inputs)
                    / rates.values
                )
            total += self.macs(site) / rate + site.weight.tensor.size / rates.weight_bytes
            total += results * (
                after / rates.values + form.side * config.SIDE_CHANNELS / rates.fp32_macs
            )
        return total

    def _in_fp32(self, site: Site) -> float:
        rates, bias = self._processor, self._rows(site) * site.weight.outputs
        streaming = 4 * site.weight.tensor.size / rates.weight_bytes
        return self.macs(site) / rates.fp32_macs + streaming + bias / rates.values

    def _timed(self, layer: Layer, rivals: list[Form]) -> dict[Form, float]:
        assert self._context.timer is not None
        sources = list(dict.fromkeys(site.source for site in layer.products))
        facts: list[object] = [
            (
                sources.index(s.source),
                self._shapes[q.name_of(s.source)],
                s.node.op_type,
                s.weight.shape,
                sorted(q.attrs(s.node).items()),
            )
            for s in layer.products
        ]
        facts += [(layer.one_item, layer.keeps_nan)]
        graphs = {form.name: functools.partial(self._alone, layer, form) for form in rivals}
        found = self._context.timer(f"int8 for {self._context.target.name}: {facts}", graphs)
        times = {form: found[form.name] for form in rivals}
        faster = [self._in_target_form(site) for site in layer.products]
        if all(faster):
            times[config.EXACT] = sum(filter(None, faster))
        return times

    def _alone(self, layer: Layer, form: Form) -> ir.Model:
        """A graph of this layer alone. An integer convolution gets its own layout."""
        model, b = new_model("layer")
        graph, speller = model.graph, Speller(layer, form, self._store)
        sources: dict[ir.Value, ir.Value] = {}
        for site in layer.products:
            shape = self._shapes[q.name_of(site.source)]
            last = tuple(range(len(shape)))
            if form.replaces_product and site.node.op_type == "Conv":
                last = (0, *last[2:], 1)
            if site.source not in sources:
                graph.inputs.append(ir.val(b.name(), q.FLOAT, [shape[axis] for axis in last]))
                sources[site.source] = b.Transpose(graph.inputs[-1], perm=q.inverse(last))
            weight = b.const(np.broadcast_to(np.float32(1), site.weight.shape))
            bias = [] if site.node.op_type == "MatMul" else [site.bias()]
            node = b.node(
                site.node.op_type, sources[site.source], weight, *bias, **q.attrs(site.node)
            )
            result = node.outputs[0] if bias else b.Add(node.outputs[0], site.bias())
            if form.replaces_product:
                result = typed_like(
                    speller.spell(b, Site(node, site.kind, site.weights))[0], result
                )
            graph.outputs.append(b.Transpose(result, perm=last))
        end_edit(model)
        for step in self._context.target.passes({}):
            step(model)
        return model
