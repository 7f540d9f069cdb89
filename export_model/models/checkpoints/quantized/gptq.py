"""GPTQ's and AWQ's formats. Both store `qweight`, `qzeros` and `scales`, with the outputs last."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from export_model.models.checkpoints.quantized import base
from export_model.models.checkpoints.quantized.base import Tensors, Unpacked, UnreadableError
from export_model.report.notes import add_note

_BITS = (4, 2, 3, 8)
_QUANTIZER_SETTINGS = """
    act_group_aware amp autoround_version backend batch_size block_name_to_quantize
    cache_block_outputs damp_auto_increment damp_percent dataset desc_act disable_exllama do_fuse
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input exllama_config
    fuse_max_seq_len gradient_accumulate_steps hyb_act iters lm_head low_gpu_mem_usage lr
    max_input_length meta minmax_lr model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_fuse
    modules_to_not_convert mse nsamples pack_impl pad_token_id provider scale_dtype seqlen
    static_groups to_quant_block_names tokenizer train_bs true_sequential use_cuda_fp16 use_exllama
""".split()  # noqa: SIM905
"""These say how the integers were chosen, or which kernel to use."""
_LAYOUT = ("quant_method", "method", "bits", "group_size", "sym", "format", "checkpoint_format")
_AUTO_ROUND = ("data_type", "act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym")
_AWQ_POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of 8 neighboring outputs is."""


def _group_size(settings: Mapping[str, Any]) -> int:
    size = settings.get("group_size", 128)
    if not isinstance(size, int) or not (size > 0 or size == -1):
        raise UnreadableError(f"its group_size is {size}")
    return size


def _groups_in_order(name: str, scales: torch.Tensor, inputs: int, size: int) -> np.ndarray:
    groups = np.arange(inputs) // (inputs if size == -1 else size)
    if groups[-1] + 1 != len(scales):
        raise base.misfit(name, scales)
    return groups


def _pop_layer(layer: str, tensors: Tensors) -> tuple[np.ndarray, np.ndarray, torch.Tensor]:
    """Return the packed weights, the packed zero points, and the scales as [groups, outputs]."""
    words, zeros = (
        base.words_of(name, base.pop(tensors, name))
        for name in (f"{layer}.qweight", f"{layer}.qzeros")
    )
    scales = base.pop(tensors, f"{layer}.scales")
    if not scales.is_floating_point() or scales.dim() != 2 or len(scales) != len(zeros):
        raise base.misfit(f"{layer}.scales", scales)
    return words, zeros, scales


