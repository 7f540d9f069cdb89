"""Each layer's candidate forms, with the time, the size and the error of each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from export_model import progress
from export_model.graph.analysis.shapes import at_sizes, concrete_shapes
from export_model.precision.quantization import config
from export_model.precision.quantization.backends.onnxruntime.cost_model import Clock
from export_model.precision.quantization.candidates import Menu
from export_model.precision.quantization.config import Form
from export_model.precision.quantization.layers import Layer
from export_model.precision.quantization.observers import gather_statistics
from export_model.precision.quantization.sensitivity import Errors, fewest_runs, measure_errors
from export_model.precision.quantization.weights import WeightStore
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria

_WORTHWHILE = 0.95
"""An integer form must take at most this part of the fp32 time."""
_MEASURING_SECONDS = 140
_SWEEP_SECONDS = 70
_FURTHER_SWEEPS = ("sample", "form", "sample", "sample", "form", "sample")
"""What each one adds, in the order of their worth."""
_SWEEPS_FOR_TINY_OUTPUTS = ("sample",) * 9
"""In a few values a layer may seem harmless by chance, so only many samples tell."""
_TYPICAL_SAMPLES = 3
_AS_HARD = 5
"""A sample counts as hard if its noise is within this factor of the worst."""
_UNSEEN_ERROR = 1e-12
"""Stands for an error that reached no watched tensor, so that the layer can still be made exact."""


class Options:
    """It calibrates and times at once. `errors` is filled by `measure`."""

    def __init__(self, menu: Menu, layers: Sequence[Layer], criteria: Criteria) -> None:
        self._menu, self._context = menu, (context := menu.context)
        self.layers, self._criteria = layers, criteria
        seen = gather_statistics(context.model, layers, context.calibration)
        self.store = WeightStore(context.scratch, {x: s for x, s in seen.items() if s.is_finite})
        menu.prepare([layer for layer in layers if layer in self.store.statistics], self.store)
        progress.stage("Timing layers" if context.timer else "Predicting the layers' times")
        self.clock = Clock(
            context, concrete_shapes(at_sizes(context.model, context.natural)), self.store
        )
        self.seconds = [self._timed_forms(layer) for layer in layers]
        self.forms = [list(times) for times in self.seconds]
        self._total_seconds = sum(times[config.EXACT] for times in self.seconds) or 1
        self._total_size = sum(layer.size for layer in layers)
        self.errors: list[np.ndarray] = []

    def _timed_forms(self, layer: Layer) -> dict[Form, float]:
        usable = layer in self.store.statistics or not layer.integer_forms()
        times = self.clock.seconds(layer, self._menu.rivals(layer) if usable else [])
        exact = times[config.EXACT]
        faster = {x: time for x, time in times.items() if x.integer and time < _WORTHWHILE * exact}
        # Blocks are for a small file, which a slower kernel must not rule out.
        faster |= {x: min(time, exact) for x, time in times.items() if x.blocks}
        return faster | dict.fromkeys(layer.float_forms(), exact)

    def finest(self) -> tuple[int, ...]:
        """Each layer's last rival on the menu, or else 8-bit storage."""
        return tuple(max(found.index(config.STORED_IN_8) - 1, 0) for found in self.forms)

    def measure(self, samples: Sequence[Arrays], noises: Sequence[float]) -> None:
        """On the hardest of the samples that there is time for. `noises` tell how hard each is."""
        efforts = list(map(self._context.run_seconds, samples))
        allowed = max(_SWEEP_SECONDS / len(self.layers), 2 * min(efforts[:_TYPICAL_SAMPLES]))
        cheap = [index for index, run_seconds in enumerate(efforts) if run_seconds <= allowed]
        worst = max(noises[index] for index in cheap)
        first = next(index for index in cheap if noises[index] >= worst / _AS_HARD)
        others = sorted(set(cheap) - {first}, key=lambda index: (-noises[index], index))
        chosen, depth = [samples[first]], 1
        seconds = _MEASURING_SECONDS - self._sweep_seconds(chosen[0])
        for step in _SWEEPS_FOR_TINY_OUTPUTS if self._criteria.pooled else _FURTHER_SWEEPS:
            sample = samples[others.pop(0)] if step == "sample" and others else chosen[0]
            seconds -= self._sweep_seconds(sample)
            if seconds >= 0:
                depth += sample is chosen[0]
                chosen += [] if sample is chosen[0] else [sample]
        self.errors = self._measured(chosen, depth)

    def measure_also(self, sample: Arrays) -> None:
        """Let the errors on this sample count too, if there is time."""
        if self._sweep_seconds(sample) <= _SWEEP_SECONDS:
            more = self._measured([sample], 1)
            self.errors = [np.hstack(pair) for pair in zip(self.errors, more, strict=True)]

    def _runs(self, sample: Arrays) -> int:
        count, affordable = (
            len(self.layers),
            int(_SWEEP_SECONDS / self._context.run_seconds(sample)),
        )
        return count if affordable >= count else max(fewest_runs(count), affordable)

    def _sweep_seconds(self, sample: Arrays) -> float:
        return self._runs(sample) * self._context.run_seconds(sample)

    def _measured(self, samples: Sequence[Arrays], depth: int) -> list[np.ndarray]:
        candidates = {
            layer: list(dict.fromkeys([found[finest], *(x for x in found if x.bits <= 8)]))
            for layer, found, finest in zip(self.layers, self.forms, self.finest(), strict=True)
        }
        sweeps = [(sample, self._runs(sample)) for sample in samples]
        by_tokens = self._context.criteria.judges_by_tokens(self._context.model)
        errors = measure_errors(
            self._context.model, candidates, self.store, sweeps, self._criteria, depth, by_tokens
        )
        return [
            _table(errors, layer, found)
            for layer, found in zip(self.layers, self.forms, strict=True)
        ]

    def costs(self) -> list[list[float]]:
        return [
            [
                time / self._total_seconds
                + self._menu.size_against_time() * self._size(layer, form)
                for form, time in times.items()
            ]
            for layer, times in zip(self.layers, self.seconds, strict=True)
        ]

    def _size(self, layer: Layer, form: Form) -> float:
        return layer.size * (form.bits + form.blocks) / 32 / self._total_size

    def chosen(self, choices: Sequence[int]) -> dict[Layer, Form]:
        return {x: found[i] for x, found, i in zip(self.layers, self.forms, choices, strict=True)}

    def reason(self, index: int, form: Form) -> str:
        """Why the layer at this index has that form."""
        layer, times = self.layers[index], self.seconds[index]
        if form.blocks:
            return "it is the smallest form" if form.bits == 4 else "4 bits cost too much accuracy"
        if form.integer:
            how = "timed" if self._context.timer else "predicted"
            return f"{how} {times[config.EXACT] / times[form]:.1f} times as fast as fp32"
        if any(each.replaces_product for each in times) or form != config.STORED_IN_8:
            return "a smaller or faster form costs too much accuracy"
        if not layer.integer_forms():
            return "it has no integer form"
        if layer not in self.store.statistics:
            return "its input is not always finite"
        return (
            "fp32 is as fast at this size" if self._menu.rivals(layer) else "it has no 4-bit form"
        )

    def speed_and_size(self, choices: Sequence[int]) -> tuple[float, float]:
        """Each as a multiple of fp32's."""
        chosen = self.chosen(choices)
        time = sum(times[form] for times, form in zip(self.seconds, chosen.values(), strict=True))
        size = sum(self._size(layer, form) for layer, form in chosen.items())
        return self._total_seconds / (time or 1), size


def _table(errors: Errors, layer: Layer, found: Sequence[Form]) -> np.ndarray:
    """[forms, watched tensors], with a last column that only keeps the forms apart."""
    rows = {form: np.append(error, _UNSEEN_ERROR) for form, error in errors[layer].items()}
    rows |= {form: rows[config.STORED_IN_8] / 4 ** (form.bits - 8) for form in config.FLOAT_FORMS}
    rows[config.EXACT] = 0 * rows[config.STORED_IN_8]
    return np.array([rows[form] for form in found])
