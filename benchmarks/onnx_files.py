"""Size, speed and error of published ONNX files: the original, other tools' results, and ours.

The files and the results are kept in BENCHMARK_DIR, or else in build/benchmarks. Other tools' are
built once, and ours again when the code has changed. Errors are against the original, on inputs
that no tool was given.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxslim
from onnxruntime import quantization
from peers import SampleReader
from published_files import FILES, PublishedFile
from real_inputs import snr
from stopwatch import alternate, on_onnxruntime
from storage import WORK, kept, kept_export, megabytes
from workloads import machine, table

from export_model.errors import first_line
from export_model.logs import quiet_libraries
from export_model.providers.processors import kernels_saturate
from export_model.shapes.arrays import Arrays

_PRECISIONS = ("fp32", "fp16", "int8")
_PER_CHANNEL_OPSET = 13
_MOST_TIMED = 3
"""Of the held-out inputs, unless they are the frames of one stream."""


def _slim(file: PublishedFile, path: Path) -> None:
    onnx.save(onnxslim.slim(str(file.fetch())), path)


def _quantize(file: PublishedFile, path: Path, is_static: bool) -> None:
    """Use onnxruntime's quantizer as its manual says: after its preprocessing."""
    prepared, unsigned = path.with_name("prepared.onnx"), quantization.QuantType.QUInt8
    model = onnx.load(file.fetch())
    if max(opset.version for opset in model.opset_import) < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    onnx.save(model, prepared)
    quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
    options = {"extra_options": {"EnableSubgraph": True}}
    if is_static:
        options |= {"per_channel": True, "op_types_to_quantize": ["Conv", "MatMul", "Gemm"]}
        options["reduce_range"] = kernels_saturate()
        samples = SampleReader(file.inputs(False))
        quantization.quantize_static(prepared, path, samples, activation_type=unsigned, **options)
    else:
        quantization.quantize_dynamic(prepared, path, weight_type=unsigned, **options)


_PEERS = {
    "onnxslim": _slim,
    "quantize_dynamic": functools.partial(_quantize, is_static=False),
    "quantize_static": functools.partial(_quantize, is_static=True),
}


def by_peer(name: str, peer: str) -> Path:
    def build(folder: Path) -> None:
        with quiet_libraries(printing=False):
            _PEERS[peer](FILES[name], folder / "model.onnx")

    return kept(f"{name}-{peer}", build) / "model.onnx"


def by_us(name: str, precision: str, arguments: argparse.Namespace) -> Path:
    def save_samples(folder: Path) -> None:
        for index, sample in enumerate(FILES[name].inputs(False)):
            np.savez(folder / f"{index:02}.npz", **sample)

    folder = WORK / f"{name}-{arguments.target}-{precision}"
    command = [sys.executable, "-m", "export_model", "optimize", str(FILES[name].fetch())]
    command += ["--optimize-for", arguments.target, "-o", str(folder)]
    command += [] if precision == "fp32" else [f"--{precision}"]
    for path in sorted(kept(f"{name}-inputs", save_samples).iterdir()):
        command += ["--inputs", str(path)]
    return kept_export(folder, command, arguments.rebuild) / "model.onnx"


def first_outputs(
    file: PublishedFile, run: Callable[[Arrays], list[np.ndarray]], samples: Sequence[Arrays]
) -> list[np.ndarray]:
    """Run the samples in turn, with any state fed back."""
    results, state = [], {}
    for sample in samples:
        outputs = run(sample | state)
        state = {name: outputs[index] for name, index in file.feedback.items()}
        results.append(outputs[0])
    return results


def errors(file: PublishedFile, actual: list[np.ndarray], expected: list[np.ndarray]) -> list[str]:
    """Give the SNR of all the results together, and how many labels are the same."""
    other = sum(a.shape != b.shape for a, b in zip(actual, expected, strict=True))
    if other:
        return [f"another length in {other} of {len(expected)}", ""]
    decibels = snr(*([np.concatenate(each, axis=None)] for each in (actual, expected)))
    if not file.has_labels:
        return [f"{min(decibels, 140):.0f}", ""]
    same = np.concatenate(actual).argmax(-1) == np.concatenate(expected).argmax(-1)
    return [f"{min(decibels, 140):.0f}", f"{same.sum()} of {same.size}"]


def measure(name: str, graphs: dict[str, Path], seconds: float) -> list[list[str]]:
    file = FILES[name]
    samples, runs, outputs = file.inputs(True), {}, {}
    for contender, path in graphs.items():
        try:
            run = on_onnxruntime(path)
            outputs[contender], runs[contender] = first_outputs(file, run, samples), run
        except Exception as error:  # onnxruntime's errors share no base class
            print(f"{name} from {contender} does not run: {first_line(error)}")
    timed = samples if file.feedback else samples[:_MOST_TIMED]
    calls = {x: functools.partial(first_outputs, file, run, timed) for x, run in runs.items()}
    times = alternate(calls, seconds=seconds)
    sizes = {contender: megabytes(graphs[contender]) for contender in runs}
    sizes["original"] = file.fetch().stat().st_size / 1e6  # other files share its stem
    return [
        [
            name,
            contender,
            f"{sizes[contender]:.2f}",
            f"{1000 * times[contender] / len(timed):.3g}",
            f"{times['original'] / times[contender]:.2f}",
            *errors(file, outputs[contender], outputs["original"]),
        ]
        for contender in runs
    ]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=list(FILES), help="by default: %(default)s")
    add("--peers", nargs="*", choices=list(_PEERS), default=list(_PEERS))
    add("--precisions", nargs="*", choices=_PRECISIONS, default=_PRECISIONS, help="ours")
    add("--target", choices=["cpu", "portable"], default="cpu", help="what ours is built for")
    add("--seconds", type=float, default=15, help="how long to time each model's contenders")
    add("--build-only", action="store_true", help="build the graphs, and time nothing")
    reuse = {"dest": "rebuild", "action": "store_const", "const": "never", "default": "if changed"}
    add("--reuse", help="keep our earlier exports, even if the code has changed", **reuse)
    arguments = parser.parse_args()
    for name in set(arguments.models) - FILES.keys():
        parser.error(f"there is no model {name}. Choose from: {', '.join(FILES)}")
    return arguments


def main() -> None:
    arguments = parse()
    print(machine(), "\n")
    for name in arguments.models:
        graphs = {"original": FILES[name].fetch()}
        for peer in arguments.peers:
            try:
                graphs[peer] = by_peer(name, peer)
            except Exception as error:
                print(f"{peer} fails on {name}: {first_line(error)}")
        graphs |= {f"ours, {x}": by_us(name, x, arguments) for x in arguments.precisions}
        if not arguments.build_only:
            head = ["Model", "From", "MB", "ms a call", "Speed-up", "SNR, dB", "Same label"]
            table(head, measure(name, graphs, arguments.seconds))


if __name__ == "__main__":
    main()
