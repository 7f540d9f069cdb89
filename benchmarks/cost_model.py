"""Check the CPU target's cost model: time every form of some layers, and see what it would pick."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from stopwatch import alternate, runner
from workloads import machine, table

from export_model.graph.builder import Builder, begin_edit, end_edit, replace
from export_model.passes import order
from export_model.targets.cpu import algorithms, cost_model
from export_model.targets.cpu.conv_choice import WORTHWHILE
from export_model.targets.cpu.cost_model import Form, Layer
from export_model.targets.cpu.tiled_conv import tiled_conv

LAYERS = [
    Layer(batch, channels, channels, size, size)
    for batch, channels, size in [
        (1, 32, 64),
        (1, 64, 128),
        (1, 128, 256),
        (1, 256, 128),
        (1, 512, 64),
        (1, 320, 64),
        (1, 640, 32),
        (1, 1280, 16),
        (1, 1280, 8),
        (1, 128, 32),
        (4, 128, 32),
        (4, 256, 16),
        (4, 256, 8),
        (4, 256, 4),
    ]
]


def graph(layer: Layer, form: Form) -> tuple[bytes, np.ndarray]:
    """The layer alone, with its input and output in the layout that suits the form."""
    rng, last = np.random.default_rng(0), form.algorithm is not None
    sizes = (
        (layer.height, layer.width, layer.inputs)
        if last
        else (layer.inputs, layer.height, layer.width)
    )
    x = ir.val("x", ir.DataType.FLOAT, (layer.batch, *sizes))
    model = ir.Model(
        ir.Graph([x], [], nodes=[], opset_imports={"": 20}, name="layer"), ir_version=10
    )
    begin_edit(model)
    b = Builder.at_end(model.graph, "layer")
    source = b.Transpose(x, perm=(0, 3, 1, 2)) if last else x
    weight = rng.standard_normal((layer.outputs, layer.inputs, 3, 3), np.float32)
    conv = b.node("Conv", source, weight, np.ones(layer.outputs, np.float32), pads=[1] * 4)
    model.graph.outputs.append(
        b.Transpose(conv.outputs[0], perm=(0, 2, 3, 1)) if last else conv.outputs[0]
    )
    if last:
        replace(conv.outputs[0], tiled_conv(Builder(conv), conv, source, form))
        end_edit(model)
    for step in order.finishing():
        step(model)
    return ir.to_proto(model).SerializeToString(), rng.standard_normal(
        (layer.batch, *sizes), np.float32
    )


def main() -> None:
    print(machine(), "\n")
    rows, losses = [], []
    for layer in LAYERS:
        forms = [
            Form(),
            *cost_model.forms(layer, algorithms.F2),
            *cost_model.forms(layer, algorithms.F4),
        ]
        built = {form: graph(layer, form) for form in forms}
        times = alternate(
            {form: runner(model, {"x": x}) for form, (model, x) in built.items()}, 5, 1
        )
        predicted = {form: cost_model.seconds(layer, form) for form in forms}
        picked = min(
            forms, key=lambda form: predicted[form] / (WORTHWHILE if form.algorithm else 1)
        )
        losses.append(times[picked] / min(times.values()) - 1)
        gains = [f"{each[Form()] / each[picked]:.2f}" for each in (predicted, times)]
        best = min(times, key=times.__getitem__)
        rows.append(
            [
                f"{layer.batch}x{layer.inputs}x{layer.height}x{layer.width}",
                picked.name,
                *gains,
                best.name,
                f"{losses[-1]:.0%}",
            ]
        )
    table(["Layer", "Picked", "Predicted gain", "Measured gain", "Fastest", "Lost"], rows)
    print(
        f"The pick is {np.mean(losses):.1%} slower than the fastest form on average, and "
        f"{max(losses):.0%} at worst."
    )


if __name__ == "__main__":
    main()
