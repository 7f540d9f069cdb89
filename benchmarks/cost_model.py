"""Check the CPU target's cost model: time every form of some layers, and see what it would pick."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from stopwatch import alternate, runner
from workloads import machine, table

from export_model.targets.cpu.conv import algorithms, cost_model
from export_model.targets.cpu.conv.choice import WORTHWHILE
from export_model.targets.cpu.conv.cost_model import Form, Layer
from export_model.targets.cpu.conv.timing import conv_alone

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


def timed_call(layer: Layer, form: Form) -> Callable[[], object]:
    model = conv_alone(layer, form)
    x = np.random.default_rng(0).standard_normal(model.graph.inputs[0].shape.numpy(), np.float32)
    return runner(ir.to_proto(model).SerializeToString(), {"x": x})


def main() -> None:
    print(machine(), "\n")
    rows, losses = [], []
    for layer in LAYERS:
        forms = [
            Form(),
            *cost_model.forms(layer, algorithms.F2),
            *cost_model.forms(layer, algorithms.F4),
        ]
        times = alternate({form: timed_call(layer, form) for form in forms}, 5, 1)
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
