"""FP8 weights with a scale for the whole tensor, for each output channel, or for each block."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from export_model.graph.analysis.prequantized import QuantizedMatrix
from export_model.models.checkpoints.quantized import base
from export_model.models.checkpoints.quantized.base import Tensors, Unpacked, UnreadableError

_KNOWN = """
    activation_scale_ub activation_scheme dequantize expert_dtype fmt ignored_layers kv_cache_scheme
    modules_to_convert modules_to_not_convert quant_method scale_fmt weight_block_size
""".split()  # noqa: SIM905


class Fp8(base.CheckpointFormat):
    """The format of transformers and vLLM. Despite its name, `weight_scale_inv` multiplies too."""

    title, markers = "FP8", ("_scale_inv", "weight_scale")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        base.require_known(settings, _KNOWN)
        base.setting(settings, "expert_dtype", ["fp8"])
        base.setting(settings, "activation_scheme", ["dynamic", "static"])
        self._block = block_of(settings, "weight_block_size")
        self.also_quantizes.append("activations")
        if settings.get("kv_cache_scheme"):
            self.also_quantizes.append("the KV cache")

    def take(self, marker: str, tensors: Tensors) -> tuple[str, Unpacked]:
        name = marker.removesuffix("_inv").removesuffix("_scale")
        weight, scales = base.pop(tensors, name), tensors.pop(marker)
        if not base.is_float8(weight) or weight.dim() not in (2, 3):
            raise base.misfit(name, weight)
        is_stacked = weight.dim() == 3
        if not scales.is_floating_point() or (is_stacked and scales.shape[:1] != weight.shape[:1]):
            raise base.misfit(marker, scales)
        pairs = zip(weight, scales, strict=True) if is_stacked else [(weight, scales)]
        return name, Unpacked([self._matrix(marker, *pair) for pair in pairs], is_stacked)

    def _matrix(self, name: str, weight: torch.Tensor, scales: torch.Tensor) -> QuantizedMatrix:
        outputs, inputs = weight.shape
        if self._block is not None and scales.shape == base.grid_shape(weight.shape, self._block):
            return base.float8_matrix(weight, scales, self._block)
        if scales.numel() == 1:
            return base.float8_matrix(weight, scales.reshape(1, 1), (outputs, inputs))
        if self._block is None and scales.shape in ((outputs,), (outputs, 1)):
            return base.float8_matrix(weight, scales.reshape(-1, 1), (1, inputs))
        raise base.misfit(name, scales)


def block_of(settings: Mapping[str, Any], key: str) -> tuple[int, int] | None:
    """Return the outputs and inputs that share a scale, if the setting is there."""
    match settings.get(key):
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
        case other:
            raise UnreadableError(f"its {key} is {other}")
