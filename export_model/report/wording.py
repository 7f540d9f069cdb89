"""Formatting a report as text and table rows, for both the terminal and the HTML page."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from export_model.report.graph import Fit, Stats
from export_model.report.precision import LayerForm, Precision, Region
from export_model.report.schema import (
    FULL_TEXT,
    REPLY_KL_FACTOR,
    TAIL_KL_FACTOR,
    Report,
    short_text_slack,
)
from export_model.report.validation import (
    OUTSIDE_DOMAIN,
    Check,
    Comparison,
    ItemResult,
    Validation,
    metric_values,
)

Row = tuple[str, ...]
PLACEMENT_HEADING = "Node placement, predicted from the providers' rules and not measured"
_KV_CACHE_OUTPUT = re.compile(r"\b(present\.)\d+\..*")
"""A decoder has two such outputs for each layer. All are shown in one row."""
_VERBS = {
    "convolutions": "rewritten",
    "feed-forward": "rewritten",
    "written-out": "found",
    "long": "rewritten",
    "large": "split",
}
"""What a pass did, by a word in the subject of its decisions. All other passes fuse."""
_METRICS = (
    ("psnr", min, "PSNR {:.1f} dB"),
    ("snr", min, "SNR {:.1f} dB"),
    ("row_snr", min, "worst row {:.1f} dB"),
    ("channel_snr", min, "worst channels {:.1f} dB"),
    ("max_error", max, "largest error {:.2g}"),
    ("cosine", min, "cosine {:.6g}"),
    ("kl", max, "KL {:.2g}"),
)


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


def _most_common(items: Iterable[str], limit: int = 4) -> str:
    counts = Counter(items).most_common()
    listing = ", ".join(f"{count} {item}" for item, count in counts[:limit])
    return f"{listing}, ..." if len(counts) > limit else listing


def title(report: Report) -> str:
    return f"{report.model} ({report.kind}, {report.scheme or 'fp32'}, {report.optimize_for})"


def verdict(report: Report) -> str:
    """Say in one line whether the export passed, with its worst metrics and their thresholds."""
    validation = report.validation
    if validation is None:
        return "Not validated"
    parts = list(_token_metrics(validation))
    if validation.psnr is not None or not parts:
        lowest = "" if validation.psnr is None else f"lowest PSNR {validation.psnr:.1f} dB, "
        parts.append(f"{lowest}threshold {validation.floor_db:g} dB")
    if validation.snr is not None and validation.min_snr is not None:
        parts.append(f"lowest SNR {validation.snr:.1f} dB, threshold {validation.min_snr:g} dB")
    parts += _lower_thresholds(validation)
    if validation.items:
        parts.insert(0, _item_counts(validation.items))
    elif not validation.passed:
        parts[:0] = _other_cause(validation)
    if report.follows_rounding:
        parts.append("with PyTorch rounding ties as the export does")
    if validation.held_out == 0:
        parts.append("no sample was held out")
    for check in validation.checks:
        if check.left_on_cpu:
            nodes = counted(len(check.left_on_cpu), "node")
            parts.append(f"{check.provider} left {nodes} on the CPU")
    return f"{'Passed' if validation.passed else 'Failed'}: {'; '.join(parts)}"


def _other_cause(validation: Validation) -> list[str]:
    """Say why validation failed, unless the lowest PSNR or SNR shows that."""
    figures = ((validation.psnr, validation.floor_db), (validation.snr, validation.min_snr))
    if any(x is not None and least is not None and x < least for x, least in figures):
        return []
    for check in validation.checks:
        worst = check.worst
        if check.status == "failed" and check.reason:
            return [f"on {check.label}, {check.reason.rstrip('.')}"]
        if check.status == "failed" and worst is not None and not worst.passed:
            return [f"'{worst.output}' {worst.shortfall or worst.problem}"]
    return [] if validation.diagnosis is None else [validation.diagnosis.message.rstrip(".")]


def _item_counts(items: Sequence[ItemResult]) -> str:
    counts = Counter(item.status for item in items)
    text = f"{counts['passed']:,} of {counted(len(items), 'item')} passed"
    outside = counts[OUTSIDE_DOMAIN]
    return f"{text}, {outside:,} outside the export's domain" if outside else text


def _lower_thresholds(validation: Validation) -> Iterator[str]:
    """Name the outputs that have lower thresholds, with their lowest PSNR and SNR."""
    lowered = [x for x in validation.with_allowance if x.snr is not None and x.psnr is not None]
    if lowered and validation.min_snr is not None:
        names = " and ".join(dict.fromkeys(comparison.output for comparison in lowered))
        allowance = max(metric_values(lowered, "allowance_db"))
        psnr, snr = (min(metric_values(lowered, metric)) for metric in ("psnr", "snr"))
        yield (
            f"but in {names}, lowest PSNR {psnr:.1f} dB, threshold "
            f"{validation.floor_db - allowance:g} dB, and lowest SNR {snr:.1f} dB, threshold "
            f"{validation.min_snr - allowance:g} dB"
        )


def _token_metrics(validation: Validation) -> Iterator[str]:
    max_kl, min_agreement = validation.max_kl, validation.min_agreement
    if max_kl is None or min_agreement is None:
        return
    text = validation.worst_text
    if text is None or not text.compared:
        yield f"KL limit {max_kl:g}"
        return
    slack = short_text_slack(text.compared)
    yield f"KL {text.kl:.2g} on {counted(text.compared, 'token')}, limit {max_kl * slack:.3g}"
    threshold = max(1 - (1 - min_agreement) * slack, 0)
    agreement = min((x.agreeing or 0) / (x.compared or 1) for x in validation.long_texts)
    yield f"top-1 agreement {agreement:.1%}, threshold {threshold:.0%}"
    if text.compared < FULL_TEXT:
        yield f"from {FULL_TEXT} tokens on, limit {max_kl:g} and threshold {min_agreement:.0%}"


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


def worst_metrics(comparisons: Sequence[Comparison]) -> str:
    """Give the worst value of each metric, over one output's samples."""
    problems = [comparison.problem for comparison in comparisons if comparison.problem]
    if problems:
        return problems[0]
    parts = []
    for metric, worst, template in _METRICS:
        values = metric_values(comparisons, metric)
        if values:
            parts.append(template.format(worst(values)))
    agreeing, compared = (sum(metric_values(comparisons, x)) for x in ("agreeing", "compared"))
    if compared:
        parts.append(f"same label on {agreeing:,} of {compared:,}")
    return ", ".join(parts)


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
        forms = _most_common(decision.form for decision in decisions if decision.applied)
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
            on_cpu = f"{counted(len(causes), 'node')} on the CPU: {_most_common(causes, 2)}"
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


