"""Hashes of a graph and its weights files: whole, or at a cost that every load can bear."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

import onnx_ir as ir

from export_model.graph.files import external_tensors, serialize
from export_model.graph.half_weights import with_casts

KEY = "export_model.weights"
"""In the model's metadata: a hash of where the weights are, a colon, and a hash of the files."""
_WHOLE_BYTES = 1 << 25
"""A file up to this size is hashed whole."""
_BLOCK_BYTES = 1 << 12
_STRIDE_BYTES = 1 << 20

Spans = dict[str, list[tuple[int, int]]]


def content_hash(model: ir.Model) -> str:
    """Hash a graph, and the files that hold its weights."""
    model = with_casts(model)
    return _hash_with_weights(hashlib.sha256(serialize(model)), model)


def source_checksum(path: Path, model: ir.Model) -> str:
    """Hash the file that `model` was just loaded from, and the files that hold its weights."""
    with path.open("rb") as file:
        return _hash_with_weights(hashlib.file_digest(file, "sha256"), model)


def _hash_with_weights(digest: Any, model: ir.Model) -> str:
    for path in sorted({tensor.path for tensor in external_tensors(model)}):
        with Path(path).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def spans_of(model: ir.Model) -> Spans:
    """For each weights file, the offset and the length of each tensor in it."""
    found: dict[str, set[tuple[int, int]]] = {}
    for tensor in external_tensors(model):
        found.setdefault(os.fspath(tensor.location), set()).add((tensor.offset or 0, tensor.nbytes))
    return {location: sorted(found[location]) for location in sorted(found)}


def record_fingerprint(model: ir.Model, folder: Path) -> None:
    """Call it last, once the weights files in `folder` are final."""
    model.metadata_props.pop(KEY, None)
    if spans := spans_of(model):
        model.metadata_props[KEY] = f"{_hash_of_layout(spans)}:{_hash_of_files(spans, folder)}"


def matches_fingerprint(model: ir.Model, folder: Path) -> bool | None:
    """Tell whether the weights files are those that the graph was saved with.

    None if the graph has no fingerprint, or if another tool has stored its weights anew.
    """
    spans = spans_of(model)
    layout, _, files = model.metadata_props.get(KEY, "").partition(":")
    return files == _hash_of_files(spans, folder) if layout == _hash_of_layout(spans) else None


def _hash_of_layout(spans: Spans) -> str:
    return hashlib.sha256(repr(spans).encode()).hexdigest()[:16]


def _hash_of_files(spans: Spans, folder: Path) -> str:
    """Of a large file, its length, both ends of every tensor, and a block from every megabyte."""
    digest = hashlib.sha256()
    for location, tensors in spans.items():
        size = (folder / location).stat().st_size
        digest.update(f"{size}:".encode())
        with (folder / location).open("rb") as file:
            if size <= _WHOLE_BYTES:
                digest.update(file.read())
                continue
            for offset, length in tensors:
                last = offset + max(length - _BLOCK_BYTES, 0)
                for start in (*range(offset, last, _STRIDE_BYTES), last):
                    file.seek(start)
                    digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]
