"""`inspect` and `bench`, on an export or on any ONNX file."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from export_model import progress
from export_model.catalog import DEFAULT_TARGET
from export_model.data.cases import read_cases
from export_model.errors import InputError
from export_model.folder.reports import locate
from export_model.graph import query as q
from export_model.graph.analysis.flops import count_macs
from export_model.graph.analysis.shapes import input_shapes, ports
from export_model.graph.analysis.stats import describe_graph
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.providers.fit import predict
from export_model.report import Port
from export_model.runtime import timing
from export_model.runtime.model import Model
from export_model.runtime.token_rates import token_rates
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import DecoderSpec
from export_model.shapes.input_checks import conform, read_sample
from export_model.shapes.limits import check_values
from export_model.targets.lookup import target_named


def inspect_model(path: Path, sizes: Mapping[str, int]) -> dict[str, Any]:
    file, report = locate(path)
    model = with_known_types(load_graph(file))
    inputs = ports(model.graph.inputs)
    shapes = input_shapes(inputs, sizes, report.natural_shapes if report else None)
    count = count_macs(model, shapes)
    stats = describe_graph(model, count)
    regions = report.precision.regions if report and report.precision else []
    target = target_named(report.optimize_for if report else DEFAULT_TARGET)
    return {
        "inputs": [dataclasses.asdict(port) for port in inputs],
        "outputs": [dataclasses.asdict(port) for port in ports(model.graph.outputs)],
        "opsets": dict(model.opset_imports),
        **dataclasses.asdict(stats),
        "shapes": shapes,
        "flops": 2 * count.total,
        "macs_by_op": dict(count.by_op.most_common()),
        "macs_by_module": dict(count.by_module.most_common()),
        "fp16_share": count.share(q.FLOAT16),
        "int8_share": count.share(q.INT8),
        "fp32_regions": [dataclasses.asdict(region) for region in regions],
        "predicted_fit": [
            dataclasses.asdict(fit) for fit in predict(model, target.predicted_providers)
        ],
    }


def bench_model(
    path: Path,
    sizes: Mapping[str, int],
    sample: Path | None,
    provider: str | None,
    runs: int | None,
) -> dict[str, Any]:
    file, report = locate(path)
    model = load_graph(file)
    inputs = ports(model.graph.inputs)
    if sample is not None and sizes:
        raise InputError("--inputs and --shape both give the sizes.", "Drop one of them.")
    if sample is not None:
        feeds = conform(read_sample(sample, inputs), inputs, sample.name)
    else:
        shapes = input_shapes(inputs, sizes, report.natural_shapes if report else None)
        check_values(shapes.values(), "The inputs")
        saved = (
            read_cases(file.parent, report)[0].sample.inputs if report and report.samples else {}
        )
        feeds = {port.name: _filled(port, shapes[port.name], saved) for port in inputs}
    shapes = {name: array.shape for name, array in feeds.items()}
    count = count_macs(model, shapes)
    del model
    measured = timing.measure(path, provider, feeds, runs)
    if report is not None and DecoderSpec.of(report) is not None:
        progress.stage("Timing a text")
        limit = report.axis_rules.get("sequence", {}).get("limit")
        decoder = Model(path, provider, allow_failed=True)
        measured |= token_rates(decoder, feeds, sizes, limit, runs)
    rate = 2 * count.total / measured["median_ms"] / 1e6
    return {
        "shapes": shapes,
        "flops": 2 * count.total,
        "uncounted": sorted(count.uncounted),
        "gflops": rate,
        **measured,
    }


def _filled(port: Port, shape: tuple[int, ...], saved: Arrays) -> np.ndarray:
    """Values hardly affect timing, but they must be legal: 1 is a valid token, mask and label."""
    if port.name in saved and saved[port.name].size:
        return np.resize(saved[port.name], shape)
    if np.dtype(port.dtype).kind == "f":
        return np.random.default_rng(0).standard_normal(shape).astype(port.dtype)
    return np.ones(shape, port.dtype)
