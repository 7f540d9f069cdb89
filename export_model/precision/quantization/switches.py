"""The fp32 graph, with every candidate form beside its layer behind a switch.

A form that is switched on adds a part of its error to the layer's result.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, redirect
from export_model.precision.quantization.backends.onnxruntime.lowering import Speller, replaced_by
from export_model.precision.quantization.config import Form
from export_model.precision.quantization.conversion import sites_in
from export_model.precision.quantization.layers import Layer, Site
from export_model.precision.quantization.weights import WeightStore
from export_model.shapes.decoder import LOGITS

Candidates = Mapping[Layer, Sequence[Form]]
Unit = tuple[Layer, Form]

_MOST_DECISIONS = 16
_DECISIONS = ops.COMPARISONS | ops.names("ArgMax ArgMin Ceil Floor Round Sign TopK")


class Switched(NamedTuple):
    model: ir.Model
    units: list[Unit]
    switches: str
    """The input that has a bool for each unit."""
    gain: str
    """The input that says which part of the error is added."""
    watched: dict[str, str]
    """For each output that is watched, the name that it has in the model."""
    local: str
    """The output that has the power of each unit's error at its own layer, if it is on."""


def _watched(model: ir.Model) -> list[ir.Value]:
    """The float outputs, and the floats behind decisions, which a small error seldom changes."""
    rounded: set[ir.Value | None] = set()
    decided = []
    for node in model.graph:
        if q.kind(node) in ops.HEAVY | {"Gather"} or rounded.intersection(node.inputs):
            rounded.update(x for x in node.outputs if x.dtype == q.FLOAT)
        to_integer = q.kind(node) == "Cast" and node.outputs[0].dtype not in ops.KERNEL_TYPES
        if q.kind(node) in _DECISIONS or to_integer:
            decided += [x for x in q.operands(node) if x in rounded]
    floats = [x for x in model.graph.outputs if any(q.is_tensor(x, t) for t in ops.KERNEL_TYPES)]
    return list(dict.fromkeys(floats + decided[-_MOST_DECISIONS:]))


def with_switches(
    model: ir.Model, candidates: Candidates, store: WeightStore, by_tokens: bool = False
) -> Switched:
    """With `by_tokens`, only a decoder's logits are watched, and every token counts alike."""
    units = [(layer, form) for layer, found in candidates.items() for form in found]
    place = {unit: index for index, unit in enumerate(units)}
    copy = model.clone()
    begin_edit(copy)
    b = Builder.at_start(copy.graph, "switch")
    switch, gain = ir.val(b.name(), q.BOOL, [len(place)]), ir.val(b.name(), q.FLOAT, [])
    copy.graph.inputs.extend([switch, gain])
    watched = [x for x in _watched(copy) if x.name == LOGITS or not by_tokens]
    originals = list(map(q.name_of, watched))
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(watched)
    powers: dict[Unit, list[ir.Value]] = {unit: [] for unit in place}
    # Backwards, so that each form is spelt while the nodes before it are still the model's own.
    for layer, site in reversed(list(sites_in(copy, candidates))):
        results = (
            [x for x in site.node.outputs if x.name] if site.bias_adder is None else [site.result]
        )
        uses = [list(value.uses()) for value in results]
        b, errors = Builder.following(results[0]), []
        for form in candidates[layer]:
            on = b.Gather(switch, b.const(place[layer, form]))
            speller = Speller(layer, form, store)
            power, *parts = _switched_error(b, on, site, speller, form, gain, by_tokens)
            powers[layer, form].append(power)
            errors.append(parts)
        for value, readers, *parts in zip(results, uses, *errors, strict=True):
            noisy = b.Add(value, b.Sum(*parts))
            noisy.shape = value.shape
            redirect(value, noisy, readers)
            if value.is_graph_output():
                copy.graph.outputs[copy.graph.outputs.index(value)] = noisy
    names = dict(zip(map(q.name_of, copy.graph.outputs), originals, strict=True))
    b = Builder.at_end(copy.graph, "local")
    totals = (b.Reshape(b.Sum(*each), [1]) for each in powers.values())
    copy.graph.outputs.append(b.Concat(*totals, axis=0))
    local = q.name_of(copy.graph.outputs[-1])
    return Switched(in_standard_ops(copy), units, q.name_of(switch), q.name_of(gain), names, local)


def _switched_error(
    b: Builder, on: ir.Value, site: Site, speller: Speller, form: Form, gain: ir.Value, by_row: bool
) -> Sequence[ir.Value]:
    """The power of the form's error at this site, then `gain` times that of each result."""
    olds = replaced_by(site, form)

    def error(b: Builder) -> list[ir.Value]:
        pairs = zip(speller.spell(b, site), olds, strict=True)
        parts = [b.Sub(new, old) for new, old in pairs if old.name]
        squares = b.Mul(parts[0], parts[0])
        if by_row:  # a text's first token may be a thousand times as large as the others
            own = b.ReduceMean(b.Mul(olds[0], olds[0]), [-1])
            squares = b.Div(b.ReduceMean(squares, [-1]), b.Max(own, 1e-20))
        power = b.ReduceMean(squares, keepdims=0)
        return _unshaped([power, *(b.Mul(part, gain) for part in parts)])

    def nothing(b: Builder) -> list[ir.Value]:
        count = 1 + sum(bool(old.name) for old in olds)
        return _unshaped([b.Identity(b.const(0, q.FLOAT)) for _ in range(count)])

    return b.branch(on, error, nothing)


def _unshaped(values: list[ir.Value]) -> list[ir.Value]:
    for value in values:
        value.shape = None
    return values
