"""Formatting the results of validation: the verdict, and each check's metrics and limits."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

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
from export_model.report.wording import Row, adapter, counted, most_common

_KV_CACHE_OUTPUT = re.compile(r"\b(present\.)\d+\..*")
"""A decoder has two such outputs for each layer. All are shown in one row."""
_METRICS = (
    ("psnr", min, "PSNR {:.1f} dB"),
    ("snr", min, "SNR {:.1f} dB"),
    ("row_snr", min, "worst row {:.1f} dB"),
    ("channel_snr", min, "worst channels {:.1f} dB"),
    ("max_error", max, "largest error {:.2g}"),
    ("cosine", min, "cosine {:.6g}"),
    ("kl", max, "KL {:.2g}"),
)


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
        on_cpu = most_common(name.rpartition(" (")[2][:-1] for name in check.left_on_cpu) or "none"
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
