"""Measuring a model's latency, memory, slowest ops and token rates, and the MatMul rate."""

from __future__ import annotations

import functools
import statistics
import sys
import tempfile
import time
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
from export_model.runtime.decoder import Decoder, KVCache
from export_model.runtime.model import Model
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import TOKEN_TYPES, at_start, token_input
from export_model.shapes.expressions import Sizes

_PROMPT_TOKENS, _NEW_TOKENS = 128, 64


def time_calls(call: Callable[[], object], runs: int | None, seconds: float = 3) -> list[float]:
    """Warm up, then time `runs` calls, or else at least five that take about `seconds` in all."""
    call()
    times: list[float] = []
    while len(times) < (runs or 5) or (runs is None and sum(times) < seconds and len(times) < 1000):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def peak_memory() -> int:
    """Return this process's peak resident memory in bytes, mapped weights included."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # getrusage would also count the parent of this process
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def matmul_gflops(provider: str, size: int = 2048) -> float:
    """Return the best rate of one large fp32 MatMul, transfers included."""
    square = np.ones((size, size), np.float32)
    model, b = new_model("rate")
    model.graph.inputs.append(x := ir.val("x", q.FLOAT, square.shape))
    model.graph.outputs.append(b.MatMul(x, square))
    session = sessions.open_session(model, provider_named(provider))
    times = time_calls(lambda: sessions.run(session, {"x": square}), None, 0.5)
    return 2 * size**3 / min(times) / 1e9


def measure(path: Path, provider: str | None, inputs: Arrays, runs: int | None) -> dict[str, Any]:
    """Time and profile the model, and return the figures that `bench` reports."""
    progress.stage("Timing")
    model = Model(path, provider, allow_failed=True)
    provider, times = model.provider, time_calls(functools.partial(model, inputs), runs)
    memory = peak_memory()
    del model  # profiling opens another session
    low, p25, median, p75, high = 1e3 * np.percentile(times, [0, 25, 50, 75, 100])
    adapter, software = provider_named(provider).adapter() or ("", False)
    progress.stage("Profiling")
    return {
        "provider": provider,
        "adapter": adapter,
        "software": software,
        "runs": len(times),
        "median_ms": median,
        "spread_ms": p75 - p25,
        "min_ms": low,
        "max_ms": high,
        "peak_memory_bytes": memory,
        "slowest_ops": _profile(path, provider, inputs),
        "matmul_gflops": matmul_gflops(provider, 256 if software else 2048),
    }


def _profile(path: Path, provider: str, inputs: Arrays) -> list[dict[str, Any]]:
    """Return the time by op, after the runtime's own fusions and without the warm-up."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(Path(scratch) / "profile")
        model = Model(path, provider, options, allow_failed=True)
        time_calls(lambda: model(inputs), runs=1)
        kernels = provider_named(provider).profile(model.session)
    by_op: dict[str, list[float]] = {}
    for op, seconds in kernels:
        by_op.setdefault(op, []).append(seconds)
    total = sum(seconds for _, seconds in kernels) or 1
    return [
        {"op": op, "calls": len(times), "ms": 1e3 * sum(times), "share": sum(times) / total}
        for op, times in sorted(by_op.items(), key=lambda item: -sum(item[1]))[:10]
    ]


def token_rates(
    model: Model, sample: Arrays, sizes: Sizes, max_length: int | None, runs: int | None
) -> dict[str, float]:
    """Time prefill and decoding. `sample` gives the tokens, and an encoder's cache if any."""
    decoder = Decoder(model)
    max_length, batch = max_length or 1 << 30, sizes.get("batch", 1)
    prompt = sizes.get("sequence", min(_PROMPT_TOKENS, max_length // 2))
    new = max(1, min(_NEW_TOKENS, max_length - prompt))
    given = {name: np.repeat(array[:1], batch, 0) for name, array in sample.items()}
    empty = {x: at_start(x, given.pop(x), batch) for x in decoder.spec.state}
    new_axes = {port.name: (port.shape or [])[:2] for port in decoder.step_inputs}
    by_token = [x for x in new_axes if new_axes[x] == new_axes[token_input(new_axes)]]
    rope_axes = sample["position_ids"].shape[:-2] if "position_ids" in sample else ()

    def step(cache: KVCache | None, length: int) -> KVCache:
        past = 0 if cache is None else cache.length
        tokens = {x: np.resize(sample[x], (batch, length, *sample[x].shape[2:])) for x in by_token}
        tokens |= {x: np.zeros((batch, past + length), np.int64) for x in TOKEN_TYPES}
        tokens["attention_mask"] = np.ones((batch, past + length), np.int64)
        tokens["position_ids"] = np.tile(np.arange(past, past + length), (*rope_axes, batch, 1))
        inputs = {name: tokens.get(name, array) for name, array in given.items()}
        return decoder.step(inputs | empty if cache is None else inputs, cache)[1]

    step(None, prompt)  # a warm-up
    prefill_times, decode_times = [], []
    for _ in range(runs or 3):
        start = time.perf_counter()
        cache = step(None, prompt)
        middle = time.perf_counter()
        for _ in range(new):
            cache = step(cache, 1)
        decode_times.append(time.perf_counter() - middle)
        prefill_times.append(middle - start)
    return {
        "prompt_tokens": prompt,
        "generated_tokens": new,
        "prompt_tokens_per_second": batch * prompt / statistics.median(prefill_times),
        "generation_tokens_per_second": batch * new / statistics.median(decode_times),
    }
