"""A 3x3 convolution by a fast algorithm, in standard ops, on channels-last data.

    Gather the tiles -> input transform (2 MatMuls) -> one batched MatMul with the weights
                     -> output transform (2 MatMuls) -> Gather the pixels

The Gathers copy whole rows of channels. Their indices come from the input's shape, and take care of
the batch, the padding and sizes that are no multiple of the tile.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.targets.cpu.conv.cost_model import BAND_TILES, ConvAlgorithm
from export_model.targets.cpu.conv.winograd import Transform


def _ceil_div(b: Builder, count: ir.Value, by: ir.Value | int) -> ir.Value:
    return b.Div(b.Add(b.Sub(count, 1), by), by)


class _Tiling:
    """Where each tile's inputs are, and where each output pixel ends up."""

    def __init__(
        self,
        b: Builder,
        source: ir.Value,
        result_size: Sequence[ir.Value],
        algorithm: ConvAlgorithm,
    ) -> None:
        assert algorithm.transform is not None
        self._b, self._transform = b, algorithm.transform
        self._batch, self._height, self._width = (
            b.vector(b.size(source, axis)) for axis in (0, 2, 3)
        )
        self._result_size = result_size
        self._down, self._across = (_ceil_div(b, n, self._transform.tile) for n in result_size)
        self._count = b.Mul(self._batch, b.Mul(self._down, self._across))
        # Scan needs a tile to work on, even in an empty batch.
        scanned = b.Max(self._count, 1) if algorithm.banded else self._count
        self._bands = _ceil_div(b, scanned, BAND_TILES) if algorithm.banded else b.vector(1)
        self._per_band = _ceil_div(b, scanned, self._bands)
        self._banded = algorithm.banded

    def inputs(self, top: int, left: int) -> ir.Value:
        """[bands, span, span, tiles]. Padding is the row after the last pixel."""
        b = self._b
        tile = b.Min(b.arange(b.Mul(self._bands, self._per_band)), b.Sub(self._count, 1))
        tile = b.Max(tile, 0) if self._banded else tile
        tile = b.Reshape(tile, b.vector(self._bands, 1, 1, self._per_band))
        tile_row = b.Div(tile, self._across)
        offsets = np.arange(self._transform.input_matrix.shape[1])
        y = b.Add(
            b.Mul(b.Mod(tile_row, self._down), self._transform.step), offsets[:, None, None] - top
        )
        x = b.Add(b.Mul(b.Mod(tile, self._across), self._transform.step), offsets[:, None] - left)
        padding = b.Mul(self._batch, b.Mul(self._height, self._width))
        row = b.Mul(b.Add(b.Mul(b.Div(tile_row, self._down), self._height), y), self._width)
        row = b.Where(b.And(b.GreaterOrEqual(y, 0), b.Less(y, self._height)), row, padding)
        column = b.Where(b.And(b.GreaterOrEqual(x, 0), b.Less(x, self._width)), x, padding)
        return b.Min(b.Add(row, column), padding)

    def outputs(self) -> ir.Value:
        """[batch, height, width], into results laid out as [bands, results, results, tiles]."""
        b, results = self._b, len(self._transform.output_matrix)
        (tile_y, within_y), (tile_x, within_x) = map(self._locate, self._result_size)
        image = b.Unsqueeze(b.arange(self._batch), [1, 2])
        tile = b.Add(
            b.Mul(b.Add(b.Mul(image, self._down), b.Unsqueeze(tile_y, [1])), self._across), tile_x
        )
        within = b.Add(b.Mul(b.Unsqueeze(within_y, [1]), results), within_x)
        if q.integers(self._bands) != [1]:
            within = b.Add(within, b.Mul(b.Div(tile, self._per_band), results**2 - 1))
        return b.Add(tile, b.Mul(within, self._per_band))

    def _locate(self, size: ir.Value) -> tuple[ir.Value, ir.Value]:
        b, tile = self._b, self._transform.tile
        position = b.arange(size)
        within = b.Mod(position, tile)
        if len(self._transform.output_matrix) > tile:
            cut_short = b.And(b.Equal(position, b.Sub(size, 1)), b.Equal(within, 0))
            within = b.Where(cut_short, tile, within)
        return b.Div(position, tile), within


