"""The terminal's rows for `validate --inputs`, which quote the user's own data."""

from __future__ import annotations

from collections.abc import Sequence

from export_model.report.validation import OUTSIDE_DOMAIN, ItemResult, Validation
from export_model.report.wording import Row, counted, worst_metrics

_ITEMS_SHOWN, _LONGEST_EXCERPT = 5, 70


def worst_items(validation: Validation) -> list[Row]:
    """List the compared items that did worst, each with its figures and its text."""
    return _item_rows([item for item in validation.items if item.status != OUTSIDE_DOMAIN])


def items_outside_domain(validation: Validation) -> list[Row]:
    return _item_rows([item for item in validation.items if item.status == OUTSIDE_DOMAIN])


def _item_rows(items: Sequence[ItemResult]) -> list[Row]:
    rows: list[Row] = []
    for item in items[:_ITEMS_SHOWN]:
        worst, text = item.worst, item.reason
        if worst is not None and worst.output:
            figures = item.reason or worst_metrics([worst])
            text = f"{item.status}: {worst.output}{' ' if item.reason else ': '}{figures}"
        rows.append((item.location, text))
        rows += [("", _excerpt(text)) for text in (item.text, item.text_pair) if text is not None]
        if item.source_label != item.exported_label:
            labels = f"{item.source_label!r} in the source, {item.exported_label!r} in the export"
            rows.append(("", f"predicted as {labels}"))
    if len(items) > _ITEMS_SHOWN:
        rows.append(("...", f"{len(items) - _ITEMS_SHOWN:,} more, which --json lists"))
    return rows


def _excerpt(text: str) -> str:
    """Quote the start of the user's text on one line, with all that is not printable escaped."""
    return repr(text[:_LONGEST_EXCERPT]) + "..." * (len(text) > _LONGEST_EXCERPT)


def accuracy(validation: Validation) -> list[Row]:
    found = validation.accuracy
    if found is None:
        return []
    rows: list[Row] = [
        (side, f"{share:.1%}", f"{round(share * found.labelled):,} of {found.labelled:,} right")
        for side, share in (("Source model", found.source), ("Export", found.exported))
    ]
    return [*rows, ("Changed", "", counted(found.changed, "prediction"))]
