"""The parts of a report that say which inputs an export supports."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class ValueRange:
    """The values that one input may hold. The defaults allow any."""

    minimum: float | None = None
    maximum: float | None = None
    min_rms: float | None = None
    max_rms: float | None = None
    """Both limit the RMS of each item along the first axis that is not all zeros."""
    max_offset: float | None = None
    """Some value must be within this distance of 0: a larger offset rounds differences away."""
    constant: bool = True
    """Whether all elements may have the same nonzero value."""
    zeros: bool = True
    """Whether an item along the first axis may be all zeros."""
    integers: bool = True
    """Whether an integer array may be cast to it. False if the model treats the two differently."""
    nan: bool = True
    infinity: bool = True


@dataclass
class Domain:
    """The supported inputs: guards on shapes, beyond `Report.axis_rules`, and ranges of values."""

    conditions: list[str] = field(default_factory=list)
    """Guards, as expressions in the axes' names, such as "height % 2 == 0"."""
    remote_conditions: list[str] = field(default_factory=list)
    """Guards that are enforced too, but that no practical size was found to violate."""
    tried: dict[str, list[int]] = field(default_factory=dict)
    """For each axis, the sizes that validation ran."""
    untried: list[str] = field(default_factory=list)
    """Sizes and values that validation had to skip, each with the reason."""
    values: dict[str, ValueRange] = field(default_factory=dict)
    """A range for each input where some values made the export differ from the source model."""
    probes: list[str] = field(default_factory=list)
    """The variations of a sample's values on which the two matched."""
