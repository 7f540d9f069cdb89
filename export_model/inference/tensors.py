"""Converting between a graph's arrays and PyTorch's tensors."""

from __future__ import annotations

import numpy as np
import torch

from export_model.shapes.arrays import Arrays


def as_tensors(arrays: Arrays) -> dict[str, torch.Tensor]:
    """Copy the arrays into tensors, since a model may write to its inputs."""
    return {name: torch.from_numpy(np.array(array, order="C")) for name, array in arrays.items()}


def output_tensors(outputs: Arrays) -> dict[str, torch.Tensor]:
    """Convert a graph's outputs to tensors, with fp16 widened to fp32."""
    tensors = {name: torch.from_numpy(array) for name, array in outputs.items()}
    return {name: x.float() if x.dtype == torch.float16 else x for name, x in tensors.items()}


def as_real(value: object) -> torch.Tensor:
    """Return the value as a graph holds it: a complex tensor gets a last axis of 2."""
    tensor = value if isinstance(value, torch.Tensor) else torch.as_tensor(value)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
