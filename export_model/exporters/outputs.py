"""Keeping only the outputs that the user names.

The whole model is captured, so one cached graph serves any choice of outputs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from export_model.errors import InputError, unknown
from export_model.graph import query as q
from export_model.graph.builder import end_edit
from export_model.report.notes import add_note
from export_model.shapes.decoder import DecoderSpec

_T = TypeVar("_T")


def require_outputs(wanted: Collection[str], available: Sequence[str]) -> None:
    for name in wanted:
        if name not in available:
            raise unknown("output", name, available)


def keep_outputs(model: ir.Model, wanted: Collection[str]) -> list[str]:
    """Remove the other outputs, and what only they need. Returns the names of all that it had.

    The outputs keep their order, and every input stays. With none `wanted`, nothing is done, and
    the list is empty.
    """
    if not wanted:
        return []
    graph, names = model.graph, list(map(q.name_of, model.graph.outputs))
    require_outputs(wanted, names)
    _require_decoder_state(graph, wanted)
    was_read = list(filter(_is_read, graph.inputs))
    kept = [value for value in graph.outputs if value.name in wanted]
    graph.outputs.clear()
    graph.outputs.extend(kept)
    end_edit(model)
    unread = [f"'{value.name}'" for value in was_read if not _is_read(value)]
    if unread:
        add_note(
            f"No output that is kept reads {' or '.join(unread)}. The graph keeps all its inputs, "
            "so pass any supported value there."
        )
    return names


def only(outputs: Mapping[str, _T], wanted: Collection[str]) -> dict[str, _T]:
    """Return the `wanted` outputs of a run, or all of them if none is named."""
    return {name: array for name, array in outputs.items() if name in wanted or not wanted}


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _require_decoder_state(graph: ir.Graph, wanted: Collection[str]) -> None:
    decoder = DecoderSpec.of(graph)
    needed = [] if decoder is None else [decoder.logits, *decoder.state.values()]
    missing = [name for name in needed if name not in wanted]
    if missing:
        raise InputError(
            f"--outputs leaves out '{missing[0]}', and a decoder needs its logits and all of its "
            "cache to go on to the next token.",
            "Drop --outputs, or name all of those too.",
        )
