"""fp32 weights that are kept on disk in 16 bits, which hold those of most checkpoints exactly."""

from __future__ import annotations

from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np
import onnx_ir as ir

from export_model.graph import query as q

if TYPE_CHECKING:
    from export_model.graph.builder import Builder

_FEWEST_VALUES = 1 << 14
_VALUES_AT_ONCE = 1 << 18
_COPYING_OPS = ("Gather", "Transpose")


class WidenedTensor(ir.LazyTensor):
    """An fp32 tensor that is widened from a file whenever it is read."""

    def __init__(self, stored: ir.ExternalTensor) -> None:
        super().__init__(
            lambda: ir.tensor(q.read(stored).astype(np.float32)), q.FLOAT, stored.shape
        )
        self.stored = stored


def as_stored(tensor: ir.TensorProtocol) -> np.ndarray:
    """Return a tensor's data without widening it, so that a caller can widen a part at a time."""
    return q.read(tensor.stored if isinstance(tensor, WidenedTensor) else tensor)


def narrowed(data: np.ndarray) -> np.ndarray:
    """Return a large fp32 array in bf16 or fp16 if that loses nothing, and else as it is."""
    if data.dtype != np.float32 or data.size < _FEWEST_VALUES:
        return data
    flat = data.ravel("K")
    parts = np.split(flat, range(_VALUES_AT_ONCE, flat.size, _VALUES_AT_ONCE))
    with np.errstate(over="ignore"):
        for dtype in (ml_dtypes.bfloat16, np.float16):
            if all((part.astype(dtype).astype(np.float32) == part).all() for part in parts):
                return data.astype(dtype)
    return data


def with_casts(model: ir.Model) -> ir.Model:
    """Return a graph that a session can open: each `WidenedTensor` is its file and a Cast.

    Each reader gets its own Cast, right before it. Run in order and without constant folding, the
    graph so holds one widened weight at a time.
    """
    if not _widened_values(model):
        return model
    from export_model.graph.builder import Builder, begin_edit, end_edit, retype  # not for `load()`

    copy = model.clone()
    begin_edit(copy)
    for value in _widened_values(copy):
        assert isinstance(value.const_value, WidenedTensor)
        value.const_value = stored = value.const_value.stored
        retype(value, stored.dtype)
        for node, index in list(value.uses()):
            if index == 0 and q.kind(node) in _COPYING_OPS:  # they have less to move in 16 bits
                retype(node.outputs[0], stored.dtype)
                _widen_output(Builder(node, after=True), node.outputs[0])
            else:
                node.replace_input_with(index, Builder(node).cast(value, q.FLOAT))
    end_edit(copy)
    return copy


def _widened_values(model: ir.Model) -> list[ir.Value]:
    weights = (value for graph in q.all_graphs(model) for value in graph.initializers.values())
    return [value for value in weights if isinstance(value.const_value, WidenedTensor)]


def _widen_output(b: Builder, output: ir.Value) -> None:
    uses, name = list(output.uses()), output.name
    output.name = b.name()
    widened = b.cast(output, q.FLOAT)
    widened.name, widened.shape = name, output.shape
    for reader, index in uses:
        reader.replace_input_with(index, widened)
    while output in b.graph.outputs:
        b.graph.outputs[b.graph.outputs.index(output)] = widened
