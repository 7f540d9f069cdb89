"""Which of a model's inputs may be given other values, and the values that its samples reach."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from export_model.data import augmentation
from export_model.graph import query as q
from export_model.graph.analysis import input_uses
from export_model.shapes import value_ranges
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import is_state


class InputValues:
    """The inputs that value probes start from, with statistics of each over all the `samples`.

    If `knows_inputs`, as for a library's model, only images, sounds and hidden states are varied:
    its masks, positions and timesteps already have the values that they can have.
    """

    def __init__(
        self,
        graph: ir.Graph,
        base: Arrays,
        samples: Sequence[Arrays],
        knows_inputs: bool,
        peaks: Mapping[str, float] | None = None,
    ) -> None:
        self._peaks = peaks or {}
        self.graph_inputs = {q.name_of(value): value for value in graph.inputs}
        self.knows_inputs, self.rng = knows_inputs, np.random.default_rng(0)
        self.base = augmentation.with_variation(base)
        samples = [self.base, *samples]
        self.observed = {
            name: [inputs[name] for inputs in samples if inputs[name].size]
            for name in self.graph_inputs
            if name in base and self._may_vary(name, samples)
        }
        """For each input that may be varied, its arrays in the samples."""
        self.floats = [x for x in self.observed if base[x].dtype.kind == "f" and self._is_data(x)]
        self.integers = [name for name in self.observed if base[name].dtype.kind in "iu"]
        self._were_constant = [name for name in self.floats if self.base[name] is not base[name]]

    def _may_vary(self, name: str, samples: Sequence[Arrays]) -> bool:
        array = self.base[name]
        if not array.size or array.dtype.kind not in "biuf" or is_state(name):
            return False
        is_finite = all(np.isfinite(inputs[name]).all() for inputs in samples)
        return is_finite and not input_uses.sets_amount_of_work(self.graph_inputs[name])

    def _is_data(self, name: str) -> bool:
        """Tell whether a float input may be scaled, unlike a mask or a timestep."""
        array = self.base[name]
        is_whole = bool((array == array.round()).all())
        is_mask = array.size > 1 and is_whole and array.min() >= 0 and array.max() <= 1
        if is_mask or not array.any() or input_uses.is_additive_mask(self.graph_inputs[name]):
            return False
        if not self.knows_inputs:
            return True
        first = next(iter(self.base.values()))
        return array.ndim > 1 and array.shape[:1] == first.shape[:1] and not is_whole

    def not_varied(self) -> list[str]:
        """Return the inputs that a user may expect to be probed, but that cannot be."""
        names = (name for name, array in self.base.items() if array.size and not is_state(name))
        return [] if self.knows_inputs else [name for name in names if name not in self.observed]

    def max_rms(self, name: str) -> float:
        return max(map(value_ranges.max_item_rms, self.observed[name]))

    def largest_scale(self, name: str) -> float:
        """Return the most that a real input's RMS can be, as a multiple of `max_rms`."""
        scale = self._peaks.get(name, math.inf) / self.max_rms(name)
        return scale if scale > 1 else math.inf  # else these samples are not preprocessed so

    def min_rms(self, name: str) -> float:
        return min(value_ranges.item_rms(x).min(initial=math.inf) for x in self.observed[name])

    def minimum(self, name: str) -> float:
        return min(array.min().item() for array in self.observed[name])

    def absmax(self, name: str) -> float:
        return max(np.abs(array.astype(np.float64)).max().item() for array in self.observed[name])

    def scaled_to(self, name: str, rms: float) -> np.ndarray:
        """Scale an input so that the largest item of its batch has this RMS."""
        array = self.base[name]
        with np.errstate(over="ignore"):
            scaled = array.astype(np.float64) * (rms / value_ranges.max_item_rms(array))
            return np.asarray(scaled, array.dtype)

    def normal(self, name: str, mean: np.ndarray | float, std: np.ndarray | float) -> np.ndarray:
        like = self.base[name]
        return np.asarray(mean + std * self.rng.standard_normal(like.shape), like.dtype)

    def perturbed(self, inputs: Arrays, times: float) -> Arrays:
        """Add so many times the error of fp32's rounding to the floats, which breaks every tie."""
        rng, perturbed = np.random.default_rng(0), dict(inputs)
        for name in self.floats:
            array = inputs[name]
            finite = np.where(np.isfinite(array), array, 0)
            rms = value_ranges.max_item_rms(finite) or self.max_rms(name)
            scale = np.where(finite != 0, np.abs(finite), rms)
            error = rng.uniform(-2, 2, array.shape) * 2.0**-22 * times * scale
            perturbed[name] = np.asarray(array + error, array.dtype)
        return perturbed

    def further_samples(self, count: int) -> Iterator[tuple[str, Arrays]]:
        """Yield labels and inputs: noise in place of constant inputs, and `count` near the base."""
        if self._were_constant:
            noise = {name: self.normal(name, 0, 1) for name in self._were_constant}
            yield f"with noise for {', '.join(noise)}", self.base | noise
        for index in range(count if self.floats else 0):
            varied = dict(self.base)
            for name in self.floats:
                array = self.base[name]
                std = np.minimum(abs(array), array.std() or np.inf) / 3
                varied[name] = self.normal(name, array, std)
            yield f"varied ({index + 1})", varied
