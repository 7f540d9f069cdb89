"""Accuracy-aware quantization: finding the cheapest plan that meets the thresholds.

Estimated errors only put the plans in order. Whether one is good enough is found by running it,
which gives its error ratio: the error's power as a multiple of the limit, so that up to 1 passes.
"""

from __future__ import annotations

import bisect
import functools
import logging
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnxruntime as ort

from export_model import progress
from export_model.folder.caches import Cache
from export_model.graph import query as q
from export_model.graph.analysis.flops import Count
from export_model.graph.fingerprint import content_hash
from export_model.passes.base import Pass
from export_model.precision.plan import PrecisionPlan
from export_model.precision.quantization import allocation
from export_model.precision.quantization.backends.base import QuantizationBackend
from export_model.precision.quantization.config import FP32, QuantizationConfig
from export_model.precision.quantization.conversion import QuantizeLayers
from export_model.precision.quantization.layers import Layer, find_layers, ignored_nodes
from export_model.precision.quantization.layers.reach import reached_layers
from export_model.precision.quantization.prequantized import separate_prequantized
from export_model.precision.quantization.search_space import SearchPolicy, SearchSpace
from export_model.precision.quantization.summary import PlanSummary
from export_model.precision.quantization.tuning import Tuner
from export_model.precision.search import Search, SearchContext
from export_model.report import Precision
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria

logger = logging.getLogger(__name__)

_TRYING_SECONDS = 36
_MOST_TRIES = 7
"""A search tries as many plans as fit in that time, by `run_seconds`, and more if none passes."""
_CLOSE_ENOUGH = 0.01
"""The search ends unless the next plan to try would save this much cost. A model that is too slow
for `_MOST_TRIES` must save more."""
_LEAST_STEP = 0.3
"""As a fraction of the difference in cost between a plan that failed and one that passed."""
_CLEAR_PASS = 0.95
"""A sample within this fraction of the target is not run again for a more accurate plan."""
_MOST_REMEASURED = 2
"""Only this many repairs, and as many tries, measure sensitivity on the sample that failed."""
_REMEASURE_RATIO = 3
"""A plan that misses by this factor failed in a way that the measured samples do not show."""
_POOLED_MARGIN_DB = 2.5
"""After a global pool, the error has few degrees of freedom, and varies more between samples."""


