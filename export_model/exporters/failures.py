"""Turning an exception from capture into a few lines that point at the model's code."""

from __future__ import annotations

import re
import sysconfig
import traceback
from pathlib import Path

import onnxscript
import torch

import export_model
from export_model.errors import ExportError, first_line

_MACHINERY = tuple(str(Path(m.__file__ or "").parent) for m in (torch, onnxscript, export_model))


def _chain(error: BaseException) -> list[BaseException]:
    errors = [error]
    while errors[-1].__cause__ is not None:
        errors.append(errors[-1].__cause__)
    return errors


def place(error: BaseException) -> str:
    """The innermost line of the user's code, or else of the model's library."""
    frames = [f for each in _chain(error) for f in traceback.extract_tb(each.__traceback__)]
    frames = [f for f in frames if f.line and not f.filename.startswith((*_MACHINERY, "<"))]
    installed = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    frames = [f for f in frames if not f.filename.startswith(installed)] or frames
    if not frames:
        return ""
    return (
        f"\n  {frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name}\n    "
        f"{frames[-1].line}"
    )


def explain(error: Exception, program: torch.export.ExportedProgram | None) -> ExportError:
    """`program` is set if capture worked and translation did not."""
    errors = _chain(error)
    ours = next((each for each in errors if isinstance(each, ExportError)), None)
    if ours is not None:
        return ours
    cause = first_line(errors[-1], 240)
    if program is not None:
        return ExportError(
            f"An op could not be translated to ONNX: {cause}{_traced_place(error, program)}",
            "Write that step with other PyTorch ops, or move it out of the model.",
        )
    if "data-dependent" in str(error) or "data dependent" in str(error):
        cause = "Python code depends on a tensor's values, which a graph cannot follow."
        remedy = "Use torch.where or torch.cond in place of `if`, and avoid .item() and .tolist()."
    elif "numpy" in str(error):
        remedy = "Keep the computation in torch: a graph cannot follow numpy."
    else:
        remedy = "Rewrite that line so that torch.export can trace it, or try static shapes."
    return ExportError(f"torch.export could not capture the model. {cause}{place(error)}", remedy)


def _traced_place(error: Exception, program: torch.export.ExportedProgram) -> str:
    match = re.search(r"translating node %(\w+)", str(error))
    node = next((n for n in program.graph.nodes if match and n.name == match[1]), None)
    frames = re.findall(
        r'File "(.+)", (line \d+, in .+)\n\s*(.+)', node.meta.get("stack_trace", "") if node else ""
    )
    lines = [
        f"\n  {file}, {where}\n    {code}"
        for file, where, code in frames
        if not file.startswith(_MACHINERY)
    ]
    return lines[-1] if lines else ""
