"""What the formats share: checking a config's keys, unpacking bits, and a grid of scales."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from export_model.graph.analysis.prequantized import QuantizedMatrix, QuantizedRows

Tensors = dict[str, torch.Tensor]
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


class UnreadableError(Exception):
    """A setting or a tensor is not understood. The text says which."""


class Unpacked(NamedTuple):
    """One weight of the model."""

    matrices: list[QuantizedMatrix]
    """One, or one for each expert."""
    is_stacked: bool = False


class CheckpointFormat(abc.ABC):
    """A way to store quantized weights. The constructor refuses settings that it cannot follow."""

    title: ClassVar[str]
    markers: ClassVar[tuple[str, ...]]
    """Each quantized weight has one tensor whose name has one of these endings."""
    has_outputs_first: ClassVar[bool] = False
    """Whether a matrix has a row for each output, even if its layer stores it transposed."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.also_quantizes: list[str] = []
        """What the format also quantizes while the model runs, such as "activations"."""

    @abc.abstractmethod
    def take(self, marker: str, tensors: Tensors) -> tuple[str, Unpacked]:
        """Remove the tensors that belong to the one named `marker`. Returns the weight's name."""


def require_known(settings: Any, known: Collection[str], where: str = "its config") -> None:
    """Refuse any other key, unless it is switched off."""
    if not isinstance(settings, Mapping):
        raise UnreadableError(f"{where} has {settings!r} in place of its settings")
    for key, value in settings.items():
        if key not in known and value not in (None, False, [], {}, ""):
            shown = "" if isinstance(value, Mapping | list) else f": {value}"
            raise UnreadableError(f"{where} sets {key}{shown}, which is not supported")


def setting(settings: Mapping[str, Any], key: str, choices: Sequence[Any]) -> Any:
    """Return a setting that must be among `choices`. The first is its default."""
    value = settings.get(key)
    if value is None:
        return choices[0]
    value = value.lower() if isinstance(value, str) else value
    if value not in choices:
        raise UnreadableError(f"its {key} is {value}, and not {' or '.join(map(str, choices))}")
    return value


def pop(tensors: Tensors, name: str) -> torch.Tensor:
    if name not in tensors:
        raise UnreadableError(f"'{name}' is missing")
    return tensors.pop(name)


def misfit(name: str, tensor: torch.Tensor) -> UnreadableError:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return UnreadableError(f"'{name}' is {dtype} {list(tensor.shape)}, which its config rules out")


def is_float8(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _FLOAT8


def words_of(name: str, tensor: torch.Tensor) -> np.ndarray:
    """Return a matrix of packed int32 words."""
    if tensor.dtype != torch.int32 or tensor.dim() != 2 or not tensor.numel():
        raise misfit(name, tensor)
    return tensor.numpy()


def unpack_bits(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Unpack `count` values from each row. They follow each other from the lowest bit up."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        pairs = data.astype(np.uint16)
        data = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    elif bits != 8:  # `bits` bytes hold 8 values
        data = np.pad(data, ((0, 0), (0, -data.shape[1] % bits))).reshape(len(data), -1, bits)
        octets = np.pad(data, ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)
        shifted = octets >> np.arange(0, 8 * bits, bits, dtype=np.uint64)
        data = (shifted.astype(np.uint8) & 2**bits - 1).reshape(len(data), -1)
    return data[:, :count]


def word_count(values: int, bits: int) -> int:
    """Count the int32 words that this many values are packed into."""
    return -(-values * bits // 32)


def grid_shape(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    """Count the blocks along each axis. The last ones may be smaller."""
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def checked_groups(name: str, indices: torch.Tensor, inputs: int, count: int) -> np.ndarray:
    """Return a stored group for each input channel, as act-order needs."""
    is_valid = indices.shape == (inputs,) and not indices.is_floating_point()
    if not is_valid or indices.min() < 0 or indices.max() >= count:
        raise UnreadableError(f"'{name}' does not give each input channel one of its groups")
    return indices.numpy()


def matrix_of(
    outputs: int,
    bits: int,
    values: Callable[[slice], np.ndarray],
    scales: torch.Tensor,
    zero_points: np.ndarray | int,
    groups: np.ndarray,
    block_rows: int = 1,
) -> QuantizedMatrix:
    """Return a matrix that has a row of scales and zero points for each `block_rows` outputs."""
    zeros = np.broadcast_to(np.asarray(zero_points, np.uint8), tuple(scales.shape))

    def read(rows: slice) -> QuantizedRows:
        blocks = np.arange(rows.start, rows.stop) // block_rows
        needed = scales[blocks[0] : blocks[-1] + 1].float().numpy()
        return QuantizedRows(values(rows), needed[blocks - blocks[0]], zeros[blocks], groups)

    return QuantizedMatrix(outputs, groups, bits, read)


def float8_matrix(
    weight: torch.Tensor, scales: torch.Tensor, block: Sequence[int]
) -> QuantizedMatrix:
    groups = np.arange(weight.shape[1]) // block[1]
    return matrix_of(
        len(weight), 8, lambda rows: weight[rows].float().numpy(), scales, 0, groups, block[0]
    )
