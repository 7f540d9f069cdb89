"""`report.html`: one self-contained page, with no script."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from export_model.report import wording
from export_model.report.plot import plot_ranges
from export_model.report.schema import Precision, Report
from export_model.report.tradeoff_plot import plot_tradeoffs
from export_model.report.usage import usage

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5d6778; --line: #d9dee7; --page: #fff;
  --half: #2b6cb0; --full: #d9730d; --good: #1a7f4b; --bad: #c0362c }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #9aa4b5; --line: #343c4a;
  --page: #14181f; --half: #6aa9f0; --full: #f5a344; --good: #54c98a; --bad: #f2776e } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin: 2rem 0 .4rem }
table { border-collapse: collapse; margin: .5rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25rem 1.4rem .25rem 0;
  border-bottom: 1px solid var(--line); white-space: pre-wrap; min-width: 4.5rem }
th, small, summary, figcaption { color: var(--soft) } summary { cursor: pointer }
.verdict { font-size: 1.15rem; font-weight: 600; padding: .6rem 1rem; border-left: 5px solid }
.True { color: var(--good) } .False { color: var(--bad) } .None { color: var(--soft) }
pre { overflow-x: auto; padding: .6rem 1rem; border: 1px solid var(--line) }
svg { width: 100% } svg text { fill: var(--soft); font-size: 12px }
figure { display: inline-block; margin: 0 1rem 0 0 }
img { width: 18rem; image-rendering: pixelated }
"""
PICTURES = {"PyTorch": "reference/pytorch.png", "onnxruntime": "reference/onnxruntime.png"}


def render(report: Report, folder: Path) -> str:
    parts = [f"<h1>{escape(wording.title(report))}</h1>"]
    parts.append(f'<p class="verdict {report.passed}">{escape(wording.verdict(report))}</p>')
    parts += [f"<p>{escape(note)}</p>" for note in report.notes]
    for section in (
        _pictures(folder),
        _usage(report),
        _validation(report),
        _sizes(report),
        _components(report),
        _precision(report),
        _graph(report),
        _source(report),
    ):
        parts += section
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(report.model)}</title><style>{_STYLE}</style>\n"
        + "\n".join(parts)
        + f"\n<p><small>{escape(versions)}</small></p></html>\n"
    )


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return (
            "<tr>"
            + "".join(f"<{tag}>{escape('' if c is None else str(c))}</{tag}>" for c in cells)
            + "</tr>"
        )

    return "<table>" + line("th", head) + "".join(line("td", row) for row in rows) + "</table>"


def _folded(label: str, content: str) -> str:
    return f"<details><summary>{escape(label)}</summary>{content}</details>"


def _pictures(folder: Path) -> Iterable[str]:
    for label, name in PICTURES.items():
        if (folder / name).is_file():
            data = base64.b64encode((folder / name).read_bytes()).decode()
            yield (
                f'<figure><img alt="{label}" src="data:image/png;base64,{data}"><figcaption>'
                f"{label}</figcaption></figure>"
            )


def _usage(report: Report) -> Iterable[str]:
    if report.passed is not False and (lines := usage(report)) is not None:
        yield "<h2>Using it</h2><p>With this folder's path in <code>folder</code>:</p>"
        yield f"<pre>{escape(lines)}</pre>"
    if rows := wording.example(report):
        yield f"<h2>Through the {escape(report.task or '')} pipeline</h2>" + _table(("", ""), rows)


def _components(report: Report) -> Iterable[str]:
    if report.components:
        yield "<h2>Components</h2><ul>"
        for name, part in report.components.items():
            yield (
                f'<li><a href="./{escape(name)}/report.html">{escape(name)}</a>: '
                f"{escape(wording.verdict(part))}</li>"
            )
        yield "</ul>"


def _sizes(report: Report) -> Iterable[str]:
    if rows := wording.sizes(report):
        yield "<h2>Sizes</h2>" + _table(("Axis", "Accepted", "Validation"), rows)
    if report.domain is not None and (remote := report.domain.remote_conditions):
        yield _folded("Conditions that only extreme sizes break", _table(("Holds",), zip(remote)))
    if rows := wording.values(report):
        yield "<h2>Values</h2>" + _table(("Input", "Accepted"), rows)
    if report.domain is not None and (probes := report.domain.probes):
        yield _folded("Values that were probed, and passed", _table(("A sample",), zip(probes)))


def _source(report: Report) -> Iterable[str]:
    if rows := wording.source(report):
        yield "<h2>Source</h2>" + _table(("", ""), rows)


