"""The process in which a job's sessions run. `isolation` starts it, and talks to it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np

from export_model.execution import messages
from export_model.execution.cold_runs import ColdRuns
from export_model.providers import sessions
from export_model.providers.lookup import provider_named
from export_model.providers.placement import find_placement

Reply = tuple[dict[str, Any], list[bytes]]


class _Sessions:
    def __init__(self) -> None:
        self._open: dict[int, tuple[sessions.Session, str | None]] = {}
        self._timed: dict[int, ColdRuns] = {}

    def answer(self, request: dict[str, Any], parts: list[bytes]) -> Reply:
        key = request["session"]
        if request["do"] == "close":
            del self._open[key]
            self._timed.pop(key, None)
            return {}, []
        if request["do"] == "time":
            return {"seconds": self._timed[key].seconds()}, []
        if request["do"] == "open":
            provider = provider_named(request["provider"])
            source = (
                sessions.Serialized(parts[0], request["path"]) if parts else Path(request["path"])
            )
            options = ColdRuns.options() if request["for_timing"] else None
            session = sessions.open_session(
                source, provider, as_written=request["as_written"], options=options
            )
            if request["for_timing"]:
                self._timed[key] = ColdRuns(session)
            self._open[key] = session, provider.device
            return {"placement": dataclasses.asdict(find_placement(session, provider))}, []
        session, device = self._open[key]
        outputs = sessions.run(session, messages.unpack(request["names"], parts), device)
        tensors = {name: x for name, x in outputs.items() if isinstance(x, np.ndarray)}
        return {"names": list(tensors)}, messages.pack(tensors)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the job, which then stops this
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing which a library prints is taken for a reply
    server = _Sessions()
    messages.send(replies, {})
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            request = messages.receive(sys.stdin.buffer)
            try:
                messages.send(replies, *server.answer(*request))
            except sessions.SessionError as error:
                messages.send(replies, {"error": error.cause})


if __name__ == "__main__":
    main()
