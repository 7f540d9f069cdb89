"""Turning an exception from capture into a few lines: whose fault it is, where, and the remedy."""

from __future__ import annotations

import functools
import importlib.util
import linecache
import os
import re
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

import onnx_ir
import onnxscript
import torch

import export_model
from export_model.errors import ExportError, first_line


def _home(module: object) -> str:
    return f"{Path(getattr(module, '__file__', '')).parent}/".replace("/", os.sep)


_OURS, _TORCH = _home(export_model), _home(torch)
_MACHINERY = (_OURS, _TORCH, _home(onnxscript), _home(onnx_ir), "<")
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_LIBRARIES = tuple(
    f"{Path(found.origin).parent}{os.sep}"
    for name in ("transformers", "diffusers", "peft", "accelerate", "einops", "numpy", "sympy")
    if (found := importlib.util.find_spec(name)) and found.origin
)
"""These catch tracing's exceptions, or ask whether they are traced, to compute the same."""
_ON_VALUES = re.compile(r"data.dependent|unbacked", re.IGNORECASE)
_TO_PYTHON = ("__bool__", "__float__", "__index__", "__int__", "is_nonzero", "item", "tolist")
_OTHER_OPS = "compute that step with other ops, or move it out of the model"


class UntranslatedError(ExportError):
    """The model was captured, and one of its ops could not be written in ONNX."""


def is_ours(text: str) -> bool:
    """Whether a line of a message names one of our files. torch shortens their paths."""
    named = re.findall(r"(\S+\.py):\d", text) + re.findall(r"(\S+\.py), line", text)
    tails = (name.rpartition(f"export_model{os.sep}") for name in named)
    return any(found and Path(_OURS, tail).is_file() for _, found, tail in tails)


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Whether code is the model's own, and not that of Python, torch or a library that we know."""
    if filename.startswith("<"):
        return not filename.startswith(("<frozen", "<eval_with_key", "<@beartype"))
    is_pythons = filename.startswith(_INSTALLED[0]) and "site-packages" not in filename
    return not is_pythons and not filename.startswith((*_MACHINERY, *_LIBRARIES))


def place_of(frame: FrameType) -> str:
    """A running frame's line, as the last lines of a message."""
    file, number = frame.f_code.co_filename, frame.f_lineno
    line = linecache.getline(file, number).strip()
    return f"\n  {file}, line {number}, in {frame.f_code.co_name}\n    {line}".rstrip()


def _chain(error: BaseException) -> list[BaseException]:
    errors = [error]
    while (cause := errors[-1].__cause__) is not None and cause not in errors:
        errors.append(cause)
    return errors


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Outermost first."""
    return [f for each in _chain(error) for f in traceback.extract_tb(each.__traceback__)]


def _in_model(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Those in the user's files and in the model's library, and not in Python's own."""
    return [
        f
        for f in frames
        if f.line
        and not f.filename.startswith(_MACHINERY)
        and (f.filename.startswith(_INSTALLED[1]) or not f.filename.startswith(_INSTALLED[0]))
    ]


def place(error: BaseException) -> str:
    """The innermost line of the user's code, or else of the model's library."""
    frames = _in_model(_frames(error))
    frames = [f for f in frames if not f.filename.startswith(_INSTALLED)] or frames
    if not frames:
        return ""
    return (
        f"\n  {frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name}\n    "
        f"{frames[-1].line}"
    )


def _ours_among(error: BaseException) -> ExportError | None:
    return next((each for each in _chain(error) if isinstance(each, ExportError)), None)


