"""The contenders for a model that runs in one pass, at static shapes, and their table."""

from __future__ import annotations

import argparse
import functools
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peers
import real_inputs
import torch
from stopwatch import alternate, on_onnxruntime
from storage import Results, megabytes
from workloads import Flat, Workload, table

import export_model
from export_model.data.corpus import Split
from export_model.folder.reports import read_report
from export_model.inference.tensors import as_tensors
from export_model.shapes.arrays import Arrays

PEERS = ["eager", "onnxslim", "quantizer", "openvino", "nncf", "nncf-accuracy"]
OURS = {
    "fp32": ["cpu"],
    "tune": ["cpu", "--tune"],
    "int8": ["cpu", "--int8"],
    "fp16": ["cpu", "--fp16"],
    "openvino-fp32": ["openvino"],
    "openvino-bf16": ["openvino", "--bf16"],
    "openvino-int8": ["openvino", "--int8"],
}
"""Each row's target and options."""
USUAL = [name for name in OURS if name != "fp16"]
ABLATED = ["fast-conv", "transposes", "banded-group-norm", "fuse-attention", "split-projection"]
_LARGEST_WITH_PEERS_MB = 2000
_MEMORY = """
import sys, numpy, stopwatch
from export_model.runtime.timing import peak_memory
run = stopwatch.runner(sys.argv[1], dict(numpy.load(sys.argv[2])))
run(), run()
print(peak_memory())
"""


class Graph(NamedTuple):
    """A contender's file, and how to run it."""

    path: Path
    open: Callable[[Path], peers.Run] = on_onnxruntime
    int8_share: float | None = None


def graphs(workload: Workload, arguments: argparse.Namespace) -> dict[str, Graph]:
    return _peer_graphs(workload, arguments) | _our_graphs(workload, arguments)


def our_graph(folder: Path) -> Graph:
    report = read_report(folder)
    run_with = on_onnxruntime if report.optimize_for != "openvino" else _as_validated
    return Graph(folder / "model.onnx", run_with, report.precision and report.precision.int8_share)


def _as_validated(path: Path) -> peers.Run:
    return functools.partial(export_model.load(path.parent).session.run, None)


def _our_graphs(workload: Workload, arguments: argparse.Namespace) -> dict[str, Graph]:
    variants = {name: OURS[name] for name in arguments.ours}
    for name in arguments.ablate:
        variants[f"without-{name}"] = ["cpu", "--skip", name, "--no-validate"]
    found = {}
    for name, (target, *options) in variants.items():
        if "--bf16" in options and not peers.has_bf16():
            print(f"Ours in {name} is left out: this processor has no bf16 instructions.")
            continue
        for static in (True, False)[: 1 + arguments.dynamic]:
            row = name if static else f"{name}-dynamic"
            label = f"{target}-{row.removeprefix(f'{target}-')}"
            flags = [f"--optimize-for={target}", *options]
            folder = workload.kept_ours(label, *flags, static=static, rebuild=arguments.rebuild)
            found[f"ours, {row}"] = our_graph(folder)
    return found


def _chosen_peers(workload: Workload, arguments: argparse.Namespace) -> list[str]:
    if arguments.peers is not None:
        return arguments.peers
    return PEERS if megabytes(workload.stock()) < _LARGEST_WITH_PEERS_MB else []


