"""The summary of a report that the terminal shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from export_model.catalog import PROCESSORS
from export_model.report import Precision, Report, validation_wording, wording
from export_model.report.validation import OUTSIDE_DOMAIN, ItemResult, Validation
from export_model.report.wording import Row

Section = tuple[str, Iterable[Row]]
"""A heading and the rows of its table. Without rows, it is not shown."""
_MAX_REGIONS, _MAX_ITEMS, _MAX_EXCERPT = 6, 5, 70


def summary(report: Report) -> Iterator[Section]:
    """Yield the sections that come before the verdict."""
    if report.before is not None and report.after is not None:
        totals = wording.before_and_after(report.before, report.after)
        yield wording.title(report), [("", "Before", "After"), *totals]
    components = [
        (
            name,
            wording.size(part.after.weight_bytes) if part.after else "",
            validation_wording.verdict(part),
        )
        for name, part in report.components.items()
    ]
    yield "Also in the folder" if report.after else wording.title(report), components
    yield f"Built for {report.optimize_for}", wording.fusions(report)
    if report.precision is not None:
        yield _precision_section(report.precision)
        repairs = report.precision.repairs
        yield "Repairs", [(text if len(text) < 160 else text[:157] + "...",) for text in repairs]
    if len(report.predicted_fit) == 1:  # only the HTML page shows those of several providers
        yield wording.PLACEMENT_HEADING, wording.placements(report.predicted_fit)
    if report.validation is not None:
        yield "Validation", validation_wording.validation_rows(report.validation)
        items = report.validation.items
        yield "Worst items", _item_rows([x for x in items if x.status != OUTSIDE_DOMAIN])
        outside = [x for x in items if x.status == OUTSIDE_DOMAIN]
        yield "Outside the export's domain", _item_rows(outside)
        yield "Accuracy on the labelled items", _accuracy_rows(report.validation)
    yield f"Example of {report.task}", wording.example(report)
    yield "Predicted by emulation, not measured", wording.predictions(report, PROCESSORS)
    yield "Supported shapes", wording.supported_shapes(report)
    yield "Supported values", wording.supported_values(report)
    yield "Notes", zip(report.notes)


def _precision_section(precision: Precision) -> Section:
    if precision.int8_share is not None:
        rows = wording.quantization_configs(precision.layers) or [("none can be quantized",)]
        return f"Layers ({wording.quantized_share(precision)})", rows
    largest_first = sorted(precision.regions, key=lambda region: -len(region.nodes))
    rows = wording.regions(largest_first[:_MAX_REGIONS]) or [("nothing",)]
    if len(largest_first) > _MAX_REGIONS:
        rows.append(("...", f"{len(largest_first) - _MAX_REGIONS} more", "see report.html"))
    share = wording.float_share(precision)
    return f"Kept in fp32 ({share})" if share else "Kept in fp32", rows


def _item_rows(items: Sequence[ItemResult]) -> list[Row]:
    """List the first items of `validate --inputs`, each with its figures and its text."""
    rows: list[Row] = []
    for item in items[:_MAX_ITEMS]:
        worst, text = item.worst, item.reason
        if worst is not None and worst.output:
            figures = item.reason or validation_wording.worst_metrics([worst])
            text = f"{item.status}: {worst.output}{' ' if item.reason else ': '}{figures}"
        rows.append((item.location, text))
        rows += [("", _excerpt(text)) for text in (item.text, item.text_pair) if text is not None]
        if item.source_label != item.exported_label:
            labels = f"{item.source_label!r} in the source, {item.exported_label!r} in the export"
            rows.append(("", f"predicted as {labels}"))
    if len(items) > _MAX_ITEMS:
        rows.append(("...", f"{len(items) - _MAX_ITEMS:,} more, which --json lists"))
    return rows


def _excerpt(text: str) -> str:
    """Quote the start of the user's text on one line, with all that is not printable escaped."""
    return repr(text[:_MAX_EXCERPT]) + "..." * (len(text) > _MAX_EXCERPT)


def _accuracy_rows(validation: Validation) -> list[Row]:
    found = validation.accuracy
    if found is None:
        return []
    rows: list[Row] = [
        (side, f"{share:.1%}", f"{round(share * found.labelled):,} of {found.labelled:,} right")
        for side, share in (("Source model", found.source), ("Export", found.exported))
    ]
    return [*rows, ("Changed", "", wording.counted(found.changed, "prediction"))]
