"""Refusing a module whose result can depend on random numbers that a graph cannot draw.

A trace keeps one draw of Python's or numpy's as a constant. Repeating the call would miss a draw
that seldom matters, as in `if random.random() < 1e-6`. So the draws are also replaced by unknown
values that may only be compared, and each comparison is as often true as false. A draw that is
ignored, as LayerDrop's is in eval mode, or that only decides what is logged, is harmless.
"""

from __future__ import annotations

import contextlib
import logging
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from export_model.errors import InputError
from export_model.exporters.spec import Tensors
from export_model.exporters.state.dataflow import Dataflow, Origin
from export_model.exporters.state.generators import find_generators, sources_drawn_from
from export_model.exporters.state.preserving import preserved
from export_model.exporters.state.unknown_draws import UnknownDraws
from export_model.inference.tensors import as_tensors
from export_model.shapes.arrays import Arrays

logger = logging.getLogger(__name__)
_CALLS = 64
_SHORTEST_WAIT = 0.05
"""In seconds, to see whether another thread draws."""


class _Computation(NamedTuple):
    """A call's outputs, and how they were computed, in a form that == compares."""

    values: dict[str, object]
    origins: list[Origin | None]


def refuse_draws(
    module: torch.nn.Module, run: Callable[[Tensors], Tensors], inputs: Arrays
) -> None:
    """Raise InputError unless a call's draws are harmless. The module is left as it was."""
    with torch.no_grad(), preserved(module, weights=True):
        # The second call is watched. The first may make a generator, or import code that draws.
        # And if each call seeds a generator, the second leaves it as it found it.
        run(as_tensors(inputs))
        generators = find_generators(module)
        # A call that fails only now has state, which has its own check.
        with sources_drawn_from(generators) as sources, contextlib.suppress(InputError):
            run(as_tensors(inputs))
        if not sources:
            return
        try:
            if _are_harmless(module, lambda: _computation(module, run, inputs), generators):
                return
        except Exception:
            logger.debug("The model fails when its draws are unknown", exc_info=True)
    raise InputError(
        f"The model draws random numbers from {' and '.join(sorted(sources))}, which a graph "
        "cannot do.",
        "Use torch.rand or torch.randn with no `generator`, or take the noise as an input. "
        "If they are only for training, draw them under `if self.training`.",
    )


def _are_harmless(
    module: torch.nn.Module, call: Callable[[], _Computation], generators: list[Any]
) -> bool:
    draws, coins = UnknownDraws(module), random.Random(0)
    unreplaced: list[set[str]] = []

    def call_with(answer: Callable[[], bool]) -> _Computation:
        with sources_drawn_from(generators) as sources, draws.replacing(answer, sources):
            result = call()
        unreplaced.append(sources)
        return result

    start = time.perf_counter()
    first, again = call_with(lambda: False), call_with(lambda: False)
    if drawn := unreplaced[0] & unreplaced[1]:
        with sources_drawn_from(generators) as by_other_threads:
            time.sleep(max(time.perf_counter() - start, _SHORTEST_WAIT))
        if drawn - by_other_threads:
            return False
    if first.values != again.values and not drawn:
        return not draws.reads  # the cause is state, which has its own check
    answers = [lambda: True, *[lambda: coins.choice((False, True))] * _CALLS]
    results = map(call_with, answers if draws.was_compared else [])
    # `is` and `isinstance` can tell an unknown value from a real one, so real draws are tried too.
    return (
        all(result == first for result in results)
        and not draws.reads
        and all(call() == first for _ in range(_CALLS))
    )


def _computation(
    module: torch.nn.Module, run: Callable[[Tensors], Tensors], arrays: Arrays
) -> _Computation:
    flow, inputs = _ExactDataflow(), as_tensors(arrays)
    flow.mark_inputs(inputs)
    for name, weight in module.named_parameters():  # quicker than a hash of its values
        flow.mark(weight, Origin(hash(("parameter", name))))
    with torch.random.fork_rng(devices=[]), flow:
        outputs = run(inputs)
    return _Computation(
        {name: flow.constant_key(x) for name, x in outputs.items()},
        [flow.origin(x) for x in outputs.values()],
    )


class _ExactDataflow(Dataflow):
    """Tells constants apart, since two that give one result on the example may not elsewhere."""

    def constant_key(self, tensor: torch.Tensor) -> object:
        values = tensor.dequantize() if tensor.is_quantized else tensor
        is_plain = type(values) in (torch.Tensor, torch.nn.Parameter) and not values.is_nested
        if not is_plain or values.layout != torch.strided:
            return super().constant_key(tensor)
        flat = values.new_empty(values.numel()).copy_(values.detach().reshape(-1))
        return tensor.shape, hash(flat.view(torch.uint8).numpy().tobytes())
