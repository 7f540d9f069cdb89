"""The parts of a report that describe the graph."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Port:
    """An input or output of the graph."""

    name: str
    dtype: str
    """numpy's name for it. A type that is not a tensor has one such as "seq(float32)"."""
    shape: list[int | str | None] | None

    @property
    def signature(self) -> str:
        """The type and shape as text, such as float32[batch, 3]."""
        if self.shape is None:
            return self.dtype if self.dtype.endswith(")") else f"{self.dtype} of any shape"
        sizes = ("?" if dim is None else str(dim) for dim in self.shape)
        return f"{self.dtype}[{', '.join(sizes)}]"


@dataclass
class Stats:
    """The size of a graph. `uncounted` lists the ops whose multiply-accumulates are unknown."""

    nodes: int
    transposes: int
    weight_bytes: int
    ops: dict[str, int]
    macs: dict[str, int] = field(default_factory=dict)
    uncounted: list[str] = field(default_factory=list)


@dataclass
class Decision:
    """Whether a pass rewrote one layer: into which `form`, or for what `reason` not."""

    subject: str
    module: str
    applied: bool
    form: str
    reason: str


@dataclass
class Fallback:
    """A node that a provider is predicted to leave on the CPU."""

    node: str
    op: str
    reason: str
    shape_arithmetic: bool = False


@dataclass
class Fit:
    """A prediction, from the provider's published rules, of what it will leave on the CPU."""

    provider: str
    partitions: int
    fallbacks: list[Fallback]
