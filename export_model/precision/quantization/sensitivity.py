"""Measuring what each form of each layer costs the outputs.

A sweep measures one form of each layer on one sample. Only a small part of the form's error is
added, so that the outputs answer in proportion.

Where a run for each layer is too slow, each layer is switched on in two runs, and no two layers in
the same two. Different layers' errors are nearly orthogonal, so the inner product of two runs'
errors is about the power of the one layer that they share: 22 runs tell 210 layers apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import as_input_types
from export_model.precision.quantization.config import Form
from export_model.precision.quantization.layers import Layer
from export_model.precision.quantization.switches import Candidates, Unit, with_switches
from export_model.precision.quantization.weights import WeightStore
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria
from export_model.validation.metrics import measures

Errors = dict[Layer, dict[Form, np.ndarray]]
"""For each watched tensor on each sample, the error's power as a part of the tensor's own."""
Runner = Callable[[Sequence[Unit]], list[np.ndarray]]
"""Gives the errors of each watched tensor, with these units switched on."""

_GAIN = 1 / 64
_MOST_VALUES = 1 << 16
"""Of a watched tensor."""
_FEWEST_TOKENS = 64
_NOTHING = 1e-30


def fewest_runs(layers: int) -> int:
    """For one sweep. Some pairs of them share no layer, and so show how large chance is."""
    return min(layers, 1 + math.ceil(0.5 + math.sqrt(0.25 + 2 * layers)))


def measure_errors(
    model: ir.Model,
    candidates: Candidates,
    store: WeightStore,
    sweeps: Sequence[tuple[Arrays, int]],
    criteria: Criteria,
    depth: int = 1,
    by_tokens: bool = False,
) -> Errors:
    """Each of `sweeps` is a sample and its number of runs. They measure each layer's first form.

    The first sample gets `depth` sweeps, which give the other forms' errors relative to that one's.
    A form that they do not reach is estimated from its error at its own layer. A tensor has one
    error for each SNR that `criteria` judge. With `by_tokens`, an error is a decoder's KL.
    """
    switched = with_switches(model, candidates, store, by_tokens)
    place = {unit: index for index, unit in enumerate(switched.units)}
    firsts = [(layer, found[0]) for layer, found in candidates.items()]
    with IsolatedSession(switched.model, as_written=True) as session:

        def run(sample: Arrays, units: Sequence[Unit], gain: float) -> Arrays:
            on = np.isin(np.arange(len(place)), [place[unit] for unit in units])
            settings = {switched.switches: on, switched.gain: np.array(gain, np.float32)}
            return session.run(as_input_types(sample, model) | settings)

        def runner(sample: Arrays, exact: Arrays) -> Runner:
            gauges = {
                name: _kl_gauge(exact[name])
                if by_tokens
                else criteria.error_vectors(exact[name], output, sample)
                for name, output in switched.watched.items()
            }

            def errors(units: Sequence[Unit]) -> list[np.ndarray]:
                outputs = run(sample, units, _GAIN)
                return [
                    x / _GAIN for name, observer in gauges.items() for x in observer(outputs[name])
                ]

            return errors

        (sample, runs), *others = sweeps
        exact = run(sample, switched.units, 0)  # with no gain, only the local errors show
        local = dict(zip(place, np.nan_to_num(exact[switched.local]) + _NOTHING, strict=True))
        errors, todo = runner(sample, exact), firsts
        found: dict[Unit, np.ndarray] = {}
        for _ in range(depth):
            found |= dict(zip(todo, powers(todo, runs, errors), strict=True))
            if not (todo := _least_known(candidates, local, found)):
                break
        columns = [powers(firsts, runs, runner(x, run(x, [], 0))) for x, runs in others]
    table = np.hstack([np.array([found[unit] for unit in firsts]), *columns])
    return {
        layer: {form: row * _ratio(layer, form, forms, local, found) for form in forms}
        for (layer, forms), row in zip(candidates.items(), table, strict=True)
    }


def _least_known(
    candidates: Candidates, local: Mapping[Unit, float], found: Mapping[Unit, np.ndarray]
) -> list[Unit]:
    """Of each layer, the form whose local error is farthest from those of its measured forms."""
    chosen = []
    for layer, forms in candidates.items():
        done = [local[layer, form] for form in forms if (layer, form) in found]
        distances = {x: min(abs(math.log(local[layer, x] / y)) for y in done) for x in forms}
        farthest = max(distances, key=distances.__getitem__)
        chosen += [(layer, farthest)] if distances[farthest] > math.log(1.5) else []
    return chosen


def _ratio(
    layer: Layer,
    form: Form,
    forms: Sequence[Form],
    local: Mapping[Unit, float],
    found: Mapping[Unit, np.ndarray],
) -> float:
    """This form's error at the outputs, over that of the layer's first form."""
    measured = [(layer, each) for each in forms if (layer, each) in found]
    nearest = min(measured, key=lambda unit: abs(math.log(local[unit] / local[layer, form])))
    reached = (found[nearest].sum() + _NOTHING) / (found[measured[0]].sum() + _NOTHING)
    return float(reached * local[layer, form] / local[nearest])


def powers(units: Sequence[Unit], runs: int, errors: Runner) -> np.ndarray:
    """[units, watched tensors], from that many calls of `errors`."""
    if runs >= len(units):
        return np.array([[each @ each for each in errors([unit])] for unit in units])
    # Going round by growing strides gives every run about as many layers.
    strides = ((a, (a + step) % runs) for step in range(1, runs) for a in range(runs))
    every_pair = list(dict.fromkeys(map(frozenset, strides)))
    pairs = every_pair[: len(units)]
    seen = [
        errors([u for u, p in zip(units, pairs, strict=True) if run in p]) for run in range(runs)
    ]
    first, second = np.array([sorted(pair) for pair in every_pair]).T
    columns = []
    for vectors in map(np.array, zip(*seen, strict=True)):
        inner = vectors @ vectors.T
        ends = inner.diagonal()[first], inner.diagonal()[second]
        shared, scale = inner[first, second], np.sqrt(ends[0] * ends[1])
        chance = scale * measures.rms((shared / (scale + _NOTHING))[len(units) :])
        # A power that chance hides is taken to be about as large as chance, and never 0.
        estimate = (shared + np.sqrt(shared**2 + 2 * chance**2)) / 2
        columns.append(np.minimum(estimate, np.minimum(*ends))[: len(units)])
    return np.array(columns).reshape(-1, len(units)).T


def _kl_gauge(exact: np.ndarray) -> Callable[[np.ndarray], list[np.ndarray]]:
    """It gives a vector whose squares add up to the mean KL divergence, for a small error.

    That is half the variance of the logits' error, with each token weighed by its probability.
    """
    rows = exact.reshape(-1, exact.shape[-1])
    count = min(rows.shape[1], max(_FEWEST_TOKENS, _MOST_VALUES // len(rows)))
    likeliest = np.argpartition(rows, -count)[:, -count:]
    reference = np.take_along_axis(rows, likeliest, 1).astype(np.float64)
    chances = np.exp(reference - reference.max(1, keepdims=True))
    chances /= chances.sum(1, keepdims=True)

    def observer(actual: np.ndarray) -> list[np.ndarray]:
        error = np.take_along_axis(actual.reshape(rows.shape), likeliest, 1) - reference
        error = np.nan_to_num(error, nan=1, posinf=1, neginf=1)
        error -= (chances * error).sum(1, keepdims=True)
        return [np.asarray(error * np.sqrt(chances / (2 * len(rows)))).ravel()]

    return observer
