"""`export-model bench`, on an export or on any ONNX file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from export_model import progress
from export_model.cli import options
from export_model.errors import InputError
from export_model.report import Port, Report, wording

if TYPE_CHECKING:
    from export_model.cli.terminal import Terminal
    from export_model.shapes.arrays import Arrays


@options.command(example="onnx/my-unet --shape batch=4")
@click.argument("path", type=options.UserPath())
@options.shape("Run at this size of a dynamic axis; repeatable.")
@click.option("--inputs", type=options.UserPath(), metavar="FILE.npz", help="Run on these inputs.")
@click.option(
    "--runs", type=click.IntRange(1), help="Timed runs. [default: at least 5, for about 3 s]"
)
@options.provider
@options.with_terminal
def bench(
    terminal: Terminal,
    path: Path,
    shape: dict[str, int],
    inputs: Path | None,
    runs: int | None,
    provider: str | None,
) -> None:
    """Measure latency, memory, achieved GFLOP/s and the slowest ops."""
    from export_model.folder.reports import locate
    from export_model.graph.analysis.flops import count_macs
    from export_model.graph.files import load_graph
    from export_model.graph.ports import describe_ports
    from export_model.runtime import timing
    from export_model.runtime.model import Model
    from export_model.shapes.decoder import DecoderSpec
    from export_model.shapes.input_checks import conform, read_sample

    file, report = locate(path)
    model = load_graph(file)
    input_ports = describe_ports(model.graph.inputs)
    if inputs is not None and shape:
        raise InputError("--inputs and --shape both give the sizes.", "Drop one of them.")
    if inputs is not None:
        feeds = conform(read_sample(inputs, input_ports), input_ports, inputs.name)
    else:
        feeds = _dummy_inputs(input_ports, shape, file.parent, report)
    shapes = {name: array.shape for name, array in feeds.items()}
    macs = count_macs(model, shapes)
    del model
    measured = timing.measure(path, provider, feeds, runs)
    if report is not None and DecoderSpec.of(report) is not None:
        progress.stage("Timing text generation")
        decoder = Model(path, provider, allow_failed=True)
        measured |= timing.token_rates(decoder, feeds, shape, report.context_length, runs)
    result = {
        "shapes": shapes,
        "flops": 2 * macs.total,
        "uncounted": sorted(macs.uncounted),
        "gflops": 2 * macs.total / measured["median_ms"] / 1e6,
        **measured,
    }
    terminal.show(
        result,
        (f"On {result['provider']}, at {wording.shapes(shapes)}", _latency_rows(result)),
        ("Text generation", _token_rate_rows(result)),
        ("Slowest ops", map(_op_row, result["slowest_ops"])),
    )


def _dummy_inputs(
    inputs: list[Port], sizes: dict[str, int], folder: Path, report: Report | None
) -> Arrays:
    """Make inputs at these sizes. Their values hardly affect timing, but must be valid."""
    import numpy as np

    from export_model.data.cases import read_cases
    from export_model.graph.analysis.shapes import input_shapes
    from export_model.shapes.containers import is_container
    from export_model.shapes.limits import check_element_count

    shapes = input_shapes(inputs, sizes, report.natural_shapes if report else None)
    check_element_count(shapes.values(), "The inputs")
    saved = read_cases(folder, report)[0].sample.inputs if report and report.samples else {}

    def fill(port: Port) -> np.ndarray:
        if port.name in saved and saved[port.name].size:
            return np.resize(saved[port.name], shapes[port.name])
        if is_container(port.dtype) or port.dtype == "object":
            raise InputError(
                f"Values for input '{port.name}', {port.signature}, cannot be made up.",
                "Run 'export-model optimize' with --inputs, and time the folder that it writes.",
            )
        if np.dtype(port.dtype).kind == "f":
            return np.random.default_rng(0).standard_normal(shapes[port.name]).astype(port.dtype)
        return np.ones(shapes[port.name], port.dtype)  # 1 is a valid token, mask and label

    return {port.name: fill(port) for port in inputs}


def _latency_rows(result: dict[str, Any]) -> Iterator[wording.Row]:
    spread = "interquartile range {spread_ms:,.2f}, from {min_ms:,.2f} to {max_ms:,.2f}"
    yield "Median", f"{result['median_ms']:,.2f} ms", f"{spread}, in {{runs}} runs".format(**result)
    yield "Peak memory", wording.size(result["peak_memory_bytes"]), "of this process, on the host"
    rate, matmul_rate = result["gflops"], result["matmul_gflops"]
    share = f"{rate / matmul_rate:.0%} of this machine's fp32 MatMul rate, {matmul_rate:,.1f}"
    yield "Achieved", f"{rate:,.1f} GFLOP/s", share
    if result["uncounted"]:
        yield "Uncounted", ", ".join(result["uncounted"])
    if result["adapter"]:
        yield "Adapter", "", wording.adapter(result["adapter"], result["software"])


def _token_rate_rows(result: dict[str, Any]) -> Iterator[wording.Row]:
    for phase, count in (("prompt", "prompt_tokens"), ("generation", "generated_tokens")):
        if count in result:
            rate = result[f"{phase}_tokens_per_second"]
            yield phase.capitalize(), f"{rate:,.1f} tokens/s", f"over {result[count]:,} tokens"


def _op_row(op: dict[str, Any]) -> wording.Row:
    calls = wording.counted(op["calls"], "call")
    return op["op"], calls, f"{op['ms']:,.2f} ms", f"{op['share']:.1%}"
