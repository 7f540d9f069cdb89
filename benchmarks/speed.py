"""Inference time on the CPU: PyTorch eager, other exporters' graphs, and ours, taking turns."""

from __future__ import annotations

import argparse
import copy
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import onnxslim
import torch
from stopwatch import alternate, runner
from workloads import WORK, WORKLOADS, Flat, Workload, machine, table

from export_model.exporters.tracing import as_tensors
from export_model.logs import quiet_libraries

PEERS = ["eager", "stock", "onnxslim"]
ABLATED = ["fast-conv", "transposes", "banded-group-norm", "fuse-attention", "split-projection"]
_MEMORY = """
import sys, numpy, stopwatch
from export_model.runtime.timing import peak_memory
run = stopwatch.runner(sys.argv[1], dict(numpy.load(sys.argv[2])))
run(), run()
print(peak_memory())
"""


def slimmed(workload: Workload) -> Path:
    path = WORK / f"{workload.name}-onnxslim" / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        stock = workload.stock()
        if stock.with_suffix(".onnx.data").stat().st_size < 1 << 31:
            onnx.save(
                onnxslim.slim(str(stock)),
                path,
                save_as_external_data=True,
                location="model.onnx.data",
            )
        else:
            _slim_without_weights(stock, path)
    return path


def _slim_without_weights(stock: Path, path: Path) -> None:
    """onnxslim stops at protobuf's 2 GB, so it gets the large weights as inputs."""
    model = onnx.load(stock, load_external_data=False)
    graph, inputs = model.graph, len(model.graph.input)
    large = [
        copy.deepcopy(tensor) for tensor in graph.initializer if math.prod(tensor.dims) > 1 << 16
    ]
    for tensor in large:
        graph.initializer.remove(tensor)
        graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    onnx.load_external_data_for_model(model, str(stock.parent))
    model = onnxslim.slim(model)
    del model.graph.input[inputs:]
    model.graph.initializer.extend(large)
    shutil.copy(stock.with_suffix(".onnx.data"), path.parent)
    path.write_bytes(model.SerializeToString())


def peak_memory(path: Path, inputs: Path) -> float:
    """In GB, of a fresh process that loads the graph and runs it twice."""
    command = [sys.executable, "-c", _MEMORY, path, inputs]
    done = subprocess.run(command, check=True, capture_output=True, cwd=Path(__file__).parent)
    return int(done.stdout) / 1e9


def measure(workload: Workload, arguments: argparse.Namespace) -> dict[str, float]:
    graphs = {}
    if "stock" in arguments.peers:
        graphs["stock"] = workload.stock()
    if "onnxslim" in arguments.peers:
        graphs["onnxslim"] = slimmed(workload)
    if arguments.optimum and workload.name == "sd15":
        graphs["optimum-onnx"] = workload.by_optimum(arguments.optimum)
    graphs["ours"], report = workload.ours("cpu", "--optimize-for=cpu", static=True)
    variants = {f"ours without {name}": ["--skip", name] for name in arguments.ablate}
    variants |= {"ours, fp16 file": ["--fp16"]} if arguments.fp16 else {}
    for index, (label, options) in enumerate(variants.items()):
        graphs[label], _ = workload.ours(
            f"cpu-{index}", "--optimize-for=cpu", "--no-validate", *options, static=True
        )
    if arguments.dynamic:
        graphs["ours, dynamic axes"], _ = workload.ours(
            "cpu-dynamic", "--optimize-for=cpu", "--no-validate"
        )
    memory = {
        name: peak_memory(graphs[name], graphs["ours"].parent / "reference" / "inputs_0.npz")
        for name in ("stock", "ours")
        if arguments.memory
    }

    spec = workload.spec()
    calls = {}
    if "eager" in arguments.peers:
        eager, tensors = torch.no_grad()(Flat(spec)), as_tensors(spec.example).values()
        calls["eager"] = lambda: eager(*tensors)
    calls |= {name: runner(path, spec.example) for name, path in graphs.items()}
    times = alternate(calls, arguments.rounds)
    best = min(
        (t for name, t in times.items() if name != "eager" and not name.startswith("ours")),
        default=times["ours"],
    )
    psnr = min(
        each["psnr"] for check in report["validation"]["checks"] for each in check["comparisons"]
    )
    print(
        f"{workload.name}: ours has {psnr:.0f} dB, and "
        f"{report['after']['macs']['total'] / 1e9:.1f} G of "
        f"the model's {report['before']['macs']['total'] / 1e9:.1f} G multiply-accumulates\n"
    )
    rows = [
        [
            name,
            f"{1e3 * seconds:,.1f}",
            f"{best / seconds:.2f}",
            f"{sum(f.stat().st_size for f in graphs[name].parent.glob('model.onnx*')) / 1e6:,.0f}"
            if name in graphs
            else "",
            f"{memory[name]:.2f}" if name in memory else "",
        ]
        for name, seconds in times.items()
    ]
    table(
        [
            workload.name,
            "Median, ms",
            "Against the best peer graph",
            "Files, MB",
            "Peak memory, GB",
        ],
        rows,
    )
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=["ddpm", "sd15", "vae", "vit", "bert", "resnet"]
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--optimum",
        metavar="PYTHON",
        help="the interpreter of optimum-onnx's environment (sd15 only)",
    )
    parser.add_argument(
        "--ablate", nargs="*", choices=ABLATED, default=[], help="also time ours without each pass"
    )
    parser.add_argument("--fp16", action="store_true", help="also time our half-size file")
    parser.add_argument("--dynamic", action="store_true", help="also time ours with dynamic axes")
    parser.add_argument(
        "--memory", action="store_true", help="also measure peak memory, in a process each"
    )
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(machine(), "\n")
    saved = WORK / "speed.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for name in arguments.workloads:
        with quiet_libraries(printing=False):
            times = measure(WORKLOADS[name], arguments)
        if set(arguments.peers) == set(PEERS):  # the chart shows only whole runs
            results[name] = times
            saved.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
