"""Filling the calibration and tuning splits for a quantization search."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from export_model.data import augmentation
from export_model.data.cases import Case
from export_model.data.corpus import Split
from export_model.data.dataset import Dataset
from export_model.data.decoder_samples import DecoderSamples
from export_model.errors import InputError
from export_model.graph.analysis.shapes import axis_role
from export_model.graph.analysis.workload import Workload
from export_model.report import Port, Stats
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.axes import Shapes, format_sizes, shapes_at, sizes_of
from export_model.shapes.decoder import is_state
from export_model.shapes.expressions import Sizes

logger = logging.getLogger(__name__)

_BUDGET_SECONDS = {Split.CALIBRATION: 45, Split.TUNING: 12}
_FIRST_NOISE_LEVEL = {Split.CALIBRATION: 0.5, Split.TUNING: 0.995}
_GOLDEN_RATIO = 0.618
"""Its multiples spread evenly between 0 and 1, however few are taken."""
_MOST_GENERATED = 20
_FEWEST_GENERATED = 2
_ENOUGH_GIVEN = 6
_SHORT_TEXTS_KEPT = 3
_MOST_PAST_TOKENS = 128
"""In all the rows of a sample. A large model's cache takes about a megabyte for each."""


class Splits(NamedTuple):
    calibration: list[Arrays]
    tuning: list[Sample]
    sensitivity: Arrays | None = None
    """For a decoder, the one sample on which each layer's error is measured."""


class RunCost:
    """Estimates the time of an unoptimized fp32 run on two cores.

    It is a formula and not a measurement, so a search makes the same choices on every machine.
    """

    def __init__(
        self, ports: Sequence[Port], workload: Workload, stats: Stats, typical_shapes: Shapes
    ) -> None:
        self.ports, self._workload, self._stats = ports, workload, stats
        self.typical_sizes = sizes_of(typical_shapes, ports)

    def sizes_of(self, inputs: Arrays) -> Sizes:
        return sizes_of({name: array.shape for name, array in inputs.items()}, self.ports)

    def seconds(self, inputs: Arrays) -> float:
        return self.seconds_at(self.sizes_of(inputs))

    def seconds_at(self, sizes: Sizes) -> float:
        stats, values = self._stats, self._workload.values(sizes)
        macs = stats.macs["total"] * values / max(self._workload.values(self.typical_sizes), 1)
        return macs / 50e9 + values / 2e9 + stats.weight_bytes / 5e9 + stats.nodes / 5e4 + 0.01


