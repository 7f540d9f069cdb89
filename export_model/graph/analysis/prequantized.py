"""A checkpoint's quantized matrices, and finding their integers again among a graph's weights.

The graph has the dequantized values. Passes may transpose, join or split them, so they are found by
those values, one output channel at a time, and no pass has to carry the integers along.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_VALUES_AT_ONCE = 1 << 18
_MOST_EQUAL_ROWS = 64
"""Of the rows that equal one of the graph's, as rows of zeros do, only this many are followed."""


class QuantizedRows(NamedTuple):
    """Some output channels of a matrix. A weight is `(value - zero point) * scale`."""

    values: np.ndarray
    """[outputs, inputs]. Integers are unsigned."""
    scales: np.ndarray
    """[outputs, groups], in fp32."""
    zero_points: np.ndarray
    """[outputs, groups]."""
    groups: np.ndarray
    """The group of each input channel."""

    def dequantized(self) -> np.ndarray:
        weights, count = self.values.astype(np.float32, order="C"), self.scales.shape[1]
        size, rest = divmod(len(self.groups), count)
        if not rest and np.array_equal(self.groups, np.arange(len(self.groups)) // size):
            grouped = weights.reshape(len(weights), count, size)
            grouped -= self.zero_points.astype(np.float32)[:, :, None]
            grouped *= self.scales[:, :, None]
        else:
            weights -= np.take(self.zero_points, self.groups, 1)
            weights *= np.take(self.scales, self.groups, 1)
        return weights


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """A matrix that is unpacked from its file whenever it is read."""

    outputs: int
    groups: np.ndarray
    """The group of each input channel."""
    bits: int
    read: Callable[[slice], QuantizedRows]


class FoundRows(NamedTuple):
    """Where a graph's matrix is in the checkpoint: runs of rows, which all have the same groups."""

    runs: list[tuple[QuantizedMatrix, slice]]

    @property
    def groups(self) -> np.ndarray:
        return self.runs[0][0].groups

    def read(self) -> QuantizedRows:
        parts = [matrix.read(rows)[:3] for matrix, rows in self.runs]
        values, scales, zero_points = map(np.concatenate, zip(*parts, strict=True))
        return QuantizedRows(values, scales, zero_points, self.groups)


class PrequantizedWeights:
    """The matrices of a checkpoint that have integers of at most 4 bits."""

    def __init__(self, matrices: Sequence[QuantizedMatrix] = ()) -> None:
        self.matrices = [matrix for matrix in matrices if matrix.bits <= 4]
        self._indices: dict[int, _RowIndex] = {}

    def find(self, matrix: np.ndarray) -> FoundRows | None:
        """Look for all the rows of [outputs, inputs]. Only the very same values match."""
        width = matrix.shape[1]
        if width not in self._indices:
            self._indices[width] = _RowIndex([x for x in self.matrices if len(x.groups) == width])
        index = self._indices[width]
        if index.longest_run(_row_hashes(matrix[:1])) is None:
            return None
        hashes = np.concatenate([_row_hashes(matrix[rows]) for rows in _chunks(*matrix.shape)])
        runs: list[tuple[QuantizedMatrix, slice]] = []
        while len(hashes):
            run = index.longest_run(hashes)
            if run is None or (runs and not np.array_equal(run[0].groups, runs[0][0].groups)):
                return None
            runs.append(run)
            hashes = hashes[run[1].stop - run[1].start :]
        return FoundRows(runs)

    def count_covered(self, found: Iterable[FoundRows]) -> int:
        """Count the matrices of which every row equals one of these."""
        runs = [run for rows in found for run in rows.runs]
        return sum(index.count_covered(runs) for index in self._indices.values())


class _RowIndex:
    """The hashes of the rows of matrices of one width."""

    def __init__(self, matrices: Sequence[QuantizedMatrix]) -> None:
        self._matrices = matrices
        hashes = [
            _row_hashes(matrix.read(rows).dequantized())
            for matrix in matrices
            for rows in _chunks(matrix.outputs, len(matrix.groups))
        ]
        self._hashes = np.concatenate([np.zeros(0, np.uint64), *hashes])
        self._order = np.argsort(self._hashes, kind="stable")
        self._sorted = self._hashes[self._order]
        self._starts = np.cumsum([0, *(matrix.outputs for matrix in matrices)])

    def count_covered(self, runs: Iterable[tuple[QuantizedMatrix, slice]]) -> int:
        starts, is_used = (
            dict(zip(self._matrices, self._starts, strict=False)),
            np.zeros(len(self._hashes), bool),
        )
        for matrix, rows in runs:
            if matrix in starts:
                is_used[starts[matrix] :][rows] = True
        is_covered = np.isin(self._hashes, self._hashes[is_used])
        return sum(bool(is_covered[start:][: x.outputs].all()) for x, start in starts.items())

    def longest_run(self, hashes: np.ndarray) -> tuple[QuantizedMatrix, slice] | None:
        """Find the most rows of one matrix with which `hashes` starts."""
        first, end = (np.searchsorted(self._sorted, hashes[0], side) for side in ("left", "right"))
        runs = []
        for at in self._order[first:end][:_MOST_EQUAL_ROWS].tolist():
            index = int(np.searchsorted(self._starts, at, "right")) - 1
            own = self._hashes[at : self._starts[index + 1]][: len(hashes)]
            length = int(np.argmin(np.append(own == hashes[: len(own)], False)))
            start = at - int(self._starts[index])
            runs.append((self._matrices[index], slice(start, start + length)))
        return max(runs, key=lambda run: run[1].stop - run[1].start, default=None)


def _chunks(outputs: int, inputs: int) -> list[slice]:
    step = max(1, _VALUES_AT_ONCE // inputs)
    return [slice(start, min(start + step, outputs)) for start in range(0, outputs, step)]


def _row_hashes(rows: np.ndarray) -> np.ndarray:
    bits = (np.ascontiguousarray(rows, np.float32) + np.float32(0)).view(np.uint32)  # -0 is 0
    return np.asarray(bits.astype(np.uint64) @ _multipliers(rows.shape[1]))


@functools.cache
def _multipliers(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1 << 64, size=count, dtype=np.uint64) | np.uint64(1)
