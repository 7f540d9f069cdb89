"""Validating packaged graphs against an export's reference outputs.

The export's own thresholds apply. A merged decoder's first step is checked by the keys and values
that it projects, and its later steps by their logits. Both run the same nodes after that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from export_model import progress
from export_model.data.cases import Case, read_cases
from export_model.execution.isolation import IsolatedSession
from export_model.folder.layout import EMBEDDING, ENCODER, MODEL, VISION
from export_model.folder.reports import read_report
from export_model.graph import query as q
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.graph.ports import as_input_types
from export_model.hub import hybrids, vision_language
from export_model.hub.exports import Export
from export_model.hub.graphs import uses_group_query_attention
from export_model.hub.merged_decoder import ENCODER_MASK, ENCODER_OUTPUT, MASK, STATES, USE_CACHE
from export_model.options import Options
from export_model.passes.packed_embeddings import Packing, join_channels
from export_model.providers.lookup import host
from export_model.providers.sessions import SessionError
from export_model.report import Check, Validation
from export_model.report.upgrade import upgrade_thresholds
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import EMBEDS, PAST, is_state, token_input, usual_positions
from export_model.shapes.vision_language import FEATURES
from export_model.validation.checks import with_output_profiles
from export_model.validation.criteria import Criteria
from export_model.validation.verdict import merge, verdict
from export_model.workflow.revalidation import saved_criteria

Call = Callable[[Arrays], Arrays]


def check_graphs(paths: Sequence[Path], export: Export) -> Validation:
    """Compare the graphs at `paths`, of which an encoder is the first, with the references."""
    criteria = saved_criteria(upgrade_thresholds(export.report), Options())
    with IsolatedSession(paths[-1]) as session:
        graph = _Graph(paths[-1], session, hybrids.client_names(export))
        if export.has_vision:
            return merge(_check_vision_language(graph, paths, export, criteria))
        if not export.has_encoder:
            applies = _has_usual_positions if hybrids.derives_position_ids(export) else bool
            return _validate(graph.run, export.folder, criteria, applies)
        # The merged decoder takes no padding in its own tokens.
        later = _validate(graph.later_step, export.folder, criteria, _is_unpadded)
        with IsolatedSession(paths[0]) as encoder_session:
            first_step = functools.partial(graph.first_step, _Graph(paths[0], encoder_session, {}))
            first = _validate(first_step, export.folder / ENCODER, criteria)
    return merge({ENCODER: first, "decoder": later})


def _check_vision_language(
    decoder: _Graph, paths: Sequence[Path], export: Export, criteria: Criteria
) -> dict[str, Validation]:
    """Check the three graphs. Image features replace rows of the embeddings, as in the client."""
    packing, components = Packing.of(load_graph(export.folder / MODEL)), export.report.components
    features = {port.name: (port.shape or [])[1:] for port in components[VISION].outputs}

    def decode(inputs: Arrays) -> Arrays:
        return decoder.run(inputs | {EMBEDS: packing.embeddings(inputs)})

    def encode(inputs: Arrays) -> Arrays:
        return _unpacked(graphs[VISION].run(inputs)[FEATURES], features)

    def embed(inputs: Arrays) -> Arrays:
        embeddings = np.array(graphs[EMBEDDING].run(inputs)[EMBEDS])
        if len(rows := join_channels([inputs[name] for name in features], 1)):
            is_image = inputs["input_ids"] == vision_language.image_token_id(export)
            embeddings[is_image, : rows.shape[1]] = rows
        return _unpacked(embeddings, packing.shapes)

    results = {"decoder": _validate(decode, export.folder, criteria, _has_no_later_positions)}
    graphs: dict[str, _Graph] = {}
    for name, path, call in zip((VISION, EMBEDDING), paths, (encode, embed), strict=False):
        with IsolatedSession(path) as session:
            graphs[name] = _Graph(path, session, vision_language.input_names(export))
            results[name] = _validate(call, export.folder / name, criteria)
    return results


def _unpacked(array: np.ndarray, shapes: Mapping[str, Sequence[Any]]) -> Arrays:
    """Divide the first channels among tensors that have these shapes for each token."""
    parts = np.split(array, np.cumsum([math.prod(shape) for shape in shapes.values()]), -1)
    pairs = zip(shapes, parts, strict=False)
    return {name: part.reshape(*array.shape[:-1], *shapes[name]) for name, part in pairs}


class _Graph:
    """A packaged graph, which takes the inputs of the export's own graphs."""

    def __init__(self, path: Path, session: IsolatedSession, renamed: Mapping[str, str]) -> None:
        self._renamed = renamed
        self._model, self._session = load_graph(path), session
        self._shapes = {q.name_of(x): q.dims(x) or [] for x in self._model.graph.inputs}
        self._uses_group_query_attention = uses_group_query_attention(self._model)

    def run(self, inputs: Arrays) -> Arrays:
        inputs = {self._renamed.get(name, name): array for name, array in inputs.items()}
        wanted = {name: array for name, array in inputs.items() if name in self._shapes}
        steps = self._allowed_steps(as_input_types(wanted, self._model))
        own_names = {new: old for old, new in self._renamed.items()}
        results = [
            {own_names.get(name, name): array for name, array in self._session.run(step).items()}
            for step in steps
        ]
        if len(results) == 1:
            return results[0]
        return {name: np.concatenate([each[name] for each in results]) for name in results[0]}

    def _allowed_steps(self, inputs: Arrays) -> Iterator[Arrays]:
        """Yield the whole batch, or each text by itself where GroupQueryAttention demands it."""
        past = next((x.shape[2] for name, x in inputs.items() if is_state(name)), 0)
        new = inputs.get(token_input(inputs), np.zeros((1, 1)))
        if not (self._uses_group_query_attention and past and new.shape[1] > 1):
            yield inputs
            return
        for row in range(len(new)):
            yield {name: _one_text(name, array, row) for name, array in inputs.items()}

    def first_step(self, encoder: _Graph, inputs: Arrays) -> Arrays:
        """Run the encoder, and then the step of the merged decoder that projects its states."""
        encoded = encoder.run(inputs)
        batch = len(encoded[ENCODER_OUTPUT])
        step = {
            name: np.zeros([batch, *(x if isinstance(x, int) else 0 for x in shape[1:])])
            for name, shape in self._shapes.items()
            if is_state(name)
        }
        step |= {"input_ids": np.zeros((batch, 1), np.int64), STATES: encoded[ENCODER_OUTPUT]}
        step |= {ENCODER_MASK: inputs[MASK]} if MASK in inputs else {}
        return self.run(step | {USE_CACHE: np.array([False])}) | encoded

    def later_step(self, inputs: Arrays) -> Arrays:
        """Run the decoder on given keys and values. If it read the states, NaN would show."""
        batch, _, length, _ = inputs[f"{PAST}.0.encoder.key"].shape
        states = np.full((batch, length, int(self._shapes[STATES][2] or 0)), np.nan, np.float32)
        return self.run(inputs | {STATES: states, USE_CACHE: np.array([True])})


