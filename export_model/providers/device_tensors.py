"""Tensors that stay in a provider's memory between runs, through IO binding."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnxruntime as ort

from export_model.providers import sessions
from export_model.providers.provider import ONNXRUNTIME, Provider


class DeviceTensor:
    """A tensor in a device's memory. Any thread may read it or drop it."""

    def __init__(self, value: ort.OrtValue, device: str) -> None:
        self.value, self.shape, self._lock = value, value.shape(), sessions.device_lock(device)

    def numpy(self) -> np.ndarray:
        with sessions.runtime_errors("copy a tensor to the host"), self._lock:
            return self.value.numpy()

    def __del__(self) -> None:
        with self._lock:
            del self.value


Tensor = np.ndarray | DeviceTensor
Tensors = Mapping[str, Tensor]


def to_host(tensor: Tensor) -> np.ndarray:
    return tensor if isinstance(tensor, np.ndarray) else tensor.numpy()


def run(
    session: ort.InferenceSession, provider: Provider, inputs: Tensors, outputs: Sequence[str]
) -> Tensors:
    """Run a graph, and leave its outputs where they were computed."""
    if provider.runtime != ONNXRUNTIME:
        return dict(zip(outputs, session.run(outputs, inputs, shared=True), strict=True))
    with sessions.runtime_errors("run the graph"):
        if provider.device is None:  # onnxruntime copies neither the inputs nor the outputs
            return dict(zip(outputs, session.run(outputs, inputs), strict=True))
        with sessions.device_lock(provider.device), sessions.io_binding(session) as binding:
            _bind_inputs(binding, inputs)
            _bind_outputs(binding, outputs, provider)
            session.run_with_iobinding(binding)
            tensors = [DeviceTensor(value, provider.device) for value in binding.get_outputs()]
            return dict(zip(outputs, tensors, strict=True))


class InPlaceBinding:
    """Runs a graph any number of times, with some of its outputs written over their inputs.

    `tensors` are bound once. `updated` maps some of them to the outputs that share their memory.
    One thread may run it at a time.
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        provider: Provider,
        tensors: Tensors,
        updated: Mapping[str, str],
        outputs: Sequence[str],
    ) -> None:
        self._session, self._provider, self._outputs = session, provider, outputs
        self._binding, self._lock = session.io_binding(), sessions.device_lock(provider.device)
        with sessions.runtime_errors("bind the graph's tensors"), self._lock:
            _bind_outputs(self._binding, outputs, provider)
            for name, tensor in tensors.items():
                value = _value_of(tensor)
                self._binding.bind_ortvalue_input(name, value)
                if name in updated:
                    self._binding.bind_ortvalue_output(updated[name], value)

    def run(self, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        """Run with the graph's other inputs, and return some of `outputs`."""
        device = self._provider.device
        with sessions.runtime_errors("run the graph"), self._lock:
            try:
                _bind_inputs(self._binding, inputs)
                self._session.run_with_iobinding(self._binding)
                vector = self._binding.get_outputs_as_ortvaluevector()
                values = {name: ort.OrtValue(vector[self._outputs.index(name)]) for name in wanted}
                return {
                    name: value.numpy() if device is None else DeviceTensor(value, device)
                    for name, value in values.items()
                }
            finally:  # or the next run would write into this run's outputs
                _bind_outputs(self._binding, self._outputs, self._provider)

    def __del__(self) -> None:
        with self._lock:
            self._binding.clear_binding_inputs()
            self._binding.clear_binding_outputs()


def _value_of(tensor: Tensor) -> ort.OrtValue:
    return sessions.as_value(tensor) if isinstance(tensor, np.ndarray) else tensor.value


def _bind_inputs(binding: ort.IOBinding, inputs: Tensors) -> None:
    for name, tensor in inputs.items():
        binding.bind_ortvalue_input(name, _value_of(tensor))


def _bind_outputs(binding: ort.IOBinding, names: Collection[str], provider: Provider) -> None:
    for name in names:
        binding.bind_output(name, provider.device or "cpu")
