"""Estimating how long a graph takes to run, so that a search can budget its samples."""

from __future__ import annotations

from collections.abc import Sequence

from export_model.graph.analysis.workload import Workload
from export_model.report import Port, Stats
from export_model.shapes.arrays import Arrays
from export_model.shapes.axes import Shapes, sizes_of
from export_model.shapes.expressions import Sizes


class RunCost:
    """The time of an unoptimized fp32 run on two cores.

    It is a formula and not a measurement, so a search makes the same choices on every machine.
    """

    def __init__(
        self, ports: Sequence[Port], workload: Workload, stats: Stats, natural_shapes: Shapes
    ) -> None:
        self.ports, self._workload, self._stats = ports, workload, stats
        self.natural_sizes = sizes_of(natural_shapes, ports)

    def sizes_of(self, inputs: Arrays) -> Sizes:
        return sizes_of({name: array.shape for name, array in inputs.items()}, self.ports)

    def seconds(self, inputs: Arrays) -> float:
        return self.seconds_at(self.sizes_of(inputs))

    def seconds_at(self, sizes: Sizes) -> float:
        stats, values = self._stats, self._workload.values(sizes)
        macs = stats.macs["total"] * values / max(self._workload.values(self.natural_sizes), 1)
        return macs / 50e9 + values / 2e9 + stats.weight_bytes / 5e9 + stats.nodes / 5e4 + 0.01
