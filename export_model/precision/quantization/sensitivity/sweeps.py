"""Measuring sensitivity. A sweep is the runs that measure one config of each layer, on one sample.

Where a run for each layer is too slow, each layer is switched on in two runs, and no two layers in
the same two. Different layers' errors are nearly orthogonal, so the inner product of two runs'
errors is about the power of the one layer that they share: 22 runs tell 210 layers apart.

All the runs of a sweep go block by block, and a run costs nothing before its first layer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from export_model import progress
from export_model.execution.reference_cpu import optimized_runner
from export_model.folder.caches import Cache
from export_model.precision.quantization.backends.base import QuantizationBackend
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.layers import Layer
from export_model.precision.quantization.layers.reach import count_runs
from export_model.precision.quantization.sensitivity.local_errors import (
    ConfigsByLayer,
    local_errors,
)
from export_model.precision.quantization.sensitivity.switches import GAIN, with_switches
from export_model.precision.search import SearchContext
from export_model.shapes.arrays import Arrays
from export_model.validation.forced_decisions import forced_graph_and_inputs
from export_model.validation.metrics import measures
from export_model.validation.metrics.metric import Metric

LayerConfig = tuple[Layer, QuantizationConfig]
RunAll = Callable[[Sequence[Sequence[int]]], Iterable[list[np.ndarray]]]
"""Makes a run for each list of layers to switch on, and gives the metric's error vectors."""

_TINY = 1e-30
_NEIGHBORS, _SPREAD = 2.5, 0.5
"""Layers of one kind that are about this many apart differ by about this fraction."""
_WORTH_MEASURING = 1.5
"""A config gets a further sweep if its local error is off by this factor from each measured one."""
_DYNAMIC_BIAS_DISTANCE = math.log(1000)
_ON, _OFF = np.array(True), np.array(False)
"""Runs share a block only if they give it the very same arrays."""


def fewest_runs(layers: int) -> int:
    """Count the runs that a sweep needs. Some pairs share no layer, to show the noise floor."""
    return min(layers, 1 + math.ceil(0.5 + math.sqrt(0.25 + 2 * layers)))


