"""Running sessions in a worker process, so that a crash in a runtime becomes an error."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Self

import numpy as np
import onnx_ir as ir

from export_model.errors import ExportError
from export_model.execution import messages
from export_model.execution.heap import trim_heap
from export_model.execution.messages import Header, Message
from export_model.logs import is_verbose
from export_model.passes.fixed_noise import with_fixed_noise
from export_model.providers.lookup import host
from export_model.providers.placement import Placement
from export_model.providers.provider import Provider
from export_model.providers.sessions import Serialized, SessionError
from export_model.shapes.arrays import Arrays

logger = logging.getLogger(__name__)
_SIGKILL = 9
"""Windows has no name for it, and macOS describes it in other words than Linux."""


class _Worker:
    """The worker process. It takes a second to start, so one serves all sessions."""

    def __init__(self) -> None:
        self._parent_pid, self._lock, self._ready = os.getpid(), threading.Lock(), False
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
        return self._parent_pid == os.getpid() and self.process.poll() is None

    def stop(self) -> None:
        if self._parent_pid == os.getpid():
            self.process.kill()
            with contextlib.suppress(OSError, ValueError):  # its pipes may be closed already
                self.process.communicate()

    def ask(self, runtime: str, doing: str, request: Header, arrays: Arrays) -> Message:
        """Send a request and return the reply. The two texts are for the error after a crash."""
        assert self.process.stdin is not None and self.process.stdout is not None
        with self._lock:
            try:
                if not self._ready:
                    messages.receive(self.process.stdout)
                    self._ready = True
                messages.send(self.process.stdin, request, arrays)
                reply, arrays = messages.receive(self.process.stdout)
            except (EOFError, OSError) as error:
                raise self._crash_error(runtime, doing) from error
            except BaseException:  # after Ctrl-C, for example, a reply may be half read
                self.stop()
                raise
        if "error" in reply:
            raise SessionError(reply["error"])
        return reply, arrays

    def _crash_error(self, runtime: str, doing: str) -> ExportError:
        status = self.process.wait()
        self.stop()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if not self._ready:
            text = f"The process that runs {runtime} did not start ({cause})."
            return ExportError(text, "Use -v to see why.")
        if status == -_SIGKILL:
            cause = "Killed, most likely for lack of memory"
        return SessionError(f"{runtime} crashed ({cause}) while {doing}.")


_workers: list[_Worker] = []
_keys = itertools.count()


def running_worker() -> _Worker:
    """Return the worker, and start one if needed. It starts up while the caller goes on."""
    _workers[:] = [worker for worker in _workers if worker.alive] or [_Worker()]
    return _workers[0]


class IsolatedSession:
    """A session in the worker process. After a crash, the next run opens it again.

    With `as_written`, onnxruntime's graph optimizations are off. A session `for_timing` makes its
    own inputs. An `ir.Model` that is random gets fixed noise, so that its runs can be compared.
    """

    placement: Placement

    def __init__(
        self,
        model: Path | ir.Model | Serialized,
        provider: Provider | None = None,
        *,
        as_written: bool = False,
        for_timing: bool = False,
    ) -> None:
        self._for_timing = for_timing
        source = Serialized.of(with_fixed_noise(model)) if isinstance(model, ir.Model) else model
        self._source = source.absolute() if isinstance(source, Path) else source
        self._provider, self._as_written = provider or host(), as_written
        self._key = next(_keys)
        self._open()

    def _open(self) -> None:
        source, name = self._source, self._provider.name
        request: Header = {"provider": name, "as_written": self._as_written}
        request["for_timing"] = self._for_timing
        if isinstance(source, Path):
            request["path"], arrays = str(source), {}
        else:
            request["path"], arrays = source.folder, {"graph": np.frombuffer(source.graph, "uint8")}
        self._worker = running_worker()
        trim_heap()  # the worker cannot reuse what this process has freed
        reply, _ = self._ask("open", f"loading the graph on {name}", request, arrays)
        self.placement = Placement(**reply["placement"])

    def _ask(self, action: str, doing: str, request: Header, arrays: Arrays) -> Message:
        request = request | {"do": action, "session": self._key}
        return self._worker.ask(self._provider.runtime, doing, request, arrays)

    def run(self, inputs: Arrays, in_place: bool = False) -> Arrays:
        """Run the graph. An output that is not a tensor is flattened into arrays.

        With `in_place`, a decoder's past and present share their buffers, as in generation.
        """
        if not self._worker.alive:
            logger.debug("The worker process has ended, so the session is opened again")
            self._open()
        return self._ask("run", "running the graph", {"in_place": in_place}, inputs)[1]

    def output_types(self) -> dict[str, str]:
        """Return the types that the runtime inferred for the outputs, in its own words."""
        return dict(self._ask("types", "describing the graph", {}, {})[0]["types"])

    def seconds(self) -> float:
        """Time one run of a session that was opened `for_timing`."""
        return float(self._ask("time", "timing the graph", {}, {})[0]["seconds"])

    def close(self) -> None:
        if self._worker.alive:
            self._ask("close", "closing the graph", {}, {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