def explain(error: Exception, program: torch.export.ExportedProgram | None) -> ExportError:
    """`program` is set if capture worked and translation did not."""
    if (ours := _ours_among(error)) is not None:
        return ours
    if program is not None:
        return _untranslated(error, program)
    frames, cause = _frames(error), first_line(_chain(error)[-1], 240)
    own = _in_model(frames)
    called = frames[frames.index(own[-1]) + 1 :] if own else frames
    on_values = _ON_VALUES.search(f"{type(_chain(error)[-1]).__name__} {error}") is not None
    if any(f"{_OURS}exporters{os.sep}translations" in f.filename for f in called):
        return ExportError(
            f"export-model could not capture an op of this model. {cause}{place(error)}",
            f"Please report this bug. Until then, try static shapes, or {_OTHER_OPS}.",
        )
    if on_values and own and _asks_for_a_value(error, called):
        return ExportError(
            "torch.export could not capture the model. Python code depends on a tensor's values, "
            f"which a graph cannot follow.{place(error)}",
            "Use torch.where or torch.cond in place of `if`, and keep counts as tensors.",
        )
    if "numpy" in str(error):
        return ExportError(
            f"torch.export could not capture the model. {cause}{place(error)}",
            "Keep the computation in torch: a graph cannot follow this use of numpy.",
        )
    cause = "It needs the values of a tensor." if on_values else cause
    return ExportError(
        f"torch.export could not capture {_callee(error, called)}, though the model runs in "
        f"PyTorch. {cause}{place(error)}",
        f"Try static shapes, or {_OTHER_OPS}. With -v, torch says more.",
    )


def _asks_for_a_value(error: BaseException, called: list[traceback.FrameSummary]) -> bool:
    """Whether the model's line itself made a Python value, as `if`, `range` and `int` do."""
    return not _in_layers(called) and _function_called(error) in (None, *_TO_PYTHON)


def _function_called(error: BaseException) -> str | None:
    """The outermost function on tensors that was running."""
    for each in _chain(error):
        for frame, _ in traceback.walk_tb(each.__traceback__):
            if frame.f_code.co_name == "__torch_function__":
                return getattr(frame.f_locals.get("func"), "__name__", None)
    return None


def _callee(error: BaseException, called: list[traceback.FrameSummary]) -> str:
    if layers := _in_layers(called):
        return f"PyTorch's own {layers[-1].name}(), in {Path(layers[-1].filename).name}"
    function = _function_called(error)
    return "the model" if function is None else f"PyTorch's {function}()"


def _in_layers(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Those in torch.nn's Python code, but for the plumbing that calls a module."""
    inside = (f for f in frames if f.filename.startswith(f"{_TORCH}nn{os.sep}"))
    return [f for f in inside if Path(f.filename).name != "module.py"]


def _untranslated(error: Exception, program: torch.export.ExportedProgram) -> ExportError:
    match, cause = re.search(r"translating node %(\w+)", str(error)), _chain(error)[-1]
    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    nodes = (node for module in modules for node in module.graph.nodes)
    node = next((n for n in nodes if match and n.name == match[1]), None)
    if node is None or not hasattr(node.target, "overloadpacket"):
        return UntranslatedError(
            f"The captured model could not be translated to ONNX: {first_line(cause, 240)}",
            "This is our fault, so please report it, with the output of -v.",
        )
    missing = "No ONNX function found" in str(cause)
    why = "has no translation" if missing else f"fails to translate: {first_line(cause, 160)}"
    if missing and "complex-valued" in str(cause):
        why += " for complex values"
    called = str(node.meta.get("torch_fn", ("", ""))[1]).rpartition(".")[2]
    within = (
        f", within {called}(),"
        if called.isidentifier() and called not in f"{node.target} default"
        else ""
    )
    return UntranslatedError(
        f"An op could not be translated to ONNX: {node.target}{within} {why}.{traced_place(node)}",
        f"Pass export() one, as translations={{torch.ops.{node.target}: function}}, "
        f"or {_OTHER_OPS}.",
    )


def traced_place(node: torch.fx.Node) -> str:
    frames = re.findall(
        r'File "(.+)", (line \d+, in .+)\n\s*(.+)', node.meta.get("stack_trace", "")
    )
    lines = [
        f"\n  {file}, {where}\n    {code}"
        for file, where, code in frames
        if not file.startswith(_MACHINERY)
    ]
    return lines[-1] if lines else ""


def explain_torchscript(error: Exception) -> ExportError:
    return _ours_among(error) or ExportError(
        f"TorchScript's exporter could not capture the model. {first_line(error, 240)}",
        "Export the module that the script was made from: more of its ops have translations.",
    )