class Gptq(base.CheckpointFormat):
    """A word holds neighboring inputs of one output. With act-order, `g_idx` gives their groups."""

    title, markers, has_outputs_first = "GPTQ", (".qweight",), True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        base.require_known(
            settings, {*_LAYOUT, *_QUANTIZER_SETTINGS, "pack_dtype", "dynamic", *_AUTO_ROUND}
        )
        base.setting(settings, "data_type", ["int"])
        base.setting(settings, "act_bits", [16, 32])
        base.setting(settings, "pack_dtype", ["int32"])
        keys = [key for key in ("checkpoint_format", "format") if settings.get(key)]
        versions = {base.setting(settings, key, ["gptq", "gptq_v2"]) for key in keys}
        if len(versions) > 1:
            raise UnreadableError("its format and its checkpoint_format differ")
        self._is_first_version = versions != {"gptq_v2"}
        self._is_symmetric = settings.get("sym", True)
        self._has_act_order = settings.get("desc_act") and not settings.get("static_groups")
        # `dynamic` gives some layers other settings. A layer's shapes show which it has.
        overrides = [x or {} for x in dict(settings.get("dynamic") or {}).values()]
        for override in overrides:
            base.require_known(override, {"bits", "group_size", "sym", *_QUANTIZER_SETTINGS})
        self._bits = {base.setting({**settings, **x}, "bits", _BITS) for x in ({}, *overrides)}
        self._group_sizes = {_group_size({**settings, **x}) for x in ({}, *overrides)}

    def take(self, marker: str, tensors: Tensors) -> tuple[str, Unpacked]:
        layer, packed = marker.removesuffix(".qweight"), tensors[marker]
        words, zeros, scales = _pop_layer(layer, tensors)
        outputs = scales.shape[1]
        fitting = [bits for bits in self._bits if base.word_count(outputs, bits) == zeros.shape[1]]
        if len(fitting) != 1 or words.shape[1] != outputs:
            raise base.misfit(marker, packed)
        (bits,) = fitting
        inputs, name = len(words) * 32 // bits, f"{layer}.g_idx"
        if name in tensors:
            groups = base.checked_groups(name, tensors.pop(name), inputs, len(scales))
        elif len(self._group_sizes) > 1 or (self._has_act_order and len(scales) > 1):
            raise UnreadableError(f"'{name}' is missing")
        else:
            groups = _groups_in_order(f"{layer}.scales", scales, inputs, min(self._group_sizes))
        zero_points = self._zero_points(layer, base.unpack_bits(zeros, bits, outputs), bits)

        def values(rows: slice) -> np.ndarray:
            return base.unpack_bits(words[:, rows].T, bits, inputs)

        matrix = base.matrix_of(outputs, bits, values, scales.T, zero_points.T, groups)
        return f"{layer}.weight", Unpacked([matrix])

    def _zero_points(self, layer: str, stored: np.ndarray, bits: int) -> np.ndarray:
        """The first version of the format stores each zero point less one."""
        zero_points = (stored + self._is_first_version) & np.uint8(2**bits - 1)
        middle = 2 ** (bits - 1)
        if self._is_symmetric and any((zero_points == middle + x).all() for x in (-1, 1)):
            raise UnreadableError(
                f"'{layer}' is symmetric, and all its zero points are off by one, so its "
                f"checkpoint_format should be {'gptq_v2' if self._is_first_version else 'gptq'}"
            )
        if self._is_first_version and not zero_points.all():
            add_note(
                "Some zero points are 0, which GPTQ's first format stores as the largest value. "
                "They are read as GPTQModel reads them. Older quantizers damaged the zero points "
                "beside those, which cannot be undone."
            )
        return np.asarray(zero_points)


class Awq(base.CheckpointFormat):
    """AutoAWQ's GEMM format. A word holds 8 neighboring outputs, the even ones first."""

    title, markers, has_outputs_first = "AWQ", (".qweight",), True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        known = {*_LAYOUT, *_QUANTIZER_SETTINGS, "version", "zero_point", "pack_dtype"}
        base.require_known(settings, known)
        base.setting(settings, "bits", [4])
        base.setting(settings, "pack_dtype", ["int32"])
        for key in ("version", "format", "checkpoint_format"):
            base.setting(settings, key, ["gemm"])
        if settings.get("backend") == "llm-awq":
            raise UnreadableError("its backend is llm-awq, which packs in another order")
        self._group_size = _group_size(settings)

    def take(self, marker: str, tensors: Tensors) -> tuple[str, Unpacked]:
        layer, packed = marker.removesuffix(".qweight"), tensors[marker]
        words, zeros, scales = _pop_layer(layer, tensors)
        outputs = scales.shape[1]
        if not outputs == 8 * words.shape[1] == 8 * zeros.shape[1]:
            raise base.misfit(marker, packed)
        groups = _groups_in_order(f"{layer}.scales", scales, len(words), self._group_size)

        def values(rows: slice) -> np.ndarray:
            first, skipped = divmod(rows.start, 8)
            unpacked = _unpack_awq(words[:, first : -(-rows.stop // 8)])
            return unpacked[skipped : skipped + rows.stop - rows.start]

        matrix = base.matrix_of(outputs, 4, values, scales.T, _unpack_awq(zeros), groups)
        return f"{layer}.weight", Unpacked([matrix])


def _unpack_awq(words: np.ndarray) -> np.ndarray:
    """Unpack [n, outputs / 8] to [outputs, n]."""
    shifts = 4 * np.array(_AWQ_POSITIONS, np.int32)[:, None]
    shifted = np.ascontiguousarray(words.T)[:, None] >> shifts
    return (shifted.astype(np.uint8) & 15).reshape(-1, len(words))
