"""The source model of a saved export, loaded again to give reference outputs on new data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from export_model.data.cases import Case
from export_model.shapes.arrays import Arrays, Sample

RoundingReference = Callable[[Sample, Sequence[np.ndarray], Sequence[np.ndarray]], Arrays]
"""Runs a quantized module with its ties rounded as in a graph's quantized tensors."""


@dataclass
class ReferenceModel:
    graphs: Mapping[str, Callable[[Sample], Arrays]]
    """What each graph computes, by its subfolder. The graph at the top of the folder has ""."""
    release: Callable[[], None]
    sha256: str | None = None
    """Comparable with `Report.source_sha256`."""
    processor_folder: Path | None = None
    """Where its tokenizer or processor would be. None if it cannot have one."""
    generate: Callable[[Arrays], np.ndarray] | None = None
    """In an encoder-decoder model, from the encoder's inputs to the tokens for the decoder."""
    capture: Callable[[], ir.Model] | None = None
    """Gives the fp32 graph of an ONNX file or a user's module, for a detector's decisions."""
    add_quantizer_operands: Callable[[Sequence[Case]], None] | None = None
    """For a dynamically quantized ONNX file, lets the export round as it does on these cases."""
    with_rounding: RoundingReference | None = None
