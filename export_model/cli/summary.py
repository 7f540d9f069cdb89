"""The summary of a report that the terminal shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from export_model.catalog import PROCESSORS
from export_model.report import Precision, Report, wording

Section = tuple[str, Iterable[wording.Row]]
"""A heading and the rows of its table. Without rows, it is not shown."""
_MAX_REGIONS = 6


def summarize(report: Report) -> Iterator[Section]:
    """Yield the sections that come before the verdict."""
    if report.before is not None and report.after is not None:
        totals = wording.before_and_after(report.before, report.after)
        yield wording.title(report), [("", "Before", "After"), *totals]
    components = [
        (name, wording.size(part.after.weight_bytes) if part.after else "", wording.verdict(part))
        for name, part in report.components.items()
    ]
    yield "Also in the folder" if report.after else wording.title(report), components
    yield f"Built for {report.optimize_for}", wording.fusions(report)
    if report.precision is not None:
        yield _precision(report.precision)
        repairs = report.precision.repairs
        yield "Repairs", [(text if len(text) < 160 else text[:157] + "...",) for text in repairs]
    if len(report.predicted_fit) == 1:  # only the HTML page shows those of several providers
        yield wording.PLACEMENT_HEADING, wording.placements(report.predicted_fit)
    if report.validation is not None:
        yield "Validation", wording.validation_rows(report.validation)
    yield f"Example of {report.task}", wording.example(report)
    yield "Predicted by emulation, not measured", wording.predictions(report, PROCESSORS)
    yield "Supported shapes", wording.supported_shapes(report)
    yield "Supported values", wording.supported_values(report)
    yield "Notes", zip(report.notes)


def _precision(precision: Precision) -> Section:
    if precision.int8_share is not None:
        rows = wording.quantization_configs(precision.layers) or [("none can be quantized",)]
        return f"Layers ({wording.quantized_share(precision)})", rows
    largest_first = sorted(precision.regions, key=lambda region: -len(region.nodes))
    rows = wording.regions(largest_first[:_MAX_REGIONS]) or [("nothing",)]
    if len(largest_first) > _MAX_REGIONS:
        rows.append(("...", f"{len(largest_first) - _MAX_REGIONS} more", "see report.html"))
    if precision.fp16_share is None:
        return "Kept in fp32", rows
    return f"Kept in fp32 ({precision.fp16_share:.1%} of the arithmetic is fp16)", rows
