"""What exports cost in time, memory and disk, and what `optimize` finds in others' files."""

from __future__ import annotations

import argparse
import shutil
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
from huggingface_hub import snapshot_download
from large_exports import PARTS, LargeExports
from metering import measure
from storage import WORK
from workloads import WORKLOADS, machine, table, table_head, table_row

import export_model
from export_model.graph.builder import Builder, begin_edit
from export_model.graph.composite_ops import DOMAIN
from export_model.passes import order
from export_model.precision.calibration import Ranges
from export_model.precision.lookup import scheme_named
from export_model.report import wording
from export_model.targets.lookup import target_named

_STOCK = "import workloads; workloads.WORKLOADS['sd15'].stock(static=False)"


def beside_stock() -> None:
    """Stable Diffusion 1.5's UNet. The exports share one cache, which starts empty."""
    sd15, folder = WORKLOADS["sd15"], WORK / "exports" / "sd15"
    output, stock = folder / "work" / "onnx", None
    for earlier in (folder, WORK / "sd15-stock-dynamic"):
        shutil.rmtree(earlier, ignore_errors=True)
    jobs = {
        "torch.onnx.export": [sys.executable, "-c", _STOCK],
        "ours with --no-validate": sd15.command(output, "--no-validate"),
        "a second checkpoint": sd15.command(output, "--no-validate", seed=1),
        "ours with --fp16, validated": sd15.command(output, "--fp16", "--no-cache"),
    }
    table_head(["sd15", "Time", "Of stock's", "Memory", "With mapped files"])
    for label, command in jobs.items():
        usage = measure(command, folder)
        shutil.rmtree(output, ignore_errors=True)
        if usage.status:
            raise SystemExit("\n".join(usage.lines))
        stock = stock or usage.seconds
        memory = map(wording.size, (usage.anonymous, usage.resident))
        table_row([label, f"{usage.seconds:.0f} s", f"{usage.seconds / stock:.2f}", *memory])
    print()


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
    every = [*PARTS, "sd15", "scaling", "optimize"]
    usual = [part for part in every if part != "llama-4b"]
    listing = f"{', '.join(every)}. The default is all but llama-4b."
    parser.add_argument("parts", nargs="*", default=usual, help=listing)
    parser.add_argument("--keep", action="store_true", help="keep the large models' exports")
    parser.add_argument("--optimum", metavar="PYTHON", help="optimum-onnx's interpreter")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(every):
        parser.error(f"There is no part {min(unknown)}. Choose from {listing}")
    print(machine(), "\n")
    if large := [part for part in arguments.parts if part in PARTS]:
        LargeExports(arguments.keep).run(large)
    if "sd15" in arguments.parts:
        beside_stock()
    if "scaling" in arguments.parts:
        scaling()
    if "optimize" in arguments.parts:
        foreign(arguments.optimum)
