"""A report's facts as text, for both the terminal and the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from export_model.report.schema import Check, Fit, Region, Report, Stats

Row = tuple[str, ...]
_VERBS = {"convolutions": "rewritten", "written-out": "found"}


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
    lowest = "" if validation.psnr is None else f"lowest PSNR {validation.psnr:.1f} dB, "
    return (
        f"{'Passed' if validation.passed else 'Failed'}: {lowest}floor {validation.floor_db:g} dB"
    )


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


def fit(prediction: Fit) -> str:
    real = [each for each in prediction.fallbacks if not each.shape_arithmetic]
    left = "nothing on the CPU"
    if real:
        causes = most_common((f"{each.op} ({each.reason})" for each in real), 2)
        left = f"{counted(len(real), 'node')} on the CPU: {causes}"
    elif prediction.fallbacks:
        left += " but shape arithmetic"
    return f"{counted(prediction.partitions, 'partition')}, {left}"


def check_rows(check: Check) -> list[Row]:
    """Status, then the worst figures of each output."""
    rows: list[Row] = (
        [(check.label, check.status, check.reason)] if check.reason or not check.comparisons else []
    )
    for output in dict.fromkeys(each.output for each in check.comparisons):
        found = [each for each in check.comparisons if each.output == output]
        detail = next((each.problem for each in found if each.problem), "") or (
            f"{min(each.psnr or 0 for each in found):.1f} dB, largest error "
            f"{max(each.max_error or 0 for each in found):.2g}"
        )
        status = "passed" if all(each.passed for each in found) and not check.reason else "failed"
        rows.append((check.label, status, f"{output}: {detail}"))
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
