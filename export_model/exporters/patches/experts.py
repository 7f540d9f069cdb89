"""A traceable replacement for transformers' common form of a mixture of experts.

It replaces only the loop over the experts. The router, the activation and any norm stay the
model's own code.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from export_model.exporters.translations.nn.experts import expert_matmul


def is_experts_module(layer: torch.nn.Module) -> bool:
    """Tell whether transformers' `use_experts_implementation` has described the layer."""
    return all(hasattr(layer, name) for name in ("is_transposed", "has_gate", "_apply_gate"))


def chosen_experts(
    layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Make a row for each token and each expert that it chose, and sort the rows by expert."""
    k = top_k_index.shape[-1]
    experts, order = top_k_index.flatten().long().sort()

    def linear(x: Tensor, name: str) -> Tensor:
        y = expert_matmul(x, experts, getattr(layer, name), layer.is_transposed, k)
        return y + getattr(layer, f"{name}_bias").index_select(0, experts) if layer.has_bias else y

    rows = hidden_states.index_select(0, order.div(k, rounding_mode="trunc"))
    if layer.has_gate:
        rows = layer._apply_gate(linear(rows, "gate_up_proj"))
    else:
        rows = layer.act_fn(linear(rows, "up_proj"))
    rows = linear(rows, "down_proj")
    if layer.has_post_expert_norm:
        rows = layer._apply_post_expert_norm(rows, experts)
    by_token = rows.index_select(0, order.argsort()).view(-1, k, rows.shape[1])
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
