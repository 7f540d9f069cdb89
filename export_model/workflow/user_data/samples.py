"""From one of the user's items to the samples that a graph runs for it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from export_model.data.corpus import read_pixels
from export_model.data.items import Item, Modality
from export_model.errors import InputError, needing_all_packages
from export_model.report.notes import add_note
from export_model.shapes import input_checks
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.decoder import PAST, PRESENT, DecoderSpec, at_start
from export_model.shapes.value_ranges import check_types
from export_model.workflow.user_data.graphs import ExportedGraph

if TYPE_CHECKING:
    from export_model.models.transformers.item_inputs import Preprocessor

_VAE_ENCODER = "diffusers-vae-encoder"
_MAIN_INPUTS = {
    Modality.TEXT: {"input_ids"},
    Modality.IMAGE: {"pixel_values"},
    Modality.SOUND: {"input_values", "input_features"},
}
_ARRAYS_REMEDY = "Give its own tensors, as FILE.npz."


def require_modalities(graph: ExportedGraph, items: Iterable[Item]) -> None:
    """Refuse items for which the graph has no input. This needs no source model."""
    names = [port.name for port in graph.report.inputs]
    for modality, item in {item.modality: item for item in items}.items():
        is_vae = (modality, graph.report.kind) == (Modality.IMAGE, _VAE_ENCODER)
        if modality != Modality.ARRAYS and not is_vae and _MAIN_INPUTS[modality].isdisjoint(names):
            raise InputError(
                f"--inputs has {modality}, such as {item.file}, but none of this model's inputs is "
                f"known to take them: {', '.join(names[:6])}.",
                _ARRAYS_REMEDY,
            )


class ItemSampler:
    """Makes the samples of `graph`, which is the first that runs."""

    def __init__(self, graph: ExportedGraph, export: Path, source: Path | None) -> None:
        """`export` and `source` are the folders that may have a tokenizer or a processor."""
        self._graph, self._export, self._source = graph, export, source

    def samples(self, item: Item) -> tuple[list[Sample], bool]:
        """Return an item's samples, and whether its text may have been cut off."""
        if item.modality == Modality.ARRAYS:
            return [self._given(item)], False
        if self._graph.report.kind == _VAE_ENCODER:
            add_note("Each image was scaled and cropped to the VAE's typical size.")
            size = self._graph.report.natural_shapes["sample"][1:]
            parts, truncated = [{"sample": read_pixels(Path(item.file), *size)[None]}], False
        else:
            parts, truncated = self._preprocessed(item)
        samples = []
        for number, inputs in enumerate(parts, 1):
            label = item.location + (f", part {number}" if len(parts) > 1 else "")
            if not all(array.size for array in inputs.values()):
                raise InputError(f"The tokenizer finds no token in {label}.", "Remove that item.")
            both = self._with_other_modality(inputs)
            samples.append(Sample(label, with_derived_inputs(self._graph, both)))
        return samples, truncated

    def _given(self, item: Item) -> Sample:
        ports, given = self._graph.source_ports, item.given
        if isinstance(given, str | os.PathLike):
            given = input_checks.read_sample(Path(item.file), ports)
        inputs = input_checks.by_name(given, ports, item.file)
        sample = Sample(item.file, input_checks.conform(inputs, ports, item.file))
        check_types(inputs, self._graph.report.value_ranges, item.file)
        return sample

    @functools.cached_property
    def _preprocessors(self) -> Sequence[Preprocessor]:
        if self._source is None:
            return []
        with needing_all_packages():
            from export_model.models.transformers.item_inputs import Preprocessor

        return [Preprocessor(folder, self._graph.report) for folder in (self._source, self._export)]

    def _preprocessed(self, item: Item) -> tuple[list[Arrays], bool]:
        """Apply the source's preprocessing, which the export's own copy must agree with."""
        results = [each(item) for each in self._preprocessors if each.can_process(item.modality)]
        what = "tokenizer" if item.modality == Modality.TEXT else "processor"
        if not results:
            raise InputError(
                f"--inputs has {item.modality}, but the source model has no {what} to turn them "
                "into tensors.",
                _ARRAYS_REMEDY,
            )
        first, last = results[0].parts, results[-1].parts
        if len(first) != len(last) or not all(map(_are_equal, first, last)):
            raise InputError(
                f"The source's {what} and the one in {self._export} give different inputs for "
                f"{item.location}.",
                "Give --model the checkpoint that was exported. If it is that one, please report "
                "this bug.",
            )
        return results[0]

    def _with_other_modality(self, inputs: Arrays) -> Arrays:
        """Give a model such as CLIP a saved image beside a text, or the reverse."""
        saved = self._graph.saved_inputs
        if sum(not names.isdisjoint(saved) for names in _MAIN_INPUTS.values()) < 2:
            return inputs
        add_note("The model takes two kinds of input. The other kind came from a saved sample.")
        return {name: array[:1] for name, array in saved.items()} | inputs


def _are_equal(a: Arrays, b: Arrays) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[x], b[x], equal_nan=True) for x in a)


def cross_attention_inputs(encoder_outputs: Arrays) -> Arrays:
    """Return the inputs that a decoder gets from its encoder's outputs."""
    cache = {name: x for name, x in encoder_outputs.items() if name.startswith(PRESENT)}
    return {name.replace(PRESENT, PAST): array for name, array in cache.items()}


def with_derived_inputs(graph: ExportedGraph, inputs: Arrays) -> Arrays:
    """Add the inputs that follow from the tokens, and repeat the item to fill a fixed batch."""
    saved, implied = graph.saved_inputs, {}
    if "input_ids" in inputs:
        ids = inputs["input_ids"]
        implied = {"attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    decoder = DecoderSpec.of(graph.report)
    for name in decoder.state if decoder else ():
        implied[name] = at_start(name, saved[name], 1)
    available, arrays = implied | inputs, {}
    for port in graph.report.inputs:
        if port.name not in available:
            raise InputError(
                f"The model's input '{port.name}' cannot be made from a text, an image or a sound.",
                _ARRAYS_REMEDY,
            )
        array, batch = available[port.name].astype(saved[port.name].dtype), (port.shape or [1])[0]
        arrays[port.name] = array.repeat(batch, 0) if isinstance(batch, int) else array
    return arrays
