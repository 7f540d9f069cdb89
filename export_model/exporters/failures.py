"""Turning an exception from capture into a few lines: what caused it, where, and the remedy."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from traceback import FrameSummary
from types import FrameType, ModuleType

import onnx_ir
import onnxscript
import torch

import export_model
from export_model.errors import ExportError, OriginalError, first_line


def _folder_of(package: ModuleType) -> str:
    return f"{Path(package.__file__ or '').parent}{os.sep}"


_OURS, _TORCH = _folder_of(export_model), _folder_of(torch)
_EXPORTER_CODE = (_OURS, _TORCH, _folder_of(onnxscript), _folder_of(onnx_ir), "<")
_STDLIB, _SITE_PACKAGES = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
_LIBRARIES = tuple(
    f"{Path(spec.origin).parent}{os.sep}"
    for name in ("transformers", "diffusers", "peft", "accelerate", "einops", "numpy", "sympy")
    if (spec := importlib.util.find_spec(name)) and spec.origin
)
"""Libraries that are trusted to compute the same whether or not they are being traced."""
_DATA_DEPENDENT = re.compile(r"data.dependent|unbacked", re.IGNORECASE)
_TO_PYTHON = ("__bool__", "__float__", "__index__", "__int__", "is_nonzero", "item", "tolist")
_READS_A_COUNT = re.compile(r"\blen\(|\.shape\b|\.numel\(|\.size\(")
_FOR_A_BRANCH = "Use torch.where or torch.cond in place of `if`, and keep counts as tensors."
_FOR_A_COUNT = (
    "If the line only skips a tensor with no rows, leave it out: NMS and indexing take zero rows. "
    f"Write x.shape[0] for len(x), and x[:n] without a test of its length. {_FOR_A_BRANCH}"
)
_OTHER_OPS = "compute that step with other ops, or move it out of the model"


class UntranslatedError(ExportError):
    """The model was captured, and one of its ops could not be written in ONNX."""


def names_our_file(text: str) -> bool:
    """Tell whether a line of a message names one of our files. torch shortens their paths."""
    paths = re.findall(r"(\S+\.py)(?::\d|, line)", text)
    splits = (path.rpartition(f"export_model{os.sep}") for path in paths)
    return any(package and Path(_OURS, tail).is_file() for _, package, tail in splits)


@functools.lru_cache(maxsize=4096)
def is_users_file(filename: str) -> bool:
    """Tell whether a file is the model's own, and not Python's, torch's or a known library's."""
    if filename.startswith("<"):
        return not filename.startswith(("<frozen", "<eval_with_key", "<@beartype"))
    is_pythons = filename.startswith(_STDLIB) and "site-packages" not in filename
    return not is_pythons and not filename.startswith((*_EXPORTER_CODE, *_LIBRARIES))


def _location(file: str, number: object, function: str, code: str | None) -> str:
    """Format a line of code for the end of a message."""
    return f"\n  {file}, line {number}, in {function}\n    {code}".rstrip()


def frame_location(frame: FrameType) -> str:
    """Return the line that a frame is running."""
    file, number = frame.f_code.co_filename, frame.f_lineno
    return _location(file, number, frame.f_code.co_name, linecache.getline(file, number).strip())


def error_location(error: BaseException) -> str:
    """Return the innermost line of the user's code, or else of the model's library."""
    frames = _model_frames(_frames(error))
    if not frames:
        return ""
    users = [f for f in frames if not f.filename.startswith((_STDLIB, _SITE_PACKAGES))]
    frame = (users or frames)[-1]
    return _location(frame.filename, frame.lineno, frame.name, frame.line)


def node_location(node: torch.fx.Node) -> str:
    """Return the line of the model's code that a traced node came from."""
    trace = node.meta.get("stack_trace", "")
    frames = re.findall(r'File "(.+)", line (\d+), in (.+)\n\s*(.+)', trace)
    frames = [frame for frame in frames if not frame[0].startswith(_EXPORTER_CODE)]
    return _location(*frames[-1]) if frames else ""


def _chain(error: BaseException) -> list[BaseException]:
    errors = [error]
    while (cause := errors[-1].__cause__) is not None and cause not in errors:
        errors.append(cause)
    return errors


def _frames(error: BaseException) -> list[FrameSummary]:
    """Return the frames of an exception and of its causes, outermost first."""
    return [frame for link in _chain(error) for frame in traceback.extract_tb(link.__traceback__)]


def _model_frames(frames: list[FrameSummary]) -> list[FrameSummary]:
    """Keep the frames in the user's files and in the model's library."""
    return [
        frame
        for frame in frames
        if frame.line
        and not frame.filename.startswith(_EXPORTER_CODE)
        and (frame.filename.startswith(_SITE_PACKAGES) or not frame.filename.startswith(_STDLIB))
    ]


