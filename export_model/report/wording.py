"""Formatting a report as text and table rows, for both the terminal and the HTML page.

The results of validation are in `validation_wording.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from export_model.report.graph import Fit, Stats
from export_model.report.precision import LayerForm, Precision, Region
from export_model.report.schema import Report

Row = tuple[str, ...]
PLACEMENT_HEADING = "Node placement, predicted from the providers' rules and not measured"
_VERBS = {
    "convolutions": "rewritten",
    "feed-forward": "rewritten",
    "written-out": "found",
    "long": "rewritten",
    "large": "split",
}
"""What a pass did, by a word in the subject of its decisions. All other passes fuse."""


def size(byte_count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{byte_count:.0f} B"


def amount(count: float) -> str:
    for unit, scale in (("G", 1e9), ("M", 1e6)):
        if count >= scale:
            return f"{count / scale:,.3f} {unit}"
    return f"{count:,.0f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shapes(by_name: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in by_name.items())


def most_common(items: Iterable[str], limit: int = 4) -> str:
    counts = Counter(items).most_common()
    listing = ", ".join(f"{count} {item}" for item, count in counts[:limit])
    return f"{listing}, ..." if len(counts) > limit else listing


def title(report: Report) -> str:
    return f"{report.model} ({report.kind}, {report.scheme or 'fp32'}, {report.optimize_for})"


def supported_shapes(report: Report) -> list[Row]:
    """List the sizes that `load` accepts for each dynamic axis, and those that validation ran."""
    if report.domain is None:
        return []
    phrases = {"minimum": "at least", "limit": "at most", "multiple": "a multiple of"}
    rows: list[Row] = []
    for axis, tried in report.domain.tried.items():
        rule = report.axis_rules.get(axis, {})
        accepted = [
            f"{phrase} {rule[key]:,}"
            for key, phrase in phrases.items()
            if key in rule and (key == "limit" or rule[key] > 1)
        ]
        tested = f"tested at {', '.join(map(str, tried))}" if tried else "not tested"
        rows.append((axis, ", ".join(accepted) or "any", tested))
    rows += [("only if", guard) for guard in report.domain.conditions]
    return rows + [("not tested", text) for text in report.domain.untried]


def supported_values(report: Report) -> list[Row]:
    """List what `load` accepts in each input whose values are limited."""
    rows: list[Row] = []
    for name, accepted in report.value_ranges.items():
        rms, offset = _between(accepted.min_rms, accepted.max_rms), accepted.max_offset
        parts = [
            _between(accepted.minimum, accepted.maximum),
            rms and f"an RMS of {rms}",
            "" if offset is None else f"some value within ±{offset:,.10g}",
            "" if accepted.constant else "not constant",
            "" if accepted.integers else "no integer dtype",
            "" if accepted.nan else "no NaN",
            "" if accepted.infinity else "no infinity",
            "" if accepted.zeros else "no all-zero batch item",
        ]
        rows.append((name, ", ".join(filter(None, parts))))
    return rows


def _between(minimum: float | None, maximum: float | None) -> str:
    if minimum is None:
        return "" if maximum is None else f"at most {maximum:,.10g}"
    return f"at least {minimum:,.10g}" if maximum is None else f"{minimum:,.10g} to {maximum:,.10g}"


def example(report: Report) -> list[Row]:
    shown = report.example
    if shown is None:
        return []
    rows: list[Row] = [("Input", shown.input), ("PyTorch", shown.original)]
    rows.append((shown.runtime or "onnxruntime", shown.exported))
    return [*rows, ("Difference", shown.difference)] if shown.difference else rows


def before_and_after(before: Stats, after: Stats) -> list[Row]:
    def column(stats: Stats) -> Row:
        uncounted = f" + uncounted {', '.join(stats.uncounted)}" if stats.uncounted else ""
        flops = amount(2 * stats.macs["total"]) + uncounted
        return f"{stats.nodes:,}", f"{stats.transposes:,}", size(stats.weight_bytes), flops

    labels = "Nodes", "Transposes", "Size", "FLOPs"
    return list(zip(labels, column(before), column(after), strict=True))


def fusions(report: Report) -> list[Row]:
    """Count the rewritten layers of each kind, with an indented row for each reason to skip one."""
    rows: list[Row] = []
    for subject, (applied, total) in report.tallies().items():
        decisions = [decision for decision in report.decisions if decision.subject == subject]
        forms = most_common(decision.form for decision in decisions if decision.applied)
        verb = next((verb for word, verb in _VERBS.items() if word in subject), "fused")
        rows.append((f"{subject}: {applied} of {total} {verb}", forms))
        reasons = Counter(decision.reason for decision in decisions if not decision.applied)
        rows += [(f"  {count} skipped", reason) for reason, count in reasons.items()]
    return rows


def regions(in_fp32: list[Region]) -> list[Row]:
    return [
        (region.module or "(top level)", counted(len(region.nodes), "node"), region.reason)
        for region in in_fp32
    ]


def float_share(precision: Precision) -> str:
    """Say how much of a model in mixed precision is converted, or return "" if that is unknown."""
    shares = {"fp16": precision.fp16_share, "bf16": precision.bf16_share}
    known = ((name, share) for name, share in shares.items() if share is not None)
    return "".join(f"{share:.1%} of the arithmetic is {name}" for name, share in known)


def quantized_share(precision: Precision) -> str:
    """Say how much of the model is quantized, and for which kind of CPU."""
    text = f"{precision.int8_share or 0:.1%} of the arithmetic is int8"
    if precision.bf16_share is not None:
        text += f" and {precision.bf16_share:.1%} is bf16"
    if precision.int4_share is not None:
        text = f"{precision.int4_share:.1%} of the weights have 4 bits, {text}"
    return f"{text}, planned for {precision.processor} processors" if precision.processor else text


def quantization_configs(layers: Sequence[LayerForm]) -> list[Row]:
    """List each config with its number of layers and share of the FLOPs, and why if it is fp32."""
    total = sum(layer.macs or 0 for layer in layers) or 1
    rows: list[Row] = []
    for config, count in Counter(layer.form for layer in layers).most_common():
        users = [layer for layer in layers if layer.form == config]
        reasons = Counter(layer.reason for layer in users).most_common(2)
        why = (
            "; ".join(reason for reason, _ in reasons)
            if config.startswith(("fp32", "bf16"))
            else ""
        )
        share = sum(layer.macs or 0 for layer in users) / total
        rows.append((config, counted(count, "layer"), f"{share:.1%}", why))
    return rows


def placements(predictions: Iterable[Fit]) -> list[Row]:
    """List each provider's predicted partitions, and the nodes that fall back to the CPU."""
    rows: list[Row] = []
    for fit in predictions:
        causes = [f"{x.op} ({x.reason})" for x in fit.fallbacks if not x.shape_arithmetic]
        on_cpu = "only shape arithmetic on the CPU" if fit.fallbacks else "nothing on the CPU"
        if causes:
            on_cpu = f"{counted(len(causes), 'node')} on the CPU: {most_common(causes, 2)}"
        rows.append((fit.provider, f"{counted(fit.partitions, 'partition')}, {on_cpu}"))
    return rows


def adapter(name: str, software: bool) -> str:
    return f"{name}, which is software and no real GPU" if software else name


def predictions(report: Report, processors: Collection[str]) -> list[Row]:
    """List the result that emulation predicts on each provider, or on one of `processors`."""
    verdicts = {True: "should pass", False: "may fail", None: "unknown"}
    rows: list[Row] = []
    for prediction in report.forecasts:
        lowest = {"PSNR": prediction.psnr, "SNR": prediction.snr}
        text = ", ".join(f"{name} {db:.1f} dB" for name, db in lowest.items() if db is not None)
        if not prediction.holds:
            flag = "--processor" if prediction.provider in processors else "--optimize-for"
            text = f"{prediction.reason}; use {flag} {prediction.provider} to run it there"
        rows.append((prediction.provider, verdicts[prediction.holds], text))
    return rows
