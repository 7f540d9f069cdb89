"""The search space: each layer's candidate configs, with the time, size and error of each."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from export_model import progress
from export_model.folder.caches import Cache
from export_model.graph.analysis.shapes import at_sizes, concrete_shapes
from export_model.precision.quantization.backends.base import CostModel, QuantizationBackend
from export_model.precision.quantization.calibration import calibrate
from export_model.precision.quantization.config import (
    FP32,
    PREQUANTIZED,
    WEIGHT_ONLY_INT8,
    QuantizationConfig,
)
from export_model.precision.quantization.layers import Layer, LayerKind
from export_model.precision.quantization.layers.reach import SAFE_BITS
from export_model.precision.quantization.sensitivity.sweeps import SensitivityAnalysis, fewest_runs
from export_model.precision.search import SearchContext
from export_model.shapes.arrays import Arrays
from export_model.shapes.axes import Shapes
from export_model.validation.criteria import Criteria

logger = logging.getLogger(__name__)

_WORTHWHILE = 0.95
"""An integer config must take at most this fraction of the fp32 time."""
_MEASURING_SECONDS, _SWEEP_SECONDS = 90, 32
"""The budgets for all of the sensitivity analysis, and for one sweep, by `run_seconds`.

They count whole runs, though a sweep's runs skip a third to a half of the graph.
"""
_FURTHER_SWEEPS = ("sample", "config", "sample", "sample", "config", "sample")
"""What each further sweep adds, with the most useful first."""
_SWEEPS_FOR_TINY_OUTPUTS = ("sample",) * 9
"""In an output of few values a layer may seem harmless by chance, so many samples are needed."""
_TYPICAL_SAMPLES = 3
_AS_HARD = 5
"""A sample counts as hard if its error ratio is within this factor of the worst."""
_UNOBSERVED_ERROR = 1e-12
"""Stands for an error that reached no observed tensor, so that fp32 is still more accurate."""


class SearchPolicy:
    """What a scheme decides about its search space. The defaults are int8's."""

    criteria: ClassVar[Criteria]
    fewest_bits: ClassVar[int] = 8

    def size_weight(self, context: SearchContext) -> float:
        """Weigh size against time. At 0.5, half the file is worth a quarter of the time."""
        return 0.5

    def allows(self, layer: Layer, config: QuantizationConfig, context: SearchContext) -> bool:
        """Tell whether a candidate that replaces the layer's op may be chosen."""
        if context.decoder is None or layer.kind != LayerKind.LINEAR:
            return config.integer
        if config.per_group:  # one op in place of five, but not a standard one
            return config.bits == 8 and not context.target.runs_anywhere
        # With one scale for all tokens, a single huge one would wipe out the rest of its text.
        return config.per_token

    def uses_gptq(self, config: QuantizationConfig) -> bool:
        """Tell whether a per-group config's weights need more than rounding to nearest."""
        return False


