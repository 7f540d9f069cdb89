"""Timing that stays fair on a noisy machine."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort


def on_onnxruntime(model: Path | bytes) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    """With its full optimizer. An idle session does not hold a core."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    # optimum's UNet takes its timestep as a scalar.
    scalar = {x.name: not x.shape for x in session.get_inputs()}
    return lambda inputs: session.run(
        None, {name: inputs[name].reshape(()) if scalar[name] else inputs[name] for name in scalar}
    )


def runner(model: Path | bytes, inputs: dict[str, np.ndarray]) -> Callable[[], object]:
    return functools.partial(on_onnxruntime(model), inputs)


def alternate(
    calls: dict[str, Callable[[], object]], rounds: int = 5, seconds: float = 15
) -> dict[str, float]:
    """Median seconds of each call. They take turns, for at least `rounds` rounds and `seconds`."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    began, done = time.perf_counter(), 0
    while done < rounds or time.perf_counter() - began < seconds:
        names = list(calls)
        for name in names[done % len(names) :] + names[: done % len(names)]:
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
        done += 1
    return {name: statistics.median(each) for name, each in times.items()}
