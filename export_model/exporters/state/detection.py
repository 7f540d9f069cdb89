"""Refusing a module in which one call leaves something behind that a later call reads.

Equal outputs do not show that there is no state: a module that subtracts the previous frame gives
the same result whenever it gets one frame twice. So we look at what a call changes, and then at
whether the next call uses that. What no later call reads, and what is built once from no input's
values, is harmless.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from export_model.errors import InputError
from export_model.exporters.spec import Tensors
from export_model.exporters.state import dataflow
from export_model.exporters.state.dataflow import Dataflow, Origin, Unknown, ValuesRead, storage_of
from export_model.exporters.state.holders import ABSENT, Holder, is_atom, reachable
from export_model.exporters.state.preserving import WeightWrites, preserved, weights_preserved
from export_model.exporters.state.snapshot import Change, Snapshot, same_values
from export_model.inference.tensors import as_tensors
from export_model.shapes.arrays import Arrays

logger = logging.getLogger(__name__)
Forward = Callable[[Tensors], Tensors]
_MOST_CALLS = 64
_TOLERANCE = 1e-4
"""How much a table that was built at another size may change an output, relative to its peak."""


def refuse_state(
    module: torch.nn.Module, call: Forward, example: Arrays, other_sizes: list[Arrays]
) -> bool:
    """Raise InputError if a call can depend on an earlier one. The module is left as it was.

    `call` raises InputError where the module fails. `other_sizes` are inputs that it may take.
    Returns whether a call changes the weights in a harmless way, as by masking them.
    """
    seed = torch.get_rng_state()

    def call_with_one_seed(inputs: Tensors) -> Tensors:
        with torch.random.fork_rng(devices=[]):
            return call(inputs)

    with torch.no_grad():
        try:
            return _check(module, call, example, other_sizes)
        except InputError as error:
            if torch.equal(seed, torch.get_rng_state()):
                raise
            logger.debug("The model is random, so it is checked again with one seed: %s", error)
        # Random ops are no state. Rewinding the generator affects other threads, so it comes last.
        return _check(module, call_with_one_seed, example, other_sizes)


def _check(
    module: torch.nn.Module, run: Forward, example: Arrays, other_sizes: list[Arrays]
) -> bool:
    with preserved(module) as start, weights_preserved(module) as writes:
        flow = Dataflow()
        first = _copies(_run_in(flow, run, example))
        if not writes.copies and not start.has_changed():
            # A queue or an iterator keeps its state where a snapshot cannot see it.
            second = _run_in(flow, run, example)
            _require_no_state(map(flow.origin, second.values()))
            _require_same(first, second, [])
            return False
        names = [change.name for change in start.changes()]
        is_rebound = any(isinstance(x, torch.nn.Parameter) for x in start.changed_tensors())
    logger.debug("A call changes %s. Checking whether a later one reads that", names or "tensors")
    with preserved(module, weights=True):
        _StateSearch(module, run, example).search()
    for other in other_sizes:
        if _check_after_another_size(module, run, example, other, names):
            break
    return bool(writes.copies) or is_rebound


def _run_in(flow: Dataflow, run: Forward, arrays: Arrays) -> Tensors:
    inputs = as_tensors(arrays)
    flow.mark_inputs(inputs)
    with flow:
        return run(inputs)


def _require_no_state(origins: Iterable[Origin | None]) -> None:
    names = [origin.state for origin in origins if origin is not None and origin.state]
    if names:
        raise _state_error(names)


def _state_error(names: Sequence[str]) -> InputError:
    shown = " or ".join(
        x if x == dataflow.UNNAMED else f"'{x}'" for x in list(dict.fromkeys(names))[:3]
    )
    what = f"one call changes {shown}, and a later one can read it" if names else ""
    return InputError(
        f"The model keeps state between calls: {what or 'two calls on one input differ'}. "
        "A graph would treat every call as the first.",
        "Take that state as an input of forward, and return its new value as an output.",
    )


def _copies(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _are_same(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(same_values(first[x], second[x]) for x in first)


def _require_same(first: Tensors, second: Tensors, names: Sequence[str]) -> None:
    if not _are_same(first, second):
        raise _state_error(names)


class _StateSearch:
    """Calls a module again and again, with whatever varies between calls marked as state.

    A tensor is marked with an `Origin`, and any other value is replaced by an `Unknown`.
    """

    def __init__(self, module: torch.nn.Module, run: Forward, example: Arrays) -> None:
        self._module, self._run, self._example = module, run, example
        self._flow = Dataflow()
        self._changed: list[str] = []
        self._marked: set[str] = set()
        self._reads: list[str] = []
        self._first: tuple[Tensors, list[Origin | None]] | None = None

    def search(self) -> None:
        """Call until a call marks nothing new, since state may pass through several places."""
        for number in range(_MOST_CALLS):
            count = len(self._marked)
            self._call_and_mark(is_first=number == 0)
            if number > 0 and len(self._marked) == count:
                return
        raise _state_error(self._changed)

    def _call_and_mark(self, is_first: bool) -> None:
        before, writes = Snapshot(self._module), WeightWrites(self._module)
        values_read = ValuesRead(self._flow)
        try:
            with writes, values_read:
                outputs = _run_in(self._flow, self._run, self._example)
        except InputError as error:
            if is_first:
                raise
            raise _state_error(self._reads or self._changed) from error
        self._compare_with_first(outputs, values_read)

        changes = before.changes()
        self._changed = list(dict.fromkeys([*(change.name for change in changes), *self._changed]))
        # What only the first call changes is built lazily, unless it comes from the inputs' values.
        if not is_first:
            changes = [change for change in changes if not _is_equal(change.before, change.after)]
            written = [data for data, values in writes.copies if not same_values(data, values)]
            self._mark(changes, [*before.changed_arrays(), *before.changed_tensors(), *written])
        elif values_read.as_numbers:
            changes = [change for change in changes if _holds_numbers(change.after)]
            self._mark(changes, [*before.changed_arrays()])
        else:
            self._mark([], [])

    def _compare_with_first(self, outputs: Tensors, values_read: ValuesRead) -> None:
        origins = [self._flow.origin(tensor) for tensor in outputs.values()]
        if self._reads:
            raise _state_error(self._reads)
        _require_no_state([*origins, *values_read.as_numbers, *values_read.as_conditions])
        if self._first is None:
            self._first = _copies(outputs), origins
        _require_same(self._first[0], outputs, self._changed)
        if origins != self._first[1]:
            raise _state_error(self._changed)

    def _mark(self, changes: list[Change], varying: list[object]) -> None:
        """Mark as state these changes, and the tensors and arrays that were changed in place."""
        for change in changes:
            old, new = change.before, change.after
            if (old is ABSENT or new is ABSENT) and change.holder.is_container:
                varying.append(change.holder.target)
                continue
            self._marked.add(change.name)
            if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
                varying.append(new)
            elif new is not ABSENT and type(new) is not Unknown:
                self._replace(change.holder, change.key)
        after = Snapshot(self._module)
        storages = [storage_of(value) for value in varying if isinstance(value, Tensor)]
        for name, tensor in after.tensors:
            if self._flow.is_marked(tensor) or any(storage_of(tensor) is x for x in storages):
                self._flow.mark(tensor, Origin(0, name))
                self._marked.add(name)
        others = {id(value) for value in varying if not isinstance(value, Tensor)}
        for holder in after.holders:
            for key, value in holder.items.items():
                if id(value) in others:
                    self._replace(holder, key)
        for name, value in reachable(self._module):
            if id(value.target if isinstance(value, Holder) else value) in others:
                raise _state_error([name])  # it is in a tuple, where it cannot be replaced

    def _replace(self, holder: Holder, key: object) -> None:
        name = holder.name_of(key)
        self._marked.add(name)
        try:
            holder.put(key, Unknown(name, self._reads))
        except (RuntimeError, TypeError) as error:  # its type is fixed, as in a scripted module
            raise _state_error([name]) from error


def _holds_numbers(value: object) -> bool:
    """Tell whether the value may hold a number that was taken out of a tensor."""
    if isinstance(value, tuple | list | deque | set):
        return any(map(_holds_numbers, value))
    if isinstance(value, dict):
        return any(map(_holds_numbers, value.values()))
    others = (bool, str, type(None), Tensor, torch.dtype, torch.device, torch.Size)
    return not isinstance(value, others)


def _is_equal(first: Any, second: Any) -> bool:
    """Tell whether two values are known to be equal. Objects with attributes are not compared."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, Tensor):
        return same_values(first.detach(), second.detach())
    if isinstance(first, np.ndarray):
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    if isinstance(first, dict):
        return _is_equal(list(first.items()), list(second.items()))
    if isinstance(first, tuple | list | deque):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    return is_atom(first) and bool(first == second)


def _check_after_another_size(
    module: torch.nn.Module, run: Forward, example: Arrays, other: Arrays, names: Sequence[str]
) -> bool:
    """Refuse a module that remembers a size. Return False if it does not run on `other` at all."""
    small, large = sorted((example, other), key=lambda x: sum(a.size for a in x.values()))
    try:
        with preserved(module, weights=True):
            alone = _copies(run(as_tensors(small)))
        with preserved(module, weights=True):
            run(as_tensors(large))
            after = _copies(run(as_tensors(small)))
    except InputError as error:  # with no second result, the graph can contradict none
        logger.debug("State is not checked at another size: %s", error.cause)
        return False
    if not all(_is_close(tensor, after.get(name)) for name, tensor in alone.items()):
        raise _state_error(names)
    return True


def _is_close(first: Tensor, second: Tensor | None) -> bool:
    if second is None or first.shape != second.shape:
        return False
    if not first.is_floating_point() or not first.numel():
        return same_values(first, second)
    peak = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=_TOLERANCE * peak, equal_nan=True)