@dataclass(frozen=True)
class SensitivityAnalysis:
    """Measures the error that each config causes at the outputs. Each measurement is cached."""

    context: SearchContext
    backend: QuantizationBackend
    metric: Metric
    cache: Cache

    def measure(
        self,
        configs: ConfigsByLayer,
        samples: Sequence[tuple[Arrays, int]],
        first_sample_sweeps: int = 1,
    ) -> dict[LayerConfig, np.ndarray]:
        """Return each candidate's error power, for each error vector of each sample.

        Each sample comes with the number of runs in its sweep, which measures each layer's first
        config. Further sweeps of the first sample give other configs' errors relative to that
        one's. A config that they do not reach is estimated from its error at its own layer.

        Layers in branches that the first sample does not take are measured on tuning samples.
        """
        first_sample, runs = samples[0]
        parts = []
        for sample, layers in self._covering_samples(list(configs), first_sample):
            reached = {layer: configs[layer] for layer in layers}
            if sample is first_sample:
                parts.append(self._measure(reached, samples, first_sample_sweeps))
            else:
                parts.append(self._measure(reached, [(sample, runs)], 1))
        zeros = [np.zeros_like(next(iter(part.values()))) for part in parts]
        return {
            candidate: np.hstack([x.get(candidate, y) for x, y in zip(parts, zeros, strict=True)])
            for candidate in ((layer, config) for layer in configs for config in configs[layer])
        }

    def _covering_samples(
        self, layers: Sequence[Layer], first: Arrays
    ) -> Iterator[tuple[Arrays, Sequence[Layer]]]:
        """Yield `first` and each tuning sample that runs further nodes, with the layers it runs."""
        if not any(layer.is_nested for layer in layers):
            yield first, layers
            return
        samples = [first, *(sample.inputs for sample in self.context.tuning)]
        counts, seen = count_runs(self.context.model, layers, samples), set[str]()
        for sample, by_name in zip(samples, counts, strict=True):
            reached = {name for name in by_name if by_name[name]}
            if reached - seen:
                yield sample, [layer for layer in layers if reached.intersection(layer.names)]
            seen |= reached

    def _measure(
        self,
        configs: ConfigsByLayer,
        samples: Sequence[tuple[Arrays, int]],
        first_sample_sweeps: int,
    ) -> dict[LayerConfig, np.ndarray]:
        (first_sample, first_runs), *others = samples
        local = self._local_errors(configs, first_sample)
        firsts = [(layer, configs[layer][0]) for layer in configs]
        measured: dict[LayerConfig, np.ndarray] = {}
        sweep = firsts
        for _ in range(first_sample_sweeps):
            measured |= dict(zip(sweep, self._sweep(sweep, first_sample, first_runs), strict=True))
            sweep = _least_known(configs, local, measured)
            if not sweep:
                break
        columns = [self._sweep(firsts, sample, runs) for sample, runs in others]
        table = np.hstack([np.array([measured[first] for first in firsts]), *columns])
        estimates = {}
        for layer, row in zip(configs, table, strict=True):
            candidates = [(layer, config) for config in configs[layer]]
            known = [candidate for candidate in candidates if candidate in measured]
            for candidate in candidates:
                nearest = min(known, key=lambda x: _distance(x, candidate, local))
                ratio = (measured[nearest].sum() + _TINY) / (measured[known[0]].sum() + _TINY)
                estimates[candidate] = row * float(ratio * local[candidate] / local[nearest])
        return estimates

    def _cached(
        self,
        kind: str,
        candidates: Sequence[LayerConfig],
        sample: Arrays,
        compute: Callable[[], np.ndarray],
    ) -> np.ndarray:
        named = [(layer.names, config) for layer, config in candidates]
        key = self.cache.key(kind, named, sample, self.metric, self.context.criteria.judges_padding)
        return self.cache.get(key, lambda: {"powers": compute()})["powers"]

    def _local_errors(self, configs: ConfigsByLayer, sample: Arrays) -> dict[LayerConfig, float]:
        def compute() -> np.ndarray:
            progress.stage("Comparing each layer's configs")
            model, judges_padding = self.context.model, self.context.criteria.judges_padding
            return local_errors(model, configs, self.backend, self.metric, sample, judges_padding)

        candidates = [(layer, config) for layer in configs for config in configs[layer]]
        powers = np.nan_to_num(self._cached("local", candidates, sample, compute).astype("f"))
        return dict(zip(candidates, (powers.astype(float) + _TINY).tolist(), strict=True))

    def _sweep(self, sweep: Sequence[LayerConfig], sample: Arrays, runs: int) -> np.ndarray:
        context, metric = self.context, self.metric

        def run_all(layers_on: Sequence[Sequence[int]]) -> Iterator[list[np.ndarray]]:
            all_on = [range(len(sweep))] * metric.is_in_decibels
            layers_in_runs = [(), *all_on, *layers_on]
            progress.stage("Measuring each layer's sensitivity", len(layers_in_runs))
            judges_padding = context.criteria.judges_padding
            model, given = forced_graph_and_inputs(context.model, sample)
            graph = with_switches(model, dict(sweep), self.backend, metric, judges_padding)
            if not graph.observed:  # a loop may give only the ids that it chose
                yield from ([] for _ in layers_on)
                return
            all_off = graph.padding.inputs(given) | dict.fromkeys(graph.switches, _OFF)
            inputs = [all_off | {graph.switches[i]: _ON for i in on} for on in layers_in_runs]
            with optimized_runner(graph.model, inputs) as runner:
                results = runner.outputs()
                exact, rounded = next(results), next(results) if all_on else {}
                vectors = {
                    name: metric.error_vectors(x, graph.observed[name], sample, rounded.get(name))
                    for name, x in exact.items()
                }
                for outputs in results:
                    yield [x / GAIN for name in vectors for x in vectors[name](outputs[name])]

        shapes = [(config, *(weight.shape for weight in x.weights)) for x, config in sweep]
        kind = f"sweep of {min(runs, len(sweep))} runs"
        return self._cached(kind, sweep, sample, lambda: error_powers(shapes, runs, run_all))


