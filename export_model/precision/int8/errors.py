"""Measuring what each form of each layer costs the outputs.

One graph holds the fp32 model, with every candidate form beside its layer behind a switch. A form
that is switched on adds a small part of its error, so that the outputs answer in proportion.

A run for each layer is often too slow. Then each layer is switched on in two runs, and no two
layers in the same two. Different layers' errors are nearly orthogonal, so the inner product of two
runs' errors is the power of the one layer that they share: 21 runs tell 210 layers apart.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, redirect
from export_model.precision.int8.conversion import sites_in
from export_model.precision.int8.forms import Form
from export_model.precision.int8.layers import Layer, Site
from export_model.precision.int8.spelling import Speller, replaced_by
from export_model.precision.int8.weights import WeightStore
from export_model.samples.arrays import Arrays
from export_model.sessions.isolation import IsolatedSession
from export_model.sessions.reference_cpu import as_input_types, in_standard_ops
from export_model.validation import measures
from export_model.validation.criteria import TINY

Candidates = Mapping[Layer, Sequence[Form]]
Errors = dict[Layer, dict[Form, np.ndarray]]
"""For each watched tensor, the error's power as a part of its own."""

_GAIN = 1 / 64
_MOST_VALUES = 1 << 16
"""Of a watched tensor, on one sample."""
_MOST_DECISIONS = 16
_DECISIONS = ops.COMPARISONS | ops.names("ArgMax ArgMin Ceil Floor Round Sign TopK")
_CROSSTALK = 0.05
"""The wanted error of an estimate from two runs, as a part of the average layer's power."""


def fewest_runs(layers: int) -> int:
    """To measure one form of each."""
    return min(layers, math.ceil(0.5 + math.sqrt(0.25 + 2 * layers)))