def _one_text(name: str, array: np.ndarray, row: int) -> np.ndarray:
    batch_axis = array.ndim - 2 if name == "position_ids" else 0
    return array if name == USE_CACHE else array.take([row], batch_axis)


def _has_usual_positions(case: Case) -> bool:
    mask, positions = (case.sample.inputs[name] for name in (MASK, "position_ids"))
    return np.array_equal(positions, usual_positions(mask)[:, -positions.shape[1] :])


def _has_no_later_positions(case: Case) -> bool:
    mask, positions = (case.sample.inputs[name] for name in (MASK, "position_ids"))
    usual = usual_positions(mask)[:, -positions.shape[-1] :]
    return positions.ndim == 2 or bool((positions <= usual).all())


def _is_unpadded(case: Case) -> bool:
    return MASK not in case.sample.inputs or bool(case.sample.inputs[MASK].all())


def _validate(
    call: Call, folder: Path, criteria: Criteria, applies: Callable[[Case], bool] = bool
) -> Validation:
    """Judge a call on the reference samples of the graph in `folder`."""
    cases = read_cases(folder, read_report(folder))
    criteria = with_output_profiles(criteria, with_known_types(load_graph(folder / MODEL)), cases)
    check = Check(host().name, "failed")
    for case in progress.track(list(filter(applies, cases)), "Validating the packaged files"):
        sample = case.sample
        try:
            outputs = call(sample.inputs)
        except SessionError as error:
            check.reason = f"{error.cause.rstrip('.')}, on {sample.label}"
            break
        check.comparisons += criteria.for_sample(sample).compare_all(
            outputs, case.expected, sample.label, sample.inputs
        )
    if not check.comparisons:
        check.reason = check.reason or "no reference sample applies"
    if not check.reason and all(comparison.passed for comparison in check.comparisons):
        check.status = "passed"
    return verdict([check], criteria)