def _both_axes(b: Builder, matrix: np.ndarray, tiles: ir.Value) -> ir.Value:
    """Apply a matrix along the two leading axes of [n, n, ...]."""
    rows, columns = matrix.shape
    factor = b.const(matrix, q.FLOAT)
    half = b.MatMul(factor, b.Reshape(tiles, [columns, -1]))
    return b.MatMul(factor, b.Reshape(half, [rows, columns, -1]))


def _transformed_weights(
    b: Builder, weight: ir.Value, transform: Transform, first: bool
) -> ir.Value:
    """Emit the weights' transform. It is folded at export, or at load for fp16 weights."""
    outputs, inputs = (q.static_shape(weight) or ())[:2]
    taps = b.Reshape(b.Transpose(weight, perm=(2, 3, 0, 1) if first else (2, 3, 1, 0)), [9, -1])
    both_axes = np.kron(transform.weight_matrix, transform.weight_matrix)
    result = b.MatMul(b.const(both_axes, q.FLOAT), taps)
    return b.Reshape(result, [-1, outputs, inputs] if first else [-1, inputs, outputs])


def tiled_conv(b: Builder, conv: ir.Node, source: ir.Value, algorithm: ConvAlgorithm) -> ir.Value:
    """`conv`'s result. `source` is its input, or that of an upsampling that is folded in."""
    transform, weight, bias = algorithm.transform, q.operand(conv, 1), q.optional(conv, 2)
    assert transform is not None
    b.metadata[q.ROLE] = "conv"
    outputs, inputs = (q.static_shape(weight) or ())[:2]
    pads = q.attr(conv, "pads", [0] * 4)
    size = [b.Add(b.vector(b.size(source, 2 + i)), pads[i] + pads[i + 2] - 2) for i in (0, 1)]
    if transform.upsamples:
        resize = q.operand(conv, 0).producer()
        assert resize is not None
        wanted = q.optional(resize, 3)
        size = [
            b.Mul(n, 2) if wanted is None else b.Gather(wanted, [i - 2]) for i, n in enumerate(size)
        ]
    tiling = _Tiling(b, source, size, algorithm)
    kernel = _transformed_weights(b, weight, transform, algorithm.weights_first)
    pixels = b.Reshape(b.Transpose(source, perm=(0, 2, 3, 1)), [-1, inputs])
    pixels = b.Concat(pixels, np.zeros((1, inputs), np.float32), axis=0)

    def band(b: Builder, indices: ir.Value) -> list[ir.Value]:
        tiles = _both_axes(b, transform.input_matrix, b.Gather(pixels, indices))
        tiles = b.Reshape(tiles, [transform.points**2, -1, inputs])
        if algorithm.weights_first:
            result = b.MatMul(kernel, b.Transpose(tiles, perm=(0, 2, 1)))
            result = _both_axes(b, transform.output_matrix, result)
            result = b.Reshape(result, [len(transform.output_matrix) ** 2, outputs, -1])
            result = b.Transpose(result, perm=(0, 2, 1))
        else:
            result = _both_axes(b, transform.output_matrix, b.MatMul(tiles, kernel))
        result = b.Reshape(result, [-1, outputs])
        return [result if bias is None else b.Add(result, bias)]

    indices = tiling.inputs(*pads[:2])
    (result,) = b.scan(band, indices) if algorithm.banded else band(b, indices)
    result = b.Gather(b.Reshape(result, [-1, outputs]), tiling.outputs())
    shape = q.dims(conv.outputs[0]) or []
    result.shape = ir.Shape([shape[axis] for axis in (0, 2, 3, 1)])
    return b.Transpose(result, perm=(0, 3, 1, 2))
