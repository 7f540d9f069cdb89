"""Opening an untouched ONNX file as the reference."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from export_model.data.cases import Case
from export_model.execution.isolation import IsolatedSession
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis import decisions
from export_model.graph.analysis.randomness import number_random_nodes, random_nodes
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.passes.fixed_noise import as_reference
from export_model.providers.sessions import SessionError
from export_model.validation.forced_decisions import ranking_keys

logger = logging.getLogger(__name__)


def is_quantized(model: ir.Model) -> bool:
    """Tell whether the graph rounds its activations to integers."""
    return any(
        q.kind(node) in (*ops.INTEGER_LINEAR_OPS, ops.MATMUL_NBITS)
        or node.op_type.endswith("QuantizeLinear")
        for node in q.all_nodes(model.graph)
    )


def open_original(path: Path, model: ir.Model) -> IsolatedSession:
    """Open the file that `model` came from, as a rule without onnxruntime's optimizer.

    A quantized file gets the optimizer, which gives it the integer kernels that its users run.
    A file that loads in only one of the two ways is opened in that way.
    """
    original = as_reference(path) if random_nodes(model) else path
    as_written = not is_quantized(model)
    try:
        return IsolatedSession(original, as_written=as_written)
    except SessionError as error:
        logger.debug("%s does not open with as_written=%s: %s", path, as_written, error.cause)
        return IsolatedSession(original, as_written=not as_written)


def add_quantizer_operands(path: Path, cases: Sequence[Case]) -> None:
    """Give the cases the operands of the file's dynamic quantizers, and the outputs of that run.

    One value that is rounded the other way moves later ones, until the outputs differ by all of
    the quantization's noise. With these operands, the export rounds as the original did.
    """
    model = load_graph(path)
    number_random_nodes(model)
    model = with_known_types(model)
    keys = [*decisions.quantizer_keys(model.graph), *ranking_keys(model.graph)]
    try:
        with IsolatedSession(decisions.observing(model, keys)) as session:
            for case in cases:
                run = session.run(case.sample.inputs)
                case.expected = {name: run[name] for name in case.expected}
                case.decision_operands = {key: run[key] for key in keys}
    except SessionError as error:
        logger.debug("%s does not show its quantizers' operands: %s", path, error.cause)
