"""Timing one layer as it runs in a model: its input is in cache, and its weights are not."""

from __future__ import annotations

import time

import numpy as np
import onnxruntime as ort

from export_model.providers import sessions

_SWEPT_BYTES = 1 << 26


class ColdRuns:
    @staticmethod
    def options() -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def __init__(self, session: sessions.Session) -> None:
        """The graph's shapes must be static. Float inputs get noise, and masks allow all."""
        noise = np.random.default_rng(0).standard_normal(1 << 16, np.float32)
        self._session = session
        self._inputs = {
            x.name: np.resize(noise, x.shape) if "float" in x.type else np.ones(x.shape, bool)
            for x in session.get_inputs()
        }
        sessions.run(session, self._inputs)

    def seconds(self) -> float:
        np.ones(_SWEPT_BYTES, np.uint8).max()
        inputs = {name: array.copy() for name, array in self._inputs.items()}
        start = time.perf_counter()
        sessions.run(self._session, inputs)
        return time.perf_counter() - start
