"""Timing the candidate algorithms of one layer on this machine's CPU, with a cache on disk."""

from __future__ import annotations

import contextlib
import hashlib
import logging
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

logger = logging.getLogger(__name__)
_MIN_ROUNDS, _MAX_ROUNDS = 3, 15
_TIME_BUDGET_SECONDS = 2.0
_MAX_SENT_SIZE = 4096
"""A weight of more elements is not sent to the worker process."""


def processor_name() -> str:
    """Describe this CPU, with its model number on Linux, since virtual machines share names."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(?m)^(.*?)\s*: (.*)$", info.read_text())) if info.exists() else {}
    name = fields.get("model name") or _name_on_macos()
    name = name or platform.processor() or platform.machine()
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    elif "CPU part" in fields:  # ARM
        name += f" (implementer {fields['CPU implementer']}, part {fields['CPU part']})"
    return f"{name}, {os.cpu_count()} cores"


def _name_on_macos() -> str:
    """Return a name such as "Apple M2", where Python says only "arm"."""
    if platform.system() != "Darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


class CachedLayerTimer:
    """A `LayerTimer`. The candidates take turns, and each run starts with cold CPU caches."""

    def __init__(self) -> None:
        self.processor = processor_name()
        self._timings: dict[Path, dict[str, float]] = {}

    def __call__(
        self, layer: str, graphs: Mapping[str, Callable[[], ir.Model]]
    ) -> Mapping[str, float]:
        key = [layer, sorted(graphs), self.processor, ort.__version__, export_model.__version__]
        path = cache_folder("timings") / hashlib.sha256(repr(key).encode()).hexdigest()
        try:
            self._timings[path] = msgspec.json.decode(path.read_bytes(), type=dict[str, float])
        except (OSError, msgspec.DecodeError) as error:
            logger.debug("No cached timing for %s: %s", layer, error)
        if self._timings.get(path, {}).keys() != graphs.keys():
            self._timings[path] = _medians({name: make() for name, make in graphs.items()})
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(msgspec.json.encode(self._timings[path]))
            except OSError as error:
                add_note(f"The timings could not be cached: {error.strerror}.")
        logger.debug("Seconds for %s: %s", layer, self._timings[path])
        return self._timings[path]


def _medians(graphs: Mapping[str, ir.Model]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in graphs}
    with contextlib.ExitStack() as stack:
        sessions = {
            name: stack.enter_context(IsolatedSession(_without_weights(model), for_timing=True))
            for name, model in graphs.items()
        }
        for done in range(_MAX_ROUNDS):
            if done >= _MIN_ROUNDS and sum(map(sum, times.values())) > _TIME_BUDGET_SECONDS:
                break
            for name, session in sessions.items():
                times[name].append(session.seconds())
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _without_weights(model: ir.Model) -> ir.Model:
    """Replace large weights by ones that onnxruntime fills in at load. They take the same time."""
    begin_edit(model)
    for value in list(model.graph.initializers.values()):
        tensor = q.stored(value)
        if tensor is None or tensor.size <= _MAX_SENT_SIZE:
            continue
        if tensor.dtype in (q.FLOAT, q.INT8):
            one = ir.tensor(np.ones(1, tensor.dtype.numpy()))
            b = Builder.at_start(model.graph, "weight")
            value.replace_all_uses_with(b.ConstantOfShape(list(tensor.shape.numpy()), value=one))
    end_edit(model)
    return model
