"""Captured graphs, kept so that another checkpoint of the same architecture needs no trace.

An entry is the graph straight after translation. It refers to each weight by its path in the
module, and holds no weight and nothing folded from one. Only library models are cached, since the
user's own code can change under the same name.
"""

from __future__ import annotations

import importlib.metadata
import json

import numpy as np

from export_model.exporters.spec import CaptureSpec
from export_model.folder.caches import Cache, content_key

_LIBRARIES = ("torch", "onnx", "onnx-ir", "onnxscript", "diffusers", "transformers")


def key(spec: CaptureSpec) -> str | None:
    """Return a hash of all that determines the graph, or None if the model cannot be cached."""
    if spec.architecture is None:
        return None
    module, owners = spec.module.get(), dict[int, str]()
    tensors = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    description = {
        "model": [spec.kind, type(module).__module__, type(module).__qualname__, spec.architecture],
        "layers": [type(layer).__qualname__ for layer in module.modules()],
        "weights": [
            (name, tensor.shape, tensor.dtype, owners.setdefault(id(tensor), name))
            for name, tensor in tensors
        ],
        "inputs": [
            (name, array.shape, array.dtype, spec.dynamic.get(name))
            for name, array in spec.example.items()
        ],
        "outputs": spec.output_axes,
        "libraries": [importlib.metadata.version(name) for name in _LIBRARIES],
    }
    return content_key("graph", json.dumps(description, default=str))


def read(name: str) -> bytes | None:
    """Return the cached graph, or None if the entry is absent or damaged."""
    entry = Cache().read(name)
    return None if entry is None else entry["graph"].tobytes()


def write(name: str, graph: bytes) -> None:
    Cache().write(name, {"graph": np.frombuffer(graph, np.uint8)})
