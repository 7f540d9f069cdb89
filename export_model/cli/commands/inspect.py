"""`export-model inspect`, on an export or on any ONNX file."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from export_model.catalog import DEFAULT_TARGET
from export_model.cli import options
from export_model.report import Stats, wording

if TYPE_CHECKING:
    from export_model.cli.terminal import Terminal


@options.command(example="model.onnx --shape batch=2")
@click.argument("path", type=options.UserPath())
@options.shape("Count FLOPs at this size of a dynamic axis; repeatable.")
@click.option(
    "--depth",
    type=click.IntRange(1),
    default=2,
    show_default=True,
    help="How many levels of submodules to list.",
)
@options.with_terminal
def inspect(terminal: Terminal, path: Path, shape: dict[str, int], depth: int) -> None:
    """Show inputs, outputs, ops, size, FLOPs and fp32 regions."""
    from export_model.folder.reports import locate
    from export_model.graph import query as q
    from export_model.graph.analysis.flops import count_macs
    from export_model.graph.analysis.shapes import input_shapes, require_fitting_sizes
    from export_model.graph.analysis.stats import describe_graph
    from export_model.graph.files import load_graph
    from export_model.graph.inference import with_known_types
    from export_model.graph.ports import describe_ports
    from export_model.providers.fit import predict
    from export_model.targets.lookup import target_named

    file, report = locate(path)
    model = with_known_types(load_graph(file))
    inputs, outputs = describe_ports(model.graph.inputs), describe_ports(model.graph.outputs)
    shapes = input_shapes(inputs, shape, report.natural_shapes if report else None)
    if shape:
        require_fitting_sizes(model, shapes)
    macs = count_macs(model, shapes)
    stats = describe_graph(model, macs)
    regions = report.precision.regions if report and report.precision else []
    target = target_named(report.optimize_for if report else DEFAULT_TARGET)
    fits = predict(model, target.predicted_providers)
    result = {
        "inputs": [asdict(port) for port in inputs],
        "outputs": [asdict(port) for port in outputs],
        "opsets": dict(model.opset_imports),
        **asdict(stats),
        "shapes": shapes,
        "flops": 2 * macs.total,
        "macs_by_op": dict(macs.by_op.most_common()),
        "macs_by_module": dict(macs.by_module.most_common()),
        "fp16_share": macs.share(q.FLOAT16),
        "int8_share": macs.share(q.INT8),
        "fp32_regions": [asdict(region) for region in regions],
        "predicted_fit": [asdict(fit) for fit in fits],
    }
    by_module: Counter[str] = Counter()
    for module, count in macs.by_module.most_common():
        by_module[".".join(module.split(".")[:depth]) or "(top level)"] += count
    terminal.show(
        result,
        ("Inputs", [(port.name, port.signature) for port in inputs]),
        ("Outputs", [(port.name, port.signature) for port in outputs]),
        ("Graph", _graph_rows(stats, model.opset_imports, macs.share(q.INT8))),
        (f"Multiply-accumulates at {wording.shapes(shapes)}", _arithmetic_rows(stats)),
        ("By op", _share_rows(macs.by_op.most_common(), macs.total)),
        ("By module", _share_rows(by_module.most_common(16), macs.total)),
        ("Kept in fp32", wording.regions(regions)),
        (wording.PLACEMENT_HEADING, wording.placements(fits)),
    )


def _graph_rows(
    stats: Stats, opsets: dict[str, int], int8_share: float | None
) -> list[wording.Row]:
    versions = (f"{domain or 'ai.onnx'} {version}" for domain, version in opsets.items())
    rows: list[wording.Row] = [
        ("Nodes", f"{stats.nodes:,}"),
        ("Ops", ", ".join(f"{count} {op}" for op, count in stats.ops.items())),
        ("Size", wording.size(stats.weight_bytes)),
        ("Opsets", ", ".join(versions)),
    ]
    if int8_share:
        rows.append(("int8", f"{int8_share:.1%} of the arithmetic"))
    return rows


def _arithmetic_rows(stats: Stats) -> list[wording.Row]:
    return [
        *((name, wording.amount(count)) for name, count in stats.macs.items()),
        ("FLOPs", wording.amount(2 * stats.macs["total"])),
        ("uncounted", ", ".join(stats.uncounted) or "nothing"),
    ]


def _share_rows(counts: list[tuple[str, int]], total: int) -> list[wording.Row]:
    return [(name, wording.amount(count), f"{count / (total or 1):.1%}") for name, count in counts]
