"""Check the CPU target's cost model: time each algorithm on some layers, and see what it picks."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from stopwatch import alternate, runner
from workloads import machine, table

from export_model.targets.cpu.conv import cost_model, winograd
from export_model.targets.cpu.conv.choice import WORTHWHILE
from export_model.targets.cpu.conv.cost_model import DIRECT, ConvAlgorithm, ConvShape
from export_model.targets.cpu.conv.timing import conv_alone

LAYERS = [
    ConvShape(batch, channels, channels, size, size)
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


def timed_call(layer: ConvShape, algorithm: ConvAlgorithm) -> Callable[[], object]:
    model = conv_alone(layer, algorithm)
    x = np.random.default_rng(0).standard_normal(model.graph.inputs[0].shape.numpy(), np.float32)
    return runner(ir.to_proto(model).SerializeToString(), {"x": x})


def main() -> None:
    print(machine(), "\n")
    rows, losses = [], []
    for layer in LAYERS:
        algorithms = [
            DIRECT,
            *cost_model.candidates(layer, winograd.F2),
            *cost_model.candidates(layer, winograd.F4),
        ]
        times = alternate(
            {algorithm: timed_call(layer, algorithm) for algorithm in algorithms}, 5, 1
        )
        predicted = cost_model.predictions(layer, algorithms)
        picked = min(
            predicted,
            key=lambda algorithm: predicted[algorithm] / (WORTHWHILE if algorithm.transform else 1),
        )
        losses.append(times[picked] / min(times.values()) - 1)
        gains = [f"{each[DIRECT] / each[picked]:.2f}" for each in (predicted, times)]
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
        f"The pick is {np.mean(losses):.1%} slower than the fastest algorithm on average, and "
        f"{max(losses):.0%} at worst."
    )


if __name__ == "__main__":
    main()
