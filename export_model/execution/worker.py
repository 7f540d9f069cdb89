"""The process in which a job's sessions run. `isolation` starts it, and sends it requests."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
import time
from pathlib import Path
from typing import IO

import numpy as np
import onnxruntime as ort

from export_model.execution import messages
from export_model.execution.heap import trim_heap
from export_model.execution.messages import Header, Message
from export_model.providers import cache_buffers, sessions
from export_model.providers.lookup import provider_named
from export_model.providers.placement import find_placement
from export_model.providers.provider import Provider
from export_model.shapes import containers
from export_model.shapes.arrays import NOISE_SEED, Arrays

_CACHE_FLUSH_BYTES = 1 << 26


class _Server:
    """Holds the open sessions. Each method answers the request of its name."""

    def __init__(self) -> None:
        self._sessions: dict[int, tuple[ort.InferenceSession, Provider]] = {}
        self._timing_inputs: dict[int, Arrays] = {}

    def open(self, key: int, request: Header, arrays: Arrays) -> Message:
        provider, options = provider_named(request["provider"]), ort.SessionOptions()
        path = request["path"]
        source = sessions.Serialized(arrays["graph"].tobytes(), path) if arrays else Path(path)
        # Between runs, the job or another session needs the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        as_written = request["as_written"]
        session = sessions.open_session(source, provider, as_written=as_written, options=options)
        if request["for_timing"]:
            self._timing_inputs[key] = _random_inputs(session)
            sessions.run(session, self._timing_inputs[key])  # a warm-up
        self._sessions[key] = session, provider
        trim_heap()
        return {"placement": dataclasses.asdict(find_placement(session, provider))}, {}

    def run(self, key: int, request: Header, arrays: Arrays) -> Message:
        session, provider = self._sessions[key]
        seed = arrays.pop(NOISE_SEED, np.array(0))
        if any(port.name == NOISE_SEED for port in session.get_inputs()):
            arrays[NOISE_SEED] = seed
        if request["in_place"]:
            return {}, cache_buffers.step_in_place(session, provider, arrays)
        outputs = sessions.run(session, arrays, provider.device)
        return {}, containers.flatten(outputs, sessions.output_types(session))

    def types(self, key: int, request: Header, arrays: Arrays) -> Message:
        return {"types": sessions.output_types(self._sessions[key][0])}, {}

    def time(self, key: int, request: Header, arrays: Arrays) -> Message:
        """Time a layer as it runs in a model: its input is in cache, and its weights are not."""
        np.ones(_CACHE_FLUSH_BYTES, np.uint8).max()
        inputs = {name: array.copy() for name, array in self._timing_inputs[key].items()}
        start = time.perf_counter()
        sessions.run(self._sessions[key][0], inputs)
        return {"seconds": time.perf_counter() - start}, {}

    def close(self, key: int, request: Header, arrays: Arrays) -> Message:
        del self._sessions[key]
        self._timing_inputs.pop(key, None)
        trim_heap()
        return {}, {}

    def answer(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        """Answer one request. Its arrays are freed before the next one is awaited."""
        request, arrays = messages.receive(requests)
        try:
            reply = getattr(self, request["do"])(request["session"], request, arrays)
        except sessions.SessionError as error:
            reply = {"error": error.cause}, {}
        messages.send(replies, *reply)


def _random_inputs(session: ort.InferenceSession) -> Arrays:
    """Make inputs for a graph of static shapes: random floats, and masks that allow everything."""
    noise = np.random.default_rng(0).standard_normal(1 << 16, np.float32)
    return {
        x.name: np.resize(noise, x.shape) if "float" in x.type else np.ones(x.shape, bool)
        for x in session.get_inputs()
    }


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the job, which then stops this
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing which a library prints is taken for a reply
    server = _Server()
    messages.enlarge(sys.stdin.buffer)
    messages.enlarge(replies)
    messages.send(replies, {}, {})
    with contextlib.suppress(EOFError, BrokenPipeError):  # the job has ended
        while True:
            server.answer(sys.stdin.buffer, replies)


if __name__ == "__main__":
    main()
