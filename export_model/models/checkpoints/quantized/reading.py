"""From a checkpoint's quantization config and tensors to fp32 weights that stay in their file."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from export_model.exporters.mapped_weights import computed_weight, concatenated
from export_model.graph.analysis.prequantized import QuantizedMatrix
from export_model.models.checkpoints import unused_weights
from export_model.models.checkpoints.hub import read_json
from export_model.models.checkpoints.quantized import base, compressed_tensors, fp8, gptq
from export_model.models.checkpoints.quantized.base import Tensors, UnreadableError
from export_model.report.notes import add_note

_FORMATS: dict[str, type[base.CheckpointFormat]] = {
    "awq": gptq.Awq,
    "compressed-tensors": compressed_tensors.CompressedTensors,
    "fbgemm_fp8": fp8.Fp8,
    "fp8": fp8.Fp8,
    "gptq": gptq.Gptq,
}
_GPTQ_FILE = "quantize_config.json"
"""Where AutoGPTQ and GPTQModel save their settings, which config.json may then lack."""
_RUN_TIME_SCALE = re.compile(
    r"[._](activation_scale|input_scale_ub)$|\.(input|output|[qkv]|kv|prob)_(scale|zero_point)$"
)
"""With these a kernel rounds an activation. It scales back, so they have no other effect."""
_LEFT_OVER = re.compile(r"(\.(scales|g_idx|weight_shape)|_scale_inv|global_scale)$")


class Dequantized(NamedTuple):
    tensors: Tensors
    matrices: list[QuantizedMatrix]
    zero_biases: Collection[tuple[str, ...]]
    """AutoGPTQ saves zeros as the bias of a layer that has none. Each is here by `_stable_name`."""

    def is_zero_bias(self, key: str) -> bool:
        return _stable_name(key) in self.zero_biases


def _stable_name(name: str) -> tuple[str, ...]:
    """Return the parts of a name that stay the same when transformers renames it."""
    parts = name.split(".")
    return (*filter(str.isdecimal, parts), *parts[-2:])


@contextlib.contextmanager
def _explaining(who: str) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise unused_weights.quantized_error(who, str(error)) from error


def open_format(who: str, folder: Path) -> base.CheckpointFormat | None:
    """Return the format that a transformers checkpoint's config names, or refuse it."""
    config = read_json(folder / "config.json")
    found = [
        settings
        for key, settings in unused_weights.sections(config)
        if key in unused_weights.QUANTIZATION_KEYS and settings
    ]
    settings = dict(found[0]) if found else {}
    if (folder / _GPTQ_FILE).is_file() and settings.get("quant_method", "gptq") == "gptq":
        settings = {"quant_method": "gptq"} | read_json(folder / _GPTQ_FILE) | settings
    method = str(settings.get("quant_method")).lower()
    if method not in _FORMATS:
        unused_weights.refuse_quantization_config(who, config, folder)
        return None
    with _explaining(who):
        if any(other != found[0] for other in found):
            raise UnreadableError("its parts have different quantization configs")
        try:
            return _FORMATS[method](settings)
        except (TypeError, ValueError) as error:
            raise UnreadableError(f"its quantization config is malformed ({error})") from error


def own_file_names(folder: Path) -> list[str]:
    """Return the names that AutoGPTQ may have given the file of weights, by its settings."""
    if not (folder / _GPTQ_FILE).is_file():
        return []
    settings = read_json(folder / _GPTQ_FILE)
    default = f"gptq_model-{settings.get('bits', 4)}bit-{settings.get('group_size', -1)}g"
    stem = settings.get("model_file_base_name") or default
    if not isinstance(stem, str) or stem == "model":
        return []
    return [Path(f"{stem}{suffix}").name for suffix in (".safetensors", ".bin")]


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of the dequantized model."""
    return {
        key: without_quantization(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in unused_weights.QUANTIZATION_KEYS
    }


def transposed_weights(cls: Any, config: Any) -> list[str]:
    """Name the weights of a transformers model that are [inputs, outputs], as GPT-2's are."""
    from transformers.pytorch_utils import Conv1D

    with torch.device("meta"):
        modules = cls(copy.deepcopy(config)).named_modules()
    return [f"{name}.weight" for name, module in modules if isinstance(module, Conv1D)]


def dequantize(
    who: str, stored_as: base.CheckpointFormat, stored: Tensors, transposed: Collection[str]
) -> Dequantized:
    """Replace each quantized weight's tensors by one that is computed from them when it is read."""
    tensors, weights, matrices = dict(stored), Tensors(), []
    with _explaining(who):
        for marker in [name for name in stored if name.endswith(stored_as.markers)]:
            name, unpacked = stored_as.take(marker, tensors)
            if name in tensors:
                raise UnreadableError(f"it has both '{name}' and '{marker}'")
            parts = list(map(_as_weight, unpacked.matrices))
            weight = concatenated([x[None] for x in parts]) if unpacked.is_stacked else parts[0]
            # Either the file or the model may lack the prefix of a model with a head.
            is_transposed = any(
                f".{x}".endswith(f".{name}") or name.endswith(f".{x}") for x in transposed
            )
            weights[name] = weight.T if is_transposed and stored_as.has_outputs_first else weight
            matrices += unpacked.matrices
        if stored_as.also_quantizes:
            tensors = {name: x for name, x in tensors.items() if not _RUN_TIME_SCALE.search(name)}
        for name, tensor in tensors.items():
            if base.is_float8(tensor):
                raise UnreadableError(f"'{name}' is FP8, and has no scale")
            if _LEFT_OVER.search(name):
                raise UnreadableError(f"'{name}' belongs to no quantized weight")
    biases = (name.removesuffix("weight") + "bias" for name in weights)
    zeros = {name for name in biases if name in tensors and not tensors[name].any()}
    zero_biases = set(map(_stable_name, zeros)) - set(map(_stable_name, tensors.keys() - zeros))
    add_note(
        f"The checkpoint is quantized ({stored_as.title}). The export is compared with its "
        "dequantized weights, and not with the model that they were made from."
    )
    if stored_as.also_quantizes:
        add_note(
            f"The checkpoint also quantizes {' and '.join(stored_as.also_quantizes)} while it "
            "runs. That rounding is left out, of both the export and the reference."
        )
    return Dequantized(tensors | weights, matrices, zero_biases)


def _as_weight(matrix: QuantizedMatrix) -> torch.Tensor:
    shape = matrix.outputs, len(matrix.groups)
    return computed_weight(shape, lambda rows: torch.from_numpy(matrix.read(rows).dequantized()))
