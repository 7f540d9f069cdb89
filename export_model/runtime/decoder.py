"""Running a decoder step by step, with its state kept where the provider computes.

A `KVCache` never changes: a step returns a new one. So a caller may keep one, or continue it twice.
Caches share their buffers, and a step appends in place unless another live cache is longer.
A convolution or recurrent state is never written in place: each step makes a new one.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from export_model.errors import InputError
from export_model.providers import device_tensors
from export_model.providers.cache_buffers import CacheCopier, cache_capacity
from export_model.providers.device_tensors import InPlaceBinding, Tensors, to_host
from export_model.providers.lookup import provider_named
from export_model.runtime.model import Model
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import (
    ALL_LOGITS,
    ALL_POSITIONS,
    DecoderSpec,
    is_state,
    token_input,
)

logger = logging.getLogger(__name__)
CANNOT_CROP = (
    "This model has a convolution or recurrent state, from which no token can be taken back.",
    "Leave out assistant_model and prompt_lookup_num_tokens, and do not make it an assistant. To "
    "go back to a prompt, keep a copy.deepcopy of its cache.",
)


@dataclass(eq=False)
class _CrossAttention:
    """The keys and values that an encoder gave, which no step changes. It may be empty."""

    given: Mapping[str, object]
    """As the caller passed them, to recognize them by."""
    tensors: Tensors


@dataclass(eq=False)
class _Buffers:
    """The keys and values behind one or more caches, by the names of the graph's inputs."""

    tensors: Tensors
    batch: int
    capacity: int
    cross: _CrossAttention
    binding: InPlaceBinding | None = None
    caches: weakref.WeakValueDictionary[object, KVCache] = field(
        default_factory=weakref.WeakValueDictionary
    )
    lock: threading.RLock = field(default_factory=threading.RLock)

    def view(
        self, decoder: Decoder, length: int, fixed: Tensors, rows: Sequence[int] | None = None
    ) -> KVCache:
        """Return the one cache that has these rows and this length."""
        rows = tuple(range(self.batch) if rows is None else rows)
        with self.lock:
            cache = KVCache(decoder, self, length, rows, fixed)
            return self.caches.setdefault((length, rows), cache)


@dataclass(frozen=True, eq=False)
class KVCache:
    """The state of a batch of texts: the first positions of some rows of its buffers."""

    decoder: Decoder
    buffers: _Buffers
    length: int
    rows: tuple[int, ...]
    fixed: Tensors
    """The convolution and recurrent states, whose rows are those of the buffers."""

    @property
    def tensors(self) -> Tensors:
        return {**self.buffers.tensors, **self.fixed}

    def cropped(self, length: int) -> KVCache:
        if self.fixed and length < self.length:
            raise InputError(*CANNOT_CROP)
        return self.buffers.view(self.decoder, min(length, self.length), self.fixed, self.rows)

    def reordered(self, rows: Sequence[int]) -> KVCache:
        rows = [self.rows[row] for row in rows]
        return self.buffers.view(self.decoder, self.length, self.fixed, rows)

    def read(self, name: str) -> np.ndarray:
        """Copy the tensor for one of the graph's inputs to the host."""
        if name in self.fixed:
            return to_host(self.fixed[name])[list(self.rows)]
        return to_host(self.buffers.tensors[name])[list(self.rows), :, : self.length]

    def __deepcopy__(self, memo: object) -> KVCache:
        return self


