"""onnxruntime's CoreML provider."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph.files import serialize
from export_model.providers.coreml.kernels import CoreMLKernels
from export_model.providers.provider import Provider

_CACHE_KEY = "COREML_CACHE_KEY"
_TRIVIAL = ops.names("Cast Ceil Identity Reshape Squeeze Tile Transpose Unsqueeze")
"""A partition that holds only these ops is left on the CPU."""


class CoreMLProvider(Provider):
    title = "CoreML"
    why_no_int4 = "it has no MatMul on 4-bit weights"
    onnxruntime_name = "CoreMLExecutionProvider"
    needs = "macOS 14 or later, on Apple silicon"
    remedy = "Copy the export to a Mac, and run the command there."
    # This fusion makes Gemms whose weights CoreML writes into its program as text.
    disabled_optimizers = ("MatMulAddFusion",)
    kernels = CoreMLKernels()

    def settings(self, model: ir.Model) -> dict[str, str]:
        settings = {"ModelFormat": "MLProgram"}  # the default format takes no fp16 and no norms
        if _CACHE_KEY in model.metadata_props:  # without a key, the cache goes by path
            from export_model.folder.caches import cache_folder  # its import reads all our code

            settings["ModelCacheDirectory"] = str(cache_folder("coreml"))
        return settings

    def obstacles(self, model: ir.Model) -> Iterable[tuple[ir.Node, str]]:
        from export_model.providers.coreml import fit_rules

        return fit_rules.obstacles(model)

    def partition_obstacle(self, nodes: Sequence[ir.Node]) -> str:
        only_moves_data = all(node.op_type in _TRIVIAL for node in nodes)
        return "its partition would only move data" if only_moves_data else ""

    def refresh_metadata(self, model: ir.Model, weights: Path) -> None:
        if _CACHE_KEY in model.metadata_props:  # the source graph was built for CoreML
            set_cache_key(model, weights)


def set_cache_key(model: ir.Model, weights: Path) -> None:
    """Key CoreML's cache by the contents. Keyed by path, it would serve an older export."""
    model.metadata_props.pop(_CACHE_KEY, None)
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(serialize(model))
    model.metadata_props[_CACHE_KEY] = digest.hexdigest()[:48]
