"""A report's facts as text, for both the terminal and the page."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from export_model.report.schema import (
    FULL_TEXT,
    Check,
    Comparison,
    Fit,
    LayerForm,
    Precision,
    Region,
    Report,
    Stats,
    Validation,
)

Row = tuple[str, ...]
_CACHE = re.compile(r"\b(present\.)\d+\..*")
"""A decoder has two such outputs for each layer, which are shown as one."""
_VERBS = {
    "convolutions": "rewritten",
    "feed-forward": "rewritten",
    "written-out": "found",
    "long": "mended",
    "large": "parted",
}


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{count:.0f} B"


def amount(count: float) -> str:
    for unit, scale in (("G", 1e9), ("M", 1e6)):
        if count >= scale:
            return f"{count / scale:,.3f} {unit}"
    return f"{count:,.0f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def most_common(items: Iterable[str], limit: int = 4) -> str:
    found = Counter(items).most_common()
    listing = ", ".join(f"{count} {item}" for item, count in found[:limit])
    return f"{listing}, ..." if len(found) > limit else listing


def title(report: Report) -> str:
    return f"{report.model} ({report.kind}, {report.scheme or 'fp32'}, {report.optimize_for})"


def verdict(report: Report) -> str:
    validation = report.validation
    if validation is None:
        return "Not validated"
    parts = list(_token_figures(validation))
    if validation.psnr is not None or not parts:
        lowest = "" if validation.psnr is None else f"lowest PSNR {validation.psnr:.1f} dB, "
        parts.append(f"{lowest}threshold {validation.floor_db:g} dB")
    if validation.snr is not None and validation.min_snr is not None:
        parts.append(f"lowest SNR {validation.snr:.1f} dB, threshold {validation.min_snr:g} dB")
    text = f"{'Passed' if validation.passed else 'Failed'}: {'; '.join(parts)}"
    if validation.held_out == 0:
        text += "; no sample was held out"
    for check in validation.checks:
        if check.left_on_cpu:
            text += f"; {check.provider} left {counted(len(check.left_on_cpu), 'node')} on the CPU"
    return text


def _token_figures(validation: Validation) -> Iterable[str]:
    if validation.max_kl is None or validation.min_agreement is None:
        return
    text = validation.longest_text
    if text is None or not text.compared:
        yield f"KL limit {validation.max_kl:g}"
        return
    length, slack = counted(text.compared, "token"), _slack(text.compared)
    yield f"KL {text.kl:.2g} on {length}, limit {validation.max_kl * slack:.3g}"
    share, floor = (text.agreeing or 0) / text.compared, 1 - (1 - validation.min_agreement) * slack
    yield f"same top token {share:.1%}, threshold {max(floor, 0):.0%}"
    if text.compared < FULL_TEXT:
        yield (
            f"from {FULL_TEXT} tokens on, limit {validation.max_kl:g} and "
            f"threshold {validation.min_agreement:.0%}"
        )


def _slack(tokens: int) -> float:
    """How much looser a decoder's limits are on a text of this length."""
    return math.sqrt(max(1, FULL_TEXT / tokens))


def sizes(report: Report) -> list[Row]:
    """What `load` accepts for each dynamic axis, and what validation ran."""
    if report.domain is None:
        return []
    rows: list[Row] = []
    for axis, tried in report.domain.tried.items():
        rule = report.axis_rules.get(axis, {})
        phrases = {"minimum": "at least", "limit": "at most", "multiple": "a multiple of"}
        accepted = [
            f"{phrase} {rule[key]:,}"
            for key, phrase in phrases.items()
            if key in rule and (key == "limit" or rule[key] > 1)
        ]
        ran = f"tried {', '.join(map(str, tried))}" if tried else "not tried"
        rows.append((axis, ", ".join(accepted) or "any", ran))
    rows += [("only if", condition) for condition in report.domain.conditions]
    return rows + [("not tried", text) for text in report.domain.untried]


