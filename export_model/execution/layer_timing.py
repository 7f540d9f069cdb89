"""Timing rival forms of one layer on this machine's CPU, and remembering the result."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
import statistics
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import numpy as np
import onnx_ir as ir
import onnxruntime as ort

import export_model
from export_model.execution.isolation import IsolatedSession
from export_model.folder.caches import cache_folder
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.report.notes import add_note

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_SECONDS = 2.0
_LARGEST_KEPT = 4096
"""Elements in a weight whose values go to the session."""


def processor_name() -> str:
    """Where Linux tells the family and the model, they are added: virtual machines share names."""
    info = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(?m)^(.*?)\s*: (.*)$", info.read_text())) if info.exists() else {}
    name = facts.get("model name") or _name_on_macos() or platform.processor() or platform.machine()
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    elif "CPU part" in facts:  # ARM
        name += f" (implementer {facts['CPU implementer']}, part {facts['CPU part']})"
    return f"{name}, {os.cpu_count()} cores"


def _name_on_macos() -> str:
    """Such as "Apple M2", where Python says only "arm"."""
    if platform.system() != "Darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


class CachedLayerTimer:
    """A `Stopwatch`. The rivals take turns, and each run finds the caches cold, as in a model."""

    def __init__(self) -> None:
        self.processor = processor_name()
        self._known: dict[Path, dict[str, float]] = {}

    def __call__(
        self, layer: str, graphs: Mapping[str, Callable[[], ir.Model]]
    ) -> Mapping[str, float]:
        facts = [layer, sorted(graphs), self.processor, ort.__version__, export_model.__version__]
        path = cache_folder("timings") / hashlib.sha256(repr(facts).encode()).hexdigest()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._known[path] = msgspec.json.decode(path.read_bytes(), type=dict[str, float])
        if self._known.get(path, {}).keys() != graphs.keys():
            self._known[path] = _medians({name: make() for name, make in graphs.items()})
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(msgspec.json.encode(self._known[path]))
            except OSError as error:
                add_note(f"The timings could not be cached: {error.strerror}.")
        return self._known[path]


def _medians(graphs: Mapping[str, ir.Model]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in graphs}
    with contextlib.ExitStack() as stack:
        sessions = {
            name: stack.enter_context(IsolatedSession(_hollowed(model), for_timing=True))
            for name, model in graphs.items()
        }
        for done in range(_MOST_ROUNDS):
            if done >= _FEWEST_ROUNDS and sum(map(sum, times.values())) > _SECONDS:
                break
            for name, session in sessions.items():
                times[name].append(session.seconds())
    return {name: statistics.median(each) for name, each in times.items()}


def _hollowed(model: ir.Model) -> ir.Model:
    """Large weights become ones, which onnxruntime fills in at load. They take the same time."""
    begin_edit(model)
    for value in list(model.graph.initializers.values()):
        tensor = q.stored(value)
        if tensor is not None and tensor.size > _LARGEST_KEPT and tensor.dtype in (q.FLOAT, q.INT8):
            one = ir.tensor(np.ones(1, tensor.dtype.numpy()))
            b = Builder.at_start(model.graph, "weight")
            value.replace_all_uses_with(b.ConstantOfShape(list(tensor.shape.numpy()), value=one))
    end_edit(model)
    return model
