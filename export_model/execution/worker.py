"""The process in which a job's sessions run. `isolation` starts it, and sends it requests."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

from export_model.execution import messages
from export_model.execution.messages import Header, Message
from export_model.providers import sessions
from export_model.providers.lookup import provider_named
from export_model.providers.placement import find_placement
from export_model.shapes.arrays import Arrays

_CACHE_FLUSH_BYTES = 1 << 26


class _Server:
    """Holds the open sessions. Each method answers the request of its name."""

    def __init__(self) -> None:
        self._sessions: dict[int, tuple[ort.InferenceSession, str | None]] = {}
        self._timing_inputs: dict[int, Arrays] = {}

    def open(self, key: int, request: Header, parts: list[bytes]) -> Message:
        provider, options = provider_named(request["provider"]), ort.SessionOptions()
        source = sessions.Serialized(parts[0], request["path"]) if parts else Path(request["path"])
        if request["for_timing"]:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        as_written = request["as_written"]
        session = sessions.open_session(source, provider, as_written=as_written, options=options)
        if request["for_timing"]:
            self._timing_inputs[key] = _random_inputs(session)
            sessions.run(session, self._timing_inputs[key])  # a warm-up
        self._sessions[key] = session, provider.device
        return {"placement": dataclasses.asdict(find_placement(session, provider))}, []

    def run(self, key: int, request: Header, parts: list[bytes]) -> Message:
        session, device = self._sessions[key]
        outputs = sessions.run(session, messages.unpack(request, parts), device)
        return messages.pack({name: x for name, x in outputs.items() if isinstance(x, np.ndarray)})

    def time(self, key: int, request: Header, parts: list[bytes]) -> Message:
        """Time a layer as it runs in a model: its input is in cache, and its weights are not."""
        np.ones(_CACHE_FLUSH_BYTES, np.uint8).max()
        inputs = {name: array.copy() for name, array in self._timing_inputs[key].items()}
        start = time.perf_counter()
        sessions.run(self._sessions[key][0], inputs)
        return {"seconds": time.perf_counter() - start}, []

    def close(self, key: int, request: Header, parts: list[bytes]) -> Message:
        del self._sessions[key]
        self._timing_inputs.pop(key, None)
        return {}, []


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
    messages.send(replies, {})
    with contextlib.suppress(EOFError, BrokenPipeError):  # the job has ended
        while True:
            request, parts = messages.receive(sys.stdin.buffer)
            answer = getattr(server, request["do"])
            try:
                messages.send(replies, *answer(request["session"], request, parts))
            except sessions.SessionError as error:
                messages.send(replies, {"error": error.cause})


if __name__ == "__main__":
    main()
