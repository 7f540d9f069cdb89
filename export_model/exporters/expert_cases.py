"""Running every expert of a PyTorch model, on rows that are made for it.

The samples may have no token that chooses an expert, and such a token can excite it far more than
others do. So each gets tokens that are turned towards its row of the router, and the inputs that
excite its strongest neurons most.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import normalize

from export_model.exporters.patches.experts import is_experts_module
from export_model.validation.source import ExpertCase

_TOKENS_PER_EXPERT = 8
_NEURONS_PER_RANKING = 2
_NEURONS = 2 * _NEURONS_PER_RANKING
_TOWARDS_ROUTER = 0.45
"""How much of an expert's unit vector in the router is added to a unit row. At a width of 256,
that raises its score by over six standard deviations."""


def expert_cases(model: torch.nn.Module, run: Callable[[], object]) -> dict[str, ExpertCase]:
    """Make each expert's rows from the tokens that its layer gets in `run`, by module path."""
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
    return {path: _case(model, path, *call) for path, call in calls.items()}


@torch.no_grad()
def _case(model: torch.nn.Module, path: str, states: torch.Tensor, rows_per_run: int) -> ExpertCase:
    """Use the layer's own code. Each run has as many rows as before, which a static graph needs."""
    layer: Any = model.get_submodule(path)
    count = len(layer.down_proj)
    runs = math.ceil(count * (_NEURONS + _TOKENS_PER_EXPERT) / rows_per_run)
    index = torch.arange(runs * rows_per_run)
    tokens, experts = states[index % len(states)], index * count // len(index)
    place = index - torch.searchsorted(experts, experts)
    rows = normalize(tokens)
    rows[place < _NEURONS] = torch.cat([_neuron_inputs(layer, i) for i in range(count)])
    parent = model.get_submodule(path.rpartition(".")[0])
    if (router := _router_weight(parent, count, states.shape[1])) is not None:
        rows += _TOWARDS_ROUTER * normalize(router - router.mean(0))[experts]
    rows = normalize(rows) * tokens.norm(dim=1, keepdim=True)
    results = layer(rows, experts[:, None], torch.ones_like(rows[:, :1]))
    arrays = rows, experts, results, torch.where(place < _NEURONS, 1 + place, 0)
    return ExpertCase(*(x.unflatten(0, (runs, -1)).numpy() for x in arrays))


def _router_weight(parent: torch.nn.Module, count: int, width: int) -> torch.Tensor | None:
    """Return the matrix beside the experts that has a row for each, if there is just one."""
    matrices = [x for x in parent.parameters() if x.shape == (count, width)]
    biases = [x for each in parent.modules() if is_experts_module(each) for x in each.parameters()]
    matrices = [x for x in matrices if not any(x is bias for bias in biases)]
    return matrices[0].clone() if len(matrices) == 1 else None


def _neuron_inputs(layer: Any, expert: int) -> torch.Tensor:
    """Return the unit rows that most excite an expert's strongest neurons.

    Neurons are ranked by their activation, and again by its ratio to their output weights.
    """
    first = (layer.gate_up_proj if layer.has_gate else layer.up_proj)[expert]
    down = layer.down_proj[expert]
    first, down = (first.T, down) if layer.is_transposed else (first, down.T)
    if not layer.has_gate:
        gate = up = first
    elif getattr(layer, "is_concatenated", True):
        gate, up = first.chunk(2)
    else:
        gate, up = first[::2], first[1::2]
    strength = gate.norm(dim=1) * up.norm(dim=1)
    rankings = torch.stack([strength, (strength / down.norm(dim=1)).nan_to_num()])
    best = rankings.argsort(dim=1, descending=True, stable=True)
    neurons = best[:, torch.arange(_NEURONS_PER_RANKING) % len(strength)].flatten()
    gate, up = normalize(gate[neurons]), normalize(up[neurons])
    return normalize(gate + up * torch.where((gate * up).sum(1, keepdim=True) < 0, -1, 1))