def measure_errors(
    model: ir.Model,
    candidates: Candidates,
    store: WeightStore,
    samples: Sequence[Arrays],
    budget: int,
) -> Errors:
    """It goes through the samples about `budget` times, or `fewest_runs` if that is more.

    A form that those runs do not reach is estimated from its error at its own layer, and from how
    that of the layer's other forms reached the outputs.
    """
    units = [(layer, form) for layer, found in candidates.items() for form in found]
    place = {unit: index for index, unit in enumerate(units)}
    switched, switch, gain, watched = _with_switches(model, candidates, store, place)
    with IsolatedSession(switched, as_written=True) as session:

        def run(sample: Arrays, on: Sequence[int], part: float) -> Arrays:
            settings = {switch: np.isin(np.arange(len(units)), on), gain: np.array(part, "f")}
            return session.run(as_input_types(sample, model) | settings)

        # With no gain, this gives the exact outputs, and each form's error at its own layer.
        exact = [run(x, [] if i else range(len(units)), 0) for i, x in enumerate(samples)]
        local = dict(
            zip(units, np.nan_to_num(exact[0][_local_name(switched)]) + 1e-30, strict=True)
        )
        normalizers = [_normalizer([each[name] for each in exact]) for name in watched]

        def errors(chosen: Sequence[tuple[Layer, Form]]) -> list[np.ndarray]:
            outputs = [run(sample, [place[unit] for unit in chosen], _GAIN) for sample in samples]
            return [
                normalize([each[name] for each in outputs]) / _GAIN
                for name, normalize in zip(watched, normalizers, strict=True)
            ]

        values = min((sum(x[name].size for x in exact) for name in watched), default=1)
        found: dict[tuple[Layer, Form], np.ndarray] = {}
        while todo := _next_round(candidates, local, found):
            least = fewest_runs(len(todo))
            if found and least > budget:
                break
            wanted = math.ceil(2 * len(todo) / _CROSSTALK / math.sqrt(min(values, _MOST_VALUES)))
            runs = max(least, min(wanted, len(todo), budget if found else budget * 2 // 3))
            found |= dict(zip(todo, _powers(todo, runs, errors), strict=True))
            budget -= runs
    return {
        layer: {form: _estimate(layer, form, each, local, found) for form in each}
        for layer, each in candidates.items()
    }


Unit = tuple[Layer, Form]


def _next_round(
    candidates: Candidates, local: Mapping[Unit, float], found: Mapping[Unit, np.ndarray]
) -> list[Unit]:
    """Of each layer, the form that is least like those already measured, or else its coarsest."""
    chosen = []
    for layer, forms in candidates.items():
        done = [math.log(local[layer, form]) for form in forms if (layer, form) in found]
        distances = {
            form: min(
                (abs(math.log(local[layer, form]) - x) for x in done), default=local[layer, form]
            )
            for form in forms
            if (layer, form) not in found
        }
        chosen += [(layer, max(distances, key=distances.__getitem__))] if distances else []
    return chosen


def _powers(
    units: Sequence[Unit], runs: int, errors: Callable[[Sequence[Unit]], list[np.ndarray]]
) -> np.ndarray:
    """[units, watched tensors]"""
    if runs >= len(units):
        return np.array([[each @ each for each in errors([unit])] for unit in units])
    # Going round by growing strides gives every run about as many layers.
    strides = ((a, (a + step) % runs) for step in range(1, runs) for a in range(runs))
    pairs = list(itertools.islice(dict.fromkeys(map(frozenset, strides)), len(units)))
    seen = [
        errors([u for u, p in zip(units, pairs, strict=True) if run in p]) for run in range(runs)
    ]
    first, second = np.array([sorted(pair) for pair in pairs]).T
    columns = []
    for vectors in map(np.array, zip(*seen, strict=True)):
        inner = vectors @ vectors.T
        ends = inner.diagonal()[first], inner.diagonal()[second]
        crosstalk = np.sqrt(ends[0] * ends[1] / max(vectors.shape[1], 1))
        columns.append(np.minimum(np.maximum(inner[first, second], crosstalk), np.minimum(*ends)))
    return np.array(columns).reshape(-1, len(units)).T


def _estimate(
    layer: Layer,
    form: Form,
    forms: Sequence[Form],
    local: Mapping[Unit, float],
    found: Mapping[Unit, np.ndarray],
) -> np.ndarray:
    measured = [(layer, each) for each in forms if (layer, each) in found]
    nearest = min(measured, key=lambda unit: abs(math.log(local[unit] / local[layer, form])))
    nearest = (layer, form) if (layer, form) in found else nearest
    return np.asarray(found[nearest] * (local[layer, form] / local[nearest]))


def _normalizer(exact: Sequence[np.ndarray]) -> Callable[[Sequence[np.ndarray]], np.ndarray]:
    """For one tensor on each sample. Gives one vector of errors, whose power is relative."""
    places, references = [], []
    for array in exact:
        real = np.flatnonzero(measures.real_values(array.astype(np.float64)))
        if len(real) > _MOST_VALUES:
            real = np.sort(np.random.default_rng(0).choice(real, _MOST_VALUES, replace=False))
        places.append(real)
        references.append(array.ravel()[real].astype(np.float64))
    pooled = measures.rms(np.concatenate(references))
    scales = [
        ((measures.rms(x) if len(x) >= TINY else pooled) or 1) * math.sqrt(len(x) * len(exact) or 1)
        for x in references
    ]

    def normalize(actual: Sequence[np.ndarray]) -> np.ndarray:
        parts = [
            (x.ravel()[at] - reference) / scale if x.shape == same.shape else np.zeros(len(at))
            for x, same, at, reference, scale in zip(
                actual, exact, places, references, scales, strict=True
            )
        ]
        return np.nan_to_num(np.concatenate(parts), nan=1, posinf=1, neginf=1)

    return normalize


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


def _local_name(switched: ir.Model) -> str:
    return q.name_of(switched.graph.outputs[-1])


def _with_switches(
    model: ir.Model, candidates: Candidates, store: WeightStore, place: Mapping[Unit, int]
) -> tuple[ir.Model, str, str, list[str]]:
    """The graph, the names of its two new inputs, and those of the watched tensors."""
    copy = model.clone()
    begin_edit(copy)
    b = Builder.at_start(copy.graph, "switch")
    switch, gain = ir.val(b.name(), q.BOOL, [len(place)]), ir.val(b.name(), q.FLOAT, [])
    copy.graph.inputs.extend([switch, gain])
    watched = _watched(copy)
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
            power, *parts = _switched_error(b, on, site, Speller(layer, form, store), form, gain)
            powers[layer, form].append(power)
            errors.append(parts)
        for value, readers, *parts in zip(results, uses, *errors, strict=True):
            noisy = b.Add(value, b.Sum(*parts))
            noisy.shape = value.shape
            redirect(value, noisy, readers)
            if value.is_graph_output():
                copy.graph.outputs[copy.graph.outputs.index(value)] = noisy
    names = [q.name_of(value) for value in copy.graph.outputs]
    b = Builder.at_end(copy.graph, "local")
    totals = (b.Reshape(b.Sum(*each), [1]) for each in powers.values())
    copy.graph.outputs.append(b.Concat(*totals, axis=0))
    return in_standard_ops(copy), q.name_of(switch), q.name_of(gain), names


def _switched_error(
    b: Builder, on: ir.Value, site: Site, speller: Speller, form: Form, gain: ir.Value
) -> Sequence[ir.Value]:
    """The power of the form's error at this site, then `gain` times that of each result."""
    olds = replaced_by(site, form)

    def error(b: Builder) -> list[ir.Value]:
        pairs = zip(speller.spell(b, site), olds, strict=True)
        parts = [b.Sub(new, old) for new, old in pairs if old.name]
        power = b.ReduceMean(b.Mul(parts[0], parts[0]), keepdims=0)
        return _unshaped([power, *(b.Mul(part, gain) for part in parts)])

    def nothing(b: Builder) -> list[ir.Value]:
        count = 1 + sum(bool(old.name) for old in olds)
        return _unshaped([b.Identity(b.const(0, q.FLOAT)) for _ in range(count)])

    return b.branch(on, error, nothing)


def _unshaped(values: list[ir.Value]) -> list[ir.Value]:
    for value in values:
        value.shape = None
    return values
