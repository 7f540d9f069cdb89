"""Matching the user's labels to a classifier's classes, and counting the right predictions."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from export_model.data.items import Item
from export_model.errors import InputError
from export_model.report import Accuracy, Check, ItemResult
from export_model.report.notes import add_note
from export_model.shapes.decoder import LOGITS
from export_model.workflow.user_data.graphs import ExportedGraph

_TRUTH_VALUES = {"false": 0, "true": 1}
_MOST_SHOWN = 20


@dataclass
class Labels:
    names: Sequence[str]
    """The name of each class, by its id."""
    wanted: dict[Item, int]
    """The right class of each item that has a label."""
    _source: dict[Item, int | None] = field(default_factory=dict)
    _exported: dict[str, dict[Item, int | None]] = field(default_factory=dict)
    """The predicted classes of the items that ran. The export's are kept for each check."""

    def record_source(self, item: Item, logits: np.ndarray) -> None:
        self._source[item] = _predicted(logits)

    def record_export(self, check: Check, item: Item, logits: np.ndarray) -> None:
        self._exported.setdefault(check.label, {})[item] = _predicted(logits)

    def accuracy(self, results: Mapping[Item, ItemResult]) -> Accuracy | None:
        """Count the right labels of the source model, and of the export in its worst check.

        The classes' names are filled into `results`.
        """
        source = self._source
        if not source:
            return None

        def share(predicted: Mapping[Item, int | None]) -> float:
            return sum(predicted.get(item) == self.wanted[item] for item in source) / len(source)

        exported = min(self._exported.values(), key=share, default={})
        for item in source:
            ids, result = (self.wanted[item], source[item], exported.get(item)), results[item]
            names = (None if x is None else self.names[x] for x in ids)
            result.label, result.source_label, result.exported_label = names
        changed = sum(source[item] != exported.get(item) for item in source)
        return Accuracy(len(source), share(source), share(exported), changed)


def _predicted(logits: np.ndarray) -> int | None:
    """Return the class of the first row. One logit stands for two classes."""
    row = logits[0]
    if np.isnan(row).any():
        return None
    return int(row[0] > 0 if len(row) == 1 else row.argmax())


def match_labels(graph: ExportedGraph, items: Sequence[Item]) -> Labels | None:
    """Return the items' classes. If they have labels that give no accuracy, a note says why."""
    labelled = {item: item.label for item in items if item.label is not None}
    if not labelled:
        return None
    logits, config = graph.saved_cases[0].expected.get(LOGITS), _config(graph)
    if reason := _why_no_accuracy(logits, config.get("problem_type"), labelled.values()):
        add_note(f"The labels give no accuracy, since {reason}.")
        return None
    assert logits is not None
    if logits.shape[1] == 1:
        add_note("For accuracy, a score above 0 counts as label 1. That is a sigmoid above 0.5.")
        names = ["0", "1"]
    else:
        id2label = config.get("id2label")
        known = id2label if isinstance(id2label, dict) else {}
        names = [str(known.get(str(index), f"LABEL_{index}")) for index in range(logits.shape[1])]
    return Labels(names, _class_ids(labelled, names))


def _why_no_accuracy(logits: np.ndarray | None, problem: object, labels: Iterable[str]) -> str:
    if logits is None or logits.ndim != 2:
        return "this model does not give one row of logits for a text"
    if problem in ("regression", "multi_label_classification"):
        return f"the model's problem_type is {problem}"
    if logits.shape[1] == 1 and any(_as_id(label, 2) is None for label in labels):
        return "the model gives one score, and the labels are not all 0 or 1"
    return ""


def _config(graph: ExportedGraph) -> dict[str, object]:
    path = graph.folder / "config.json"
    return dict(json.loads(path.read_bytes())) if path.name in graph.report.files else {}


def _as_id(label: str, count: int) -> int | None:
    """Read a class's number. pandas writes 1.0 for 1 if a column has gaps."""
    if count == 2 and label.casefold() in _TRUTH_VALUES:
        return _TRUTH_VALUES[label.casefold()]
    try:
        number = float(label)
    except ValueError:
        return None
    return int(number) if number.is_integer() and 0 <= number < count else None


def _as_name(label: str, names: Sequence[str]) -> int | None:
    if label in names:
        return names.index(label)
    folded = [name.strip().casefold() for name in names]
    wanted = label.casefold().removesuffix(".0")
    return folded.index(wanted) if folded.count(wanted) == 1 else None


def _class_ids(labelled: dict[Item, str], names: Sequence[str]) -> dict[Item, int]:
    """Read the labels as names or as ids. If a name is a number, all are read in the same way."""
    by_name = {label: _as_name(label, names) for label in set(labelled.values())}
    by_id = {label: _as_id(label, len(names)) for label in by_name}
    if None not in by_id.values() and None in by_name.values():
        found = by_id
    elif any(_as_id(name, len(names)) not in (None, index) for index, name in enumerate(names)):
        add_note("The model's class names are numbers. The labels were read as names, not as ids.")
        found = by_name
    else:
        found = {label: by_id[label] if x is None else x for label, x in by_name.items()}
    ids = {}
    for item, label in labelled.items():
        if (index := found[label]) is None:
            shown = _listed(list(map(repr, names)))
            raise InputError(
                f"{item.location}, has the label {label[:80]!r}, which is not one of the model's.",
                f"Give names ({shown}) or ids from 0 to {len(names) - 1}, or leave it empty.",
            )
        ids[item] = index
    if as_ids := sorted({ids[item] for item, x in labelled.items() if found[x] != by_name[x]}):
        mapping = _listed([f"{index} is {names[index]!r}" for index in as_ids])
        add_note(
            f"Labels were read as class ids, which start at 0: {mapping}. If you meant other "
            "classes, give their names."
        )
    return ids


def _listed(texts: Sequence[str]) -> str:
    return ", ".join(texts[:_MOST_SHOWN]) + ", ..." * (len(texts) > _MOST_SHOWN)