@contextlib.contextmanager
def explained_by(explain: Callable[[Exception], ExportError]) -> Iterator[None]:
    """Turn any exception into an `ExportError`. One that torch has wrapped is unwrapped."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        ours = [cause for cause in _chain(error) if isinstance(cause, ExportError)]
        raise ours[0] if ours else explain(error) from error


def eager_error(error: BaseException, sample_label: str) -> OriginalError:
    """Explain an exception that the model raised in an ordinary call."""
    return OriginalError(
        f"The PyTorch model itself fails on {sample_label}: "
        f"{first_line(error)}{error_location(error)}",
        "Check the shapes and values of the inputs.",
    )


def capture_error(error: Exception) -> ExportError:
    """Explain an exception from torch.export."""
    frames, root, where = _frames(error), _chain(error)[-1], error_location(error)
    cause, in_model = first_line(root, 240), _model_frames(frames)
    called = frames[frames.index(in_model[-1]) + 1 :] if in_model else frames
    if any(f"{_OURS}exporters{os.sep}translations" in frame.filename for frame in called):
        return ExportError(
            f"export-model could not capture an op of this model. {cause}{where}",
            f"Please report this bug. Until then, try static shapes, or {_OTHER_OPS}.",
        )
    in_torch_nn = [
        frame
        for frame in called
        if frame.filename.startswith(f"{_TORCH}nn{os.sep}")
        and Path(frame.filename).name != "module.py"  # which only calls `forward`
    ]
    function = _torch_function_called(error)
    is_data_dependent = _DATA_DEPENDENT.search(f"{type(root).__name__} {error}") is not None
    # The model's own line made a Python value from a tensor, as `if`, `range` and `int` do.
    if is_data_dependent and in_model and not in_torch_nn and function in (None, *_TO_PYTHON):
        return ExportError(
            "torch.export could not capture the model. Python code depends on a tensor's values, "
            f"which a graph cannot follow.{where}",
            _FOR_A_COUNT if _READS_A_COUNT.search(in_model[-1].line or "") else _FOR_A_BRANCH,
        )
    if "numpy" in str(error):
        return ExportError(
            f"torch.export could not capture the model. {cause}{where}",
            "Keep the computation in torch: a graph cannot follow this use of numpy.",
        )
    callee = "the model" if function is None else f"PyTorch's {function}()"
    if in_torch_nn:
        callee = f"PyTorch's own {in_torch_nn[-1].name}(), in {Path(in_torch_nn[-1].filename).name}"
    cause = "It needs the values of a tensor." if is_data_dependent else cause
    return ExportError(
        f"torch.export could not capture {callee}, though the model runs in PyTorch. "
        f"{cause}{where}",
        f"Try static shapes, or {_OTHER_OPS}. With -v, torch says more.",
    )


def _torch_function_called(error: BaseException) -> str | None:
    """Return the name of the outermost torch function that was running."""
    for link in _chain(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            if frame.f_code.co_name == "__torch_function__":
                return getattr(frame.f_locals.get("func"), "__name__", None)
    return None


def translation_error(error: Exception, program: torch.export.ExportedProgram) -> ExportError:
    """Explain an exception from translating a captured program to ONNX."""
    match, cause = re.search(r"translating node %(\w+)", str(error)), _chain(error)[-1]
    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    nodes = (node for module in modules for node in module.graph.nodes)
    node = next((node for node in nodes if match and node.name == match[1]), None)
    if node is None or not hasattr(node.target, "overloadpacket"):
        return UntranslatedError(
            f"The captured model could not be translated to ONNX: {first_line(cause, 240)}",
            "This is our fault, so please report it, with the output of -v.",
        )
    if node.kwargs.get("generator") is not None:
        return UntranslatedError(
            f"A graph cannot draw from the model's own torch.Generator.{node_location(node)}",
            "Leave out `generator` for new noise on each run, or keep fixed noise in a buffer.",
        )
    is_missing = "No ONNX function found" in str(cause)
    why = "has no translation" if is_missing else f"fails to translate: {first_line(cause, 160)}"
    if is_missing and "complex-valued" in str(cause):
        why += " for complex values"
    caller = str(node.meta.get("torch_fn", ("", ""))[1]).rpartition(".")[2]
    has_other_name = caller.isidentifier() and caller not in f"{node.target} default"
    within = f", within {caller}()," if has_other_name else ""
    return UntranslatedError(
        f"An op could not be translated to ONNX: {node.target}{within} {why}.{node_location(node)}",
        f"Pass export() one, as translations={{torch.ops.{node.target}: function}}, "
        f"or {_OTHER_OPS}.",
    )


def torchscript_error(error: Exception) -> ExportError:
    """Explain an exception from TorchScript's exporter."""
    return ExportError(
        f"TorchScript's exporter could not capture the model. {first_line(error, 240)}",
        "Export the module that the script was made from: more of its ops have translations.",
    )