def values(report: Report) -> list[Row]:
    """What `load` accepts in each input whose values are limited."""
    rows: list[Row] = []
    for name, accepted in report.value_ranges.items():
        parts = [
            _between("", accepted.minimum, accepted.maximum),
            _between("an RMS ", accepted.min_rms, accepted.max_rms),
            ""
            if accepted.max_offset is None
            else f"some value within ±{accepted.max_offset:,.10g}",
            "" if accepted.constant else "not one value throughout",
            "" if accepted.integers else "no integer type",
            "" if accepted.nan else "no NaN",
            "" if accepted.infinity else "no infinity",
            "" if accepted.zeros else "no item of all zeros",
        ]
        rows.append((name, ", ".join(filter(None, parts))))
    return rows


def _between(what: str, least: float | None, most: float | None) -> str:
    if least is not None and most is not None:
        return f"{what}from {least:,.10g} to {most:,.10g}"
    if least is not None:
        return f"{what}{'of ' * bool(what)}at least {least:,.10g}"
    return "" if most is None else f"{what}{'of ' * bool(what)}at most {most:,.10g}"


def example(report: Report) -> list[Row]:
    found = report.example
    if found is None:
        return []
    return [("Input", found.input), ("PyTorch", found.original), ("onnxruntime", found.exported)]


def source(report: Report) -> list[Row]:
    found = report.source
    if found is None:
        return []
    facts = {"model": found.name, "revision": found.revision, "subfolder": found.subfolder}
    rows: list[Row] = [(k, x) for k, x in (facts | {"variant": found.variant}).items() if x]
    return rows + [("LoRA", f"{x.file} at {x.scale:g}, SHA-256 {x.sha256}") for x in found.loras]


def figures(found: Sequence[Comparison]) -> str:
    """The worst of each measure, over one output's samples."""
    if problem := next((each.problem for each in found if each.problem), ""):
        return problem

    def values(measure: str) -> list[float]:
        return [x for each in found if (x := getattr(each, measure)) is not None]

    parts = []
    for measure, worst, text in (
        ("psnr", min, "PSNR {:.1f} dB"),
        ("snr", min, "SNR {:.1f} dB"),
        ("row_snr", min, "worst row {:.1f} dB"),
        ("channel_snr", min, "worst channels {:.1f} dB"),
        ("max_error", max, "largest error {:.2g}"),
        ("cosine", min, "cosine {:.6g}"),
        ("kl", max, "KL {:.2g}"),
    ):
        if values(measure):
            parts.append(text.format(worst(values(measure))))
    if compared := sum(values("compared")):
        parts.append(f"same label on {sum(values('agreeing')):,} of {compared:,}")
    return ", ".join(parts)


def before_and_after(before: Stats, after: Stats) -> list[Row]:
    def column(stats: Stats) -> list[str]:
        unknown = f" + uncounted {', '.join(stats.uncounted)}" if stats.uncounted else ""
        return [
            f"{stats.nodes:,}",
            f"{stats.transposes:,}",
            size(stats.weight_bytes),
            amount(2 * stats.macs["total"]) + unknown,
        ]

    return list(
        zip(("Nodes", "Transposes", "Size", "FLOPs"), column(before), column(after), strict=True)
    )


def fusions(report: Report) -> list[Row]:
    """Each tally, then one indented line for each reason that left some alone."""
    rows: list[Row] = []
    for subject, (applied, total) in report.tallies().items():
        decisions = [each for each in report.decisions if each.subject == subject]
        forms = most_common(each.form for each in decisions if each.applied)
        verb = next((verb for word, verb in _VERBS.items() if word in subject), "fused")
        rows.append((f"{subject}: {applied} of {total} {verb}", forms))
        reasons = Counter(each.reason for each in decisions if not each.applied)
        rows += [(f"  {count} left", reason) for reason, count in reasons.items()]
    return rows


def regions(found: list[Region]) -> list[Row]:
    return [
        (region.module or "(top level)", counted(len(region.nodes), "node"), region.reason)
        for region in found
    ]


