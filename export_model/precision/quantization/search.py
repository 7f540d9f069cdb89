"""Finding the cheapest plan that meets the threshold.

Estimates only put the plans in order. Whether one is good enough is found by running it.
"""

from __future__ import annotations

import bisect
import math

from export_model import progress
from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis.flops import Count
from export_model.passes.base import Pass
from export_model.precision import regions
from export_model.precision.plan import PrecisionPlan
from export_model.precision.quantization import config
from export_model.precision.quantization.allocation import Rung, climb, climb_past_long_steps
from export_model.precision.quantization.candidates import Menu
from export_model.precision.quantization.conversion import ConvertToIntegers, IntegerPlan
from export_model.precision.quantization.exclusions import exclusions
from export_model.precision.quantization.layers import find_layers, site_of
from export_model.precision.quantization.search_space import Options
from export_model.precision.quantization.weights import WeightStore
from export_model.precision.search import Search, SearchContext
from export_model.report import LayerForm, Precision, Tradeoff
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.measures import decibels

_TRYING_SECONDS = 100
_MOST_TRIES = 7
_CLOSE_ENOUGH = 0.01
"""The search ends when no untried plan could be this much cheaper."""
_MOST_REMEASURED = 2
_USUAL_PEAK_DB = 10
_MOST_POINTS = 60


def _margin_db(samples: int) -> float:
    """By how much a plan must clear each threshold on the tuning split, to hold on others."""
    return 1 if samples >= 8 else 2


