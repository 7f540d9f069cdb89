"""Running a saved graph on test cases in bounded memory. No case's outputs are kept."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.data.cases import Case
from export_model.execution.blocks import BlockRunner
from export_model.execution.isolation import IsolatedSession
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.analysis.randomness import random_nodes
from export_model.graph.ports import as_input_types
from export_model.passes.base import Pass
from export_model.providers.lookup import host, provider_named
from export_model.providers.provider import Provider
from export_model.providers.sessions import SessionError, runs_in_place
from export_model.report import Check
from export_model.report.notes import add_note
from export_model.report.schema import FULL_TEXT
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import DecoderSpec, token_input

logger = logging.getLogger(__name__)

LARGEST_SESSION_BYTES = 4_000_000_000
"""The CPU runs a graph block by block if one session would hold more weights than this."""
IN_PLACE = ", with the cache updated in place"
"""Ends the label of a decoder's step that ran with one buffer for each past and its present."""

Run = Arrays | str
"""The outputs of one case, or the error that stopped it."""


@np.errstate(over="ignore")  # a large value probe, for an input in fp16
def run_cases(
    check: Check,
    path: Path | None,
    model: ir.Model,
    emulation: Pass | None,
    cases: Sequence[Case],
    take: Callable[[Case, Run], None],
    take_in_place: Callable[[Case, Case, Run], None],
) -> None:
    """Pass each case's run to `take`, and record the node placement in `check`.

    `model` is the graph at `path`, if it is saved. The session is the one that `load` would open,
    unless the check is emulated or the graph is too large or random. Raises SessionError if no
    session opens.

    If generation would update a decoder's cache in place, its cases then run in that way too.
    `take_in_place` gets the case, a copy of it that describes that run, and the run.
    """
    provider = provider_named(check.provider)
    rewritten = in_standard_ops(model, emulation) if check.emulated or check.expanded else None
    in_place = runs_in_place(provider, model, rewritten)
    # A rollout needs each step's outputs before its next step can enter the first block.
    if _needs_blocks(model, provider) and not any(case.rollout for case in cases):
        if rewritten is None:  # show that the file opens. Unoptimized, it copies no weights.
            with IsolatedSession(path or model, as_written=True) as session:
                _record_placement(check, session)
        _run_in_blocks(rewritten or model, check.emulated, cases, take)
        if in_place:
            add_note(
                "Blocks cannot update the cache in place, as generation does. On the CPU, only the "
                "end-to-end check of a transformers export runs this graph in that way."
            )
        return
    if rewritten is None and path is not None and random_nodes(model):
        with IsolatedSession(path, provider) as session:  # as it ships, with noise of its own
            _record_placement(check, session)
            session.run(as_input_types(cases[0].sample.inputs, model))
        rewritten, in_place = model, False
    check.updates_in_place = in_place
    graph = rewritten or path or model
    with IsolatedSession(graph, provider, as_written=check.emulated) as session:
        if rewritten is None:
            _record_placement(check, session)
        for case in cases:
            take(case, _run(session, model, case))
            if in_place and (step := _in_place_case(case, model)) is not None:
                take_in_place(case, step, _run(session, model, step, in_place=True))
            progress.advance()


def _in_place_case(case: Case, model: ir.Model) -> Case | None:
    """Return the case with the outputs that generation reads, or None if it is not to run so.

    Long texts and chats are left out. They measure rounding, and would take as long again.
    """
    spec, inputs = DecoderSpec.of(model.graph), case.sample.inputs
    assert spec is not None
    ids, outputs = inputs.get(token_input(inputs)), [spec.logits, *spec.state.values()]
    if ids is not None and ids.ndim == 3:  # embeddings
        ids = ids[..., 0]
    if ids is None or ids.ndim != 2 or not 0 < ids.size < FULL_TEXT or case.sample.ends_in_replies:
        return None
    if not case.expected.keys() >= set(outputs):
        return None
    past, present = next(iter(spec.growing.items()))
    if case.expected[present].shape[2] != inputs[past].shape[2] + ids.shape[1]:
        return None  # an ONNX file's axes may be unrelated, and then its guessed sizes are no step
    sample = dataclasses.replace(case.sample, label=case.sample.label + IN_PLACE)
    expected = {name: case.expected[name] for name in outputs}
    return dataclasses.replace(case, sample=sample, expected=expected)


