"""Speed and accuracy on the CPU: PyTorch eager, other tools' graphs, and ours, taking turns."""

from __future__ import annotations

import argparse
import functools
import json
import statistics
import subprocess
import sys
from pathlib import Path

import generation
import peers
import real_inputs
import torch
from stopwatch import alternate, on_onnxruntime
from workloads import WORK, WORKLOADS, Flat, Workload, machine, table

import export_model
from export_model.execution.layer_timing import processor_name
from export_model.inference.tensors import as_tensors
from export_model.logs import quiet_libraries
from export_model.shapes.arrays import Arrays

PEERS = ["eager", "onnxslim", "quantizer", "openvino", "nncf"]
OURS = {"fp32": [], "tune": ["--tune"], "int8": ["--int8"], "fp16": ["--fp16"]}
OURS |= {"openvino fp32": [], "openvino int8": ["--int8"]}
ABLATED = ["fast-conv", "transposes", "banded-group-norm", "fuse-attention", "split-projection"]
_MEMORY = """
import sys, numpy, stopwatch
from export_model.runtime.timing import peak_memory
run = stopwatch.runner(sys.argv[1], dict(numpy.load(sys.argv[2])))
run(), run()
print(peak_memory())
"""


def peak_memory(path: Path, inputs: Path) -> float:
    """In GB, of a fresh process that loads the graph and runs it twice."""
    command = [sys.executable, "-c", _MEMORY, path, inputs]
    done = subprocess.run(command, check=True, capture_output=True, cwd=Path(__file__).parent)
    return int(done.stdout) / 1e9


def our_graphs(workload: Workload, arguments: argparse.Namespace) -> dict[str, Path]:
    variants = {name: OURS[name] for name in arguments.ours}
    variants |= {f"without {name}": ["--skip", name, "--no-validate"] for name in arguments.ablate}
    found = {}
    for static in (True, False)[: 1 + arguments.dynamic]:
        for name, options in variants.items():
            name += "" if static else ", dynamic axes"
            target = "openvino" if name.startswith("openvino") else "cpu"
            label = "-".join([target, *name.removeprefix(target).replace(",", "").split()])
            path = WORK / f"{workload.name}-{label}" / "model.onnx"
            if not (arguments.reuse and path.exists()):
                workload.ours(label, f"--optimize-for={target}", *options, static=static)
            found[f"ours, {name}"] = path
    return found


def peer_graphs(
    workload: Workload, arguments: argparse.Namespace, calibration: list[Arrays]
) -> dict[str, Path]:
    graphs = {"stock": workload.stock()}
    if "onnxslim" in arguments.peers:
        graphs["onnxslim"] = peers.slimmed(workload)
    if arguments.optimum and workload.name == "sd15":
        graphs["optimum-onnx"] = workload.by_optimum(arguments.optimum)
    if "quantizer" in arguments.peers:
        graphs["onnxruntime's quantizer"] = peers.quantized(workload, calibration)
    if "openvino" in arguments.peers:
        graphs["OpenVINO, fp32"] = workload.stock()
        if peers.has_bf16():
            graphs["OpenVINO, bf16"] = workload.stock()
        else:
            print("OpenVINO in bf16 is left out: this processor has no bf16 instructions.\n")
    if "nncf" in arguments.peers:
        graphs["OpenVINO, NNCF int8"] = peers.by_nncf(workload, calibration)
    return graphs


def opened(name: str, path: Path) -> peers.Run:
    if name.startswith("OpenVINO"):
        return peers.on_openvino(path, "bf16" if name.endswith("bf16") else "f32")
    if name.startswith("ours, openvino"):  # with the settings that were validated
        return functools.partial(export_model.load(path.parent).session.run, None)
    return on_onnxruntime(path)


def measure(workload: Workload, arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    """For each contender, its seconds and its SNR against PyTorch on the worst real input."""
    if arguments.peers is None:
        size = sum(path.stat().st_size for path in workload.stock().parent.glob("model.*"))
        arguments = argparse.Namespace(**vars(arguments) | {"peers": PEERS if size < 2e9 else []})
    calibration, samples = real_inputs.samples(workload)
    graphs = peer_graphs(workload, arguments, calibration) | our_graphs(workload, arguments)
    saved = next(x.parent / "reference" / "inputs_0.npz" for x in reversed(graphs.values()))
    memory = {
        name: f"{peak_memory(path, saved):.2f}"
        for name, path in graphs.items()
        if arguments.memory and name.startswith(("stock", "ours")) and "openvino" not in name
    }
    spec = workload.spec()
    module = torch.no_grad()(Flat(spec))

    def eager(inputs: Arrays) -> list:
        return [x.numpy() for x in module(*as_tensors(inputs).values())]

    expected = [eager(inputs)[0] for inputs in samples]
    runs = {"eager": eager} if "eager" in arguments.peers else {}
    runs |= {name: opened(name, path) for name, path in graphs.items()}
    ratios = {
        name: [real_inputs.snr(run(x)[0], y) for x, y in zip(samples, expected, strict=True)]
        for name, run in runs.items()
        if name != "eager"
    }
    calls = {name: functools.partial(run, samples[0]) for name, run in runs.items()}
    times = alternate(calls, arguments.rounds)

    def megabytes(path: Path) -> str:
        return f"{sum(x.stat().st_size for x in path.parent.glob('model.*')) / 1e6:,.0f}"

    rows = [
        [
            name,
            f"{1e3 * seconds:,.1f}",
            f"{times['stock'] / seconds:.2f}",
            f"{statistics.median(ratios[name]):.1f}, {min(ratios[name]):.1f}"
            if name in ratios
            else "",
            megabytes(graphs[name]) if name in graphs else "",
            memory.get(name, ""),
        ]
        for name, seconds in times.items()
    ]
    head = ["Median, ms", "Times stock", "SNR: median, worst", "Files, MB", "Peak memory, GB"]
    table([workload.name, *head], rows)
    return {name: {"seconds": times[name], "snr": min(each)} for name, each in ratios.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=["ddpm", "bert", "vit", "resnet", "sd15", "vae", generation.NAME],
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[*PEERS, "stock"],
        help="stock always runs. The default is all, or none for a model above 2 GB, since every "
        "contender is in memory at once",
    )
    usual = ["fp32", "tune", "int8", "openvino int8"]
    parser.add_argument("--ours", nargs="+", choices=OURS, default=usual)
    parser.add_argument(
        "--optimum",
        metavar="PYTHON",
        help="the interpreter of optimum-onnx's environment (sd15 only)",
    )
    parser.add_argument(
        "--ablate", nargs="*", choices=ABLATED, default=[], help="also time ours without each pass"
    )
    parser.add_argument("--dynamic", action="store_true", help="also time ours with dynamic axes")
    parser.add_argument("--reuse", action="store_true", help="keep our exports of an earlier run")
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
            if name == generation.NAME:
                generation.measure(["fp32", "int8", "int4"], arguments.rounds, arguments.reuse)
                continue
            results.setdefault(processor_name(), {})[name] = measure(WORKLOADS[name], arguments)
        saved.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