class Decoder:
    """Runs a loaded decoder's steps. Several threads may use it at once."""

    def __init__(self, model: Model) -> None:
        spec = DecoderSpec.of(model)
        assert spec is not None
        self.model, self.spec, self._provider = model, spec, provider_named(model.provider)
        self._has_all_logits = any(x.name == ALL_LOGITS for x in model.session.get_outputs())
        self._logits = [spec.logits, ALL_LOGITS] if self._has_all_logits else [spec.logits]
        self._state = [port for port in model.inputs if port.name in spec.state]
        self._growing, self._fixed = spec.growing, spec.fixed
        self._cross = [x for x in model.inputs if is_state(x.name) and x.name not in spec.state]
        self.step_inputs = [port for port in model.inputs if port.name not in spec.state]
        """The inputs that a step takes besides a `KVCache`."""
        self._tokens = [port for port in model.inputs if not is_state(port.name)]
        self._copier = CacheCopier(self._state, self._provider)
        self._uploader = CacheCopier(self._cross, self._provider)
        how = "updated in place" if model.updates_in_place else "passed from present to past"
        logger.debug("The decoder's cache is %s, on %s", how, model.provider)

    def step(
        self, inputs: Mapping[str, object], cache: KVCache | None, all_positions: bool = False
    ) -> tuple[np.ndarray, KVCache]:
        """Return the last token's logits, or those of all positions, and the longer cache.

        Without a `cache`, the past is among the `inputs`. It starts as `shapes.decoder.at_start`.
        """
        if cache is not None and not self._can_continue(cache, inputs):
            inputs, cache = {**inputs, **{x: cache.read(x) for x in cache.tensors}}, None
        if cache is None:
            arrays = self.model.checked(inputs)
            cache = self._take_cache(inputs, arrays)
        else:
            arrays = self._checked(inputs, cache)
        tokens = {port.name: arrays[port.name] for port in self._tokens}
        if self._has_all_logits:
            tokens[ALL_POSITIONS] = np.array(all_positions)
        run = self._run_in_place if self.model.updates_in_place else self._run_and_replace
        wanted = self._logits[-1] if all_positions else self.spec.logits
        total = cache.length + tokens[token_input(tokens)].shape[1]
        logits, cache = run(tokens, cache, total, wanted)
        return logits if all_positions else logits[:, -1:], cache

    def _can_continue(self, cache: KVCache, inputs: Mapping[str, object]) -> bool:
        """Tell whether the cache is this decoder's, and was made with the same encoder outputs."""
        given = cache.buffers.cross.given
        return cache.decoder is self and all(inputs.get(x) is given[x] for x in given)

    def _take_cache(self, inputs: Mapping[str, object], arrays: Arrays) -> KVCache:
        """Make a cache of the caller's arrays. They are only read, and only by this step."""
        names = [port.name for port in self._cross]
        tensors: Tensors = {name: np.ascontiguousarray(arrays[name]) for name in names}
        if names and self._provider.device is not None:
            batch, _, length, _ = arrays[names[0]].shape
            tensors = self._uploader.copy(tensors, range(batch), length, length)
        cross = _CrossAttention({name: inputs[name] for name in names}, tensors)
        past = {name: arrays[name] for name in self._growing}
        if past:
            batch, _, length, *_ = next(iter(past.values())).shape
        else:  # only the mask shows how many tokens a state of fixed size has seen
            batch, total = arrays["attention_mask"].shape
            length = max(0, total - arrays[token_input(arrays)].shape[1])
        fixed = {name: np.ascontiguousarray(arrays[name]) for name in self._fixed}
        return _Buffers(past, batch, length, cross).view(self, length, fixed)

    def _checked(self, inputs: Mapping[str, object], cache: KVCache) -> Arrays:
        """Enforce the domain. The cache's tensors agree, so one's shape stands for all."""
        first = next((x for x in self._state if x.name in self._growing), self._state[0])
        cross, ports = cache.buffers.cross, [first, *self._cross[:1]]
        tensors = {**cache.tensors, **cross.tensors}
        shapes = [list(tensors[port.name].shape) for port in ports]
        shapes[0][0] = len(cache.rows)
        if self._growing:
            shapes[0][2] = cache.length
        inputs = {name: value for name, value in inputs.items() if name not in cross.given}
        for port, shape in zip(ports, shapes, strict=True):
            inputs[port.name] = np.broadcast_to(np.zeros((), port.dtype), shape)
        return self.model.checked(inputs, [*self._tokens, *ports])

    def _run_in_place(
        self, tokens: Tensors, cache: KVCache, total: int, wanted: str
    ) -> tuple[np.ndarray, KVCache]:
        def run(buffers: _Buffers, fixed: Tensors) -> tuple[np.ndarray, KVCache]:
            assert buffers.binding is not None
            outputs = buffers.binding.run({**tokens, **fixed}, [wanted, *self._fixed.values()])
            fixed = {name: outputs[output] for name, output in self._fixed.items()}
            return to_host(outputs[wanted]), buffers.view(self, total, fixed)

        buffers = cache.buffers
        with buffers.lock:
            is_longest = all(other.length <= cache.length for other in buffers.caches.values())
            has_room = total <= buffers.capacity and cache.rows == tuple(range(buffers.batch))
            if buffers.binding is not None and is_longest and has_room:
                return run(buffers, cache.fixed)
        capacity = cache_capacity(total)
        copied = self._copier.copy(cache.tensors, cache.rows, cache.length, capacity)
        tensors, fixed = self._split(copied)
        bound, session = {**tensors, **buffers.cross.tensors}, self.model.session
        outputs = [*self._logits, *self._fixed.values()]
        binding = InPlaceBinding(session, self._provider, bound, self._growing, outputs)
        return run(_Buffers(tensors, len(cache.rows), capacity, buffers.cross, binding), fixed)

    def _run_and_replace(
        self, tokens: Tensors, cache: KVCache, total: int, wanted: str
    ) -> tuple[np.ndarray, KVCache]:
        """Run a graph that concatenates: its present tensors are the next step's past."""
        buffers, state, past = cache.buffers, self.spec.state, cache.tensors
        if cache.length != buffers.capacity or cache.rows != tuple(range(buffers.batch)):
            past = self._copier.copy(past, cache.rows, cache.length, cache.length)
        inputs, names = {**tokens, **past, **buffers.cross.tensors}, [wanted, *state.values()]
        outputs = device_tensors.run(self.model.session, self._provider, inputs, names)
        present = {name: outputs[output] for name, output in state.items()}
        for port in self._state:  # an emulated graph gives fp32 where it takes fp16
            if isinstance(tensor := present[port.name], np.ndarray):
                present[port.name] = tensor.astype(port.dtype, copy=False)
        tensors, fixed = self._split(present)
        buffers = _Buffers(tensors, len(cache.rows), total, buffers.cross)
        return to_host(outputs[wanted]), buffers.view(self, total, fixed)

    def _split(self, state: Tensors) -> tuple[Tensors, Tensors]:
        return {x: state[x] for x in self._growing}, {x: state[x] for x in self._fixed}
