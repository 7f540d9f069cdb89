"""Timing the algorithms for one 3x3 convolution, each in a graph of its own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import end_edit, new_model
from export_model.passes import order
from export_model.passes.base import run_passes
from export_model.targets.cpu.conv import cost_model
from export_model.targets.cpu.conv.cost_model import BAND_TILES, DIRECT, ConvAlgorithm, ConvShape
from export_model.targets.cpu.conv.tiled_conv import tiled_conv
from export_model.targets.cpu.conv.winograd import Transform
from export_model.targets.target import LayerTimer

_HOPELESS = 1.8
"""An algorithm is not timed if it is predicted to take this many times as long as the best."""


def time_algorithms(
    timer: LayerTimer, layer: ConvShape, transforms: Sequence[Transform]
) -> dict[ConvAlgorithm, float]:
    """The seconds of the plain Conv, and of each promising algorithm with these transforms."""
    fast = [ConvAlgorithm(each, first) for each in transforms for first in (False, True)]
    many_tiles = (each for each in transforms if cost_model.tiles(layer, each) > BAND_TILES)
    fast += [ConvAlgorithm(each, banded=True) for each in many_tiles]
    alone = dataclasses.replace(layer, blocked=False)
    predicted = {algorithm: cost_model.seconds(alone, algorithm) for algorithm in (DIRECT, *fast)}
    limit = _HOPELESS * min(predicted.values())
    candidates = [DIRECT, *(x for x in fast if predicted[x] < limit and _fits(layer, x))]
    if len(candidates) == 1:
        return {DIRECT: predicted[DIRECT]}
    upsampled = transforms[0].upsamples
    graphs = {x.name: functools.partial(conv_alone, alone, x, upsampled) for x in candidates}
    timed = timer(f"3x3 convolution: {alone}", graphs)
    # Leaving onnxruntime's blocked layout costs time only among neighbours, so that is predicted.
    return {x: timed[x.name] * cost_model.seconds(layer, x) / predicted[x] for x in candidates}


def _fits(layer: ConvShape, algorithm: ConvAlgorithm) -> bool:
    """Far past the size at which bands pay, going without them only costs memory and time."""
    assert algorithm.transform is not None
    return algorithm.banded or cost_model.tiles(layer, algorithm.transform) <= 4 * BAND_TILES


def conv_alone(layer: ConvShape, algorithm: ConvAlgorithm, upsampled: bool = False) -> ir.Model:
    """Build a graph of one convolution, whose input and output have the algorithm's layout."""
    model, b = new_model("layer")
    stored = (0, 1, 2, 3) if algorithm.transform is None else (0, 2, 3, 1)
    size = [-(-each // 2) if upsampled else each for each in (layer.height, layer.width)]
    shape = [layer.batch, layer.inputs, *size]
    model.graph.inputs.append(ir.val("x", q.FLOAT, [shape[axis] for axis in stored]))
    x = source = b.Transpose(model.graph.inputs[0], perm=q.inverse(stored))
    if upsampled:
        wanted = [*shape[:2], layer.height, layer.width]
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        x = b.Resize(source, None, None, wanted, **nearest)
    weight = b.const(np.broadcast_to(np.float32(1), (layer.outputs, layer.inputs, 3, 3)))
    conv = b.node("Conv", x, weight, np.ones(layer.outputs, np.float32), pads=[1] * 4)
    y = conv.outputs[0] if algorithm.transform is None else tiled_conv(b, conv, source, algorithm)
    model.graph.outputs.append(b.Transpose(y, perm=stored))
    end_edit(model)
    run_passes(model, order.finishing())
    return model