class QuantizationSearch(Search):
    aims_at_threshold = True

    def __init__(
        self,
        scheme: str,
        policy: SearchPolicy,
        backend: QuantizationBackend,
        context: SearchContext,
    ) -> None:
        super().__init__(context)
        self._scheme, self._policy, self._backend = scheme, policy, backend
        self._criteria = context.criteria
        self._sample_criteria: list[Criteria] = []
        """Those of each tuning sample."""
        self._large_misses = 0
        self._first_front: list[allocation.Allocation] = []
        self._chosen = allocation.Allocation((), 0, 0)
        self._lowest_snrs: dict[tuple[int, ...], float | None] = {}
        """For the choices of each plan that was run."""

    @functools.cached_property
    def _cache(self) -> Cache:
        """The entries of this graph and these samples. No threshold or target is part of that."""
        context = self.context
        if not context.use_cache:
            return Cache(is_enabled=False)
        cache, versions = Cache(reserved=context.disk_bytes), (np.__version__, ort.__version__)
        backend, model = type(self._backend).__qualname__, content_hash(context.model)
        return cache.scoped(model, context.calibration, backend, versions)

    @functools.cached_property
    def _space(self) -> SearchSpace:
        return SearchSpace(self.context, self._policy, self._backend, self._cache)

    @functools.cached_property
    def _tuner(self) -> Tuner:
        return Tuner(self.context, self._backend, self._cache)

    def run(self) -> None:
        context, model = self.context, self.context.model
        progress.stage("Finding the layers")
        self.plan = PrecisionPlan(ignored_nodes(model, context.pins, self._scheme))
        layers = find_layers(model, self.plan.fp32_nodes, is_decoder=context.decoder is not None)
        if context.prequantized.matrices:
            found = separate_prequantized(layers, context.prequantized)
            layers, self._backend.store.prequantized = found
        layers = [layer for layer in layers if self._backend.candidates(layer)]
        layers = reached_layers(context, layers, self.plan)
        logger.debug("%d layers can be quantized", len(layers))
        if not layers:
            return
        for sample in context.tuning:
            self._add_sample(sample.inputs, self._criteria.for_sample(sample))
        self._space.build(layers)
        self._measure_sensitivity()
        self._choose_from_cheapest()

    def _choose_from_cheapest(self) -> None:
        self._first_front = self._pareto_front(None)
        self._choose(self._first_front, -1, self._target_ratio(), 1 / self._criteria.metric.limit)

    def _add_sample(self, inputs: Arrays, criteria: Criteria) -> None:
        self._tuner.add(inputs)
        self._sample_criteria.append(criteria)

    @property
    def _measuring_criteria(self) -> Criteria:
        """Sensitivity is measured at fixed thresholds, so that it serves an export at any other."""
        return self._criteria.with_thresholds_of(self._policy.criteria)

    def _measure_sensitivity(self) -> None:
        space, samples = self._space, self._tuner.samples
        criteria = self._measuring_criteria
        if self.context.sensitivity is None:
            ratios = self._try(space.baseline(), dict.fromkeys(range(len(samples)), criteria))
            space.measure(samples, list(ratios.values()), criteria)
        else:
            space.measure_once(self.context.sensitivity, criteria)

    @property
    def has_seen_samples(self) -> bool:
        return bool(self._sample_criteria)

    def _target_ratio(self) -> float:
        """Return the error ratio to stay under in tuning, so that the plan holds on other samples.

        Each repair leaves more room, so that a run of narrow misses ends.
        """
        margin_db: float = 1 if self.context.decoder or len(self.context.tuning) >= 8 else 2
        if any(layer.precedes_global_pool for layer in self._space.seconds):
            margin_db += _POOLED_MARGIN_DB
        return float(10 ** (-margin_db / 10) * 0.7 ** len(self.repairs))

    def _pareto_front(self, start: Sequence[int] | None) -> list[allocation.Allocation]:
        costs, errors = self._space.costs(), self._space.errors
        if self.context.decoder is None:
            return allocation.pareto_front(costs, errors, start)
        return allocation.pareto_front_with_small_steps(costs, errors, start)

    def _choose(
        self, front: list[allocation.Allocation], failed: int, target: float, ratio_per_error: float
    ) -> None:
        """Take the cheapest plan on the front whose error ratio is at most `target`.

        Those up to index `failed` are known to fail, and the last is fp32. `ratio_per_error` turns
        an estimated error into an error ratio, and is corrected after each try.
        """
        passed, costs = len(front) - 1, [each.cost for each in front]
        run_seconds = sum(map(self.context.run_seconds, self._tuner.samples))
        tries = min(_MOST_TRIES, max(2, int(_TRYING_SECONDS / run_seconds)))
        least_gain = _CLOSE_ENOUGH * _MOST_TRIES / tries
        in_doubt = dict(enumerate(self._sample_criteria))
        while failed + 1 < passed:
            has_passed = passed < len(front) - 1
            # Once the tries are spent, each further one is 1 dB more careful.
            allowed = 0.9 * target * 0.8 ** max(1 - tries, 0) / ratio_per_error
            index = next((i for i, each in enumerate(front) if each.error <= allowed), passed)
            if has_passed and failed >= 0:  # estimates can be wrong, so the step is never small
                least = _LEAST_STEP * (costs[passed] - costs[failed])
                lowest, highest = (
                    bisect.bisect_left(costs, cost, failed, passed)
                    for cost in (costs[failed] + least, costs[passed] - least)
                )
                index = min(max(index, lowest), highest)
            index = min(max(index, failed + 1), passed - 1)
            if has_passed and (tries <= 0 or costs[passed] - costs[index] < least_gain):
                break
            ratios = self._try(front[index].choices, in_doubt)
            # Replies are judged by their worst token. A margin on it says little of other replies.
            ratios |= {i: target * ratios[i] for i in ratios if in_doubt[i].judges_replies}
            ratio = max(ratios.values())
            logger.debug("Plan %d: cost %.3f, error ratio %.3g", index, costs[index], ratio)
            if ratio <= target:
                passed = index
            elif not has_passed and self._remeasure(ratios, target):
                self._choose_from_cheapest()
                return
            else:  # by some measures, such as a changed label, a miss has no size
                failed, ratio = index, max(1.05 * target, ratio if math.isfinite(ratio) else 10)
                # Every later try is more accurate, so it skips the samples that clearly pass.
                in_doubt = {i: in_doubt[i] for i in ratios if not ratios[i] <= _CLEAR_PASS * target}
            ratio_per_error = max(ratio, 1e-9) / front[index].error
            tries -= 1
        logger.debug("Chose plan %d of %d, for an error ratio of %.3g", passed, len(front), target)
        self._take(front[passed])

    def _take(self, chosen: allocation.Allocation) -> None:
        self._chosen = chosen
        configs = self._space.configs(self._chosen.choices)
        names = {member.name: configs[layer].name for layer in configs for member in layer.members}
        self.plan = PrecisionPlan(self.plan.fp32_nodes, configs=names)

    def _remeasure(self, ratios: Mapping[int, float], target: float) -> bool:
        """Measure the sample that a first plan missed by far. Returns False if nothing was added.

        Otherwise the search would make every layer more accurate, where a few are to blame.
        """
        worst = max(ratios, key=ratios.__getitem__)
        is_first_plan = self.context.decoder is None and not self._chosen.choices
        if not is_first_plan or ratios[worst] < _REMEASURE_RATIO * target:
            return False
        self._large_misses += 1
        sample, criteria = self._tuner.samples[worst], self._measuring_criteria
        return self._large_misses <= _MOST_REMEASURED and self._space.add_sample(sample, criteria)

    def _try(self, choices: tuple[int, ...], criteria: Mapping[int, Criteria]) -> dict[int, float]:
        """Run a plan, and return its error ratio on each tuning sample that has `criteria`."""
        trial = self._tuner.try_plan(self._space.configs(choices), criteria)
        self._lowest_snrs[choices] = trial.lowest_snr
        logger.debug("Error ratios: %s", {i: round(x, 2) for i, x in trial.error_ratios.items()})
        return trial.error_ratios

    def repair(
        self, inputs: Arrays, criteria: Criteria, psnr: float | None, error_ratio: float
    ) -> bool:
        before = self._chosen
        if not before.error:
            return False
        if len(self.repairs) < _MOST_REMEASURED:
            self._space.add_sample(inputs, self._criteria)
        front = self._pareto_front(before.choices)
        self._add_sample(inputs, criteria)  # a probe's thresholds are lower
        self._choose(front, 0, self._target_ratio(), min(error_ratio, 100) / front[0].error)
        changed = sum(a != b for a, b in zip(before.choices, self._chosen.choices, strict=True))
        miss = self._criteria.metric.describe_miss(psnr, error_ratio)
        self.add_repair(f"At {miss}, gave {changed} of the layers a more accurate config")
        return True

    def repair_modules(self, modules: Collection[str]) -> bool:
        """Give each of their layers its cheapest config with twice the bits, or an exact one."""
        choices, space = list(self._chosen.choices), self._space
        for index, (layer, costs) in enumerate(zip(space.seconds, space.costs(), strict=True)):
            configs = list(space.seconds[layer])
            old = configs[choices[index]]
            if not old.is_exact and any(q.module_of(x.node) in modules for x in layer.members):
                wider = [i for i, x in enumerate(configs) if x.is_exact or x.bits >= 2 * old.bits]
                choices[index] = min(wider, key=costs.__getitem__)
        if tuple(choices) == self._chosen.choices:
            return False
        self._take(self._pareto_front(choices)[0])
        return True

    def _configs(self, plan: PrecisionPlan) -> dict[Layer, QuantizationConfig]:
        configs = {}
        for layer, candidates in self._space.seconds.items():
            by_name = {config.name: config for config in candidates}
            configs[layer] = by_name[plan.configs.get(layer.members[0].name, FP32.name)]
        return configs

    def conversion(self, plan: PrecisionPlan, convert_io: bool) -> Pass:
        return QuantizeLayers(self._backend, self._configs(plan))

    def nodes_excluded_from_bf16(self) -> set[str]:
        is_decoder = self.context.decoder is not None  # where only the weights' size counts
        configs = self._configs(self.plan).items()
        excluded = (layer for layer, x in configs if x.replaces_op or (is_decoder and x != FP32))
        return {name for layer in excluded for name in layer.names}

    def what_was_tried(self) -> str:
        return "Making the layers more accurate did not reach the threshold."

    def summary(self, count: Count) -> Precision:
        summary = PlanSummary(self._space, self.plan, self._chosen.choices)
        tradeoffs = summary.tradeoffs(self._first_front, self._lowest_snrs)
        return summary.for_report(count, list(self.repairs), tradeoffs)