class SearchSampler:
    """Adds as many calibration and tuning samples as a time budget allows."""

    def __init__(self, dataset: Dataset, cost: RunCost, is_taken: Callable[[Arrays], bool]) -> None:
        """`is_taken` tells whether the source model runs on some inputs."""
        self._dataset, self._cost, self._is_taken = dataset, cost, is_taken
        self._seeds = itertools.count(1 << 20)

    def fill(self, cases: Iterable[Case]) -> Splits:
        """Fill both splits, at the shapes of the test `cases`. Tuning starts with typical ones."""
        given = [x.inputs for x in self._dataset.calibration]
        # An input may be empty in all of them, as a cache is at a stream's first step.
        filled = [x for x in given if any(array.size for array in x.values())]
        given = list(filter(_has_values, given)) or filled
        if not self._dataset.knows_inputs:  # an example of zeros would calibrate nothing
            given = list(map(augmentation.with_variation, given))
        if not given:
            raise InputError("There is no sample to calibrate on.", "Give some with --inputs.")
        cases = [case for case in cases if not case.probe and _has_values(case.sample.inputs)]
        usual = _distinct([self._cost.typical_sizes, *(x.sizes for x in cases if x.required)])
        unusual = [sizes for sizes in _distinct(x.sizes for x in cases) if sizes not in usual]
        # After one round, the smallest batch gives the most different samples for the time.
        batches = [axis for axis in usual[0] if axis_role(axis) == "batch"]
        smallest = {axis: min(sizes[axis] for sizes in usual) for axis in batches}
        further = itertools.cycle([{**sizes, **smallest} for sizes in usual])
        repeated = list(itertools.islice(itertools.chain(usual, further), _MOST_GENERATED))
        calibration = given[::2] + self._within_budget(Split.CALIBRATION, repeated, given)
        sizes = repeated[:3] + sorted(unusual, key=self._cost.seconds_at) + repeated[3:12]
        generated = self._within_budget(Split.TUNING, sizes, given)
        if len(given) >= _ENOUGH_GIVEN:
            tuning = given[1::2] + generated
        else:
            tuning = (generated + given[1::2]) or given
        labelled = [Sample(format_sizes(self._cost.sizes_of(x)), x, False) for x in tuning]
        return Splits(calibration, labelled)

    def fill_for_decoder(self, texts: DecoderSamples, calibration_tokens: int) -> Splits:
        """Fill both splits with long texts, since a decoder's errors show only over many tokens.

        A few short samples follow them, for padding and for steps that have a past.
        """
        short = []
        for sample in self._dataset.calibration:
            sizes = self._cost.sizes_of(sample.inputs)
            if _has_values(sample.inputs) and sizes["batch"] * sizes["past"] <= _MOST_PAST_TOKENS:
                short.append(sample)
        calibration = [sample.inputs for sample in short[::2][:_SHORT_TEXTS_KEPT]]
        return Splits(
            texts.calibration(calibration_tokens) + calibration,
            texts.judged(Split.TUNING) + short[1::2][:_SHORT_TEXTS_KEPT],
            texts.for_sensitivity(),
        )

    def _within_budget(
        self, split: Split, wanted: Iterable[Sizes], given: Sequence[Arrays]
    ) -> list[Arrays]:
        samples: list[Arrays] = []
        seconds: float = _BUDGET_SECONDS[split]
        for sizes in wanted:
            if self._cost.seconds_at(sizes) <= seconds or len(samples) < _FEWEST_GENERATED:
                inputs = self._new_inputs(split, sizes, given, len(samples))
                if inputs is not None and self._is_valid(inputs):
                    samples.append(inputs)
                    seconds -= self._cost.seconds_at(sizes)
        return samples

    def _is_valid(self, inputs: Arrays) -> bool:
        """Integers may be lengths or indices, which a change of size puts out of range."""
        has_integers = any(array.dtype.kind == "i" for array in inputs.values())
        return self._dataset.knows_inputs or not has_integers or self._is_taken(inputs)

    def _new_inputs(
        self, split: Split, sizes: Sizes, given: Sequence[Arrays], index: int
    ) -> Arrays | None:
        """Generate a sample, or else vary a given one. Returns None if the given ones suffice."""
        generator, seed = self._dataset.generator, next(self._seeds)
        if generator is not None:
            noise_level = (index * _GOLDEN_RATIO + _FIRST_NOISE_LEVEL[split]) % 1
            try:
                inputs = generator.search_inputs(split, sizes, seed, noise_level)
                if self._cost.sizes_of(inputs) == sizes:
                    return inputs
            except (ValueError, IndexError) as error:  # as a tokenizer does at too few tokens
                logger.debug("Resizing a sample, as none can be generated at %s: %s", sizes, error)
        are_few, sample = len(given) < _ENOUGH_GIVEN, given[seed % len(given)]
        shapes = shapes_at(sizes, self._cost.ports, self._dataset.typical_shapes)
        inputs = augmentation.resized(sample, shapes)
        # In a convolution noise cancels where an image adds up, so noise hides the true ranges.
        noisy_inputs = augmentation.white_noise_inputs(sample)
        if noisy_inputs and (index % 2 or not are_few):
            add_note(
                "The samples look like random noise, so the search also used built-in images. "
                "Other inputs may be less accurate than the verdict says: give real samples."
            )
            return augmentation.with_sample_images(inputs, noisy_inputs, split, seed)
        if are_few:
            return augmentation.rolled(inputs, seed)
        return None if sizes in map(self._cost.sizes_of, given) else inputs


def _has_values(inputs: Arrays) -> bool:
    """Tell whether no input is empty, apart from a decoder's state."""
    return all(array.size for name, array in inputs.items() if not is_state(name))


def _distinct(shapes: Iterable[Sizes]) -> list[Sizes]:
    return list({tuple(sorted(sizes.items())): sizes for sizes in shapes}.values())
