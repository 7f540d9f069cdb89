"""The format of compressed-tensors, which llm-compressor writes.

Its config picks each layer's scheme by the names and classes that the modules had in memory, which
need not be those in the file. So a layer gets the one scheme that its tensors fit.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from export_model.graph.analysis.prequantized import QuantizedMatrix
from export_model.models.checkpoints.quantized import base
from export_model.models.checkpoints.quantized.base import Tensors, Unpacked, UnreadableError
from export_model.models.checkpoints.quantized.fp8 import block_of

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mixed-precision", "dense"),
)
_KNOWN = """
    config_groups format global_compression_ratio ignore kv_cache_scheme quant_method
    quantization_status sparsity_config version
""".split()  # noqa: SIM905
_KNOWN_OF_GROUP = ("targets", "format", "weights", "input_activations", "output_activations")
_KNOWN_OF_WEIGHTS = """
    actorder block_structure group_size num_bits observer observer_kwargs scale_dtype strategy
    symmetric type zp_dtype
""".split()  # noqa: SIM905


class _Scheme(NamedTuple):
    bits: int
    is_float: bool
    is_symmetric: bool
    block: tuple[int | None, int | None]
    """The outputs and inputs that share a scale. None stands for all."""
    has_act_order: bool


class _Layout(NamedTuple):
    bits: int
    block: tuple[int, int]


def _scheme(weights: Mapping[str, Any]) -> _Scheme:
    base.require_known(weights, _KNOWN_OF_WEIGHTS, "its scheme for weights")
    is_float = base.setting(weights, "type", ["int", "float"]) == "float"
    bits = base.setting(weights, "num_bits", [8] if is_float else [8, 2, 3, 4, 5, 6, 7])
    is_symmetric = base.setting(weights, "symmetric", [True] if is_float else [True, False])
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    others = [x for x in ("tensor", "channel", "group", "block") if x != implied]
    strategy = base.setting(weights, "strategy", [implied, *others])
    blocks: dict[str, Any] = {"tensor": (None, None), "channel": (1, None)}
    blocks["group"] = (1, size) if isinstance(size, int) and size > 0 else None
    blocks["block"] = block_of(weights, "block_structure")
    if blocks[strategy] is None:
        raise UnreadableError(f"its strategy is {strategy}, and it gives no size for one")
    has_act_order = weights.get("actorder") in (True, "group", "dynamic")
    return _Scheme(bits, is_float, is_symmetric, blocks[strategy], has_act_order)


class CompressedTensors(base.CheckpointFormat):
    """Integers are signed. Packed, they are offset to be unsigned, and follow each other along the
    inputs. Packed zero points follow each other along the outputs."""

    title, markers = "compressed-tensors", (".weight_scale",)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        base.require_known(settings, _KNOWN)
        sparsity = dict(settings.get("sparsity_config") or {})
        if sparsity.get("format", "dense") != "dense":  # if it is, the weights hold their zeros
            raise UnreadableError(f"its sparse weights are stored as {sparsity['format']}")
        self._schemes = set[_Scheme]()
        groups = list(dict(settings.get("config_groups") or {}).values())
        base.setting(settings, "format", _FORMATS)
        for group in groups:
            base.require_known(group, _KNOWN_OF_GROUP, "one of its config_groups")
            base.setting(group, "format", _FORMATS)
            if group.get("weights"):
                self._schemes.add(_scheme(group["weights"]))
        if any(x.get("input_activations") or x.get("output_activations") for x in groups):
            self.also_quantizes.append("activations")
        if settings.get("kv_cache_scheme"):
            self.also_quantizes.append("the KV cache")

    def take(self, marker: str, tensors: Tensors) -> tuple[str, Unpacked]:
        name, scales = marker.removesuffix("_scale"), tensors.pop(marker)
        is_packed = f"{name}_packed" in tensors
        stored_name = f"{name}_packed" if is_packed else name
        stored = base.pop(tensors, stored_name)
        shape = base.pop(tensors, f"{name}_shape").tolist() if is_packed else list(stored.shape)
        zeros, indices = (tensors.pop(f"{name}_{x}", None) for x in ("zero_point", "g_idx"))
        if indices is not None and (indices == -1).all():  # it was never set
            indices = None
        if not scales.is_floating_point():
            raise base.misfit(marker, scales)
        scales = scales.reshape(1, 1) if scales.numel() == 1 else scales
        layouts = self._fitting_schemes(stored, is_packed, shape, scales.shape)
        if len(layouts) != 1:
            how_many = "several" if layouts else "none"
            raise UnreadableError(f"'{stored_name}' and its scales fit {how_many} of its schemes")
        ((layout, schemes),) = layouts.items()
        if zeros is None and not any(scheme.is_symmetric for scheme in schemes):
            raise UnreadableError(f"'{name}_zero_point' is missing")
        if indices is None and all(scheme.has_act_order for scheme in schemes):
            raise UnreadableError(f"'{name}_g_idx' is missing")
        if base.is_float8(stored):
            if indices is not None or (zeros is not None and zeros.float().any()):
                raise UnreadableError(f"'{name}' is FP8, and has zero points or a g_idx")
            return name, Unpacked([base.float8_matrix(stored, scales, layout.block)])
        groups = np.arange(shape[1]) // layout.block[1]
        if indices is not None:
            groups = base.checked_groups(f"{name}_g_idx", indices, shape[1], scales.shape[1])
        zero_points = _zero_points(f"{name}_zero_point", zeros, scales.shape, layout.bits)
        return name, Unpacked([_integers(stored, scales, zero_points, groups, layout)])

    def _fitting_schemes(
        self, stored: torch.Tensor, is_packed: bool, shape: list[int], grid: torch.Size
    ) -> dict[_Layout, list[_Scheme]]:
        """Return the schemes that fit a weight and its `grid` of scales, by how they read it."""
        if np.shape(shape) != (2,):
            return {}
        layouts: dict[_Layout, list[_Scheme]] = {}
        for scheme in self._schemes:
            block = scheme.block[0] or shape[0], scheme.block[1] or shape[1]
            if _holds(stored, is_packed, shape, scheme) and grid == base.grid_shape(shape, block):
                layout = _Layout(scheme.bits, (min(block[0], shape[0]), min(block[1], shape[1])))
                layouts.setdefault(layout, []).append(scheme)
        return layouts


def _holds(stored: torch.Tensor, is_packed: bool, shape: list[int], scheme: _Scheme) -> bool:
    """Tell whether a tensor has the type and shape in which the scheme stores a weight."""
    if scheme.is_float:
        return base.is_float8(stored) and not is_packed
    if not is_packed:
        return stored.dtype == torch.int8
    words = base.word_count(shape[1], scheme.bits)
    return stored.dtype == torch.int32 and stored.shape == (shape[0], words)


def _unsigned(name: str, values: np.ndarray, bits: int) -> np.ndarray:
    unsigned = values.view(np.uint8) + np.uint8(2 ** (bits - 1))  # negative values wrap around
    if bits < 8 and unsigned.max() >= 2**bits:
        raise UnreadableError(f"{name} has values of more than {bits} bits")
    return np.asarray(unsigned)


def _zero_points(
    name: str, zeros: torch.Tensor | None, grid: torch.Size, bits: int
) -> np.ndarray | int:
    if zeros is None:
        return int(2 ** (bits - 1))
    if zeros.dtype == torch.int32 and zeros.shape == (base.word_count(grid[0], bits), grid[1]):
        return base.unpack_bits(zeros.numpy().T, bits, grid[0]).T
    if zeros.dtype == torch.int8 and (zeros.shape == grid or zeros.numel() == grid.numel() == 1):
        return _unsigned(f"'{name}'", zeros.reshape(grid).numpy(), bits)
    raise base.misfit(name, zeros)


def _integers(
    stored: torch.Tensor,
    scales: torch.Tensor,
    zero_points: np.ndarray | int,
    groups: np.ndarray,
    layout: _Layout,
) -> QuantizedMatrix:
    data, bits = stored.numpy(), layout.bits
    if data.dtype == np.int8 and bits < 8:  # refuse too large a value now, and not when it is read
        _unsigned("a weight", np.array([data.min(), data.max()]), bits)

    def values(rows: slice) -> np.ndarray:
        if data.dtype == np.int8:
            return _unsigned("a weight", data[rows], bits)
        return base.unpack_bits(data[rows], bits, len(groups))

    return base.matrix_of(len(data), bits, values, scales, zero_points, groups, layout.block[0])
