"""Sessions on each provider, with every silent fallback turned off."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from export_model.errors import ExportError, ProviderError, first_line
from export_model.graph.files import data_folder, serialize
from export_model.logs import is_verbose
from export_model.samples.arrays import Arrays

Session = Any
ORT_NAMES = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "coreml": "CoreMLExecutionProvider",
}
_MISSING = {
    "cuda": (
        "this onnxruntime has no CUDA provider (it needs the onnxruntime-gpu package and an "
        "NVIDIA GPU)"
    ),
    "coreml": "this onnxruntime has no CoreML provider (it needs macOS 12 or later)",
}
_REMEDIES = {
    "cuda": "On a machine with an NVIDIA GPU, run: pip uninstall onnxruntime && "
    "pip install 'onnxruntime-gpu[cuda,cudnn]'",
    "coreml": "Copy the export to a Mac, and run the command there.",
}
_SMALLEST_REAL_WORK = """
    <ir_version: 10, opset_import: ["" : 20]>
    probe (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,1,1,1] w = {2}> { y = Conv(x, w) }
"""


class SessionError(ExportError):
    """onnxruntime could not load or run a graph."""


@contextmanager
def runtime_errors(doing: str) -> Iterator[None]:
    """onnxruntime's exceptions share no base class of their own."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise SessionError(f"onnxruntime could not {doing}: {first_line(error)}") from error


def provider_options(provider: str, strict_fp32: bool = True) -> dict[str, str]:
    if provider == "cuda":
        return {"use_tf32": "0" if strict_fp32 else "1"}  # TF32 has a 10-bit mantissa
    if provider == "coreml":
        return {"ModelFormat": "MLProgram"}  # the default format takes no fp16 and no norms
    return {}


def open_session(
    model: Path | ir.Model,
    provider: str = "cpu",
    *,
    as_written: bool = False,
    options: ort.SessionOptions | None = None,
) -> Session:
    """`as_written` runs the nodes unoptimized and in order, on weights that stay mapped."""
    options = options or ort.SessionOptions()
    options.log_severity_level = 2 if is_verbose() else 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    if isinstance(model, ir.Model) and (folder := data_folder(model)) is not None:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
    if provider == "cuda":
        _preload_cuda()
    with runtime_errors(f"load the graph on {provider}"):
        session = ort.InferenceSession(
            serialize(model) if isinstance(model, ir.Model) else str(model),
            options,
            providers=[(ORT_NAMES[provider], provider_options(provider))],
            enable_fallback=False,
            # This fusion makes Gemms whose weights CoreML writes into its program as text.
            disabled_optimizers=["MatMulAddFusion"] if provider == "coreml" else None,
        )
    if ORT_NAMES[provider] not in session.get_providers():
        raise SessionError(
            f"{ORT_NAMES[provider]} did not start: a library or the driver is missing."
        )
    return session


@functools.cache
def _preload_cuda() -> None:
    with redirect_stdout(sys.stderr):
        ort.preload_dlls()


def run(session: Session, inputs: Arrays) -> Arrays:
    names = [output.name for output in session.get_outputs()]
    with runtime_errors("run the graph"):
        return dict(zip(names, session.run(names, inputs), strict=True))


def run_bound(session: Session, inputs: Arrays, device: str) -> Arrays:
    """Run with IO binding, so that each input and output crosses to or from the device once."""
    names = [output.name for output in session.get_outputs()]
    with runtime_errors("run the graph"):
        binding = session.io_binding()
        for name, array in inputs.items():
            on_device = ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"), device, 0)
            binding.bind_ortvalue_input(name, on_device)
        for name in names:
            binding.bind_output(name, device, 0)
        session.run_with_iobinding(binding)
        return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))


def placement(session: Session) -> dict[str, list[tuple[str, str]]]:
    """For each of our provider names, the name and op of every node that it took."""
    short = {full: name for name, full in ORT_NAMES.items()}
    taken: dict[str, list[tuple[str, str]]] = {}
    for part in session.get_provider_graph_assignment_info():
        nodes = taken.setdefault(short.get(part.ep_name, part.ep_name), [])
        nodes += [(node.name, node.op_type) for node in part.get_nodes()]
    return taken


@functools.cache
def why_unavailable(provider: str) -> str | None:
    """None if the provider runs a convolution here. Being compiled in is not enough."""
    if provider == "cpu":
        return None
    if ORT_NAMES[provider] not in ort.get_available_providers():
        return _MISSING[provider]
    try:
        session = open_session(
            ir.from_proto(onnx.parser.parse_model(_SMALLEST_REAL_WORK)), provider
        )
        run(session, {"x": np.ones((1, 1, 2, 2), np.float32)})
    except SessionError as error:
        return error.cause.rstrip(".")
    return None


def require(provider: str) -> None:
    reason = why_unavailable(provider)
    if reason is not None:
        raise ProviderError(f"Provider {provider} cannot run here: {reason}.", _REMEDIES[provider])
