"""Sessions in another process, so that a crash in onnxruntime is an error and not our end."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import onnx_ir as ir

from export_model.errors import ExportError
from export_model.execution import messages
from export_model.logs import is_verbose
from export_model.providers.lookup import host
from export_model.providers.placement import Placement
from export_model.providers.provider import Provider
from export_model.providers.sessions import Serialized, SessionError
from export_model.shapes.arrays import Arrays

_SIGKILL = 9
"""Windows has no name for it, and macOS describes it in other words than Linux."""


class _Worker:
    """One process serves session after session, since it takes a second to start."""

    def __init__(self) -> None:
        self._owner, self._lock, self._ready = os.getpid(), threading.Lock(), False
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "export_model.execution.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if is_verbose() else subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        atexit.register(self.stop)

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and self.process.poll() is None

    def stop(self) -> None:
        if self._owner == os.getpid():
            self.process.kill()
            with contextlib.suppress(OSError, ValueError):
                self.process.communicate()

    def ask(
        self, doing: str, request: dict[str, Any], parts: Sequence[bytes] = ()
    ) -> tuple[dict[str, Any], list[bytes]]:
        assert self.process.stdin is not None and self.process.stdout is not None
        with self._lock:
            try:
                if not self._ready:
                    messages.receive(self.process.stdout)
                    self._ready = True
                messages.send(self.process.stdin, request, parts)
                reply, parts = messages.receive(self.process.stdout)
            except (EOFError, OSError) as error:
                raise self._death(doing) from error
            except BaseException:  # the conversation is broken off, as by Ctrl-C
                self.stop()
                raise
        if "error" in reply:
            raise SessionError(reply["error"])
        return reply, parts

    def _death(self, doing: str) -> ExportError:
        status = self.process.wait()
        self.stop()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if not self._ready:
            return ExportError(
                f"The process that runs onnxruntime did not start ({how}).", "Use -v to see why."
            )
        if status == -_SIGKILL:
            how = "Killed, most likely for want of memory"
        return SessionError(f"onnxruntime crashed ({how}) while {doing}.")


_workers: list[_Worker] = []
_keys = itertools.count()


def running_worker() -> _Worker:
    """Call it early, and the process starts while other work goes on."""
    _workers[:] = [worker for worker in _workers if worker.alive] or [_Worker()]
    return _workers[0]


class IsolatedSession:
    """It is opened and run as `open_session` and `run` do. After a crash, it opens again."""

    placement: Placement

    def __init__(
        self,
        model: Path | ir.Model,
        provider: Provider | None = None,
        *,
        as_written: bool = False,
        for_timing: bool = False,
    ) -> None:
        """A session `for_timing` has inputs of its own, and holds no core while it is idle."""
        self._for_timing = for_timing
        self._source = model.absolute() if isinstance(model, Path) else Serialized.of(model)
        self._provider, self._as_written = provider or host(), as_written
        self._key = next(_keys)
        self._open()

    def _open(self) -> None:
        source, name = self._source, self._provider.name
        path, parts = (source, []) if isinstance(source, Path) else (source.folder, [source.graph])
        request = {"provider": name, "as_written": self._as_written, "path": path and str(path)}
        request["for_timing"] = self._for_timing
        self._worker = running_worker()
        reply, _ = self._ask("open", f"loading the graph on {name}", request, parts)
        self.placement = Placement(**reply["placement"])

    def _ask(
        self, action: str, doing: str, request: dict[str, Any], parts: Sequence[bytes] = ()
    ) -> tuple[dict[str, Any], list[bytes]]:
        return self._worker.ask(doing, request | {"do": action, "session": self._key}, parts)

    def run(self, inputs: Arrays) -> Arrays:
        """An output that is no tensor is left out."""
        if not self._worker.alive:
            self._open()
        request = {"names": list(inputs)}
        reply, parts = self._ask("run", "running the graph", request, messages.pack(inputs))
        return messages.unpack(reply["names"], parts)

    def seconds(self) -> float:
        """The time of one run, for a session that was opened `for_timing`."""
        return float(self._ask("time", "timing the graph", {})[0]["seconds"])

    def close(self) -> None:
        if self._worker.alive:
            self._ask("close", "closing the graph", {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
