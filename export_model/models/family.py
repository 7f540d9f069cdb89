"""What a family declares about its inputs, and how that becomes a `Spec`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from export_model import samples
from export_model.errors import InputError, unknown
from export_model.exporters.spec import OnDemand, Spec, Tensors
from export_model.exporters.tracing import as_tensors
from export_model.kinds import Request
from export_model.models.checkpoint import Checkpoint, config_text
from export_model.report import Port
from export_model.samples import Arrays, Sample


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


BATCH = Axis(natural=1, traced=2, other=3)


@dataclass
class Draw:
    """The circumstances of one sample."""

    sizes: Mapping[str, int]
    rng: np.random.Generator
    noise: float
    """How much of a diffusion sample is noise: 1 at the first step, 0 at the last."""
    held_out: bool
    """Whether the sample is for validation, and so must differ from those for calibration."""

    def shape(self, *dims: int | str) -> tuple[int, ...]:
        return tuple(self.sizes[dim] if isinstance(dim, str) else dim for dim in dims)

    def normal(self, *dims: int | str) -> np.ndarray:
        return self.rng.standard_normal(self.shape(*dims), dtype=np.float32)


@dataclass
class Family:
    checkpoint: Checkpoint
    module: OnDemand[Any]
    call: Callable[[Any, Tensors], Tensors]
    axes: dict[str, Axis]
    input_axes: dict[str, dict[int, str]]
    """For each input, which of `axes` is where."""
    draw: Callable[[Draw], Arrays]
    output_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def specify(self, request: Request) -> Spec:
        fixed = self._fixed_sizes(request)

        def sample(which: str, noise: float, seed: int, held_out: bool = True) -> Sample:
            sizes = {name: getattr(axis, which) for name, axis in self.axes.items()} | fixed
            inputs = self.draw(Draw(sizes, np.random.default_rng(seed), noise, held_out))
            facts = [f"{name}={size}" for name, size in sizes.items()]
            facts += [f"timestep={inputs['timestep'].flat[0]:g}"] if "timestep" in inputs else []
            return Sample(" ".join(facts), inputs)

        checks = [sample("natural", 0.98, 1), sample("traced", 0.5, 2), sample("other", 0.02, 3)]
        draws = [("natural", 1.0), ("other", 0.7), ("traced", 0.3), ("natural", 0.0)]
        calibration = [sample(*draw, seed, held_out=False) for seed, draw in enumerate(draws, 4)]
        example = checks[1].inputs
        dynamic = {
            name: {
                index: axis
                for index, axis in self.input_axes.get(name, {}).items()
                if axis.partition(" ")[0] not in fixed
            }
            for name in example
        }
        ports = [
            Port(name, x.dtype.name, [dynamic[name].get(i, size) for i, size in enumerate(x.shape)])
            for name, x in example.items()
        ]
        own = samples.gather(request.samples, ports)
        config = config_text(self.module.get())
        self.checkpoint.refuse_missing_weights(
            lambda: self.call(self.module.get(), as_tensors(example))
        )
        return Spec(
            name=self.checkpoint.repository.name,
            kind=request.kind,
            module=self.module,
            call=self.call,
            example=example,
            dynamic=dynamic,
            natural_shapes={name: x.shape for name, x in checks[0].inputs.items()},
            samples=own + checks,
            calibration=own + calibration,
            output_axes=self.output_axes,
            multiples={
                name: axis.multiple for name, axis in self.axes.items() if axis.multiple > 1
            },
            files={"config.json": config},
            notes=self.notes,
            architecture=config,
        )

    def _fixed_sizes(self, request: Request) -> dict[str, int]:
        for name, size in request.shape.items():
            if name not in self.axes:
                raise unknown("axis", name, self.axes)
            axis = self.axes[name]
            if size % axis.multiple:
                nearest = max(1, round(size / axis.multiple)) * axis.multiple
                raise InputError(
                    f"This model's {name} must be a multiple of {axis.multiple}, and {size} is not.",
                    f"Try --shape {name}={nearest}.",
                )
            if axis.limit is not None and size > axis.limit:
                raise InputError(
                    f"This model's {name} is at most {axis.limit}, and --shape asks for {size}.",
                    f"Try --shape {name}={axis.limit}.",
                )
        rigid = {
            n: a.natural for n, a in self.axes.items() if request.static or a.traced == a.other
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