def run_with_inner_tensors(
    model: ir.Model,
    tensors: Iterable[ir.Value],
    samples: Sequence[Arrays],
    provider: Provider | None = None,
    as_written: bool = False,
) -> Iterator[Arrays]:
    """Add `tensors` to the model's outputs, and run it on each sample as a check would.

    A run that stops gives no outputs. The check meets the same error, and reports it.
    """
    model.graph.outputs.extend([x for x in dict.fromkeys(tensors) if not x.is_graph_output()])
    done = 0
    try:
        for outputs in _each_run(model, samples, provider or host(), as_written):
            done += 1
            yield outputs
    except SessionError as error:
        logger.debug("No session shows the graph's inner tensors: %s", error.cause)
    yield from ({} for _ in samples[done:])


def _each_run(
    model: ir.Model, samples: Sequence[Arrays], provider: Provider, as_written: bool
) -> Iterator[Arrays]:
    if _needs_blocks(model, provider):
        with BlockRunner(model, samples, keep_going=True, as_written=as_written) as runner:
            for index, outputs in enumerate(runner.outputs()):
                yield {} if index in runner.errors else outputs
        return
    with IsolatedSession(model, provider, as_written=as_written) as session:
        for inputs in samples:
            try:
                yield session.run(as_input_types(inputs, model))
            except SessionError as error:
                logger.debug("A run for the graph's inner tensors stopped: %s", error.cause)
                yield {}


def _needs_blocks(model: ir.Model, provider: Provider) -> bool:
    return provider.is_host and session_bytes(model) > LARGEST_SESSION_BYTES


def session_bytes(model: ir.Model) -> int:
    """Estimate the weights that a session on the CPU holds, after it has packed them.

    It widens fp16 weights to fp32, and integer ones too unless an integer kernel reads them.
    """
    total = 0
    for value in q.all_values(model):
        if (tensor := q.stored(value)) is not None:
            is_cast = any(q.kind(x) in ("Cast", "DequantizeLinear") for x in q.readers(value))
            total += 4 * tensor.size if is_cast or tensor.dtype == q.FLOAT16 else tensor.nbytes
    return total


def _record_placement(check: Check, session: IsolatedSession) -> None:
    placement = session.placement
    check.taken, check.left_on_cpu = placement.taken, placement.left_on_cpu
    check.reason, check.bf16 = placement.fault, check.bf16 or placement.bf16


def _run(session: IsolatedSession, model: ir.Model, case: Case, in_place: bool = False) -> Run:
    def call(inputs: Arrays) -> Arrays:
        return session.run(as_input_types(inputs, model), in_place)

    try:
        return call(case.sample.inputs) if case.rollout is None else case.rollout.last_outputs(call)
    except SessionError as error:
        return _stopped(case, error)


def _run_in_blocks(
    model: ir.Model,
    as_written: bool,
    cases: Sequence[Case],
    take: Callable[[Case, Run], None],
) -> None:
    if not as_written:
        add_note(
            f"A session would hold over {LARGEST_SESSION_BYTES / 1e9:g} GB of weights, so the CPU "
            "ran the saved graph block by block. Each block had the optimizations and kernels "
            "that load() gives the whole graph."
        )
    samples = [case.sample.inputs for case in cases]
    with BlockRunner(
        model, samples, counted=True, keep_going=True, as_written=as_written
    ) as runner:
        outputs, errors = runner.outputs(), runner.errors
        for index, case in enumerate(cases):
            run = next(outputs)
            take(case, _stopped(case, errors[index]) if index in errors else run)
            del run


def _stopped(case: Case, error: SessionError) -> str:
    logger.debug("The run on %s stopped: %s", case.sample.label, error.cause)
    return f"{error.cause.rstrip('.')}, on {case.sample.label}"
