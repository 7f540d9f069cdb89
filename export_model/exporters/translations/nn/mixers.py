"""PyTorch ops for the token mixers that have a state, each translated to one composite op.

`graph/composite_ops.py` defines what they compute. Only `patches/mixers.py` calls them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from export_model.exporters.translations.tables import composite, define_op, translates


def _fake(x: Tensor, state: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), state.new_empty(state.shape)


def _causal_conv(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    inputs, length = torch.cat([state, x], 2), x.shape[2]
    y = torch.nn.functional.conv1d(inputs, weight, bias, groups=len(weight))
    return y[..., y.shape[2] - length :].contiguous(), inputs[..., length:].contiguous()


def _linear_recurrence(
    value: Tensor,
    state: Tensor,
    query: Tensor,
    key: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key))
    y, state = value.new_empty(value.shape), state.clone(memory_format=torch.contiguous_format)
    for t in range(value.shape[1]):
        state *= decay[:, t, ..., None].exp()
        written, column = value[:, t], key[:, t, ..., None]
        if beta is not None:
            written = beta[:, t] * (written - (column * state).sum(2))
        state += column * written[:, :, None]
        y[:, t] = scale * (query[:, t, ..., None] * state).sum(2)
    return y, state


def _selective_scan(
    x: Tensor, state: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    y, state = x.new_empty(x.shape), state.clone(memory_format=torch.contiguous_format)
    for t in range(x.shape[1]):
        state *= (step[:, t, :, None] * a).exp()
        state += x[:, t, :, None] * b[:, t, None]
        y[:, t] = (state * c[:, t, None]).sum(2)
    return y, state


causal_conv = define_op(
    "causal_conv(Tensor x, Tensor state, Tensor weight, Tensor? bias) -> (Tensor, Tensor)",
    _causal_conv,
    _fake,
)
linear_recurrence = define_op(
    "linear_recurrence(Tensor value, Tensor state, Tensor query, Tensor key, Tensor decay,"
    " Tensor? beta, float scale) -> (Tensor, Tensor)",
    _linear_recurrence,
    _fake,
)
selective_scan = define_op(
    "selective_scan(Tensor x, Tensor state, Tensor step, Tensor a, Tensor b, Tensor c)"
    " -> (Tensor, Tensor)",
    _selective_scan,
    _fake,
)


@translates(causal_conv)
def _translate_conv(*inputs: Any) -> Any:
    return composite.CausalConv(*inputs)


@translates(linear_recurrence)
def _translate_recurrence(*arguments: Any) -> Any:
    *inputs, scale = arguments
    return composite.LinearRecurrence(*inputs, scale=float(scale))


@translates(selective_scan)
def _translate_scan(*inputs: Any) -> Any:
    return composite.SelectiveScan(*inputs)
