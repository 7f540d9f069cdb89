"""Opening an untouched ONNX file as the reference."""

from __future__ import annotations

import logging
from pathlib import Path

import onnx_ir as ir

from export_model.execution.isolation import IsolatedSession
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.analysis.randomness import random_nodes
from export_model.passes.fixed_noise import as_reference
from export_model.providers.sessions import SessionError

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
