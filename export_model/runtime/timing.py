"""Latency, memory and the slowest ops of one model, and this machine's MatMul rate."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from export_model import progress
from export_model.graph import query as q
from export_model.graph.builder import new_model
from export_model.providers import sessions
from export_model.providers.lookup import provider_named
from export_model.runtime.model import Model
from export_model.shapes.arrays import Arrays


def time_calls(call: Callable[[], object], runs: int | None, seconds: float = 3) -> list[float]:
    """After one warm-up call: `runs` timings, or at least five that take about `seconds` in all."""
    call()
    times: list[float] = []
    while len(times) < (runs or 5) or (runs is None and sum(times) < seconds and len(times) < 1000):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def peak_memory() -> int:
    """The most bytes that this process has had in memory, mapped weights included."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # getrusage would also count the parent of this process
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def matmul_gflops(provider: str, size: int = 2048) -> float:
    """The best rate of one large fp32 MatMul, transfers included."""
    square = np.ones((size, size), np.float32)
    model, b = new_model("rate")
    model.graph.inputs.append(x := ir.val("x", q.FLOAT, square.shape))
    model.graph.outputs.append(b.MatMul(x, square))
    session = sessions.open_session(model, provider_named(provider))
    return (
        2 * size**3 / min(time_calls(lambda: sessions.run(session, {"x": square}), None, 0.5)) / 1e9
    )


def measure(
    path: Path,
    provider: str | None,
    inputs: Arrays,
    runs: int | None,
) -> dict[str, Any]:
    progress.stage("Timing")
    provider, times = _latency(Model(path, provider, allow_failed=True), inputs, runs)
    memory = peak_memory()
    low, first, median, third, high = 1e3 * np.percentile(times, [0, 25, 50, 75, 100])
    adapter, software = provider_named(provider).adapter() or ("", False)
    progress.stage("Profiling")
    return {
        "provider": provider,
        "adapter": adapter,
        "software": software,
        "runs": len(times),
        "median_ms": median,
        "spread_ms": third - first,
        "min_ms": low,
        "max_ms": high,
        "peak_memory_bytes": memory,
        "slowest_ops": _profile(path, provider, inputs),
        "matmul_gflops": matmul_gflops(provider, 256 if software else 2048),
    }


def _latency(model: Model, inputs: Arrays, runs: int | None) -> tuple[str, list[float]]:
    return model.provider, time_calls(lambda: model(inputs), runs)


def _profile(path: Path, provider: str, inputs: Arrays) -> list[dict[str, Any]]:
    """Time by op, as onnxruntime ran the graph after its own fusions. The warm-up is left out."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(Path(scratch) / "profile")
        model = Model(path, provider, options, allow_failed=True)
        time_calls(lambda: model(inputs), runs=1)
        events = json.loads(Path(model.session.end_profiling()).read_bytes())
    start = max(event["ts"] for event in events if event["name"] == "model_run")
    spent: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for event in events:
        op = event.get("args", {}).get("op_name")
        # The nodes inside control flow are listed too, and would count twice.
        if (
            event["name"].endswith("_kernel_time")
            and event["ts"] >= start
            and op not in ("If", "Loop", "Scan")
        ):
            spent[op] += event["dur"]
            calls[op] += 1
    total = spent.total() or 1
    return [
        {"op": op, "calls": calls[op], "ms": us / 1e3, "share": us / total}
        for op, us in spent.most_common(10)
    ]