def _peer_graphs(workload: Workload, arguments: argparse.Namespace) -> dict[str, Graph]:
    stock, chosen = workload.stock(), _chosen_peers(workload, arguments)
    in_bf16 = functools.partial(peers.on_openvino, precision="bf16")
    # As OpenVINO does by default, for the layers that NNCF leaves in float.
    in_fastest = in_bf16 if peers.has_bf16() else peers.on_openvino
    found = {"stock": Graph(stock)}
    if "onnxslim" in chosen:
        found["onnxslim"] = Graph(peers.slimmed(workload))
    if arguments.optimum and workload.name == "sd15":
        found["optimum-onnx"] = Graph(workload.by_optimum(arguments.optimum))
    if "quantizer" in chosen:
        found["onnxruntime's quantizer"] = Graph(peers.quantized(workload))
    if "openvino" in chosen:
        found["OpenVINO, fp32"] = Graph(stock, peers.on_openvino)
        if peers.has_bf16():
            found["OpenVINO, bf16"] = Graph(stock, in_bf16)
        else:
            print("OpenVINO in bf16 is left out: this processor has no bf16 instructions.")
    if "nncf" in chosen:
        found["OpenVINO, NNCF int8"] = Graph(peers.by_nncf(workload), in_fastest)
    if "nncf-accuracy" in chosen and workload.is_seeded:
        print("NNCF's accuracy control is left out: seeded weights have no real inputs to tune on.")
    elif "nncf-accuracy" in chosen:
        path, outcome = peers.by_nncf_with_accuracy_control(workload, arguments.nncf_minutes)
        found["OpenVINO, NNCF with accuracy control"] = Graph(path, in_fastest)
        print(f"NNCF's accuracy control {outcome}.")
    return found


def _peak_memory(path: Path, inputs: Path) -> float:
    """In GB, of a fresh process that loads the graph and runs it twice."""
    command = [sys.executable, "-c", _MEMORY, path, inputs]
    done = subprocess.run(command, check=True, capture_output=True, cwd=Path(__file__).parent)
    return int(done.stdout) / 1e9


def _peak_memories(graphs: dict[str, Graph]) -> dict[str, str]:
    """Measure the stock graph and ours on onnxruntime, on an input that an export saved."""
    saved = next(reversed(graphs.values())).path.parent / "reference" / "inputs_0.npz"
    return {
        name: f"{_peak_memory(graph.path, saved):.2f}"
        for name, graph in graphs.items()
        if name.startswith(("stock", "ours")) and graph.open is on_onnxruntime
    }


def measure(workload: Workload, graphs: dict[str, Graph], arguments: argparse.Namespace) -> Results:
    """Print the table. Return each graph's seconds, and its SNR on the worst output and input."""
    memory = _peak_memories(graphs) if arguments.memory else {}
    samples = real_inputs.samples(workload)[Split.TEST]
    module = torch.no_grad()(Flat(workload.spec()))

    def eager(inputs: Arrays) -> list[np.ndarray]:
        return [x.numpy() for x in module(*as_tensors(inputs).values())]

    expected = [eager(inputs) for inputs in samples]
    runs = {name: graph.open(graph.path) for name, graph in graphs.items()}
    snrs = {
        name: [real_inputs.snr(run(x), y) for x, y in zip(samples, expected, strict=True)]
        for name, run in runs.items()
    }
    if "eager" in _chosen_peers(workload, arguments):
        runs = {"eager": eager} | runs
    calls = {name: functools.partial(run, samples[0]) for name, run in runs.items()}
    times = alternate(calls, arguments.rounds)

    rows, results = [], {}
    for name, seconds in times.items():
        details, results[name] = ["", "", ""], {"seconds": seconds}
        if name in graphs:
            worst, share = float(np.min(snrs[name])), graphs[name].int8_share
            results[name] |= {"snr": worst, "int8_share": share}
            details = [
                f"{statistics.median(snrs[name]):.1f}, {worst:.1f}",
                "" if share is None else f"{share:.0%}",
                f"{megabytes(graphs[name].path):,.0f}",
            ]
        speed = [f"{1e3 * seconds:,.1f}", f"{times['stock'] / seconds:.2f}"]
        rows.append([name, *speed, *details, memory.get(name, "")])
    head = ["Median, ms", "Times stock", "SNR: median, worst", "Arithmetic in int8", "Files, MB"]
    table([workload.name, *head, "Peak memory, GB"], rows)
    return results