class IntegerSearch(Search):
    aims_at_the_floor = True
    plan: IntegerPlan

    def __init__(self, context: SearchContext, menu: Menu) -> None:
        self._context, self._exact = context, exclusions(context.model, context.pins)
        self._climb = climb_past_long_steps if context.decoder is not None else climb
        self._repairs: list[str] = []
        self._tried: dict[tuple[int, ...], float | None] = {}
        """The lowest SNR of each plan that was run."""
        self._options: Options | None = None
        self.plan = IntegerPlan(self._exact, store=WeightStore(context.scratch, {}))
        if layers := find_layers(context.model, self._exact, tying=context.decoder is not None):
            self._tuning = list(context.tuning)
            self._expected = evaluate(in_standard_ops(context.model), self._tuning)
            self._criteria = context.criteria.for_outputs(
                context.model, self._expected, self._tuning
            )
            self._criteria_of_each = [self._criteria] * len(self._tuning)
            self._options = options = Options(menu, layers, self._criteria)
            self._costs = options.costs()
            # A decoder's other samples are too short to tell its layers apart, or slow.
            noises = (
                [1.0]
                if context.decoder is not None
                else self._try(Rung(options.finest(), math.nan))
            )
            progress.stage("Measuring each layer's error")
            options.measure(self._tuning[: len(noises)], noises)
            self._whole_ladder = self._ladder = self._climb(self._costs, options.errors)
            self._aim = 10 ** (-_margin_db(len(self._tuning)) / 10)
            floor = context.criteria.min_snr
            floor = context.criteria.min_psnr - _USUAL_PEAK_DB if floor is None else floor
            limits = context.criteria.tokens
            self._noise_per_estimate = 10 ** (floor / 10) if limits is None else 1 / limits.max_kl
            self._settle(failed=-1, aim=self._aim)

    @property
    def has_seen_samples(self) -> bool:
        return self._options is not None

    def _planned(self, rung: Rung) -> IntegerPlan:
        assert self._options is not None
        chosen = self._options.chosen(rung.choices)
        return IntegerPlan(self._exact, store=self._options.store, forms=chosen)

    def _settle(self, failed: int, aim: float) -> None:
        """Take the lowest rung that passes. Those up to `failed` do not, and the last is exact."""
        ladder, passed = self._ladder, len(self._ladder) - 1
        run_seconds = sum(map(self._context.run_seconds, self._tuning))
        tries = min(_MOST_TRIES, max(2, int(_TRYING_SECONDS / run_seconds)))
        while failed + 1 < passed:
            found_one = passed < len(ladder) - 1
            gap = self._cost(ladder[passed]) - self._cost(ladder[failed + 1])
            if found_one and (tries <= 0 or gap < _CLOSE_ENOUGH):
                break
            # Once the tries are spent, each further one is 3 dB more careful.
            wanted = 0.9 * aim * 2.0 ** min(tries - 1, 0) / self._noise_per_estimate
            index = next((i for i, rung in enumerate(ladder) if rung.noise <= wanted), passed)
            if found_one and not failed < index < passed:
                if failed < 0:  # the one that passed is about at the threshold
                    break
                index = self._halfway(failed, passed)  # the measures disagree with the estimates
            index = min(max(index, failed + 1), passed - 1)
            noise = max(self._try(ladder[index]))
            failed, passed = (failed, index) if noise <= aim else (index, passed)
            if noise > aim:  # by some measures, such as a changed label, a miss has no size
                noise = max(1.2 * aim, noise if math.isfinite(noise) else 10)
            self._noise_per_estimate = max(noise, 1e-9) / ladder[index].noise
            tries -= 1
        self._rung, self.plan = ladder[passed], self._planned(ladder[passed])

    def _halfway(self, low: int, high: int) -> int:
        costs = [self._cost(rung) for rung in self._ladder[low : high + 1]]
        return low + bisect.bisect_left(costs, (costs[0] + costs[-1]) / 2)

    def _cost(self, rung: Rung) -> float:
        return sum(costs[choice] for costs, choice in zip(self._costs, rung.choices, strict=True))

    def _try(self, rung: Rung) -> list[float]:
        """The plan's noise on each steering sample."""
        progress.stage(f"Trying plan {len(self._tried) + 1}")
        model = self._context.model.clone()
        ConvertToIntegers(self._planned(rung))(model)
        outputs = evaluate(in_standard_ops(model), self._tuning)
        found = [
            criteria.compare_all(actual, expected, inputs=inputs)
            for criteria, actual, expected, inputs in zip(
                self._criteria_of_each, outputs, self._expected, self._tuning, strict=True
            )
        ]
        figures = [db for each in found for x in each for db in (x.snr, x.channel_snr)]
        ratios = [db for db in figures if db is not None]
        self._tried[rung.choices] = min(ratios, default=None)
        return list(map(Criteria.noise, self._criteria_of_each, found))

    def repair(
        self, inputs: Arrays, criteria: Criteria, reached: float | None, noise: float
    ) -> bool:
        if self._options is None or not self._rung.noise:
            return False
        before, options = self._rung, self._options
        if len(self._repairs) < _MOST_REMEASURED:
            options.measure_also(inputs)
        self._ladder = self._climb(self._costs, options.errors, before.choices)
        self._tuning.append(inputs)
        self._criteria_of_each.append(criteria)  # a probe's thresholds are lower
        self._expected += evaluate(in_standard_ops(self._context.model), [inputs])
        self._noise_per_estimate = min(noise, 100) / self._ladder[0].noise
        # Each repair leaves more room, so that a run of narrow misses ends.
        self._settle(failed=0, aim=self._aim * 0.7 ** len(self._repairs))
        changed = sum(a != b for a, b in zip(before.choices, self._rung.choices, strict=True))
        start = "a non-finite result" if reached is None else f"{reached:.1f} dB"
        if self._criteria.tokens is not None and math.isfinite(noise):
            start = f"{noise:.2f} times the error that the limits allow"
        self._repairs.append(f"At {start}, gave {changed} of the layers a more accurate form")
        return True

    def conversion(self, plan: PrecisionPlan, narrow_ports: bool) -> Pass:
        assert isinstance(plan, IntegerPlan)
        return ConvertToIntegers(plan)

    def what_was_tried(self) -> str:
        return "Making the layers more accurate did not reach the threshold."

    def summary(self, count: Count) -> Precision:
        context = self._context
        return Precision(
            None,
            regions.regions(context.model, self.plan),
            [],
            list(self._repairs),
            count.share(q.INT8),
            self._layer_forms(),
            self._tradeoffs(),
            None if context.timer else context.processor().name,
            self._share_in_4_bits(),
        )

    def _share_in_4_bits(self) -> float | None:
        """None if no layer could have had them."""
        options = self._options
        if options is None or all(x.bits > 4 for found in options.forms for x in found):
            return None
        sizes = [(layer.size, form.bits) for layer, form in self.plan.forms.items()]
        return sum(size for size, bits in sizes if bits == 4) / sum(size for size, _ in sizes)

    def _layer_forms(self) -> list[LayerForm]:
        found: dict[str | None, LayerForm] = {}
        if (options := self._options) is not None:
            for index, (layer, form) in enumerate(self.plan.forms.items()):
                error = options.errors[index][self._rung.choices[index]].max()
                snr = None if form == config.EXACT else round(decibels(1, error**0.5), 1)
                reason, kl = options.reason(index, form), None
                if snr is not None and self._criteria.tokens is not None:
                    snr, kl = None, float(f"{error:.2g}")
                for site in layer.sites:
                    module, macs = q.module_of(site.node), options.clock.macs(site)
                    found[site.name] = LayerForm(
                        module, site.name, form.name, reason, macs, snr, kl
                    )
        nodes = list(self._context.model.graph.all_nodes())
        for node in nodes:
            if node.name in self._exact and site_of(node) is not None:
                name, why = q.name_of(node), self._exact[q.name_of(node)].text
                found[name] = LayerForm(q.module_of(node), name, config.EXACT.name, why, None, None)
        return [found[node.name] for node in nodes if node.name in found]

    def _tradeoffs(self) -> list[Tradeoff]:
        if self._options is None or self._criteria.tokens is not None:
            return []  # the plot is in decibels
        options, rungs = self._options, self._whole_ladder[:-1]

        def point(choices: tuple[int, ...], snr: float, measured: bool) -> Tradeoff:
            speed, size = options.speed_and_size(choices)
            chosen = measured and choices == self._rung.choices
            return Tradeoff(round(speed, 3), round(size, 3), round(snr, 1), measured, chosen)

        shown = rungs[:: len(rungs) // _MOST_POINTS + 1]
        estimated = [point(rung.choices, decibels(1, rung.noise**0.5), False) for rung in shown]
        return estimated + [
            point(choices, snr, True) for choices, snr in self._tried.items() if snr is not None
        ]
