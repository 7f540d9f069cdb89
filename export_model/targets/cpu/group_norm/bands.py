"""Working through a large channels-last tensor a few rows at a time, so as to stay in cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder

ROWS = 8
"""The rows of one band. A height that they do not divide is taken one row at a time."""
SMALLEST = 4 << 20
"""The number of elements from which bands pay."""

Step = Callable[..., Sequence[ir.Value]]
"""Takes a builder and tensors whose last two axes are width and channels, and treats rows alike."""


class Bands:
    """For tensors with the batch and the height of `like`: [batch, height, width, channels]."""

    def __init__(self, b: Builder, like: ir.Value) -> None:
        self._batch, self._height = (b.vector(b.size(like, axis)) for axis in range(2))
        rows = b.Where(b.Equal(b.Mod(self._height, ROWS), 0), b.vector(ROWS), b.vector(1))
        self._each = b.Div(self._height, rows)
        self._count = b.Mul(self._batch, self._each)
        # Scan needs a band to work on, so an empty batch becomes one band of no rows.
        self._scanned, self._rows = b.Max(self._count, 1), b.Mul(rows, b.Min(self._count, 1))
        self._leading = (q.dims(like) or [])[:2]

    def run(
        self, b: Builder, step: Step, tensors: Sequence[ir.Value], factors: Sequence[ir.Value] = ()
    ) -> list[ir.Value]:
        """`step` on each band of the tensors, and then the factors: [batch, 1, 1, channels]."""
        split = [self._split(b, each) for each in tensors]
        results = b.scan(step, *split, *(self._repeated(b, each) for each in factors))
        return [self._joined(b, each) for each in results]

    def _split(self, b: Builder, x: ir.Value) -> ir.Value:
        shape = b.vector(self._scanned, self._rows, b.size(x, 2), b.size(x, 3))
        bands = b.Reshape(x, shape, allowzero=1)
        bands.shape = ir.Shape([None, None, *(q.dims(x) or [])[2:]])
        return bands

    def _repeated(self, b: Builder, factor: ir.Value) -> ir.Value:
        each = b.Expand(factor, b.vector(self._batch, self._each, 1, 1))
        each = b.Reshape(each, b.vector(-1, b.size(factor, 3)))
        return b.Pad(each, b.vector(0, 0, b.Sub(self._scanned, self._count), 0))

    def _joined(self, b: Builder, bands: ir.Value) -> ir.Value:
        shape = b.Concat(self._batch, self._height, b.Shape(bands, start=2), axis=0)
        whole = b.Reshape(bands, shape, allowzero=1)
        whole.shape = ir.Shape([*self._leading, *(q.dims(bands) or [None] * 4)[2:]])
        return whole
