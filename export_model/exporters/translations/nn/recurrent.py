"""LSTM, GRU and plain recurrent layers, at any length.

torch traces them step by step, which fixes the length. Here each direction of each layer is one op.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset20 as op
from torch import Tensor

from export_model.exporters.translations.tables import aten, decomposes, define_op, translates

_GATE_ORDER = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
"""For each of ONNX's gates, its index among PyTorch's."""


def _reorder_gates(weight: Tensor, order: Sequence[int]) -> Tensor:
    gates = weight.chunk(len(order))
    return torch.cat([gates[index] for index in order])


def _eager(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor,
    states: list[Tensor],
    kind: str,
    reverse: bool,
    lengths: Tensor | None,
) -> list[Tensor]:
    if lengths is not None:
        results = []
        for item, length in enumerate(lengths.tolist()):
            start = [state[:, item, None] for state in states]
            y, *last = _eager(x[:length, item, None], w, r, b, start, kind, reverse, None)
            results.append([torch.nn.functional.pad(y, (0, 0, 0, 0, 0, len(x) - length)), *last])
        return [torch.cat(items, 1) for items in zip(*results, strict=True)]
    order = _GATE_ORDER[kind]
    inverse_order = [order.index(gate) for gate in range(len(order))]
    weights = [_reorder_gates(weight, inverse_order) for weight in (w[0], r[0], *b[0].chunk(2))]
    hidden = states if kind == "lstm" else states[0]
    y, *last = getattr(torch, kind)(
        x.flip(0) if reverse else x, hidden, weights, True, 1, 0.0, False, False, False
    )
    return [y.flip(0) if reverse else y, *last]


def _fake(x: Tensor, w: Tensor, r: Tensor, b: Tensor, states: list[Tensor], *_: object) -> Any:
    return [x.new_empty(*x.shape[:2], r.shape[2]), *(x.new_empty(h.shape) for h in states)]


_recurrent = define_op(
    "recurrent(Tensor x, Tensor w, Tensor r, Tensor b, Tensor[] states, str kind, bool reverse,"
    " Tensor? lengths) -> Tensor[]",
    _eager,
    _fake,
)
"""One direction of one layer, with its weights as ONNX has them."""


@translates(_recurrent)
def _translate(
    x: Any, w: Any, r: Any, b: Any, states: Any, kind: str, reverse: bool, lengths: Any
) -> list[ir.Value]:
    layer = {
        "lstm": op.LSTM,
        "gru": functools.partial(op.GRU, linear_before_reset=1),
        "rnn_tanh": functools.partial(op.RNN, activations=["Tanh"]),
        "rnn_relu": functools.partial(op.RNN, activations=["Relu"]),
    }[kind]
    direction = "reverse" if reverse else "forward"
    y, *last = layer(x, w, r, b, lengths, *states, hidden_size=r.shape[2], direction=direction)
    return [op.Squeeze(y, [1]), *last]


def _run_direction(
    kind: str,
    x: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    reverse: bool,
    lengths: Tensor | None,
) -> list[Tensor]:
    w, r, *others = weights
    projection = others.pop() if len(others) % 2 else None
    if projection is not None:
        # ONNX has no projection, so it moves into the recurrent weights. The first state is already
        # projected, and enters as further inputs that are zero after the first step.
        last = (x.shape[0] if lengths is None else lengths) - 1
        is_first = torch.arange(x.shape[0])[:, None] == (last if reverse else 0)
        x = torch.cat([x, states[0] * is_first[..., None]], -1)
        w, r = torch.cat([w, r], 1), r @ projection
        states = [torch.zeros_like(states[1]), states[1]]
    biases = others or [w.new_zeros(w.shape[0])] * 2
    w, r, *biases = (_reorder_gates(weight, _GATE_ORDER[kind])[None] for weight in (w, r, *biases))
    counts = None if lengths is None else lengths.int()
    y, hidden, *cell = _recurrent(x, w, r, torch.cat(biases, 1), states, kind, reverse, counts)
    if projection is not None:
        y, hidden = y @ projection.T, hidden @ projection.T
    return [y, hidden, *cell]


def run_layers(
    kind: str,
    x: Tensor,
    start: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    lengths: Tensor | None = None,
) -> Any:
    """Run the layers, and return the outputs and last states. Each sequence ends at its length."""
    if train and dropout:
        return NotImplemented
    starts, directions = start if kind == "lstm" else [start], 1 + bidirectional
    count, last = len(weights) // (num_layers * directions), []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(num_layers):
        results = []
        for index in range(layer * directions, (layer + 1) * directions):
            inputs = [h[index : index + 1] for h in starts], weights[index * count :][:count]
            results.append(_run_direction(kind, x, *inputs, index % directions == 1, lengths))
        x = torch.cat([y for y, *_ in results], -1)
        last += [states for _, *states in results]
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*last, strict=True))


for _kind in _GATE_ORDER:
    decomposes(getattr(aten, _kind).input)(functools.partial(run_layers, _kind))
