"""Our exports on a real GPU, through WebGPU: their speed and accuracy beside other tools' graphs.

It needs a GPU with its driver. With a CUDA build of torch, it also compares the emulated check of
an fp16 graph with PyTorch's CUDA kernels.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuda_torch
import generation
import numpy as np
import torch
from fp16 import converted
from stopwatch import alternate
from storage import megabytes
from workloads import WORKLOADS, Workload, machine, table

import export_model
from export_model.providers.lookup import provider_named
from export_model.runtime.text.generator import register_plugin

_DECODERS = ["smollm2", "qwen3.5", "lfm2"]
_FOR_WEBGPU, _PORTABLE = "ours, for WebGPU", "ours, portable"


def builders(workload: Workload) -> dict[str, Callable[[], Path]]:
    """Return what makes each graph, or finds it from an earlier run."""

    def ours(label: str, *options: str) -> Callable[[], Path]:
        return lambda: workload.kept_ours(label, *options, rebuild="if changed") / "model.onnx"

    if workload.name not in _DECODERS:
        return {
            _FOR_WEBGPU: ours("webgpu-fp16", "--fp16", "--optimize-for=webgpu"),
            _PORTABLE: ours("portable-fp16", "--fp16", "--provider=cpu"),
            "stock fp16": functools.partial(converted, workload),
        }
    found = {}
    for precision in ("fp16", "int4"):
        options = f"--{precision}", "--optimize-for=webgpu", "--task=text-generation"
        found[f"ours, {precision}"] = ours(f"webgpu-{precision}", *options)
        found[f"builder, {precision}"] = functools.partial(
            generation.by_builder, workload, precision, "webgpu"
        )
    return found


def lowest_psnr(actual: list[np.ndarray], expected: dict[str, np.ndarray]) -> str:
    figures = [
        20 * np.log10(np.abs(wanted).max() / np.sqrt(np.mean((x.astype(float) - wanted) ** 2)))
        for x, wanted in zip(actual, expected.values(), strict=True)
    ]
    return f"{min(figures):.1f} dB" if np.isfinite(figures).all() else "not finite"


def compare_emulation(workload: Workload, portable: Path) -> None:
    report = export_model.read_report(portable.parent)
    check = next(check for check in report.validation.checks if check.emulated)
    emulated = min(each.psnr for each in check.comparisons if each.sample == report.samples[0])
    inputs, expected = first_sample(portable)
    in_torch = lowest_psnr(cuda_torch.runner(portable)(inputs), expected)
    table(["Model", "Emulated", "CUDA kernels"], [[workload.name, f"{emulated:.1f} dB", in_torch]])


def first_sample(graph: Path) -> list[dict[str, np.ndarray]]:
    """The validation sample at the model's typical shape. Calibration did not see it."""
    return [dict(np.load(graph.parent / "reference" / f"{x}_0.npz")) for x in ("inputs", "outputs")]


def measure_single_pass(workload: Workload, graphs: dict[str, Path]) -> None:
    """Each run takes its inputs from the host, and returns its outputs there."""
    inputs, expected = first_sample(graphs[_PORTABLE])
    graphs = graphs | {"stock fp32": workload.fp32_graph()}
    runs = {
        name: functools.partial(export_model.load(path, "webgpu").session.run, None, inputs)
        for name, path in graphs.items()
    }
    times = alternate(runs, rounds=20, seconds=5)
    shapes = ", ".join("x".join(map(str, x.shape)) for x in inputs.values())
    table(
        [f"{workload.name} at {shapes}", "PSNR", "Median"],
        [
            [name, lowest_psnr(run(), expected), f"{1e3 * times[name]:.1f} ms"]
            for name, run in runs.items()
        ],
    )


def measure_decoder(workload: Workload, graphs: dict[str, Path]) -> None:
    tokens = generation.text_tokens(workload)[: generation.PROMPT]
    expected = generation.reference(workload, tokens)
    runtimes = {name: generation.Genai(path, threads=2) for name, path in graphs.items()}
    rows = []
    for name, rates in generation.token_rates(runtimes, tokens, rounds=5).items():
        logits = runtimes[name].logits_by_step(tokens)
        kl, same = generation.kl_and_agreement(logits, expected)
        size = f"{megabytes(graphs[name]):.0f}"
        rows.append([name, *(f"{rate:.0f}" for rate in rates), f"{kl:.5f}, {same:.1%}", size])
    head = ["Prompt, tokens/s", "Generation, tokens/s", "KL and same top token", "Model, MB"]
    table([f"{workload.name} in onnxruntime-genai", *head], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=["ddpm", "bert", "sd15", "vae", "smollm2"],
        help="NAME, or NAME=FOLDER to use another checkpoint for it",
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many graphs to build at once")
    parser.add_argument("--build-only", action="store_true")
    arguments = parser.parse_args()
    webgpu = provider_named("webgpu")
    if (reason := webgpu.why_missing()) is not None:
        raise SystemExit(f"WebGPU cannot run here: {reason}.")
    print(f"{webgpu.adapter().name}, {machine()}\n")
    for argument in arguments.workloads:
        name, _, folder = argument.partition("=")
        workload = dataclasses.replace(WORKLOADS[name], source=folder or WORKLOADS[name].source)
        workload.checkpoint()
        with ThreadPoolExecutor(arguments.jobs) as pool:
            jobs = {name: pool.submit(build) for name, build in builders(workload).items()}
        graphs = {name: job.result() for name, job in jobs.items()}
        if arguments.build_only:
            continue
        if name in _DECODERS:
            register_plugin(webgpu)
            measure_decoder(workload, graphs)
        else:
            measure_single_pass(workload, graphs)
            if torch.cuda.is_available():
                compare_emulation(workload, graphs[_PORTABLE])


if __name__ == "__main__":
    main()
