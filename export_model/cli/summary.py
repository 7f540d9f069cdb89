"""What the commands print when they are done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from export_model.report import Fallback, Fit, Port, Region, Report, wording

_MOST_REGIONS = 6
_VERDICT_STYLES = {True: "bold green", False: "bold red", None: "bold yellow"}


def _section(out: Console, heading: str, rows: Iterable[Sequence[str]]) -> None:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        while len(table.columns) <= len(row):
            table.add_column(overflow="fold")
        table.add_row("", *row)
    if table.rows:
        out.print(f"\n{heading}", style="bold", soft_wrap=True)
        for line in out.render_lines(table, pad=False):
            out.print("".join(segment.text for segment in line).rstrip(), soft_wrap=True)


def _regions(regions: list[Region]) -> list[wording.Row]:
    largest = sorted(regions, key=lambda region: -len(region.nodes))
    rows = wording.regions(largest[:_MOST_REGIONS])
    if len(regions) > _MOST_REGIONS:
        rows.append(("...", f"{len(regions) - _MOST_REGIONS} more", "see report.html"))
    return rows


def show_report(out: Console, report: Report) -> None:
    if report.before is not None and report.after is not None:
        _section(
            out,
            wording.title(report),
            [("", "Before", "After"), *wording.before_and_after(report.before, report.after)],
        )
    parts = [
        (name, wording.size(part.after.weight_bytes) if part.after else "", wording.verdict(part))
        for name, part in report.components.items()
    ]
    _section(out, "Also in the folder" if report.after else wording.title(report), parts)
    _section(out, f"Built for {report.optimize_for}", wording.fusions(report))
    if (precision := report.precision) is not None:
        share = (
            ""
            if precision.fp16_share is None
            else f" ({precision.fp16_share:.1%} of the arithmetic is fp16)"
        )
        if precision.int8_share is None:
            _section(out, f"Kept in fp32{share}", _regions(precision.regions) or [("nothing",)])
        else:
            forms = wording.layer_forms(precision.layers) or [("none has weights to round",)]
            _section(out, f"Layers ({wording.int8_plan(precision)})", forms)
        _section(
            out,
            "Repairs",
            [(text if len(text) < 160 else text[:157] + "...",) for text in precision.repairs],
        )
    # A graph that is meant for several providers leaves their predictions to the page.
    fits = report.predicted_fit if len(report.predicted_fit) == 1 else []
    _section(
        out,
        "Prediction from the provider's rules, not a measurement",
        [(f.provider, wording.fit(f)) for f in fits],
    )
    if report.validation is not None:
        _section(
            out,
            "Validation",
            wording.validation_rows(report.validation),
        )
    _section(out, f"Through the {report.task} pipeline", wording.example(report))
    _section(out, "Predicted by emulation, not measured", wording.forecasts(report))
    _section(out, "Sizes", wording.sizes(report))
    _section(out, "Values", wording.values(report))
    _section(out, "Notes", zip(report.notes))
    out.print(f"\n{wording.verdict(report)}", style=_VERDICT_STYLES[report.passed])
    if report.files:
        out.print(f"Files: {report.folder} (open report.html for more)", soft_wrap=True)


def _at(shapes: dict[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())


def show_inspection(out: Console, facts: dict[str, Any], depth: int) -> None:
    for side in ("inputs", "outputs"):
        _section(
            out, side.capitalize(), [(port["name"], Port(**port).signature) for port in facts[side]]
        )
    graph = [
        ("Nodes", f"{facts['nodes']:,}"),
        ("Ops", ", ".join(f"{count} {op}" for op, count in facts["ops"].items())),
        ("Size", wording.size(facts["weight_bytes"])),
        (
            "Opsets",
            ", ".join(
                f"{domain or 'ai.onnx'} {version}" for domain, version in facts["opsets"].items()
            ),
        ),
    ]
    graph += (
        [("int8", f"{facts['int8_share']:.1%} of the arithmetic")] if facts["int8_share"] else []
    )
    _section(out, "Graph", graph)
    macs = [(name, wording.amount(count)) for name, count in facts["macs"].items()]
    macs += [
        ("FLOPs", wording.amount(facts["flops"])),
        ("uncounted", ", ".join(facts["uncounted"]) or "nothing"),
    ]
    _section(out, f"Multiply-accumulates at {_at(facts['shapes'])}", macs)
    modules: Counter[str] = Counter()
    for path, count in facts["macs_by_module"].items():
        modules[".".join(path.split(".")[:depth]) or "(top level)"] += count
    for heading, found in (
        ("By op", facts["macs_by_op"].items()),
        ("By module", modules.most_common(16)),
    ):
        total = facts["macs"]["total"] or 1
        _section(
            out,
            heading,
            [(name, wording.amount(count), f"{count / total:.1%}") for name, count in found],
        )
    _section(
        out, "Kept in fp32", wording.regions([Region(**region) for region in facts["fp32_regions"]])
    )
    fits = [
        Fit(f["provider"], f["partitions"], [Fallback(**each) for each in f["fallbacks"]])
        for f in facts["predicted_fit"]
    ]
    _section(
        out,
        "Prediction from the providers' rules, not a measurement",
        [(f.provider, wording.fit(f)) for f in fits],
    )


def show_bench(out: Console, facts: dict[str, Any]) -> None:
    spread = (
        f"interquartile range {facts['spread_ms']:,.2f}, from {facts['min_ms']:,.2f} to "
        f"{facts['max_ms']:,.2f}"
    )
    rate = (
        f"{facts['gflops'] / facts['matmul_gflops']:.0%} of this machine's fp32 MatMul rate, "
        f"{facts['matmul_gflops']:,.1f}"
    )
    rows: list[wording.Row] = [
        ("Median", f"{facts['median_ms']:,.2f} ms", f"{spread}, in {facts['runs']} runs"),
        ("Peak memory", wording.size(facts["peak_memory_bytes"]), "of this process, on the host"),
        ("Achieved", f"{facts['gflops']:,.1f} GFLOP/s", rate),
    ]
    rows += [("Uncounted", ", ".join(facts["uncounted"]))] if facts["uncounted"] else []
    if facts["adapter"]:
        rows.append(("Adapter", "", wording.adapter(facts["adapter"], facts["software"])))
    _section(out, f"On {facts['provider']}, at {_at(facts['shapes'])}", rows)
    if "prompt_tokens" in facts:
        phases = {"Prompt": ("prompt", "prompt"), "Generation": ("generation", "generated")}
        rates = [
            (
                title,
                f"{facts[f'{rate}_tokens_per_second']:,.1f} tokens/s",
                f"over {facts[f'{count}_tokens']:,} tokens",
            )
            for title, (rate, count) in phases.items()
        ]
        _section(out, "Text", rates)
    ops = [
        (
            op["op"],
            wording.counted(op["calls"], "call"),
            f"{op['ms']:,.2f} ms",
            f"{op['share']:.1%}",
        )
        for op in facts["slowest_ops"]
    ]
    _section(out, "Slowest ops", ops)


def show_run(out: Console, facts: dict[str, Any]) -> None:
    text = f"Ran on {facts['provider']}, and wrote {_at(facts['outputs'])} to {facts['file']}"
    out.print(text, soft_wrap=True)


def show_files(out: Console, facts: dict[str, Any]) -> None:
    out.print(f"Wrote {', '.join(facts['files'])}", soft_wrap=True)