def _validation(report: Report) -> Iterable[str]:
    validation = report.validation
    if validation is None:
        return
    if validation.diagnosis is not None:
        yield (
            f"<p><b>Stage at fault: {escape(validation.diagnosis.stage)}.</b> "
            f"{escape(validation.diagnosis.message)}</p>"
        )
    yield "<h2>Validation</h2>"
    yield _table(
        ("Provider", "Status", "Worst result"),
        wording.validation_rows(validation),
    )
    if any(check.emulated for check in validation.checks):
        yield (
            "<p><small>Emulated: the CPU rounded every fp16 tensor to fp16. No fp16 hardware "
            "took part.</small></p>"
        )
    if report.forecasts:
        yield _table(("Provider", "Predicted by emulation", ""), wording.forecasts(report))
    rows = [
        (check.label, each.sample, each.output, wording.figures([each]), each.shortfall)
        for check in validation.checks
        for each in check.comparisons
    ]
    yield _folded(
        "Every sample", _table(("Provider", "Sample", "Output", "Figures", "Fault"), rows)
    )
    for check in validation.checks:
        if check.left_on_cpu:
            yield _folded(
                f"Nodes that {check.provider} left on the CPU",
                _table(("Node",), zip(check.left_on_cpu)),
            )


def _precision(report: Report) -> Iterable[str]:
    precision = report.precision
    if precision is None:
        return
    yield "<h2>Precision</h2>"
    if precision.fp16_share is not None:
        yield (
            f"<p>{precision.fp16_share:.1%} of the Conv, MatMul and attention arithmetic runs in "
            "fp16.</p>"
        )
    if precision.ranges:
        yield plot_ranges(precision.ranges)
    if precision.int8_share is not None:
        yield from _layer_forms(precision, report.min_snr)
    if precision.regions:
        yield _table(("Kept in fp32", "Size", "Why"), wording.regions(precision.regions))
    yield from (f"<p>{escape(repair)}</p>" for repair in precision.repairs)


def _layer_forms(precision: Precision, floor: float | None) -> Iterable[str]:
    yield f"<p>{escape(wording.int8_plan(precision))}.</p>"
    if precision.tradeoffs:
        yield plot_tradeoffs(precision.tradeoffs, floor, timed=precision.processor is None)
    yield _table(
        ("Form", "Used by", "Share of products", "Why"), wording.layer_forms(precision.layers)
    )
    by_kl = any(x.kl is not None for x in precision.layers)
    rows = [
        (x.module, x.node, x.form, wording.amount(x.macs) if x.macs else "", error, x.reason)
        for x in precision.layers
        for error in [x.kl if by_kl else x.snr]
    ]
    measure = "Estimated KL alone" if by_kl else "Estimated SNR alone, dB"
    head = ("Module", "Node", "Form", "Multiply-accumulates", measure, "Why")
    yield _folded("Each layer's precision", _table(head, rows))


def _graph(report: Report) -> Iterable[str]:
    before, after = report.before, report.after
    if before is None or after is None:
        return
    yield "<h2>Before and after</h2>" + _table(
        ("", "Before", "After"), wording.before_and_after(before, after)
    )
    ops = [(op, before.ops.get(op, 0), after.ops.get(op, 0)) for op in after.ops | before.ops]
    yield _folded("Every op", _table(("Op", "Before", "After"), ops))
    if report.decisions:
        yield f"<h2>Built for {escape(report.optimize_for)}</h2>" + _table(
            ("Layers", "How, or why not"), wording.fusions(report)
        )
        yield _folded(
            "Every layer",
            _table(
                ("Module", "Form", "Why"), ((d.module, d.form, d.reason) for d in report.decisions)
            ),
        )
    if report.predicted_fit:
        yield (
            "<h2>Predicted fit</h2><p><small>From each provider's rules. This is not a "
            "measurement.</small></p>"
        )
        yield _table(
            ("Provider", "Prediction"),
            ((fit.provider, wording.fit(fit)) for fit in report.predicted_fit),
        )
        rows = [
            (fit.provider, f.node, f.op, f.reason)
            for fit in report.predicted_fit
            for f in fit.fallbacks
        ]
        if rows:
            table = _table(("Provider", "Node", "Op", "Why"), rows)
            yield _folded("Every predicted fallback", table)
    ports = [
        (side, p.name, p.signature)
        for side, each in (("in", report.inputs), ("out", report.outputs))
        for p in each
    ]
    yield "<h2>Inputs and outputs</h2>" + _table(("", "Name", "Type"), ports)
