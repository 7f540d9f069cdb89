"""Running every expert of a PyTorch model, whether or not a router would choose it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from export_model.exporters.patches.experts import is_experts_module
from export_model.validation.source import ExpertCase

_ROWS_PER_EXPERT = 8


def expert_cases(model: torch.nn.Module, run: Callable[[], object]) -> dict[str, ExpertCase]:
    """Give each expert some of the tokens that its layer gets in `run`, by module path."""
    calls: dict[str, tuple[torch.Tensor, int]] = {}

    def record(path: str, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        states, chosen = (*args, *kwargs.values())[:2]
        calls.setdefault(path, (states.clone(), chosen.numel()))

    with contextlib.ExitStack() as hooks:
        for path, layer in model.named_modules():
            if is_experts_module(layer):
                hook = functools.partial(record, path)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        run()
    return {path: _case(model.get_submodule(path), *call) for path, call in calls.items()}


@torch.no_grad()
def _case(layer: Any, states: torch.Tensor, rows_per_run: int) -> ExpertCase:
    """Use the layer's own code. Each run has as many rows as before, which a static graph needs."""
    count = len(layer.down_proj)
    runs = math.ceil(count * _ROWS_PER_EXPERT / rows_per_run)
    index = torch.arange(runs * rows_per_run)
    rows, experts = states[index % len(states)], index * count // len(index)
    results = layer(rows, experts[:, None], torch.ones_like(rows[:, :1]))
    return ExpertCase(*(x.unflatten(0, (runs, -1)).numpy() for x in (rows, experts, results)))
