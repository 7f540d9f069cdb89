"""Timing the forms of one 3x3 convolution, each in a graph of its own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import end_edit, new_model
from export_model.passes import order
from export_model.targets.cpu.conv import cost_model
from export_model.targets.cpu.conv.algorithms import Algorithm
from export_model.targets.cpu.conv.cost_model import BAND_TILES, Form, Layer
from export_model.targets.cpu.conv.tiled_conv import tiled_conv
from export_model.targets.target import LayerTimer

_HOPELESS = 1.8
"""A form is not timed if it is predicted to take this many times as long as the best."""


def time_forms(
    watch: LayerTimer, layer: Layer, algorithms: Sequence[Algorithm]
) -> dict[Form, float]:
    """The seconds of the plain Conv, and of each form of these algorithms that stands a chance."""
    forms = [Form(each, first) for each in algorithms for first in (False, True)]
    forms += [
        Form(each, banded=True) for each in algorithms if cost_model.tiles(layer, each) > BAND_TILES
    ]
    alone = dataclasses.replace(layer, blocked=False)
    predicted = {form: cost_model.seconds(alone, form) for form in (Form(), *forms)}
    limit = _HOPELESS * min(predicted.values())
    rivals = [Form(), *(form for form in forms if predicted[form] < limit and _fits(layer, form))]
    if len(rivals) == 1:
        return {Form(): predicted[Form()]}
    upsampled = algorithms[0].step < algorithms[0].tile
    graphs = {form.name: functools.partial(conv_alone, alone, form, upsampled) for form in rivals}
    found = watch(f"3x3 convolution: {alone}", graphs)
    # Leaving onnxruntime's blocked layout costs time only among neighbours, so that is predicted.
    return {
        form: found[form.name] * cost_model.seconds(layer, form) / predicted[form]
        for form in rivals
    }


def _fits(layer: Layer, form: Form) -> bool:
    """Far past the size at which bands pay, a form without them only costs memory and time."""
    assert form.algorithm is not None
    return form.banded or cost_model.tiles(layer, form.algorithm) <= 4 * BAND_TILES


def conv_alone(layer: Layer, form: Form, upsampled: bool = False) -> ir.Model:
    """Its input and output have the layout that the form works in."""
    model, b = new_model("layer")
    stored = (0, 1, 2, 3) if form.algorithm is None else (0, 2, 3, 1)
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
    y = conv.outputs[0] if form.algorithm is None else tiled_conv(b, conv, source, form)
    model.graph.outputs.append(b.Transpose(y, perm=stored))
    end_edit(model)
    for step in order.finishing():
        step(model)
    return model
