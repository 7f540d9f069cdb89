"""Answering a component's call with the graph that was recorded for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from export_model.errors import InputError
from export_model.inference.diffusers import results, signatures
from export_model.inference.diffusers.signatures import Recording, Signature
from export_model.inference.transformers import binding
from export_model.runtime.model import Model


def replay(
    recording: Recording,
    model_in: Callable[[str], Model],
    entry: str,
    arguments: dict[str, Any],
) -> Any:
    graphs = {folder: x for folder, x in recording.graphs.items() if x.entry == entry}
    if not graphs:
        raise InputError(
            f"That calls {entry}, which the pipeline did not call when it was exported.",
            "Leave that option out.",
        )
    runs = []
    for item in signatures.items_of(arguments, next(iter(graphs.values())).by_item):
        folder, given = _fitting(graphs, entry, signatures.by_path(item))
        outputs = model_in(folder)(signatures.graph_inputs(given, graphs[folder].inputs))
        runs.append(binding.as_tensors(outputs))
    for name, description in graphs[folder].changes.items():
        changed, value = arguments[name], results.rebuild(description, list(runs))
        changed.clear()
        (changed.extend if isinstance(changed, list) else changed.update)(value)
    return results.rebuild(graphs[folder].result, list(runs))


def _fitting(
    graphs: Mapping[str, Signature], entry: str, given: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    faults = []
    for folder, signature in graphs.items():
        whole = signatures.completed(given, signature.inputs)
        faults.append(signatures.misfit(whole, signature))
        if faults[-1] is None:
            return folder, whole
    raise InputError(
        f"In its call to {entry}, the pipeline {faults[0]}.",
        "Leave out the option that changes this, or use the size that was exported.",
    )
