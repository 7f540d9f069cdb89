"""A decoder's state in buffers that each step updates in place."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from export_model.graph.builder import new_model
from export_model.providers import sessions
from export_model.providers.device_tensors import InPlaceBinding, Tensor, Tensors, run, to_host
from export_model.providers.provider import Provider
from export_model.report import Port
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import ALL_LOGITS, ALL_POSITIONS, is_fixed_state, token_input

_CAPACITY_STEP = 128
"""Buffers grow by this many positions. Each token reads the whole cache, so a rare copy is free."""
_STALE_POSITIONS = 8
"""In validation, how far the leftovers of a cropped cache reach beyond the step."""


def cache_capacity(length: int) -> int:
    """Return how many positions a buffer gets, if it must hold `length` of them."""
    return length + -length % _CAPACITY_STEP


class CacheCopier:
    """Copies a decoder's state into a provider's memory. A state of fixed size has no positions."""

    def __init__(self, ports: Sequence[Port], provider: Provider) -> None:
        self._ports, self._provider = ports, provider

    def copy(self, tensors: Tensors, rows: Sequence[int], length: int, capacity: int) -> Tensors:
        """Copy the first `length` positions of these rows, to tensors of `capacity` positions."""
        names = [port.name for port in self._ports]
        if self._provider.device is None:
            return {x: _copied(x, tensors[x], rows, length, capacity) for x in names}
        inputs: dict[str, Tensor] = {name: tensors[name] for name in names}
        if not length:  # Gather needs a position to read
            inputs = {name: _copied(name, x, rows, 0, 1) for name, x in inputs.items()}
            rows = range(len(rows))
        positions = np.arange(capacity, dtype=np.int32)
        positions[length:] = 0
        inputs |= {"rows": np.array(rows, np.int32), "positions": positions}
        copies = run(self._session, self._provider, inputs, [f"{name}.copy" for name in names])
        return dict(zip(names, copies.values(), strict=True))

    @functools.cached_property
    def _session(self) -> ort.InferenceSession:
        """A graph of Gathers, since onnxruntime has no other way to copy part of a tensor."""
        model, b = new_model("copy")
        rows, positions = (ir.val(x, ir.DataType.INT32, [x]) for x in ("rows", "positions"))
        model.graph.inputs.extend([rows, positions])
        for port in self._ports:
            dtype = ir.DataType.from_numpy(np.dtype(port.dtype))
            shape = [None] * (len(port.shape) if port.shape else 4)
            model.graph.inputs.append(source := ir.val(port.name, dtype, shape))
            copy = b.Gather(source, rows, axis=0)
            if not is_fixed_state(port.name):
                copy = b.Gather(copy, positions, axis=2)
            copy.name = f"{port.name}.copy"
            model.graph.outputs.append(copy)
        return sessions.open_session(model, self._provider)


def _copied(
    name: str, tensor: Tensor, rows: Sequence[int], length: int, capacity: int
) -> np.ndarray:
    array = to_host(tensor)
    if is_fixed_state(name):
        return array[list(rows)]
    _, heads, _, size = array.shape
    copy = np.zeros((len(rows), heads, capacity, size), array.dtype)
    for index, row in enumerate(rows):
        copy[index, :, :length] = array[row, :, :length]
    return copy


def step_in_place(session: ort.InferenceSession, provider: Provider, inputs: Arrays) -> Arrays:
    """Run one step of a decoder as generation does, with one buffer for each past and its present.

    Generation reuses its buffers and binding, and a crop leaves stale positions in them. So noise
    follows the past, and a step on other tokens is run and discarded first.

    Returns the logits of every new token, and the state. Of a buffer, that is the part in use.
    """
    spec = sessions.decoder_spec(session)
    assert spec is not None
    ports = [Port(name, inputs[name].dtype.name, None) for name in spec.growing]
    new = token_input(inputs)
    (batch, length), past = inputs[new].shape[:2], inputs[ports[0].name].shape[2]
    copier, total = CacheCopier(ports, provider), past + length
    used = total + _STALE_POSITIONS
    stale = {name: _extended_with_noise(inputs[name], used) for name in spec.growing}
    buffers = copier.copy(stale, range(batch), used, cache_capacity(used))
    others = {name: array for name, array in inputs.items() if name not in buffers}
    outputs = [spec.logits]
    if spec.has_last_token_logits:
        outputs.append(ALL_LOGITS)
        others[ALL_POSITIONS] = np.array(length > 1)
    binding = InPlaceBinding(
        session, provider, buffers, spec.growing, [*outputs, *spec.fixed.values()]
    )
    wanted = [outputs[-1] if length > 1 else spec.logits, *spec.fixed.values()]
    binding.run(others | {new: np.zeros_like(inputs[new])}, wanted)
    results = map(to_host, binding.run(others, wanted).values())
    presents = {spec.state[name]: to_host(x)[:, :, :total] for name, x in buffers.items()}
    return dict(zip([spec.logits, *wanted[1:]], results, strict=True)) | presents


def _extended_with_noise(cache: np.ndarray, length: int) -> np.ndarray:
    batch, heads, past, size = cache.shape
    noise = np.random.default_rng(0).normal(0, 4, (batch, heads, length - past, size))
    return np.concatenate([cache, noise.astype(cache.dtype)], axis=2)