class SearchSpace:
    """`build` finds the candidates and their costs, and `measure` then finds their errors."""

    def __init__(
        self,
        context: SearchContext,
        policy: SearchPolicy,
        backend: QuantizationBackend,
        cache: Cache,
    ) -> None:
        self.context, self.policy, self.backend, self._cache = context, policy, backend, cache
        self.shapes: Shapes = {}
        self.seconds: dict[Layer, dict[QuantizationConfig, float]] = {}
        """Each layer's candidates. An allocation's choices are indices into these."""
        self.errors: list[np.ndarray] = []
        """For each layer, error powers as [candidates, error vectors of the measured samples]."""
        self._measured: list[Arrays] = []

    def build(self, layers: Sequence[Layer]) -> None:
        """Calibrate, and predict or time each candidate."""
        context, backend = self.context, self.backend
        for_gptq = {
            layer: list(filter(self.policy.uses_gptq, backend.candidates(layer)))
            for layer in layers
            if layer.can_be_integer and PREQUANTIZED not in backend.candidates(layer)
        }
        calibrate(context, for_gptq, backend.store, self._cache)
        self.shapes = concrete_shapes(at_sizes(context.model, context.typical_shapes))
        cost_model = backend.cost_model(context, self.shapes)
        stage = "Timing layers" if context.timer else "Predicting the layers' times"
        for layer in progress.track(layers, stage):
            self.seconds[layer] = self._timed_candidates(layer, cost_model)

    def allowed(self, layer: Layer) -> list[QuantizationConfig]:
        """Return the candidates that replace the layer's op, if the scheme allows them."""
        configs = [config for config in self.backend.candidates(layer) if config.replaces_op]
        return [config for config in configs if self.policy.allows(layer, config, self.context)]

    def lacks_statistics(self, layer: Layer) -> bool:
        """Tell whether the layer's input was not finite in calibration."""
        return layer.can_be_integer and layer not in self.backend.store.statistics

    def _timed_candidates(
        self, layer: Layer, cost_model: CostModel
    ) -> dict[QuantizationConfig, float]:
        candidates = self.backend.candidates(layer)
        if PREQUANTIZED in candidates:  # it is exact, and so takes the place of fp32
            rounding = [x for x in candidates if layer.is_reached and not x.is_exact]
            seconds = cost_model(layer, [FP32, *rounding])
            faster = {x: min(seconds[x], _WORTHWHILE * seconds[FP32]) for x in rounding}
            return {x: layer.runs * t for x, t in ({PREQUANTIZED: seconds[FP32]} | faster).items()}
        allowed = [] if self.lacks_statistics(layer) else self.allowed(layer)
        seconds = cost_model(layer, [FP32, *allowed])
        in_fp32, kept = seconds[FP32], {}
        for config, time in seconds.items():
            # Per-group configs are for a small file, which a slower kernel must not rule out.
            if config.per_group or (config.integer and time < _WORTHWHILE * in_fp32):
                kept[config] = min(time, in_fp32)
        weight_only = [x for x in candidates if not x.replaces_op]
        times = kept | dict.fromkeys([*weight_only, FP32], in_fp32)
        return {x: layer.runs * times[x] for x in times if layer.is_reached or x.bits >= SAFE_BITS}

    def baseline(self) -> tuple[int, ...]:
        """Choose each layer's last candidate that replaces its op, or else its first."""
        counts = (sum(x.replaces_op for x in configs) for configs in self.seconds.values())
        return tuple(max(count - 1, 0) for count in counts)

    def configs(self, choices: Sequence[int]) -> dict[Layer, QuantizationConfig]:
        pairs = zip(self.seconds.items(), choices, strict=True)
        return {layer: list(configs)[choice] for (layer, configs), choice in pairs}

    def measure(
        self, samples: Sequence[Arrays], error_ratios: Sequence[float], criteria: Criteria
    ) -> None:
        """Measure sensitivity on the samples with the largest errors, as far as time allows."""
        seconds = list(map(self.context.run_seconds, samples))
        longest = max(_SWEEP_SECONDS / len(self.seconds), 2 * min(seconds[:_TYPICAL_SAMPLES]))
        affordable = [index for index in range(len(samples)) if seconds[index] <= longest]
        worst = max(error_ratios[index] for index in affordable)
        first = next(index for index in affordable if error_ratios[index] >= worst / _AS_HARD)
        others = sorted(set(affordable) - {first}, key=lambda index: (-error_ratios[index], index))
        chosen, first_sample_sweeps = [samples[first]], 1
        budget = _MEASURING_SECONDS - self._sweep_seconds(chosen[0])
        for sweep in _SWEEPS_FOR_TINY_OUTPUTS if criteria.has_tiny_outputs else _FURTHER_SWEEPS:
            sample = samples[others.pop(0)] if sweep == "sample" and others else chosen[0]
            budget -= self._sweep_seconds(sample)
            if budget < 0:
                break
            if sample is chosen[0]:
                first_sample_sweeps += 1
            else:
                chosen.append(sample)
        logger.debug("Measuring %d samples, the first %d times", len(chosen), first_sample_sweeps)
        self.errors = self._errors_on(chosen, first_sample_sweeps, criteria)

    def measure_once(self, sample: Arrays, criteria: Criteria) -> None:
        """Measure sensitivity in a single sweep."""
        self.errors = self._errors_on([sample], 1, criteria)

    def add_sample(self, sample: Arrays, criteria: Criteria) -> bool:
        """Let the errors on this sample count too, if it is new and there is time for it."""
        if any(sample is x for x in self._measured) or self._sweep_seconds(sample) > _SWEEP_SECONDS:
            return False
        more = self._errors_on([sample], 1, criteria)
        self.errors = [np.hstack(pair) for pair in zip(self.errors, more, strict=True)]
        return True

    def _runs(self, sample: Arrays) -> int:
        affordable = int(_SWEEP_SECONDS / self.context.run_seconds(sample))
        return min(len(self.seconds), max(fewest_runs(len(self.seconds)), affordable))

    def _sweep_seconds(self, sample: Arrays) -> float:
        return self._runs(sample) * self.context.run_seconds(sample)

    def _errors_on(
        self, samples: Sequence[Arrays], first_sample_sweeps: int, criteria: Criteria
    ) -> list[np.ndarray]:
        configs = {}
        for layer, first in self.configs(self.baseline()).items():
            others = (x for x in self.seconds[layer] if x.bits <= 8 and not x.is_exact)
            configs[layer] = list(dict.fromkeys([first, *others]))
        self._measured += samples
        runs = [(sample, self._runs(sample)) for sample in samples]
        analysis = SensitivityAnalysis(self.context, self.backend, criteria.metric, self._cache)
        errors = analysis.measure(configs, runs, first_sample_sweeps)

        def row(layer: Layer, config: QuantizationConfig) -> np.ndarray:
            if config.is_exact:
                return np.zeros(len(next(iter(errors.values()))) + 1)
            if (layer, config) not in errors:  # each further bit halves the error
                return row(layer, WEIGHT_ONLY_INT8) / 4 ** (config.bits - 8)
            return np.append(errors[layer, config], _UNOBSERVED_ERROR)

        return [np.array([row(layer, x) for x in self.seconds[layer]]) for layer in configs]

    def costs(self) -> list[list[float]]:
        """Return each candidate's time plus its weighted size, as fractions of the fp32 graph's."""
        weight, (seconds, size) = self.policy.size_weight(self.context), self._fp32_totals()
        table = []
        for layer, times in self.seconds.items():
            costs = {x: times[x] / seconds + weight * (_size(layer, x) / size) for x in times}
            # Where 4 bits are asked for, they come first even in a layer too small to gain time.
            ceiling = 0.99 * min((costs[x] for x in costs if x.bits > 4), default=math.inf)
            table.append([min(costs[x], ceiling) if x.bits == 4 else costs[x] for x in costs])
        return table

    def speed_and_size(self, choices: Sequence[int]) -> tuple[float, float]:
        """Return an allocation's speed and size, as multiples of the fp32 graph's."""
        configs, (seconds, size) = self.configs(choices).items(), self._fp32_totals()
        time = sum(self.seconds[layer][config] for layer, config in configs)
        return seconds / (time or 1), sum(_size(layer, config) / size for layer, config in configs)

    def _fp32_totals(self) -> tuple[float, int]:
        seconds = sum(times[x] for times in self.seconds.values() for x in times if x.is_exact)
        return seconds or 1, sum(layer.size for layer in self.seconds)


def _size(layer: Layer, config: QuantizationConfig) -> float:
    """Return the size of a layer's weights, counted in fp32 values."""
    residual = 8 * layer.channel_pairs * config.dynamic_bias
    return (layer.size * config.bits_with_scales + residual) / 32
