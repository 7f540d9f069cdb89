"""Comparing onnxruntime-genai's own graphs with the validated ones that they are edits of.

Both run on the CPU, on the export's saved samples. The channels are packed here with numpy.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from export_model.data.cases import read_cases
from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import in_standard_ops
from export_model.folder.layout import EMBEDDING, MODEL, VISION
from export_model.graph import query as q
from export_model.graph.files import load_graph
from export_model.graph.ports import as_input_types
from export_model.passes.packed_embeddings import Packing, join_channels
from export_model.providers.lookup import required_provider
from export_model.providers.sessions import SessionError
from export_model.report import Report
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import EMBEDS
from export_model.shapes.vision_language import FEATURES
from export_model.validation.metrics.measures import (
    decibels,
    misplaced_non_finite,
    rms,
    wrong_shape,
)
from export_model.validation.runs import LARGEST_SESSION_BYTES, session_bytes

DECODER = "decoder"
_MIN_SNR = 60
"""The nodes are the same, but the CPU may skip a rounding to fp16 at a graph's ends."""
_MOST_SAMPLES = 3

_Step = tuple[Arrays, Arrays]
"""The inputs of an edited graph, and the outputs that it must give."""


class GenaiParity:
    """`is_batched` says whether the edited vision graph takes several images at once."""

    def __init__(self, packing: Packing, image_token_id: int, is_batched: bool) -> None:
        self._packing, self._image_token_id, self._is_batched = packing, image_token_id, is_batched

    def first_fault(self, folder: Path, report: Report, edited: Mapping[str, str]) -> str | None:
        """Describe the first difference, if any. `edited` has each graph's file, by component."""
        steps = {VISION: self._vision, EMBEDDING: self._embedding, DECODER: self._decoder}
        for name, file in edited.items():
            own = (folder, report) if name == DECODER else (folder / name, report.components[name])
            samples = [case.sample.inputs for case in read_cases(*own)]
            if name == EMBEDDING:
                samples = list(filter(self._has_all_features, samples))
            try:
                runs = _runs(own[0] / MODEL, samples)
                fault = _compare(folder / file, [steps[name](*run) for run in runs])
            except SessionError as error:
                return f"{file} could not be checked ({error.cause.rstrip('.')})"
            if fault:
                return f"in {file}, {fault}"
        return None

    def _has_all_features(self, inputs: Arrays) -> bool:
        """Random ids may have an image token by chance, which the edited graph refuses."""
        is_image = inputs["input_ids"] == self._image_token_id
        return int(is_image.sum()) <= len(inputs[FEATURES])

    def _features(self, features: Arrays) -> np.ndarray:
        rows = join_channels(features.values(), 1)
        return np.pad(rows, ((0, 0), (0, self._packing.width - rows.shape[1])), constant_values=1)

    def _vision(self, inputs: Arrays, outputs: Arrays) -> _Step:
        features = self._features(outputs)
        if not self._is_batched:
            return inputs, {FEATURES: features}
        twice = {name: np.concatenate([x, x]) for name, x in inputs.items()}
        return twice, {FEATURES: np.stack([features, features])}

    def _embedding(self, inputs: Arrays, outputs: Arrays) -> _Step:
        ids = inputs["input_ids"]
        features = self._features({name: x for name, x in inputs.items() if name != "input_ids"})
        parts = [outputs[name] for name in self._packing.shapes]
        if self._packing.token_types is not None:
            parts.append(ids == self._image_token_id)
        packed = {"input_ids": ids, FEATURES: features[None] if self._is_batched else features}
        return packed, {EMBEDS: join_channels(parts, 2)}

    def _decoder(self, inputs: Arrays, outputs: Arrays) -> _Step:
        packed = {*self._packing.shapes, self._packing.token_types}
        others = {name: x for name, x in inputs.items() if name not in packed}
        return others | {EMBEDS: self._packing.embeddings(inputs)}, outputs


def _runs(path: Path, samples: list[Arrays]) -> list[tuple[Arrays, Arrays]]:
    """Run a validated graph on its first, smallest and median samples."""
    others = sorted(samples[1:], key=lambda inputs: sum(x.size for x in inputs.values()))
    chosen = [samples[0], *others[:: max(len(others) // 2, 1)]][:_MOST_SAMPLES]
    with _opened(path) as run:
        return list(map(run, chosen))


def _compare(path: Path, steps: list[_Step]) -> str:
    """Describe the first output of the graph at `path` that is not as expected, or return ""."""
    with _opened(path) as run:
        for inputs, expected in steps:
            _, actual = run(inputs)
            for name, array in expected.items():
                if fault := _difference(actual[name], array):
                    return f"'{name}' {fault}"
    return ""


def _difference(actual: np.ndarray, expected: np.ndarray) -> str:
    if fault := wrong_shape(actual, expected) or misplaced_non_finite(actual, expected):
        return fault
    is_finite = np.isfinite(expected)
    actual, expected = (x[is_finite].astype(np.float64) for x in (actual, expected))
    snr = decibels(rms(expected), rms(actual - expected))
    return "" if snr >= _MIN_SNR else f"has an SNR of {snr:.0f} dB against the validated graph"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Callable[[Arrays], tuple[Arrays, Arrays]]]:
    """Yield a call that returns the inputs in the graph's own order and types, and the outputs."""
    model = load_graph(path)
    source = path if required_provider(model) is None else in_standard_ops(model)
    names = list(map(q.name_of, model.graph.inputs))
    # Unoptimized, a session copies no weights.
    as_written = session_bytes(model) > LARGEST_SESSION_BYTES
    with IsolatedSession(source, as_written=as_written) as session:

        def run(inputs: Arrays) -> tuple[Arrays, Arrays]:
            inputs = as_input_types({x: inputs[x] for x in names if x in inputs}, model)
            return inputs, session.run(inputs)

        yield run
