"""What an export costs beside `torch.onnx.export`, and what `optimize` finds in others' files."""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
from huggingface_hub import snapshot_download
from workloads import WORK, WORKLOADS, machine, table

import export_model
from export_model.graph.builder import Builder, begin_edit
from export_model.graph.composite_ops import DOMAIN
from export_model.passes import order
from export_model.precision.calibration import Ranges
from export_model.precision.lookup import scheme_named
from export_model.targets.lookup import target_named

_STOCK = "import workloads; workloads.WORKLOADS['sd15'].stock(static=False)"
_MEASURED = """
import contextlib, subprocess, sys, time, psutil
job, peak = psutil.Popen(sys.argv[1:], stdout=subprocess.DEVNULL), 0
while job.poll() is None:
    with contextlib.suppress(psutil.Error):
        peak = max(peak, sum(each.memory_info().rss for each in (job, *job.children(True))))
    time.sleep(0.05)
print(peak)
sys.exit(job.returncode)
"""


def cost(command: list[str], folder: Path, cache: str) -> tuple[float, int]:
    """Seconds, and the peak resident bytes of all its processes, mapped weights included."""
    os.sync()
    start, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
    done = subprocess.run(
        [sys.executable, "-c", _MEASURED, *command],
        env=environment,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - start
    shutil.rmtree(folder, ignore_errors=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return seconds, int(done.stdout)


def exports(names: list[str]) -> None:
    folder, sd15, sdxl = WORK / "timed-export", WORKLOADS["sd15"], WORKLOADS["sdxl"]
    jobs = {}
    if "sd15" in names:
        shutil.rmtree(WORK / "sd15-stock-dynamic", ignore_errors=True)
        jobs["sd15, torch.onnx.export"] = [sys.executable, "-c", _STOCK]
        jobs["sd15, ours with --no-validate"] = sd15.command(folder, "--no-validate")
        jobs["sd15, a second checkpoint"] = sd15.command(folder, "--no-validate", seed=1)
        jobs["sd15, ours with --fp16, validated"] = sd15.command(folder, "--fp16", "--no-cache")
    if "sdxl" in names:
        jobs["sdxl, ours with --fp16, validated"] = sdxl.command(folder, "--fp16")
    rows, stock = [], None
    with tempfile.TemporaryDirectory() as cache:
        for label, command in jobs.items():
            seconds, memory = cost(command, folder, cache)
            name = label.partition(",")[0]
            weights = sum(
                path.stat().st_size
                for path in Path(WORKLOADS[name].checkpoint()).glob("*.safetensors")
            )
            stock = stock or seconds
            ratio = f"{seconds / stock:.2f}" if name == "sd15" else ""
            rows.append(
                [
                    label,
                    f"{seconds:.0f} s",
                    ratio,
                    f"{memory / 1e9:.2f} GB",
                    f"{memory / weights:.2f}",
                ]
            )
    table(["Export", "Time", "Of stock's", "Peak memory", "Of the weights"], rows)


def foreign(optimum: str | None) -> None:
    """`optimize --fp16` on other exporters' files."""
    name = "Xenova/all-MiniLM-L6-v2"
    folder = snapshot_download(name, allow_patterns=["onnx/model.onnx", "tokenizer.json"])
    files = {name: Path(folder, "onnx", "model.onnx")}
    if optimum:
        files["sd15, from optimum-onnx"] = WORKLOADS["sd15"].by_optimum(optimum)
    rows = []
    for label, path in files.items():
        report = export_model.optimize(path, WORK / "optimized", fp16=True)
        found, total = report.tallies()["written-out attentions"]
        nodes = f"{report.before.nodes:,} to {report.after.nodes:,}"
        rows.append([label, f"{found} of {total}", nodes, f"{report.validation.psnr:.1f} dB"])
    table(["optimize --fp16", "Attentions found", "Nodes", "Lowest PSNR"], rows)


def blocks(count: int) -> ir.Model:
    """A chain of residual blocks with a convolution, a norm and attention each."""
    x = ir.val("x", ir.DataType.FLOAT, ("batch", 16, 8, 8))
    model = ir.Model(
        ir.Graph([x], [], nodes=[], opset_imports={"": 20}, name="chain"), ir_version=10
    )
    begin_edit(model)
    b, ones = Builder.at_end(model.graph, "block"), np.ones(16, np.float32)
    for _ in range(count):
        y = b.Conv(
            b.GroupNorm(x, ones, ones, domain=DOMAIN, groups=4, epsilon=1e-5),
            np.ones((16, 16, 3, 3), np.float32),
            pads=[1] * 4,
        )
        heads = b.Transpose(
            b.Relu(b.Mul(b.Transpose(y, perm=(0, 2, 3, 1)), 1.0)), perm=(0, 3, 1, 2)
        )
        x = b.Add(
            x, b.MatMul(b.Softmax(b.MatMul(heads, b.Transpose(heads, perm=(0, 1, 3, 2)))), heads)
        )
    model.graph.outputs.append(x)
    return model


def time_passes(count: int, target_name: str) -> float:
    target, scheme = target_named(target_name), scheme_named("fp16")
    model, start = blocks(count), time.perf_counter()
    for step in order.simplifying():
        step(model)
    algorithms = target.choose_algorithms(model, {"x": (1, 16, 8, 8)}, {}, None)
    plan = scheme.plan(model, target, Ranges(), pins=(), promoted=())
    for step in [scheme.conversion(plan, convert_io=False), *target.passes(algorithms)]:
        step(model)
    return time.perf_counter() - start


def scaling(count: int = 100) -> None:
    """The short chain is timed on both sides of the long one, since a machine's speed drifts."""
    rows = []
    for target in ("portable", "cpu", "cuda"):
        times = [time_passes(count * factor, target) for factor in (1, 1, 10, 1, 1)]
        long, short = times.pop(2), statistics.mean(times)
        rows.append([target, f"{short:.1f} s", f"{long:.1f} s", f"{long / short:.1f}"])
    sizes = (f"{len(blocks(count * factor).graph):,} nodes" for factor in (1, 10))
    table(["All passes, in fp16", *sizes, "Ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    every = ["sd15", "sdxl", "scaling", "optimize"]
    parser.add_argument("parts", nargs="*", default=every, help=", ".join(every))
    parser.add_argument("--optimum", metavar="PYTHON", help="optimum-onnx's interpreter")
    arguments = parser.parse_args()
    print(machine(), "\n")
    if {"sd15", "sdxl"} & set(arguments.parts):
        exports(arguments.parts)
    if "scaling" in arguments.parts:
        scaling()
    if "optimize" in arguments.parts:
        foreign(arguments.optimum)