def int8_plan(precision: Precision) -> str:
    """How much is int8, and what the layers' times were taken from."""
    share = f"{precision.int8_share or 0:.1%} of the arithmetic is int8"
    if precision.int4_share is not None:
        share = f"{precision.int4_share:.1%} of the weights have 4 bits, {share}"
    return (
        f"{share}, planned for {precision.processor} processors" if precision.processor else share
    )


def layer_forms(layers: Sequence[LayerForm]) -> list[Row]:
    """For each form, how many layers have it, their share of the products, and why not int8."""
    total = sum(each.macs or 0 for each in layers) or 1
    rows: list[Row] = []
    for form, count in Counter(each.form for each in layers).most_common():
        alike = [each for each in layers if each.form == form]
        reasons = Counter(each.reason for each in alike).most_common(2)
        why = "" if form.startswith("int") else "; ".join(reason for reason, _ in reasons)
        share = sum(each.macs or 0 for each in alike) / total
        rows.append((form, counted(count, "layer"), f"{share:.1%}", why))
    return rows


def fit(prediction: Fit) -> str:
    real = [each for each in prediction.fallbacks if not each.shape_arithmetic]
    left = "nothing on the CPU"
    if real:
        causes = most_common((f"{each.op} ({each.reason})" for each in real), 2)
        left = f"{counted(len(real), 'node')} on the CPU: {causes}"
    elif prediction.fallbacks:
        left += " but shape arithmetic"
    return f"{counted(prediction.partitions, 'partition')}, {left}"


def adapter(name: str, software: bool) -> str:
    return f"{name}, which is software and no real GPU" if software else name


def forecasts(report: Report) -> list[Row]:
    verdicts = {True: "holds", False: "may not hold", None: "unknown"}
    rows: list[Row] = []
    for each in report.forecasts:
        lowest = {"PSNR": each.psnr, "SNR": each.snr}
        text = ", ".join(f"{name} {x:.1f} dB" for name, x in lowest.items() if x is not None)
        if not each.holds:
            flag = "--processor" if each.provider == "arm" else "--optimize-for"
            text = f"{each.reason}; use {flag} {each.provider} to run it there"
        rows.append((each.provider, verdicts[each.holds], text))
    return rows


def validation_rows(validation: Validation) -> list[Row]:
    return [row for check in validation.checks for row in _check_rows(check, validation.max_kl)]


def _looser_kl_limit(found: Sequence[Comparison], max_kl: float | None) -> str:
    """The limit on the text with the highest KL, if that text is short and so has a looser one."""
    texts = [(x.kl, x.compared) for x in found if x.by_tokens and x.kl is not None and x.compared]
    if max_kl is None or not texts or (length := max(texts)[1]) >= FULL_TEXT:
        return ""
    limit = max_kl * _slack(length)
    return f" (that KL is on {counted(length, 'token')}, where the limit is {limit:.2g})"


def _check_rows(check: Check, max_kl: float | None) -> list[Row]:
    """Status, then the worst figures of each output."""
    rows: list[Row] = (
        [(check.label, check.status, check.reason)] if check.reason or not check.comparisons else []
    )
    groups: dict[str, list[Comparison]] = {}
    for each in check.comparisons:
        groups.setdefault(_CACHE.sub(r"\1*", each.output), []).append(each)
    for output, found in groups.items():
        status = "passed" if all(each.passed for each in found) and not check.reason else "failed"
        text = f"{output}: {figures(found)}{_looser_kl_limit(found, max_kl)}"
        rows.append((check.label, status, text))
    if check.margin_db and check.comparisons:
        text = f"an estimate, so it must clear each threshold by {check.margin_db:g} dB"
        rows.append((check.label, "", text))
    if check.adapter:
        rows.append((check.label, "", f"ran on {adapter(check.adapter, check.software)}"))
    if check.offloaded and check.taken:
        left = most_common(name.rpartition(" (")[2][:-1] for name in check.left_on_cpu) or "none"
        rows.append(
            (
                check.label,
                "",
                f"took {counted(sum(check.taken.values()), 'node')}; left on the CPU: {left}",
            )
        )
    return rows
