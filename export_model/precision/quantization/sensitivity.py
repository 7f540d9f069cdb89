"""Sensitivity analysis: how much error each config of each layer causes at the outputs.

A sweep measures one config of every layer on one sample. Only a small fraction of the config's
error is added, so that the outputs respond linearly.

Where a run for each layer is too slow, each layer is switched on in two runs, and no two layers in
the same two. Different layers' errors are nearly orthogonal, so the inner product of two runs'
errors is about the power of the one layer that they share: 22 runs tell 210 layers apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import as_input_types
from export_model.precision.quantization.backends.base import QuantizationBackend
from export_model.precision.quantization.switches import ConfigsByLayer, LayerConfig, with_switches
from export_model.shapes.arrays import Arrays
from export_model.validation.metrics import measures
from export_model.validation.metrics.metric import Metric

RunWithErrors = Callable[[Sequence[LayerConfig]], list[np.ndarray]]
"""Runs the graph with these candidates switched on, and gives the metric's error vectors."""

_GAIN = 1 / 64
_TINY = 1e-30


def fewest_runs(layers: int) -> int:
    """Count the runs that a sweep needs. Some pairs share no layer, to show the noise floor."""
    return min(layers, 1 + math.ceil(0.5 + math.sqrt(0.25 + 2 * layers)))


def measure_sensitivity(
    model: ir.Model,
    configs: ConfigsByLayer,
    backend: QuantizationBackend,
    metric: Metric,
    samples: Sequence[tuple[Arrays, int]],
    first_sample_sweeps: int = 1,
) -> dict[LayerConfig, np.ndarray]:
    """Return each candidate's error power, for each of the metric's error vectors on each sample.

    Each sample comes with the number of runs in its sweep, which measures each layer's first
    config. Further sweeps of the first sample give other configs' errors relative to that one's.
    A config that they do not reach is estimated from its error at its own layer.
    """
    (first_sample, first_runs), *others = samples
    most_runs = 1 + first_sample_sweeps * first_runs + sum(1 + runs for _, runs in others)
    progress.stage("Measuring each layer's sensitivity", most_runs)
    graph = with_switches(model, configs, backend, metric)
    firsts = [(layer, configs[layer][0]) for layer in configs]
    with IsolatedSession(graph.model, as_written=True) as session:

        def run(sample: Arrays, candidates: Sequence[LayerConfig], gain: float) -> Arrays:
            is_on = np.zeros(len(graph.positions), bool)
            is_on[[graph.positions[candidate] for candidate in candidates]] = True
            settings = {graph.switches: is_on, graph.gain: np.array(gain, np.float32)}
            outputs = session.run(as_input_types(sample, model) | settings)
            progress.advance()
            return outputs

        def runner(sample: Arrays, exact: Arrays) -> RunWithErrors:
            vectors = {
                output: metric.error_vectors(exact[output], tensor, sample)
                for output, tensor in graph.observed.items()
            }

            def errors(candidates: Sequence[LayerConfig]) -> list[np.ndarray]:
                outputs = run(sample, candidates, _GAIN)
                return [error / _GAIN for name in vectors for error in vectors[name](outputs[name])]

            return errors

        exact = run(first_sample, list(graph.positions), 0)  # with no gain, only local errors show
        local_powers = np.nan_to_num(exact[graph.local_errors]) + _TINY
        local = dict(zip(graph.positions, local_powers, strict=True))
        errors, sweep = runner(first_sample, exact), firsts
        measured: dict[LayerConfig, np.ndarray] = {}
        for _ in range(first_sample_sweeps):
            measured |= dict(zip(sweep, error_powers(sweep, first_runs, errors), strict=True))
            sweep = _least_known(configs, local, measured)
            if not sweep:
                break
        columns = [error_powers(firsts, runs, runner(x, run(x, [], 0))) for x, runs in others]
    table = np.hstack([np.array([measured[first] for first in firsts]), *columns])
    estimates = {}
    for layer, row in zip(configs, table, strict=True):
        candidates = [(layer, config) for config in configs[layer]]
        known = [candidate for candidate in candidates if candidate in measured]
        for candidate in candidates:
            nearest = min(known, key=lambda other: _log_distance(local[other], local[candidate]))
            ratio = (measured[nearest].sum() + _TINY) / (measured[known[0]].sum() + _TINY)
            estimates[candidate] = row * float(ratio * local[candidate] / local[nearest])
    return estimates


def _least_known(
    configs: ConfigsByLayer,
    local: Mapping[LayerConfig, float],
    measured: Mapping[LayerConfig, np.ndarray],
) -> list[LayerConfig]:
    """Pick each layer's config whose local error is farthest from those of its measured ones."""
    sweep = []
    for layer in configs:
        candidates = [(layer, config) for config in configs[layer]]
        known = [local[candidate] for candidate in candidates if candidate in measured]
        distances = {x: min(_log_distance(local[x], error) for error in known) for x in candidates}
        farthest = max(distances, key=distances.__getitem__)
        if distances[farthest] > math.log(1.5):
            sweep.append(farthest)
    return sweep


def _log_distance(first: float, second: float) -> float:
    return abs(math.log(first / second))


def error_powers(sweep: Sequence[LayerConfig], runs: int, errors: RunWithErrors) -> np.ndarray:
    """Return [candidates, error vectors], from at most `runs` calls of `errors`."""
    if runs >= len(sweep):
        return np.array([[error @ error for error in errors([candidate])] for candidate in sweep])
    # Pairing runs by growing strides gives every run about as many layers.
    strides = ((a, (a + step) % runs) for step in range(1, runs) for a in range(runs))
    pairs = list(dict.fromkeys(map(frozenset, strides)))
    runs_of = list(zip(sweep, pairs[: len(sweep)], strict=True))
    results = [errors([x for x, pair in runs_of if run in pair]) for run in range(runs)]
    first, second = np.array([sorted(pair) for pair in pairs]).T
    columns = []
    for vectors in map(np.array, zip(*results, strict=True)):
        inner = vectors @ vectors.T
        powers = inner.diagonal()[first], inner.diagonal()[second]
        shared, scale = inner[first, second], np.sqrt(powers[0] * powers[1])
        noise_floor = scale * measures.rms((shared / (scale + _TINY))[len(sweep) :])
        # A power under the noise floor is taken to be about as large as that, and never 0.
        estimate = (shared + np.sqrt(shared**2 + 2 * noise_floor**2)) / 2
        columns.append(np.minimum(estimate, np.minimum(*powers))[: len(sweep)])
    return np.array(columns).reshape(-1, len(sweep)).T
