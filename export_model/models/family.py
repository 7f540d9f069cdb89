"""What a family declares about its inputs, and how that becomes a `CaptureSpec`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from export_model.data import synthetic
from export_model.data.corpus import Corpus, Split, extract_corpus
from export_model.data.dataset import Dataset
from export_model.data.generator import ImageChatSource, SampleGenerator, Tokenizer
from export_model.data.synthetic import SampleContext
from export_model.errors import unknown
from export_model.exporters.spec import CaptureSpec, LazyModule, Tensors
from export_model.exporters.state.preserving import preserved
from export_model.inference.tensors import as_tensors
from export_model.kinds import Request
from export_model.models.checkpoint import Checkpoint, config_text
from export_model.report import Port
from export_model.report.notes import add_note
from export_model.shapes import input_checks, limits
from export_model.shapes.arrays import Arrays
from export_model.shapes.axes import format_sizes
from export_model.shapes.expressions import Sizes

ModelCall = Callable[[Any, Tensors], Tensors]
"""Runs a model on named inputs, and names its outputs."""


@dataclass(frozen=True)
class Axis:
    """An input axis: three sizes to run it at, and the rule that every size must meet."""

    natural: int
    """The typical size, at which the model is mostly used."""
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
    """How to export one kind of model: how to call it, its axes, and how to draw a sample."""

    checkpoint: Checkpoint
    module: LazyModule
    call: ModelCall
    axes: dict[str, Axis]
    input_axes: dict[str, dict[int, str]]
    """For each input, the name of the axis at each index, or an expression such as "height * 8"."""
    draw: Callable[[SampleContext], Arrays]
    output_axes: dict[str, dict[int, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    """Guards on the axes' sizes, in addition to each axis's own limit."""
    test_sizes: list[Sizes] = field(default_factory=list)
    """Sizes that must be validated, in place of the three that each axis names.

    The last is the most costly, and is left out of calibration.
    """
    peaks: dict[str, float] = field(default_factory=dict)
    """As in `Dataset`."""
    max_saved_samples: int | None = None
    """How many samples the export keeps even if they are large. By default, all."""
    variant: str = ""
    """Distinguishes this graph, in the cache, from another of the same module and inputs."""
    corpus_for: Callable[[Split, Corpus, int], Corpus] = synthetic.corpus_for
    """Chooses the texts and images that the samples for quantization are drawn from."""
    tokenizer: Tokenizer | None = None
    """A decoder-only model's, with which it is given each subset of the built-in texts."""
    image_chats: ImageChatSource | None = None

    def specify(self, request: Request) -> CaptureSpec:
        """Combine this declaration with what the user asked for."""
        if request.in_pipeline:
            self._take_typical_sizes(request.samples[0])
        fixed = self._fixed_sizes(request)
        user_inputs, corpus = extract_corpus(request.samples)
        typical, traced, other = (
            {name: getattr(axis, which) for name, axis in self.axes.items()} | fixed
            for which in ("natural", "traced", "other")
        )
        generator = SampleGenerator(
            self.draw, _label, typical, corpus, self.corpus_for, self.tokenizer, self.image_chats
        )
        dataset, example = self._synthetic_dataset(generator, traced, other)
        dynamic = self._dynamic_axes(example, fixed)
        ports = [
            Port(name, x.dtype.name, [dynamic[name].get(i, size) for i, size in enumerate(x.shape)])
            for name, x in example.items()
        ]
        rules = {name: axis.rule for name, axis in self.axes.items()}
        user_samples = input_checks.load_samples(user_inputs, ports, rules)
        if corpus:
            generator.require_corpus_used(request.kind)
            dataset.test += generator.corpus_samples(Split.TEST)
            dataset.calibration += generator.corpus_samples(Split.CALIBRATION)
        if request.in_pipeline:  # a real run has given the samples at the typical size
            dataset.test, dataset.calibration = dataset.test[1:], dataset.calibration[1:-1]
        if self.max_saved_samples is not None:
            for sample in dataset.test[self.max_saved_samples :]:
                sample.always_saved = False
        user_calibration = input_checks.load_samples(request.calibration, ports)
        dataset.test[:0] = user_samples
        dataset.calibration[:0] = user_calibration or input_checks.calibration_split(user_samples)
        config = config_text(self.module.get())
        with preserved(self.module.get()):
            self.checkpoint.refuse_missing_weights(
                lambda: self.call(self.module.get(), as_tensors(example))
            )
        self.checkpoint.add_load_notes()
        add_note(*self.notes)
        if corpus:
            add_note(corpus.note)
        # An output is left out if the checkpoint lacks its weights.
        architecture = " ".join([config, self.variant, *self.checkpoint.missing])
        return CaptureSpec(
            name=self.checkpoint.name,
            kind=request.kind,
            module=self.module,
            call=self.call,
            example=example,
            dynamic=dynamic,
            dataset=dataset,
            output_axes=self.output_axes,
            axis_rules=rules,
            provenance=self.checkpoint.source(),
            sha256=self.checkpoint.sha256,
            files={"config.json": config},
            # A checkpoint's own code may change under the same name.
            architecture=None if self.checkpoint.has_remote_code else architecture,
            quantized_matrices=self.checkpoint.quantized_matrices,
            conditions=self.conditions,
            ports=ports,
        )

    def _synthetic_dataset(
        self, generator: SampleGenerator, traced: Sizes, other: Sizes
    ) -> tuple[Dataset, Arrays]:
        """Return samples across the sizes and noise levels, and the inputs to trace on."""
        typical = generator.typical_sizes
        test_points = [(typical, 0.98), (traced, 0.5), (other, 0.02)]
        test = [generator.sample(*point, seed) for seed, point in enumerate(test_points, 1)]
        example, typical_shapes = test[1].inputs, {k: x.shape for k, x in test[0].inputs.items()}
        if self.test_sizes:
            test = [generator.test_sample(x, seed) for seed, x in enumerate(self.test_sizes, 10)]
        points = dict(enumerate([(typical, 1.0), (other, 0.7), (traced, 0.3), (typical, 0.0)], 4))
        points |= {seed: (sizes, 0.5) for seed, sizes in enumerate(self.test_sizes[:-1], 20)}
        calibration = [generator.sample(*at, seed, held_out=False) for seed, at in points.items()]
        dataset = Dataset(
            test, calibration, typical_shapes, generator, knows_inputs=True, peaks=self.peaks
        )
        return dataset, example

    def _dynamic_axes(self, example: Arrays, fixed: Sizes) -> dict[str, dict[int, str]]:
        return {
            name: {
                index: axis
                for index, axis in self.input_axes.get(name, {}).items()
                if not fixed.keys() >= set(re.findall("[a-z_]+", axis))
            }
            for name in example
        }

    def _take_typical_sizes(self, sample: Arrays) -> None:
        for name, array in sample.items():
            for index, label in self.input_axes.get(name, {}).items():
                if label in self.axes:
                    self.axes[label] = replace(self.axes[label], natural=array.shape[index])

    def _fixed_sizes(self, request: Request) -> dict[str, int]:
        limits.check_axis_sizes(request.shape)
        for name, size in request.shape.items():
            if name not in self.axes:
                raise unknown("axis", name, self.axes)
            input_checks.check_size(name, size, self.axes[name].rule, f"--shape asks for {size}")
        fixed = {
            name: axis.natural
            for name, axis in self.axes.items()
            if request.static or name in request.frozen or axis.traced == axis.other
        }
        return fixed | dict(request.shape)


def _label(sizes: Sizes, inputs: Arrays) -> str:
    step = f" timestep={inputs['timestep'].flat[0]:g}" if "timestep" in inputs else ""
    return format_sizes(sizes) + step


def image_axes(size: int | Sequence[int], factor: int, multiple: int = 1) -> dict[str, Axis]:
    """Return the height and width axes of a model that downsamples its input `factor` times.

    Where any size is allowed, the traced one is not divisible by `factor`: diffusers chooses in
    Python between a general upsampling path and one that holds for divisible sizes only.
    """
    height, width = size if isinstance(size, Sequence) else (size, size)
    odd = int(multiple == 1)
    return {
        "height": Axis(height, 2 * factor + odd, 3 * factor, multiple),
        "width": Axis(width, 4 * factor - odd, 2 * factor + 2 * odd, multiple),
    }
