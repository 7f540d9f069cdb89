"""Our fp16 exports on a real GPU: is the emulated check right, and how do stock graphs compare?

It needs an NVIDIA GPU, a CUDA build of torch, a Vulkan driver and `onnxruntime-ep-webgpu`. Each
argument is a workload's name, or NAME=FOLDER to use another checkpoint for it.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cuda_torch
import numpy as np
import torch
from fp16 import converted
from stopwatch import alternate
from workloads import WORKLOADS, Workload, machine, table

import export_model

Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]


def on_webgpu(path: Path) -> Run:
    return functools.partial(export_model.load(path, "webgpu").session.run, None)


def first_sample(folder: Path, side: str) -> dict[str, np.ndarray]:
    """The validation sample at the model's typical shape. Calibration did not see it."""
    return dict(np.load(folder / "reference" / f"{side}_0.npz"))


def lowest_psnr(actual: list[np.ndarray], expected: dict[str, np.ndarray]) -> str:
    figures = [
        20 * np.log10(np.abs(wanted).max() / np.sqrt(np.mean((x.astype(float) - wanted) ** 2)))
        for x, wanted in zip(actual, expected.values(), strict=True)
    ]
    return f"{min(figures):.1f} dB" if np.isfinite(figures).all() else "not finite"


def emulated_psnr(report: dict[str, Any]) -> str:
    check = next(check for check in report["validation"]["checks"] if check["emulated"])
    first = [each for each in check["comparisons"] if each["sample"] == report["samples"][0]]
    return f"{min(each['psnr'] for each in first):.1f} dB"


def measure(workload: Workload) -> None:
    ours, report = workload.ours("fp16", "--fp16", "--provider", "cpu")
    inputs, expected = (first_sample(ours.parent, side) for side in ("inputs", "outputs"))
    in_torch = lowest_psnr(cuda_torch.runner(ours)(inputs), expected)
    table(["Model", "Emulated", "CUDA kernels"], [[workload.name, emulated_psnr(report), in_torch]])
    graphs = {
        "ours, for WebGPU": workload.ours("webgpu", "--fp16", "--optimize-for", "webgpu")[0],
        "ours, portable": ours,
        "converter": converted(workload),
        "stock fp32": workload.fp32_graph(),
    }
    runs = {name: functools.partial(on_webgpu(path), inputs) for name, path in graphs.items()}
    times = alternate(runs, rounds=20, seconds=5)
    table(
        [f"{workload.name} on WebGPU", "PSNR", "Median"],
        [
            [name, lowest_psnr(run(), expected), f"{1e3 * times[name]:.1f} ms"]
            for name, run in runs.items()
        ],
    )


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, {machine()}\n")
    for argument in sys.argv[1:] or ["ddpm", "flan-t5", "minilm", "sst2", "sd15"]:
        name, _, folder = argument.partition("=")
        measure(dataclasses.replace(WORKLOADS[name], source=folder or WORKLOADS[name].source))


if __name__ == "__main__":
    main()
