"""Each layer's candidate forms, with the time, the size and the error of each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from export_model.analysis.shapes import at_sizes, concrete_shapes
from export_model.precision.int8 import forms
from export_model.precision.int8.errors import Errors, fewest_runs, measure_errors
from export_model.precision.int8.forms import Form
from export_model.precision.int8.layers import Layer
from export_model.precision.int8.statistics import gather_statistics
from export_model.precision.int8.times import Clock
from export_model.precision.int8.weights import WeightStore
from export_model.precision.search import Brief
from export_model.samples.arrays import Arrays

_WORTHWHILE = 0.95
"""An integer form must take at most this part of the fp32 time."""
_SIZE_AGAINST_TIME = 0.5
"""Halving the file is worth as much as taking a quarter off the time."""
_MEASURING_SECONDS = 70
_MOST_SAMPLES = 3
_UNSEEN_ERROR = 1e-12
"""Stands for an error that reached no watched tensor, so that the layer can still be made exact."""


class Options:
    """Calibrates, times and measures, in that order."""

    def __init__(self, brief: Brief, layers: Sequence[Layer]) -> None:
        self._brief, self.layers = brief, layers
        seen = gather_statistics(brief.model, layers, brief.calibration)
        self.store = WeightStore(brief.scratch, {x: s for x, s in seen.items() if s.is_finite})
        brief.progress("Timing layers" if brief.stopwatch else "Predicting the layers' times")
        self.clock = Clock(brief, concrete_shapes(at_sizes(brief.model, brief.natural)), self.store)
        self.seconds = [self._timed_forms(layer) for layer in layers]
        self.forms = [list(times) for times in self.seconds]
        self._total_seconds = sum(times[forms.EXACT] for times in self.seconds) or 1
        self._total_size = sum(layer.size for layer in layers)
        brief.progress("Measuring each layer's error")
        self.errors = self._measured(self._affordable(brief.steering), _MEASURING_SECONDS)

    def _timed_forms(self, layer: Layer) -> dict[Form, float]:
        usable = layer in self.store.statistics or not layer.integer_forms()
        times = self.clock.seconds(layer) if usable else {forms.EXACT: 0.0}
        exact = times[forms.EXACT]
        faster = {x: time for x, time in times.items() if x.integer and time < _WORTHWHILE * exact}
        return faster | dict.fromkeys([forms.STORED_IN_8, forms.STORED_IN_16, forms.EXACT], exact)

    def _affordable(self, samples: Sequence[Arrays]) -> list[Arrays]:
        """The first few that leave time for two forms of each layer, or else the cheapest."""
        allowed = _MEASURING_SECONDS / 2 / fewest_runs(len(self.layers))
        chosen: list[Arrays] = []
        for sample in samples:
            if self._brief.effort(sample) <= allowed and len(chosen) < _MOST_SAMPLES:
                allowed -= self._brief.effort(sample)
                chosen.append(sample)
        return chosen or [min(samples[: _MOST_SAMPLES + 1], key=self._brief.effort)]

    def _measured(self, samples: Sequence[Arrays], seconds: float) -> list[np.ndarray]:
        candidates = {
            layer: [form for form in found if form.bits == 8]
            for layer, found in zip(self.layers, self.forms, strict=True)
        }
        runs = int(seconds / sum(map(self._brief.effort, samples)))
        errors = measure_errors(self._brief.model, candidates, self.store, samples, runs)
        return [
            _table(errors, layer, found)
            for layer, found in zip(self.layers, self.forms, strict=True)
        ]

    def measure_also(self, sample: Arrays) -> None:
        """Let the errors on this sample count too."""
        more = self._measured([sample], _MEASURING_SECONDS / 3)
        self.errors = [np.hstack(pair) for pair in zip(self.errors, more, strict=True)]

    def costs(self) -> list[list[float]]:
        return [
            [
                time / self._total_seconds + _SIZE_AGAINST_TIME * self._size(layer, form)
                for form, time in times.items()
            ]
            for layer, times in zip(self.layers, self.seconds, strict=True)
        ]

    def _size(self, layer: Layer, form: Form) -> float:
        return layer.size * form.bits / 32 / self._total_size

    def chosen(self, choices: Sequence[int]) -> dict[Layer, Form]:
        return {x: found[i] for x, found, i in zip(self.layers, self.forms, choices, strict=True)}

    def reason(self, index: int, form: Form) -> str:
        """Why the layer at this index has that form."""
        layer, times = self.layers[index], self.seconds[index]
        if form.integer:
            how = "timed" if self._brief.stopwatch else "predicted"
            return f"{how} {times[forms.EXACT] / times[form]:.1f} times as fast as fp32"
        if any(each.integer for each in times) or form != forms.STORED_IN_8:
            return "a smaller or faster form costs too much accuracy"
        if not layer.integer_forms():
            return "it has no integer form"
        if layer not in self.store.statistics:
            return "its input is not always finite"
        return "fp32 is as fast at this size"

    def speed_and_size(self, choices: Sequence[int]) -> tuple[float, float]:
        """Each as a multiple of fp32's."""
        chosen = self.chosen(choices)
        time = sum(times[form] for times, form in zip(self.seconds, chosen.values(), strict=True))
        size = sum(self._size(layer, form) for layer, form in chosen.items())
        return self._total_seconds / (time or 1), size


def _table(errors: Errors, layer: Layer, found: Sequence[Form]) -> np.ndarray:
    """[forms, watched tensors], with a last column that only keeps the forms apart."""
    rows = {form: np.append(error, _UNSEEN_ERROR) for form, error in errors[layer].items()}
    rows[forms.STORED_IN_16] = rows[forms.STORED_IN_8] / 4**8
    rows[forms.EXACT] = 0 * rows[forms.STORED_IN_8]
    return np.array([rows[form] for form in found])
