"""What a family declares about its inputs, and how that becomes a `CaptureSpec`."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from export_model.errors import unknown
from export_model.exporters.spec import CaptureSpec, OnDemand, Tensors
from export_model.exporters.state import preserved
from export_model.exporters.tensors import as_tensors
from export_model.kinds import Request
from export_model.models.checkpoint import Checkpoint, config_text
from export_model.report import Port
from export_model.samples import conforming, limits, realistic
from export_model.samples.arrays import Arrays, Sample
from export_model.samples.axes import described
from export_model.samples.expressions import Sizes
from export_model.samples.material import MOST_SAMPLES, NONE, Material, Purpose, separate
from export_model.samples.realistic import Draw


@dataclass(frozen=True)
class Axis:
    natural: int
    """The size that the model is mostly used at."""
    traced: int
    """The size to trace at: above 1, and on the most general path through the model's code."""
    other: int
    """A third size to validate at."""
    multiple: int = 1
    limit: int | None = None

    @property
    def rule(self) -> dict[str, int]:
        return {"multiple": self.multiple} | ({"limit": self.limit} if self.limit else {})


BATCH = Axis(natural=1, traced=2, other=3)


@dataclass
class Family:
    checkpoint: Checkpoint
    module: OnDemand
    call: Callable[[Any, Tensors], Tensors]
    axes: dict[str, Axis]
    input_axes: dict[str, dict[int, str]]
    """For each input, which of `axes` is where, or an expression in one such as "height * 8"."""
    draw: Callable[[Draw], Arrays]
    output_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    """On the axes' sizes, beyond each one's own limit."""
    first_checks: list[Sizes] = field(default_factory=list)
    """Sizes that must be validated, in place of the three that each axis names."""
    saved_checks: int | None = None
    """How many samples the export keeps even if they are large. By default, all."""
    variant: str = ""
    """What tells this graph from another of the same module and inputs."""
    material_for: Callable[[Purpose, Material, int], Material] = realistic.material_for
    """What a search's samples are drawn from."""

    def specify(self, request: Request) -> CaptureSpec:
        if request.in_pipeline:
            self._take_natural_sizes(request.samples[0])
        fixed = self._fixed_sizes(request)
        given, material = separate(request.samples)

        def sizes_for(which: str) -> dict[str, int]:
            return {name: getattr(axis, which) for name, axis in self.axes.items()} | fixed

        def sample(which: str, noise: float, seed: int, held_out: bool = True) -> Sample:
            return self._sample(sizes_for(which), noise, seed, held_out)

        def draw(sizes: Sizes, seed: int) -> Sample:
            noise = float(np.random.default_rng(seed).uniform())
            sizes = {**sizes_for("natural"), **sizes}
            return self._sample(sizes, noise, seed, True, material.share(Purpose.JUDGING))

        def draw_for(purpose: Purpose, sizes: Sizes, seed: int, noise: float) -> Arrays:
            pool, rng = self.material_for(purpose, material, seed), np.random.default_rng(seed)
            sizes = {**sizes_for("natural"), **sizes}
            return self.draw(Draw(sizes, rng, noise, False, pool, purpose == Purpose.CALIBRATING))

        checks = [sample("natural", 0.98, 1), sample("traced", 0.5, 2), sample("other", 0.02, 3)]
        example, natural = checks[1].inputs, checks[0].inputs
        if self.first_checks:
            checks = [draw(sizes, seed) for seed, sizes in enumerate(self.first_checks, 10)]
        draws = [("natural", 1.0), ("other", 0.7), ("traced", 0.3), ("natural", 0.0)]
        calibration = [sample(*draw, seed, held_out=False) for seed, draw in enumerate(draws, 4)]
        calibration += [
            self._sample(sizes_for("natural") | dict(sizes), 0.5, seed, held_out=False)
            for seed, sizes in enumerate(self.first_checks, 20)
        ]
        dynamic = {
            name: {
                index: axis
                for index, axis in self.input_axes.get(name, {}).items()
                if not fixed.keys() >= set(re.findall("[a-z_]+", axis))
            }
            for name in example
        }
        ports = [
            Port(name, x.dtype.name, [dynamic[name].get(i, size) for i, size in enumerate(x.shape)])
            for name, x in example.items()
        ]
        rules = {name: axis.rule for name, axis in self.axes.items()}
        own = conforming.gather(given, ports, rules)
        if material:
            sizes = sizes_for("natural")
            realistic.refuse_unused(
                material, lambda each: self._sample(sizes, 0, 0, True, each).inputs, request.kind
            )
            checks += self._samples_of(material, Purpose.JUDGING, sizes)
            calibration += self._samples_of(material, Purpose.CALIBRATING, sizes)
        if request.in_pipeline:  # a real run has given the samples at the natural size
            checks, calibration = checks[1:], calibration[1:-1]
        for extra in [] if self.saved_checks is None else checks[self.saved_checks :]:
            extra.always_saved = False
        config = config_text(self.module.get())
        with preserved(self.module.get()):
            self.checkpoint.refuse_missing_weights(
                lambda: self.call(self.module.get(), as_tensors(example))
            )
        return CaptureSpec(
            name=self.checkpoint.repository.name,
            kind=request.kind,
            module=self.module,
            call=self.call,
            example=example,
            dynamic=dynamic,
            natural_shapes={name: x.shape for name, x in natural.items()},
            samples=own + checks,
            calibration=(
                conforming.gather(request.calibration, ports) or conforming.for_calibration(own)
            )
            + calibration,
            output_axes=self.output_axes,
            axis_rules=rules,
            draw=draw,
            draw_for=draw_for,
            source=self.checkpoint.source(),
            files={"config.json": config},
            notes=self.checkpoint.notes + self.notes + ([material.note] if material else []),
            # An output is left out if the checkpoint lacks its weights.
            architecture=" ".join([config, self.variant, *self.checkpoint.missing]),
            conditions=self.conditions,
            ports=ports,
        )

    def _samples_of(self, material: Material, purpose: Purpose, sizes: Sizes) -> list[Sample]:
        parts, found = material.share(purpose).split(MOST_SAMPLES), []
        for index, part in enumerate(parts):
            noise, held_out = index / len(parts), purpose == Purpose.JUDGING
            found.append(self._sample(sizes, noise, 100 * (1 + purpose) + index, held_out, part))
            found[-1].label += f", from your inputs ({index + 1})"
        return found

    def _sample(
        self, sizes: Sizes, noise: float, seed: int, held_out: bool, material: Material = NONE
    ) -> Sample:
        inputs = self.draw(Draw(sizes, np.random.default_rng(seed), noise, held_out, material))
        step = f" timestep={inputs['timestep'].flat[0]:g}" if "timestep" in inputs else ""
        return Sample(described(sizes) + step, inputs, held_out)

    def _take_natural_sizes(self, sample: Arrays) -> None:
        for name, array in sample.items():
            for index, label in self.input_axes.get(name, {}).items():
                if label in self.axes:
                    self.axes[label] = replace(self.axes[label], natural=array.shape[index])

    def _fixed_sizes(self, request: Request) -> dict[str, int]:
        limits.check_axes(request.shape)
        for name, size in request.shape.items():
            if name not in self.axes:
                raise unknown("axis", name, self.axes)
            conforming.check_size(name, size, self.axes[name].rule, f"--shape asks for {size}")
        rigid = {
            n: a.natural
            for n, a in self.axes.items()
            if request.static or n in request.frozen or a.traced == a.other
        }
        return rigid | dict(request.shape)


def image_axes(size: Any, factor: int, multiple: int = 1) -> dict[str, Axis]:
    """Height and width of a model that shrinks its input `factor` times.

    Where any size is allowed, the traced one is not divisible by `factor`: diffusers chooses in
    Python between a general upsampling path and one that holds for divisible sizes only.
    """
    height, width = size if isinstance(size, list | tuple) else (size, size)
    odd = int(multiple == 1)
    return {
        "height": Axis(height, 2 * factor + odd, 3 * factor, multiple),
        "width": Axis(width, 4 * factor - odd, 2 * factor + 2 * odd, multiple),
    }
