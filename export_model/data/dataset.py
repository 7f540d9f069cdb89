"""The samples of one export."""

from __future__ import annotations

from dataclasses import dataclass, field

from export_model.data.generator import SampleGenerator
from export_model.shapes.arrays import Sample


@dataclass
class Dataset:
    """The test and calibration splits. For quantization, `SearchSampler` adds a tuning split."""

    test: list[Sample]
    """What the export is validated on. One that is also in another split is not `held_out`."""
    calibration: list[Sample]
    typical_shapes: dict[str, tuple[int, ...]]
    """The input shapes at which the model is mostly used."""
    generator: SampleGenerator | None = None
    """Makes further samples. Without one, they are variations of those here."""
    knows_inputs: bool = False
    """Whether the samples come from code that knows what each input means."""
    peaks: dict[str, float] = field(default_factory=dict)
    """The largest magnitude that the model's own preprocessing gives an input, where known."""
