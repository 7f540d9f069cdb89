"""Captured graphs, kept so that another checkpoint of the same architecture needs no trace.

An entry is the graph straight after translation. It refers to each weight by its path in the
module, and holds no weight and nothing folded from one. Only library models are cached, since the
user's own code can change under the same name.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import json
import logging
import tempfile
from pathlib import Path

import export_model
from export_model.exporters.spec import CaptureSpec
from export_model.folder.caches import cache_folder
from export_model.report.notes import add_note

logger = logging.getLogger(__name__)
_LIBRARIES = ("torch", "onnx", "onnx-ir", "onnxscript", "diffusers", "transformers")
_DIGEST_BYTES = 32
_MOST_ENTRIES = 200
# Read at import, so that it describes the code that is running even if the files change later.
_OUR_CODE = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(export_model.__file__).parent.rglob("*.py")))
).digest()


def folder() -> Path:
    return cache_folder("graphs")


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
    return hashlib.sha256(_OUR_CODE + json.dumps(description, default=str).encode()).hexdigest()


def _checksum(name: str, graph: bytes) -> bytes:
    return hashlib.sha256(name.encode() + graph).digest()


def read(name: str) -> bytes | None:
    """Return the cached graph, or None if the entry is absent or damaged."""
    try:
        data = (folder() / name).read_bytes()
    except OSError as error:
        logger.debug("The graph is not in the cache: %s", error)
        return None
    graph = data[_DIGEST_BYTES:]
    if data[:_DIGEST_BYTES] != _checksum(name, graph):
        logger.debug("The cache entry %s is damaged, and is ignored", name)
        return None
    return graph


def write(name: str, graph: bytes) -> None:
    """Store the graph and remove the oldest entries. A failure only adds a note."""
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
            file.write(_checksum(name, graph) + graph)
        Path(file.name).replace(folder() / name)
        with contextlib.suppress(FileNotFoundError):  # another export may be pruning too
            by_age = sorted(folder().iterdir(), key=lambda path: path.stat().st_mtime)
            for old in by_age[:-_MOST_ENTRIES]:
                old.unlink()
    except OSError as error:
        logger.debug("The graph could not be cached: %s", error)
        add_note(f"The graph could not be cached: {error.strerror}.")