def validation_rows(validation: Validation) -> list[Row]:
    """List each check's label, with the status and the worst metrics of each output."""
    return [
        (check.label, status, text)
        for check in validation.checks
        for status, text in _check_results(check, validation.max_kl)
    ]


def _check_results(check: Check, max_kl: float | None) -> Iterator[tuple[str, str]]:
    if check.reason or not check.comparisons:
        yield check.status, check.reason
    by_output: dict[str, list[Comparison]] = {}
    for comparison in check.comparisons:
        name = _KV_CACHE_OUTPUT.sub(r"\1*", comparison.output)
        by_output.setdefault(name, []).append(comparison)
    for name, comparisons in by_output.items():
        passed = all(comparison.passed for comparison in comparisons) and not check.reason
        text = f"{name}: {worst_metrics(comparisons)}{_looser_kl_limit(comparisons, max_kl)}"
        if comparisons[0].allowance_db:
            text += f" (its thresholds are {comparisons[0].allowance_db:g} dB lower)"
        yield "passed" if passed else "failed", text
    if max_kl is not None:
        yield from (("", text) for text in _text_results(check.comparisons, max_kl))
    if check.margin_db and check.comparisons:
        yield "", f"an estimate, so it must clear each threshold by {check.margin_db:g} dB"
    if check.adapter:
        yield "", f"ran on {adapter(check.adapter, check.software)}"
    if check.offloaded and check.taken:
        on_cpu = _most_common(name.rpartition(" (")[2][:-1] for name in check.left_on_cpu) or "none"
        yield "", f"ran {counted(sum(check.taken.values()), 'node')}; left on the CPU: {on_cpu}"


def _text_results(comparisons: Sequence[Comparison], max_kl: float) -> Iterator[str]:
    """Give a decoder's KL on each long text, and how its worst tokens and its replies did."""
    texts = [x for x in comparisons if x.tail_kl is not None]
    if len(texts) > 1:
        yield "KL on " + "; ".join(f"{x.sample.replace(' text', '')} {x.kl:.2g}" for x in texts)
    if texts:
        tail, limit = max(metric_values(texts, "tail_kl")), max_kl * TAIL_KL_FACTOR
        yield f"worst 1% of a text's tokens: KL from {tail:.2g}, limit {limit:.3g}"
    for chat in (x for x in comparisons if x.confident is not None):
        sure = f"; same top token at {chat.confident_agreeing} of {chat.confident} sure ones"
        limit = max_kl * REPLY_KL_FACTOR
        yield f"{chat.sample}: KL {chat.kl:.2g}, limit {limit:.3g}{sure if chat.confident else ''}"


def _looser_kl_limit(comparisons: Sequence[Comparison], max_kl: float | None) -> str:
    """Name the limit on the text with the highest KL, if that text is short enough to loosen it."""
    texts = (x for x in comparisons if x.by_tokens and x.kl is not None and x.compared)
    worst = max(texts, key=lambda text: text.kl or 0, default=None)
    if max_kl is None or worst is None:
        return ""
    if worst.confident is not None:
        return f" (that KL is on {worst.sample})"
    length = worst.compared or 0
    if length >= FULL_TEXT:
        return ""
    limit = max_kl * short_text_slack(length)
    return f" (that KL is on {counted(length, 'token')}, where the limit is {limit:.2g})"
