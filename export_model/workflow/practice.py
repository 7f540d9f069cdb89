"""Samples for a search to calibrate on and to try its plans on. None of them gives the verdict."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator

from export_model.errors import InputError
from export_model.kinds import PAST
from export_model.report import Stats
from export_model.samples import varying
from export_model.samples.arrays import Arrays, Sample
from export_model.samples.axes import shapes_at, sizes_of
from export_model.samples.expressions import Sizes
from export_model.samples.material import Purpose
from export_model.workflow.original import Original
from export_model.workflow.trials import Trials

_CALIBRATING_SECONDS = 45
_STEERING_SECONDS = 12
_MOST_DRAWN = 32
_FEWEST_DRAWN = 2
_ENOUGH_GIVEN = 6
_FEW = 6
_CALIBRATING_LENGTH = 128
_TEXTS_AT_ONCE = 16
_GOLDEN = 0.618
"""Its multiples spread evenly between 0 and 1, however few are taken."""
_NOISE = (
    "The samples look like random noise, so the search also used drawn pictures. Other inputs may "
    "be less accurate than the verdict says: give real samples."
)


class Practice:
    def __init__(self, original: Original, trials: Trials, stats: Stats) -> None:
        """`stats` are those of the fp32 graph."""
        self._original, self._trials, self._stats = original, trials, stats
        self._natural = sizes_of(original.natural_shapes, trials.ports)
        self._seeds = itertools.count(1 << 20)

    def sizes_of(self, inputs: Arrays) -> Sizes:
        return self._trials.sizes_of(Sample("", inputs))

    def effort(self, inputs: Arrays) -> float:
        return self._effort(self.sizes_of(inputs))

    def _effort(self, sizes: Sizes) -> float:
        """About the seconds that an unoptimized run takes on two cores."""
        stats, values = self._stats, self._trials.workload.values
        macs = stats.macs["total"] * values(sizes) / max(values(self._natural), 1)
        return (
            macs / 50e9 + values(sizes) / 2e9 + stats.weight_bytes / 5e9 + stats.nodes / 5e4 + 0.01
        )

    def samples(self) -> tuple[list[Arrays], list[Arrays]]:
        """Those for calibration, and those for steering, which begin with the most typical."""
        given = [x.inputs for x in self._original.calibration if _has_values(x.inputs)]
        if not self._original.knows_its_inputs:  # an example of zeros would calibrate nothing
            given = list(map(varying.roughened, given))
        if not given:
            raise InputError("There is no sample to calibrate on.", "Give some with --inputs.")
        trials = [x for x in self._trials.all if not x.probe and _has_values(x.case.sample.inputs)]
        typical = _distinct([self._natural, *(x.sizes for x in trials if x.required)])
        telling = [x for x in _distinct(x.sizes for x in trials) if x not in typical]
        repeated = list(itertools.islice(itertools.cycle(typical), _MOST_DRAWN))
        calibration = self._drawn(Purpose.CALIBRATING, repeated, given, _CALIBRATING_SECONDS)
        sizes = repeated[:3] + sorted(telling, key=self._effort) + repeated[3:12]
        steering = self._drawn(Purpose.STEERING, sizes, given, _STEERING_SECONDS)
        if len(given) >= _ENOUGH_GIVEN:
            return given[::2] + calibration, given[1::2] + steering
        return given[::2] + calibration, (steering + given[1::2]) or given

    def with_texts(
        self, calibration: list[Arrays], steering: list[Arrays], long: Sizes, tokens: int
    ) -> tuple[list[Arrays], list[Arrays]]:
        """For a decoder, whose errors show only in the mean over many tokens.

        Calibration gets about `tokens` more. Steering starts with one text, and then has `long`.
        """

        def drawn(purpose: Purpose, **sizes: int) -> list[Arrays]:
            return list(self._one(purpose, {**self._natural, **long, **sizes}, calibration, 0))

        length = min(long["sequence"], _CALIBRATING_LENGTH)
        texts = drawn(Purpose.CALIBRATING, batch=max(1, tokens // length), sequence=length)
        parts = [
            {name: array[start : start + _TEXTS_AT_ONCE] for name, array in inputs.items()}
            for inputs in texts
            for start in range(0, len(inputs["input_ids"]), _TEXTS_AT_ONCE)
        ]
        whole = drawn(Purpose.STEERING, batch=1) + drawn(Purpose.STEERING)
        return calibration[:_FEW] + parts, whole + steering[:_FEW]

    def _drawn(
        self, purpose: Purpose, sizes: Iterable[Sizes], given: list[Arrays], seconds: float
    ) -> list[Arrays]:
        found: list[Arrays] = []
        for each in sizes:
            if self._effort(each) <= seconds or len(found) < _FEWEST_DRAWN:
                for inputs in self._one(purpose, each, given, len(found)):
                    found.append(inputs)
                    seconds -= self._effort(each)
        return found

    def _one(
        self, purpose: Purpose, sizes: Sizes, given: list[Arrays], index: int
    ) -> Iterator[Arrays]:
        """Nothing if the original cannot make one, and the user's samples are enough."""
        original, seed = self._original, next(self._seeds)
        shapes = shapes_at(sizes, self._trials.ports, original.natural_shapes)
        noise = (index * _GOLDEN + (0.5 if purpose == Purpose.CALIBRATING else 0.995)) % 1
        with contextlib.suppress(ValueError, IndexError):  # as a tokenizer does at too few tokens
            inputs = original.draw_for(purpose, sizes, shapes, seed, noise)
            if inputs is not None and self.sizes_of(inputs) == sizes:
                yield inputs
                return
        few = len(given) < _ENOUGH_GIVEN
        sample = given[seed % len(given)]
        inputs = varying.resized(sample, shapes)
        # Noise cancels in a convolution where a picture adds up, so it hides the true ranges.
        if (noisy := varying.noise_in(sample)) and (index % 2 or not few):
            original.notes.append(_NOISE)
            yield varying.with_pictures(inputs, noisy, seed)
        elif few or sizes not in map(self.sizes_of, given):
            yield varying.rolled(inputs, seed) if few else inputs


def _has_values(inputs: Arrays) -> bool:
    """A decoder's past may be empty."""
    return all(array.size for name, array in inputs.items() if not name.startswith(PAST))


def _distinct(sizes: Iterable[Sizes]) -> list[Sizes]:
    return list({tuple(sorted(each.items())): each for each in sizes}.values())