def _least_known(
    configs: ConfigsByLayer,
    local: Mapping[LayerConfig, float],
    measured: Mapping[LayerConfig, np.ndarray],
) -> list[LayerConfig]:
    """Pick each layer's config whose local error is farthest from those of its measured ones."""
    sweep = []
    for layer in configs:
        candidates = [(layer, config) for config in configs[layer]]
        known = [candidate for candidate in candidates if candidate in measured]
        distances = {x: min(_distance(x, other, local) for other in known) for x in candidates}
        farthest = max(distances, key=distances.__getitem__)
        if distances[farthest] > math.log(_WORTH_MEASURING):
            sweep.append(farthest)
    return sweep


def _distance(first: LayerConfig, second: LayerConfig, local: Mapping[LayerConfig, float]) -> float:
    """Tell how little one config's error at the outputs says about another's.

    Dynamic bias correction removes little of the local error, and much of what reaches the outputs.
    """
    differs_in_kind = first[1].dynamic_bias != second[1].dynamic_bias
    return abs(math.log(local[first] / local[second])) + differs_in_kind * _DYNAMIC_BIAS_DISTANCE


def error_powers(kinds: Sequence[Hashable], runs: int, run_all: RunAll) -> np.ndarray:
    """Return [layers, error vectors], from at most `runs` runs.

    `kinds` has an entry for each layer, in graph order, which is equal for layers that are alike.
    """
    layers = len(kinds)
    if runs >= layers:
        results = run_all([[layer] for layer in range(layers)])
        return np.array([[error @ error for error in errors] for errors in results])
    # Pairing runs by growing strides gives every run about as many layers. The early layers go to
    # the early runs, so that the others start late.
    strides = ((a, (a + step) % runs) for step in range(1, runs) for a in range(runs))
    pairs = list(dict.fromkeys((max(pair), min(pair)) for pair in strides))
    pairs[:layers] = sorted(pairs[:layers])
    results = run_all([[i for i in range(layers) if run in pairs[i]] for run in range(runs)])
    first, second = np.array(pairs).T
    columns = []
    for vectors in map(np.array, zip(*results, strict=True)):
        inner = vectors @ vectors.T
        powers = inner.diagonal()[first], inner.diagonal()[second]
        shared, scale = inner[first, second], np.sqrt(powers[0] * powers[1])
        noise_floor = scale * measures.rms((shared / (scale + _TINY))[layers:])
        estimate = _denoised(shared[:layers], noise_floor[:layers], kinds)
        columns.append(np.minimum(estimate, np.minimum(*powers)[:layers]))
    return np.array(columns).reshape(-1, layers).T


def _denoised(measured: np.ndarray, noise: np.ndarray, kinds: Sequence[Hashable]) -> np.ndarray:
    """Pull each power towards those of the nearest layers of its kind, as far as noise explains.

    In a stack of repeated blocks, sensitivity mostly changes slowly with depth.
    """
    estimates, variances = np.empty_like(measured), noise**2 + _TINY
    for kind in set(kinds):
        alike = [index for index, other in enumerate(kinds) if other == kind]
        own, variance, depth = measured[alike], variances[alike], np.arange(len(alike))
        weights = np.exp(-0.5 * ((depth[:, None] - depth) / _NEIGHBORS) ** 2) / variance
        weights /= weights.sum(1, keepdims=True)
        # A power under the noise floor is taken to be about as large as that, and never 0.
        mean = weights @ own
        prior = (mean + np.sqrt(mean**2 + 2 * weights**2 @ variance)) / 2
        # A layer that differs by far more than noise explains keeps its own measurement.
        spread = (_SPREAD * prior) ** 2 + np.maximum((own - prior) ** 2 - 4 * variance, 0)
        pulled = prior + (own - prior) * spread / (spread + variance)
        estimates[alike] = np.maximum(pulled, np.minimum(prior, np.sqrt(variance)) / 4)
    return estimates
